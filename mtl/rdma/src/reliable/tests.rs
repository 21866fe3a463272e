//! Packets that no rustmx peer sends, which a transport posts to itself on the software card.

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
}

impl Sink for Heard {
    fn identify(&mut self, _: PeerName) -> PeerId {
        PEER
    }

    fn frame(&mut self, _: PeerId, frame: &[u8]) -> Appetite {
        self.frames.push(frame.into());
        Appetite::More
    }

    fn read_finished(&mut self, _: ReadToken, _: Result<(), ReadFailed>) {
        unreachable!("nothing is read");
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

/// Sends what `forge` makes of our token between two sound frames. Returns what was heard, and the packets dropped.
fn deliver<W: Wiring>(kind: Kind, open: Open<W>, forge: impl Fn(u64) -> Vec<u8>) -> (Heard, u64) {
    let settings = Settings::default();
    let mut end = open(Adapter::open(kind, &ports(&settings).unwrap()[0], NAME, &settings).unwrap()).unwrap();
    let (mut heard, packet) = (Heard::default(), forge(end.local().token.get()));
    end.connect(PEER, NAME, &end.address()).unwrap();
    until(&mut end, &mut heard, |end, _| end.send_with(PEER, 6, copy_of(b"before")).is_ok());
    until(&mut end, &mut heard, |_, heard| !heard.frames.is_empty());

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
        let (Heard { frames, failures }, _) = deliver(kind, open, forge);
        assert_eq!(frames, [b"before"], "{kind:?}: {:?}", forge(0));
        assert!(matches!(&failures[..], [cause] if cause.ends_with("it sent a malformed packet")), "{failures:?}");
    };
    let is_dropped = |forge: &dyn Fn(u64) -> Vec<u8>| {
        let (Heard { frames, failures }, dropped) = deliver(kind, open, forge);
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
