// Two ranks greet each other. Here they are threads; the example `processes` has a process for each rank.

use rustmx::{Endpoint, Error, Settings};

const GREETING: u32 = 7;

fn greet(mut endpoint: Endpoint, peer: u32, text: &str) -> Result<(), Error> {
    let receive = endpoint.receive(Some(peer), Some(GREETING), vec![0; 64]);
    let send = endpoint.send(peer, GREETING, text.into());
    endpoint.wait(send)?;
    let received = endpoint.wait(receive)?;
    println!("rank {} says {}", received.status.source, String::from_utf8_lossy(received.message()));
    endpoint.close(std::time::Duration::from_secs(5))
}

fn main() -> Result<(), Error> {
    let mut settings = Settings::default();
    settings.set("transports", "self,shm")?;
    let mut first = Endpoint::open(&settings, 0, 2)?;
    let mut second = Endpoint::open(&settings, 1, 2)?;
    first.add_peer(second.address())?;
    second.add_peer(first.address())?;

    let other = std::thread::spawn(|| greet(second, 0, "pong"));
    greet(first, 1, "ping")?;
    other.join().expect("the other rank does not panic")
}
