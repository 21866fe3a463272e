//! Requests and faults that no rustmx peer brings about, which a transport stages for itself on the software card.

#[path = "../../tests/card/launch.rs"]
#[allow(unsafe_code, dead_code)]
mod launch;

use super::packet::{Header, header_len};
use super::station::WINDOW;
use super::*;
use crate::driver::{copy_of, mlx5::Mlx5, verbs::Verbs};
use crate::{Kind, Settings, dc::Dc, ports, rc::Rc};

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

type Open<W> = fn(Adapter) -> Result<Box<Reliable<W>>, Error>;

fn until<W: Wiring>(end: &mut Reliable<W>, heard: &mut Heard, mut done: impl FnMut(&mut Reliable<W>, &Heard) -> bool) {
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
fn connected<W: Wiring>(kind: Kind, open: Open<W>) -> (Box<Reliable<W>>, Heard) {
    let settings = Settings::default();
    let mut end = open(Adapter::open(kind, &ports(&settings).unwrap()[0], NAME, &settings).unwrap()).unwrap();
    let mut heard = Heard::default();
    end.connect(PEER, NAME, &end.address()).unwrap();
    until(&mut end, &mut heard, |end, _| end.send_with(PEER, 6, copy_of(b"before")).is_ok());
    until(&mut end, &mut heard, |_, heard| !heard.frames.is_empty());
    (end, heard)
}

/// Sends what `forge` makes of our token between two sound frames. Returns what was heard, and the packets dropped.
fn deliver<W: Wiring>(kind: Kind, open: Open<W>, forge: impl Fn(u64) -> Vec<u8>) -> (Heard, u64) {
    let (mut end, mut heard) = connected(kind, open);
    let packet = forge(end.local().token.get());
    let Reliable { wiring, station, .. } = &mut *end;
    let lane = station.lane_for(wiring, PEER).unwrap();
    let station::Lane { queue, turn, .. } = &mut station.lanes[lane];
    let posted = queue.send_inline(W::path(turn), packet.len(), Signal::Always, copy_of(&packet));
    station.account(wiring, lane, posted);

    end.send_with(PEER, 5, copy_of(b"after")).unwrap();
    until(&mut end, &mut heard, |_, heard| heard.frames.len() + heard.failures.len() > 1);
    (heard, end.station.dropped_packets)
}

fn packet<W: Wiring>(control: u32, sender: u64, body: &[u8]) -> Vec<u8> {
    let mut packet = vec![0; header_len::<W>() + body.len()];
    Header { control, sender }.write::<W>(&mut packet, copy_of(body));
    packet
}

fn check<W: Wiring>(kind: Kind, open: Open<W>) {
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
    fails(&|token| packet::<W>(unknown_kind, token, b"body"));
    fails(&|token| packet::<W>(control(PacketKind::Frame, 0), token, b""));
    fails(&|token| packet::<W>(control(PacketKind::Frame, WINDOW), token, b"body"));
    fails(&|token| packet::<W>(control(PacketKind::Grant, u16::MAX), token, b""));
    let cut_short = |token| packet::<W>(0, token, b"")[..header_len::<W>() - 1].to_vec();
    if W::NAMES_SENDER {
        // Nothing tells who sent these.
        is_dropped(&cut_short);
        is_dropped(&|token| packet::<W>(control(PacketKind::Frame, 0), !token, b"body"));
        is_dropped(&|token| packet::<W>(control(PacketKind::Hello, 0), !token, b"no address"));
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
fn the_key_of_a_probe_is_one_that_the_peer_honours() {
    launch::run(concat!(module_path!(), "::the_key_of_a_probe_is_one_that_the_peer_honours"), &[launch::IB], || {
        let (mut end, mut heard) = connected(Kind::RcVerbs, Rc::<Verbs>::open);
        let target = Rc::<Verbs>::probe_target(&end.station.links.get(PEER).unwrap().target);
        let key = [&target.address.to_le_bytes()[..], &1_u64.to_le_bytes(), &target.key.to_le_bytes()].concat();
        let byte = Box::leak(Box::new(1_u8));
        let into = Region { address: (&raw mut *byte).expose_provenance(), len: 1 };
        #[allow(unsafe_code)]
        // SAFETY: the byte is never freed or used.
        unsafe { end.read(PEER, &key, 0, into, ReadToken(0)) }.unwrap();
        until(&mut end, &mut heard, |_, heard| !heard.reads.is_empty());
        assert_eq!(heard.reads, [Ok(())]);
    });
}

#[test]
fn a_broken_completion_queue_fails_every_peer_now_and_later() {
    launch::run(
        concat!(module_path!(), "::a_broken_completion_queue_fails_every_peer_now_and_later"),
        &[launch::IB],
        || {
            use crate::driver::{Fault, Handler};
            let (mut end, mut heard) = connected(Kind::RcVerbs, Rc::<Verbs>::open);
            let Reliable { wiring, station, .. } = &mut *end;
            Completions { wiring, station, sink: &mut heard, polling: Polling::Continue }
                .receive_failed(0, Fault::Device);
            until(&mut end, &mut heard, |_, heard| !heard.failures.is_empty());
            let later = end.connect(PeerId(1), NAME, &end.address()).unwrap_err().0;
            assert!([&heard.failures[0], &later].iter().all(|cause| cause.contains("fatal error")), "{later}");
        },
    );
}
