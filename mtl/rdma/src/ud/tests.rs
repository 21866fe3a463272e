//! The UD protocol on a simulated wire, in ticks.

use super::channel::Peer;
use super::packet::{FIRST_SEQUENCE, HEADER_LEN, Header, pair_key};
use super::protocol::{Protocol, frame_limit};
use super::receiving::{Consumer, MOST_KEPT_BYTES};
use super::wire::{SHORT, Wire};
use crate::address::Address;
use crate::address::tests::{example, seeded};
use crate::ah_cache::Destination;
use crate::timeout::{CHECKS_PER_KEEPALIVE, PeerTimeout, TICK, WARNING_TICKS};
use crate::{Error, Service};
use fastrand::Rng;
use proptest::prelude::*;
use rustmx_transport::{PeerId, PeerName, Polling, ReadFailed, ReadToken, SendError, Sink};
use zerocopy::IntoBytes;

mod silence;

/// Ticks until a silent peer is given up.
const TIMEOUT: u16 = 2 * WARNING_TICKS as u16;

struct Paper {
    buffers: Vec<Vec<u8>>,
    free: Vec<u16>,
    outbox: Vec<(usize, Vec<u8>)>,
}

impl Wire for Paper {
    type Av = usize;
    const BUFFERS: u16 = 256;

    fn locate(&mut self, to: &Address) -> Result<Destination, Error> {
        let mut destination = Destination::default();
        destination.qpn = to.qpn.get();
        Ok(destination)
    }

    fn av(&self, to: Destination, _: u64) -> usize {
        to.qpn as usize
    }

    fn cause(&self, what: &str) -> String {
        what.into()
    }

    fn is_down(&self) -> bool {
        false
    }

    fn has_room(&self) -> bool {
        self.outbox.len() < 100
    }

    fn spare_buffers(&self) -> usize {
        self.free.len()
    }

    fn take_buffer(&mut self) -> u16 {
        self.free.pop().unwrap()
    }

    fn buffer(&mut self, buffer: u16, len: usize) -> &mut [u8] {
        &mut self.buffers[usize::from(buffer)][..len]
    }

    fn sent_packet(&self, buffer: u16, len: usize) -> &[u8] {
        &self.buffers[usize::from(buffer)][..len]
    }

    fn free_unacknowledged(&mut self, buffer: u16) {
        self.free_buffer(buffer, true);
    }

    fn free_buffer(&mut self, buffer: u16, _: bool) {
        assert!(!self.free.contains(&buffer));
        self.free.push(buffer);
    }

    fn send(&mut self, to: &usize, buffer: u16, len: usize, _: bool) {
        if self.has_room() {
            self.outbox.push((*to, self.buffers[usize::from(buffer)][..len].to_vec()));
        }
    }

    fn takes_short(&self, _: &usize) -> bool {
        self.has_room()
    }

    fn send_short(&mut self, to: &usize, fill: impl crate::driver::Fill) -> (u16, usize) {
        let buffer = self.take_buffer();
        let len = fill(self.buffer(buffer, SHORT));
        self.send(to, buffer, len, false);
        (buffer, len)
    }

    fn send_bare(&mut self, to: &usize, packet: &[u8], _: bool) {
        assert!(self.has_room());
        self.outbox.push((*to, packet.to_vec()));
    }
}

#[derive(Default)]
struct Engine {
    frames: Vec<Vec<Vec<u8>>>,
    failures: Vec<(PeerId, String)>,
    silences: Vec<PeerId>,
}

impl Sink for Engine {
    fn identify(&mut self, name: PeerName) -> PeerId {
        PeerId(name.0 as u32)
    }

    fn frame(&mut self, from: PeerId, frame: &[u8]) -> Polling {
        self.frames[from.index()].push(frame.to_vec());
        Polling::Continue
    }

    fn read_finished(&mut self, _: ReadToken, _: Result<(), ReadFailed>) {
        unreachable!("UD has no reads");
    }

    fn peer_failed(&mut self, peer: PeerId, cause: String) {
        self.failures.push((peer, cause));
    }

    fn peer_silent(&mut self, peer: PeerId, _: String) {
        self.silences.push(peer);
    }
}

struct Rank {
    protocol: Protocol<Paper>,
    engine: Engine,
    sent: Vec<Vec<Vec<u8>>>,
    computing: bool,
    dead: bool,
}

struct World {
    ranks: Vec<Rank>,
    in_transit: Vec<(usize, Vec<u8>)>,
    /// Percent of packets lost. Half as many are repeated, and half as many delayed.
    loss: u8,
    random: Rng,
}

impl World {
    fn new(seed: u64, loss: u8, mtu: u8) -> Self {
        Self::of(3, seed, loss, mtu)
    }

    fn of(size: usize, seed: u64, loss: u8, mtu: u8) -> Self {
        let rank = |name| {
            let address = Address { mtu, ..example(Service::Ud, name) };
            let buffers = vec![vec![0; address.mtu_bytes()]; Paper::BUFFERS.into()];
            let wire = Paper { buffers, free: (0..Paper::BUFFERS).collect(), outbox: vec![] };
            let protocol = Protocol::new(wire, address, PeerTimeout(Some(TICK * TIMEOUT.into())));
            let engine = Engine { frames: vec![vec![]; size], ..Engine::default() };
            Rank { protocol, engine, sent: vec![vec![]; size], computing: false, dead: false }
        };
        Self { ranks: (0..size as _).map(rank).collect(), in_transit: Vec::new(), loss, random: Rng::with_seed(seed) }
    }

    /// Sends a frame of random bytes, as long as it may be unless `random_len`.
    fn send(&mut self, from: usize, to: usize, random_len: bool) -> Result<(), SendError> {
        let address = self.ranks[to].protocol.local;
        let rank = &mut self.ranks[from];
        rank.protocol.connect(PeerId(to as u32), &address).unwrap();
        let limit = frame_limit(address.mtu_bytes() as u16);
        let limit = if random_len && self.random.bool() { SHORT - HEADER_LEN } else { limit };
        let len = if random_len { self.random.usize(1..=limit) } else { limit };
        rank.protocol.send_with(PeerId(to as u32), self.random.usize(len..=limit), |space| {
            self.random.fill(&mut space[..len]);
            rank.sent[to].push(space[..len].to_vec());
            len
        })
    }

    /// Moves each packet one hop.
    fn hop(&mut self) {
        self.ranks.iter_mut().for_each(|rank| self.in_transit.append(&mut rank.protocol.wire.outbox));
        for (to, packet) in std::mem::take(&mut self.in_transit) {
            let rank = &mut self.ranks[to];
            if self.random.u8(..100) < self.loss || rank.dead {
                continue;
            }
            let fate = self.random.u8(..100);
            if fate < self.loss {
                self.in_transit.insert(self.random.usize(..=self.in_transit.len()), (to, packet.clone()));
            }
            if fate < self.loss / 2 {
                continue;
            }
            if rank.computing || rank.protocol.has_events() {
                rank.protocol.receive(&packet, &mut Consumer::default());
            } else if let Some((peer, frame)) = rank.protocol.receive_plain(&packet) {
                rank.engine.frame(peer, frame);
            } else {
                rank.protocol.receive(&packet, &mut Consumer { sink: Some(&mut rank.engine), stop: false });
            }
        }
        for rank in self.ranks.iter_mut().filter(|rank| !rank.computing) {
            rank.protocol.tell(&mut rank.engine, 64);
        }
    }

    fn run(&mut self, ticks: u16) {
        for _ in 0..ticks {
            (0..4).for_each(|_| self.hop());
            self.ranks.iter_mut().filter(|rank| !rank.dead).for_each(|rank| rank.protocol.tick());
        }
    }

    fn assert_all_delivered(&self) {
        for (to, receiver) in self.ranks.iter().enumerate() {
            for (from, sender) in self.ranks.iter().enumerate() {
                assert!(receiver.engine.frames[from] == sender.sent[to], "frames from {from} to {to} differ");
            }
            let protocol = &receiver.protocol;
            assert_eq!(receiver.engine.failures, []);
            assert_eq!((protocol.wire.free.len(), protocol.kept_bytes, protocol.early_bytes), (256, 0, 0));
            assert!(protocol.active.is_empty() && protocol.channels.iter().all(|channel| channel.stash.is_none()));
        }
    }
}

#[test]
fn every_byte_arrives_in_order_under_loss_duplication_and_reordering() {
    for seed in 0..100 {
        // The smallest MTU makes fragments.
        let mut world = World::new(seed, 20, 1 + seed as u8 % 3);
        for round in 0.. {
            assert!(round < 20_000, "seed {seed} makes no progress");
            let unfinished = |&pair: &usize| world.ranks[pair / 3].sent[pair % 3].len() < 600;
            let pairs: Vec<_> = (0..9).filter(unfinished).collect();
            let Some(&pair) = world.random.choice(&pairs) else { break };
            for _ in 0..world.random.u8(1..40) {
                assert_ne!(world.send(pair / 3, pair % 3, true), Err(SendError::PeerFailed));
            }
            world.ranks[pair % 3].computing = world.random.u8(..4) == 0;
            // Now and then, some peers have time to rest while others mend their losses.
            match world.random.u8(..100) {
                0 => world.run(300),
                1..50 => world.run(1),
                _ => world.hop(),
            }
        }
        // From here on, only timers mend what is lost.
        world.ranks.iter_mut().for_each(|rank| rank.computing = false);
        world.run(TIMEOUT);
        world.assert_all_delivered();
        let protocol = &mut world.ranks[0].protocol;
        let has_wrapped = |(_, peer): (_, &mut Peer)| matches!(peer, Peer::Resting(rest) if rest.next < FIRST_SEQUENCE);
        assert!(
            protocol.retransmissions > 0 && protocol.channels.is_empty() && protocol.peers.iter_mut().all(has_wrapped)
        );
    }
}

#[test]
fn a_sound_wire_needs_no_retransmission_and_a_ping_pong_no_extra_packet() {
    let mut world = World::new(1, 0, 3);
    for round in 0..1000 {
        world.send(round % 2, 1 - round % 2, true).unwrap();
        assert!(world.ranks[round % 2].protocol.wire.outbox.len() == 1 || round < 2);
        world.hop();
    }
    let mut most = 0;
    for _ in 0..100 {
        most = most.max(std::iter::from_fn(|| world.send(2, 0, true).ok()).count());
        (0..2).for_each(|_| world.hop());
    }
    world.run(5);
    world.assert_all_delivered();
    assert_eq!(most, 100, "the window opens as far as the wire allows");
    assert!(world.ranks.iter().all(|rank| rank.protocol.retransmissions == 0));
}

#[test]
fn a_peer_that_is_only_slow_does_not_shrink_the_window() {
    let mut world = World::new(7, 0, 3);
    for _ in 0..10 {
        while world.send(0, 1, true).is_ok() {}
        (0..20).for_each(|_| world.ranks[0].protocol.tick());
        world.run(2);
    }
    world.assert_all_delivered();
    assert_eq!(world.ranks[0].protocol.channels[0].state.window.size, 120);
}

#[test]
fn a_rank_that_computes_keeps_a_bounded_backlog_and_is_never_declared_dead() {
    let mut world = World::new(2, 5, 5);
    world.ranks[1].computing = true;
    for _ in 0..3 * TIMEOUT {
        while world.send(0, 1, false).is_ok() {}
        world.run(1);
    }
    assert_eq!(world.send(0, 1, false), Err(SendError::Full));
    assert!((MOST_KEPT_BYTES..MOST_KEPT_BYTES + (1 << 20)).contains(&world.ranks[1].protocol.kept_bytes));
    world.send(0, 2, false).unwrap();
    world.ranks[1].computing = false;
    world.run(200);
    world.assert_all_delivered();
}

#[test]
fn a_dead_peer_fails_on_time_and_alone() {
    let mut world = World::new(3, 0, 3);
    world.ranks[1].dead = true;
    while world.send(0, 1, true).is_ok() {}
    world.run(TIMEOUT - 1);
    assert_eq!(world.ranks[0].engine.failures, []);
    world.send(0, 2, true).unwrap();
    world.run(2);
    let failures = std::mem::take(&mut world.ranks[0].engine.failures);
    assert!(matches!(&failures[..], [(PeerId(1), cause)] if cause.contains("40 s")), "{failures:?}");
    assert_eq!(world.send(0, 1, true), Err(SendError::PeerFailed));
    world.ranks[0].sent[1].clear();
    world.assert_all_delivered();
}

#[test]
fn keepalives_are_rare_and_fail_only_the_dead() {
    let mut world = World::new(8, 0, 3);
    world.send(0, 2, true).unwrap();
    let stranger = world.ranks[1].protocol.local;
    world.ranks[0].protocol.connect(PeerId(1), &stranger).unwrap();
    world.run(TIMEOUT);
    (world.ranks[1].computing, world.ranks[2].dead) = (true, true);
    let (mut keepalives, mut failed_after) = (0, None);
    for second in 1..=600 {
        world.ranks[0].protocol.check(PeerId(1));
        keepalives += world.ranks[0].protocol.wire.outbox.iter().filter(|(to, _)| *to == 1).count();
        world.ranks[0].protocol.check(PeerId(2));
        world.run(100);
        failed_after = failed_after.or(world.ranks[0].engine.failures.first().map(|&(peer, _)| (peer, second)));
    }
    assert_eq!((keepalives, failed_after), (600 / usize::from(CHECKS_PER_KEEPALIVE), Some((PeerId(2), 45))));
    assert_eq!((world.ranks[0].engine.failures.len(), world.ranks[1].protocol.kept_bytes), (1, 0));

    // A stranger that has sent only keepalives comes to rest like any other peer.
    world.ranks[1].computing = false;
    world.run(600);
    assert!(world.ranks[..2].iter().all(|rank| rank.protocol.channels.is_empty()));
}

#[test]
fn a_wire_that_stops_fails_resting_peers_once() {
    let mut world = World::new(9, 0, 3);
    world.send(0, 1, true).unwrap();
    for _ in 0..2 {
        world.run(300);
        assert!(world.ranks[0].protocol.channels.is_empty());
        world.ranks[0].protocol.fail_all("stopped");
    }
    world.hop();
    assert_eq!(world.ranks[0].engine.failures, [(PeerId(1), "stopped".into())]);
    assert_eq!(world.send(0, 1, true), Err(SendError::PeerFailed));
}

#[test]
fn packets_for_an_earlier_owner_of_the_queue_pair_are_dropped() {
    let mut world = World::new(4, 0, 3);
    world.send(0, 1, true).unwrap();
    world.ranks[1].protocol.local.token += 1;
    world.hop();
    assert_eq!((world.ranks[1].protocol.dropped_packets, world.ranks[1].protocol.channels.len()), (2, 0));
}

#[test]
fn a_malformed_packet_fails_only_its_sender() {
    let mut world = World::new(5, 0, 3);
    (1..3).for_each(|from| world.send(from, 0, true).unwrap());
    world.ranks[1].protocol.wire.outbox[1].1[HEADER_LEN - 1] = 0x80;
    world.hop();
    let engine = &world.ranks[0].engine;
    assert_eq!(engine.failures, [(PeerId(1), "it sent a malformed packet".into())]);
    assert_eq!((engine.frames[1].len(), engine.frames[2].len()), (0, 1));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, ..seeded() })]

    #[test]
    fn no_packet_from_one_peer_harms_another(
        packets in prop::collection::vec(
            (0..140_u32, 0..12_u32, 0..64_u32, prop_oneof![Just(16), 0..300_usize], any::<u8>(), any::<bool>()),
            1..30,
        ),
    ) {
        let mut world = World::new(6, 0, 1);
        world.ranks[1].dead = true;
        (0..8).for_each(|round| world.send(0, 1 + round % 2, true).unwrap());
        let key = pair_key(world.ranks[1].protocol.local.token.get(), world.ranks[0].protocol.local.token.get()).into();
        for (sequence, ack, flags, len, byte, with_header) in packets {
            let (sequence, ack) = ((FIRST_SEQUENCE + sequence % (ack * 12 + 1)).into(), (FIRST_SEQUENCE + ack).into());
            let header = Header { key, sequence, ack, flags: (flags >> (byte % 5)).into() };
            let header = if with_header { header.as_bytes() } else { &[] };
            world.in_transit.push((0, [header, &vec![byte; len]].concat()));
            world.run(1);
        }
        prop_assert!(world.ranks[2].engine.frames[0] == world.ranks[0].sent[2]);
        prop_assert!(world.ranks[0].engine.failures.iter().all(|(peer, _)| *peer == PeerId(1)));
    }
}
