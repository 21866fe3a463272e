//! What the tests with and without a card share.

use std::time::{Duration, Instant};

use rustmx::{Completion, Endpoint, Error, Failure, Request, Settings};

/// Past every transport's eager limit.
pub const LONG: usize = 1 << 20;

pub fn open(transports: &str, rank: u32, size: u32) -> Endpoint {
    let mut settings = Settings::default();
    settings.set("transports", transports).unwrap();
    Endpoint::open(&settings, rank, size).unwrap()
}

pub fn job<const N: usize>(transports: &str) -> [Endpoint; N] {
    let mut job = std::array::from_fn(|rank| open(transports, rank as u32, N as u32));
    for (rank, address) in (0..).zip(job.each_ref().map(|endpoint: &Endpoint| endpoint.address().to_vec())) {
        job.iter_mut().for_each(|endpoint| assert_eq!(endpoint.add_peer(&address), Ok(rank)));
    }
    job
}

/// Waits while `others` make progress too.
pub fn finish(endpoint: &mut Endpoint, request: Request, others: &mut [&mut Endpoint]) -> Result<Completion, Failure> {
    let start = Instant::now();
    while !endpoint.test(&request) {
        assert!(start.elapsed() < Duration::from_secs(60), "{request:?} hangs");
        others.iter_mut().for_each(|other| _ = other.progress());
    }
    endpoint.wait(request)
}

pub fn bytes(len: usize) -> Vec<u8> {
    (0..len).map(|place| (place % 251) as u8).collect()
}

pub fn a_dead_peer_fails_alone(transport: &str) {
    let [mut survivor, mut doomed, mut bystander] = job(transport);
    let (send, _receive) = (survivor.send_synchronous(1, 0, Vec::new()), doomed.receive(None, None, Vec::new()));
    finish(&mut survivor, send, &mut [&mut doomed]).unwrap();
    assert_eq!(survivor.transport(1), Some(transport));
    drop(doomed);

    let wildcard = survivor.receive(None, None, vec![0; 4]);
    for request in [survivor.receive(Some(1), None, bytes(LONG)), survivor.send(1, 0, bytes(LONG))] {
        let Failure { error, buffer, .. } = finish(&mut survivor, request, &mut []).unwrap_err();
        assert!(matches!(&error, Error::PeerFailed { rank: 1, cause, .. } if cause.contains(transport)), "{error}");
        assert!(buffer == bytes(LONG));
    }
    assert!(matches!(survivor.probe(Some(1), None), Err(Error::PeerFailed { rank: 1, .. })));
    let _send = bystander.send(0, 0, bytes(4));
    assert_eq!(finish(&mut survivor, wildcard, &mut [&mut bystander]).unwrap().status.source, 2);
}
