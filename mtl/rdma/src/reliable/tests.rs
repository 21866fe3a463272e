//! Requests and faults that no rustmx peer brings about, which a transport stages for itself on the software card.

#[path = "../../tests/card/launch.rs"]
#[allow(unsafe_code, dead_code)]
mod launch;

use super::link::WINDOW;
use super::packet::{Header, PacketKind, header_len};
use super::*;
use crate::driver::{SendQueue, Signal, copy_of, mlx5::Mlx5, verbs::Verbs};
use crate::{Error, Kind, Settings, dc::Dc, ports, rc::Rc};
use rustmx_transport::{ReadFailed, ReadToken, Region};

const NAME: PeerName = PeerName(7);
const PEER: PeerId = PeerId(0);

#[derive(Default)]
struct Heard {
    frames: Vec<Vec<u8>>,
    failures: Vec<String>,
    reads: Vec<Result<(), ReadFailed>>,
}

impl Sink for Heard {
    fn identify(&mut self, _: PeerName) -> PeerId {
        PEER
    }

    fn frame(&mut self, _: PeerId, frame: &[u8]) -> Polling {
        self.frames.push(frame.into());
        Polling::Continue
    }

    fn read_finished(&mut self, _: ReadToken, result: Result<(), ReadFailed>) {
        self.reads.push(result);
    }

    fn peer_failed(&mut self, _: PeerId, cause: String) {
        self.failures.push(cause);
    }
}

type Open<S> = fn(Adapter) -> Result<Box<Reliable<S>>, Error>;

fn until<S: QpPolicy>(
    end: &mut Reliable<S>,
    heard: &mut Heard,
    mut done: impl FnMut(&mut Reliable<S>, &Heard) -> bool,
) {
    let start = Instant::now();
    while !done(end, heard) {
        assert!(start.elapsed() < Duration::from_secs(60), "no end in sight");
        if end.poll(heard) == 0 {
            // The card may need this very core.
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

/// A transport that has sent itself one frame.
fn connected<S: QpPolicy>(kind: Kind, open: Open<S>) -> (Box<Reliable<S>>, Heard) {
    let settings = Settings::default();
    let mut end = open(Adapter::open(kind, &ports(&settings).unwrap()[0], NAME, &settings).unwrap()).unwrap();
    let mut heard = Heard::default();
    end.connect(PEER, NAME, &end.address()).unwrap();
    until(&mut end, &mut heard, |end, _| end.send_with(PEER, 6, copy_of(b"before")).is_ok());
    until(&mut end, &mut heard, |_, heard| !heard.frames.is_empty());
    (end, heard)
}

/// Sends what `forge` makes of our token between two sound frames. Returns what was heard, and the packets dropped.
fn deliver<S: QpPolicy>(kind: Kind, open: Open<S>, forge: impl Fn(u64) -> Vec<u8>) -> (Heard, u64) {
    let (mut end, mut heard) = connected(kind, open);
    let packet = forge(end.adapter().address.token.get());
    let iface = &mut end.iface;
    let qp = iface.qp_for(PEER).unwrap();
    let qp::Qp { sq, state, .. } = &mut iface.qps[qp];
    let posted = sq.send_inline(S::av(state), packet.len(), Signal::Always, copy_of(&packet));
    iface.account(qp, posted);

    end.send_with(PEER, 5, copy_of(b"after")).unwrap();
    until(&mut end, &mut heard, |_, heard| heard.frames.len() + heard.failures.len() > 1);
    (heard, end.iface.dropped_packets)
}

fn packet<S: QpPolicy>(control: u32, sender: u64, body: &[u8]) -> Vec<u8> {
    let mut packet = vec![0; header_len::<S>() + body.len()];
    Header { control, sender }.write::<S>(&mut packet, copy_of(body));
    packet
}

fn check<S: QpPolicy>(kind: Kind, open: Open<S>) {
    let fails = |forge: &dyn Fn(u64) -> Vec<u8>| {
        let (Heard { frames, failures, .. }, _) = deliver(kind, open, forge);
        assert_eq!(frames, [b"before"], "{kind:?}: {:?}", forge(0));
        assert!(matches!(&failures[..], [cause] if cause.ends_with("it sent a malformed packet")), "{failures:?}");
    };
    let is_dropped = |forge: &dyn Fn(u64) -> Vec<u8>| {
        let (Heard { frames, failures, .. }, dropped) = deliver(kind, open, forge);
        assert_eq!((frames, failures, dropped), (vec![b"before".to_vec(), b"after".to_vec()], vec![], 1));
    };
    let control = |kind, credits| Header::new(kind, credits, 0).control;
    let unknown_kind = control(PacketKind::Hello, 0) + (1 << u16::BITS);
    fails(&|token| packet::<S>(unknown_kind, token, b"body"));
    fails(&|token| packet::<S>(control(PacketKind::Frame, 0), token, b""));
    fails(&|token| packet::<S>(control(PacketKind::Frame, WINDOW), token, b"body"));
    fails(&|token| packet::<S>(control(PacketKind::Grant, u16::MAX), token, b""));
    let cut_short = |token| packet::<S>(0, token, b"")[..header_len::<S>() - 1].to_vec();
    if S::NAMES_SENDER {
        // Nothing tells who sent these.
        is_dropped(&cut_short);
        is_dropped(&|token| packet::<S>(control(PacketKind::Frame, 0), !token, b"body"));
        is_dropped(&|token| packet::<S>(control(PacketKind::Hello, 0), !token, b"no address"));
    } else {
        fails(&cut_short);
    }
}

#[test]
fn a_malformed_header_fails_its_sender_or_is_dropped() {
    launch::run(concat!(module_path!(), "::a_malformed_header_fails_its_sender_or_is_dropped"), &[launch::IB], || {
        check(Kind::RcMlx5, Rc::<Mlx5>::open);
        check(Kind::RcVerbs, Rc::<Verbs>::open);
        check(Kind::DcMlx5, Dc::open);
    });
}

#[test]
fn the_key_of_a_keepalive_is_one_that_the_peer_honours() {
    launch::run(
        concat!(module_path!(), "::the_key_of_a_keepalive_is_one_that_the_peer_honours"),
        &[launch::IB],
        || {
            let (mut end, mut heard) = connected(Kind::RcVerbs, Rc::<Verbs>::open);
            let target = Rc::<Verbs>::keepalive_target(&end.iface.links.get(PEER).unwrap().target);
            let key = [&target.address.to_le_bytes()[..], &1_u64.to_le_bytes(), &target.key.to_le_bytes()].concat();
            let byte = Box::leak(Box::new(1_u8));
            let into = Region { address: (&raw mut *byte).expose_provenance(), len: 1 };
            #[allow(unsafe_code)]
            // SAFETY: the byte is never freed or used.
            unsafe { end.iface.read(PEER, &key, 0, into, ReadToken(0)) }.unwrap();
            until(&mut end, &mut heard, |_, heard| !heard.reads.is_empty());
            assert_eq!(heard.reads, [Ok(())]);
        },
    );
}

#[test]
fn a_broken_completion_queue_fails_every_peer_now_and_later() {
    launch::run(
        concat!(module_path!(), "::a_broken_completion_queue_fails_every_peer_now_and_later"),
        &[launch::IB],
        || {
            use crate::driver::{Cqe, Fault};
            let (mut end, mut heard) = connected(Kind::RcVerbs, Rc::<Verbs>::open);
            end.iface.handle(0, Cqe::ReceiveFailed(Fault::Device), &mut heard);
            until(&mut end, &mut heard, |_, heard| !heard.failures.is_empty());
            let later = end.connect(PeerId(1), NAME, &end.address()).unwrap_err().0;
            assert!([&heard.failures[0], &later].iter().all(|cause| cause.contains("fatal error")), "{later}");
        },
    );
}
