//! Real connections, over loopback.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustmx_transport::{Polling, ReadFailed, ReadToken};
use zerocopy::IntoBytes;

use super::*;
use crate::handshake::{Challenge, Hello, STRANGER, WELCOME};

#[derive(Default)]
struct Heard {
    frames: Vec<(u32, Vec<u8>)>,
    failures: Vec<String>,
}

impl Sink for Heard {
    fn identify(&mut self, name: PeerName) -> PeerId {
        PeerId(name.0 as u32)
    }

    fn frame(&mut self, from: PeerId, frame: &[u8]) -> Polling {
        self.frames.push((from.0, frame.into()));
        Polling::Continue
    }

    fn read_finished(&mut self, _: ReadToken, _: Result<(), ReadFailed>) {}

    fn peer_failed(&mut self, _: PeerId, cause: String) {
        self.failures.push(cause);
    }
}

struct Rank(Tcp, Heard);

fn settings() -> Settings {
    Settings { interfaces: Some("127.0.0.0/8".parse().unwrap()), ..Settings::default() }
}

fn open(name: u64, settings: &Settings, reach: Reach) -> Result<Rank, String> {
    Ok(Rank(Tcp::open(Seat { name: PeerName(name), job_size: 2, crowded: true }, settings, reach)?, Heard::default()))
}

fn rank(name: u64) -> Rank {
    open(name, &settings(), Reach::ThisHost).unwrap()
}

impl Rank {
    fn call(&mut self, name: u32, address: &Address) {
        self.0.connect(PeerId(name), PeerName(name.into()), &address.to_bytes()).unwrap();
    }

    fn try_send(&mut self, to: u32, frame: &[u8]) -> Result<(), SendError> {
        self.0.send_with(PeerId(to), frame.len(), |room| {
            room.copy_from_slice(frame);
            frame.len()
        })
    }

    fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            assert!(start.elapsed() < Duration::from_secs(60), "it hangs: {:?}", self.1.failures);
            if self.0.poll(&mut self.1) == 0 {
                std::thread::yield_now();
            }
        }
    }

    fn send(&mut self, to: u32, frame: &[u8]) {
        self.until(|us| us.try_send(to, frame).is_ok());
    }

    fn hear(&mut self, count: usize) -> Vec<(u32, Vec<u8>)> {
        self.until(|us| us.1.frames.len() >= count);
        std::mem::take(&mut self.1.frames)
    }

    fn failure(&mut self) -> String {
        self.until(|us| !us.1.failures.is_empty());
        self.1.failures.remove(0)
    }

    fn counter(&self, wanted: &str) -> u64 {
        let mut found = 0;
        self.0.counters(&mut |name, value| found += if name == wanted { value } else { 0 });
        found
    }
}

fn pair() -> (Rank, Rank) {
    let (mut caller, mut callee) = (rank(0), rank(1));
    caller.call(1, &callee.0.address);
    caller.send(1, b"first");
    assert_eq!(callee.hear(1), [(0, b"first".into())]);
    (caller, callee)
}

#[test]
fn calls_that_cross_leave_one_connection() {
    for _ in 0..100 {
        let (mut low, mut high) = (rank(0), rank(1));
        low.call(1, &high.0.address);
        high.call(0, &low.0.address);
        low.send(1, b"up");
        high.send(0, b"down");
        assert_eq!((high.hear(1), low.hear(1)), (vec![(0, b"up".into())], vec![(1, b"down".into())]));
        assert_eq!([&low, &high].map(|rank| rank.counter("tcp_connections")), [1, 1]);
    }
}

#[test]
fn a_burst_shares_its_writes_and_arrives_with_no_further_call() {
    let (mut caller, mut callee) = pair();
    (0..1000u32).for_each(|number| caller.try_send(1, number.as_bytes()).unwrap());
    assert!(callee.hear(1000).into_iter().eq((0..1000u32).map(|number| (0, number.as_bytes().into()))));
    assert!(caller.counter("tcp_writes") < 900, "{}", caller.counter("tcp_writes"));
}

#[test]
fn a_slow_reader_stops_the_sender_and_loses_nothing() {
    let (mut caller, mut callee) = pair();
    let frame = |number: usize| vec![number as u8; FRAME_LIMIT - number];
    let taken = (0..1000).take_while(|&number| caller.try_send(1, &frame(number)).is_ok()).count();
    assert!(taken < 1000 && !caller.0.flush());
    assert!(callee.hear(taken).into_iter().eq((0..taken).map(|number| (0, frame(number)))));
    caller.until(|caller| caller.0.flush());
}

#[test]
fn strangers_change_nothing() {
    let (mut caller, mut callee) = (rank(0), rank(1));
    let Address { secret, ref places, .. } = callee.0.address.clone();
    let dial = || TcpStream::connect(places[0]).unwrap();
    let greet = |secret, callee| {
        let (mut stream, mut answer) = (dial(), [0; size_of::<Challenge>()]);
        stream.write_all(Hello::new(secret, PeerName(0), PeerName(callee)).unwrap().as_bytes()).unwrap();
        stream.read_exact(&mut answer).unwrap();
        (stream, answer[0])
    };
    let _silent: Vec<_> = (0..3 * callers::MOST_CALLERS).map(|_| dial()).collect();
    dial().write_all(&[0xff; 4096]).unwrap();
    assert_eq!([greet(&[7; 32], 1).1, greet(&secret, 2).1], [STRANGER; 2]);
    // As one who has overheard a hello could.
    let (mut replayer, answer) = greet(&secret, 1);
    replayer.write_all(&[&[0; 32], &framing::word(4, false)[..], b"evil"].concat()).unwrap();
    assert!(answer == WELCOME && !matches!(replayer.read(&mut [0]), Ok(1)));

    caller.call(1, &callee.0.address);
    caller.send(1, b"true");
    assert_eq!(callee.hear(1), [(0, b"true".into())]);
    assert_eq!((callee.counter("tcp_connections"), callee.1.failures.len()), (1, 0));
}

#[test]
fn a_wrong_or_silent_listener_gives_way_to_the_next_address() {
    let (mut caller, mut callee, other_job) = (rank(0), rank(1), rank(1));
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let places = vec![other_job.0.address.places[0], silent.local_addr().unwrap(), callee.0.address.places[0]];
    caller.call(1, &Address { places, ..callee.0.address.clone() });
    caller.send(1, b"found");
    assert_eq!(callee.hear(1), [(0, b"found".into())]);
}

#[test]
fn a_failure_names_every_address_and_its_error() {
    let (mut caller, other_job, shut) = (rank(0), rank(1), open(1, &settings(), Reach::Nobody).unwrap());
    let places = vec![other_job.0.address.places[0], shut.0.address.places[0]];
    caller.call(1, &Address { places: places.clone(), stood_by: false, ..shut.0.address.clone() });
    let tried = format!("tried {} (another process answered), {} (connection refused)", places[0], places[1]);
    let failure = caller.failure();
    assert!(failure.contains(&tried), "{failure}");
    assert_eq!(caller.try_send(1, b"x"), Err(SendError::PeerFailed));
}

#[test]
fn a_port_is_shut_until_it_is_needed() {
    let (mut caller, mut callee) = (rank(0), open(1, &settings(), Reach::Nobody).unwrap());
    assert!(TcpStream::connect(callee.0.address.places[0]).is_err());
    caller.call(1, &callee.0.address);
    std::thread::sleep(Duration::from_millis(20));
    callee.0.listen().unwrap();
    caller.send(1, b"late");
    assert_eq!(callee.hear(1), [(0, b"late".into())]);
}

#[test]
fn a_range_of_ports_can_run_out() {
    let first = rank(0);
    let port = first.0.address.places[0].port();
    let refusal = open(1, &Settings { ports: Some(Ports(port..=port)), ..settings() }, Reach::AnyHost).err().unwrap();
    assert!(refusal.contains(&format!("every port from {port} to {port} is taken")), "{refusal}");
}

#[test]
fn an_orderly_end_is_news_only_to_one_who_asks() {
    let (mut caller, mut callee) = pair();
    caller.send(1, b"last");
    drop(caller);
    callee.until(|callee| matches!(callee.0.links().next(), Some((_, Link::Ended(_)))));
    assert_eq!((callee.hear(1), callee.1.failures.len()), (vec![(0, b"last".into())], 0));
    callee.0.check(PeerId(0));
    assert!(callee.failure().ends_with("it has ended"));
}

#[test]
fn a_reset_is_reported_at_once() {
    let (mut caller, mut callee) = pair();
    let Some(Link::Open(connection)) = callee.0.links.as_mut().unwrap().table.remove(PeerId(0)) else { panic!() };
    connection.outbox.socket.set_linger(Some(Duration::ZERO)).unwrap();
    drop(connection);
    assert!(caller.failure().contains("connection reset"));
}

#[test]
fn a_connection_that_has_left_epoll_is_still_heard_after_a_pause_and_after_another() {
    let (mut caller, mut callee) = pair();
    let mut other = rank(2);
    other.call(1, &callee.0.address);
    other.send(1, b"other");
    callee.hear(1);
    for interrupted in [false, true] {
        for _ in 0..300 {
            caller.send(1, b"busy");
            caller.0.poll(&mut caller.1);
            callee.hear(1);
        }
        if interrupted {
            other.send(1, b"other");
            assert_eq!(callee.hear(1), [(2, b"other".into())]);
        } else {
            (0..2000).for_each(|_| _ = callee.0.poll(&mut callee.1));
        }
        caller.send(1, b"again");
        assert_eq!(callee.hear(1), [(0, b"again".into())]);
    }
}

#[test]
fn a_reserved_envelope_and_its_payload_share_a_write_and_are_taken_however_full_the_kernel() {
    let (mut caller, mut callee) = pair();
    let (payload, writes, mut messages) = (vec![7; 100 << 10], caller.counter("tcp_writes"), 0);
    while caller.0.reserve_pieces(PeerId(1), payload.len()) {
        caller.try_send(1, b"envelope").unwrap();
        assert!(messages > 0 || caller.counter("tcp_writes") == writes);
        assert_eq!(caller.0.send_pieces(PeerId(1), [0; 16], &payload, LONGEST_PIECE), Ok(payload.len()));
        messages += 1;
    }
    let bytes = |callee: &Rank| callee.1.frames.iter().map(|(_, frame)| frame.len().saturating_sub(16)).sum::<usize>();
    callee.until(|callee| bytes(callee) == messages * payload.len());
    assert_eq!(callee.1.frames.iter().filter(|(_, frame)| frame == b"envelope").count(), messages);
    assert!(messages > 0);
}
