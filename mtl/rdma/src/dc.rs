//! DC: one target that every peer sends to, and a pool of initiators that peers take turns with.
//!
//! Order holds only within one initiator, so a peer keeps its own until all that it posted has completed. An
//! error fails a whole initiator, and so only the traffic of the one peer that has it.

mod extras;

use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::mlx5::Mlx5;
use crate::driver::{INLINE_ADDRESSED, Position, Ringer, Segment, SendQueue, Signal};
use crate::reliable::packet::{Header, PacketKind};
use crate::reliable::{KEPT_PEERS, Link, NO_LANE, NOBODY, Path, Queue, Receiving, Reliable, Station, Wiring};
use crate::routes::{Destination, Routes};
use crate::{During, Error};
use extras::Extras;
use rustmx_transport::{PeerId, Sink};
use rustmx_verbs_sys::abi::IBV_QPS_RESET;
use rustmx_verbs_sys::{CompletionQueue, QueuePair, QueuePairSpec};
use std::collections::VecDeque;
use std::sync::Arc;

/// Enough for a stencil's neighbours to keep one each, and few enough to stay in the card's cache.
const INITIATORS: usize = 8;
/// Posts after which a peer gives up its initiator if others wait. They outlast the round trip that a change costs.
const QUOTA: u64 = 32;
/// Rounds of chores for which an initiator is kept for a peer that waited, and may no longer want it.
const GRACE: u64 = 16;
/// 512 KiB: room for every receive, and every place of the first initiators.
const COMPLETIONS: u32 = 4096;

#[derive(Default)]
pub struct Turn {
    posts: u64,
    /// The round until which it is kept for an owner that has not posted.
    kept_until: u64,
    path: Path<Dc>,
    /// At the last look, and how many looks it has not moved for.
    seen_tail: Position,
    still_looks: u8,
    /// It is among the extra initiators that have drained.
    listed: bool,
}

pub struct Dc {
    target: Option<Arc<QueuePair>>,
    numbers: [u32; INITIATORS],
    /// Requests that an initiator must hold.
    depth: u32,
    extras: Extras,
    routes: Routes<Mlx5>,
    /// Some may have failed since.
    waiting: VecDeque<PeerId>,
    /// Where the search for an idle initiator starts, so that the one taken is the one given longest ago.
    next: usize,
    /// Of chores, while peers wait or there are extra initiators.
    rounds: u64,
    waits: u64,
}

/// Returns its number.
fn add_initiator(station: &mut Station<Dc>, completions: &Arc<CompletionQueue>, sends: u32) -> Result<u32, Error> {
    let spec = QueuePairSpec { completions, shared: None, sends, receives: 0, inline: 0 };
    let pair = QueuePair::dc_initiator(spec).during("create a DC initiator")?;
    station.adapter.start_initiator(&pair).during("start a DC initiator")?;
    let number = pair.number();
    station.add_lane(Queue::<Dc>::new(pair, Ringer::Foreground)?, NOBODY, false);
    Ok(number)
}

impl Dc {
    pub fn open(mut adapter: Adapter) -> Result<Box<Reliable<Self>>, Error> {
        // A target puts a message in its completion only if that is wide.
        let (receiving, inbox) = Receiving::open::<Mlx5>(&adapter, COMPLETIONS, CompletionQueue::wide)?;
        let spec = receiving.spec();
        let target = QueuePair::dc_target(QueuePairSpec { sends: 0, ..spec }, adapter.address.token.get())
            .during("create a DC target")?;
        adapter.start_target(&target).during("start a DC target")?;
        adapter.address.queue = target.number().into();
        let mut station = Station::new(adapter, &receiving)?;
        let (mut numbers, depth) = ([0; INITIATORS], spec.sends / 2);
        for number in &mut numbers {
            *number = add_initiator(&mut station, spec.completions, depth)?;
        }
        let (target, extras, routes, waiting) = (Some(target), Extras::new(), Routes::new(), VecDeque::new());
        let dc = Self { target, numbers, depth, extras, routes, waiting, next: 0, rounds: 0, waits: 0 };
        Ok(Reliable::new(dc, station, inbox))
    }

    fn is_free(&self, station: &Station<Self>, lane: usize) -> bool {
        let lane = &station.lanes[lane];
        let kept = lane.turn.posts == 0 && lane.turn.kept_until > self.rounds;
        lane.is_idle() && !lane.broken && !kept
    }

    /// Takes an idle initiator from its owner.
    fn hand_over(station: &mut Station<Self>, lane: usize, to: PeerId) {
        let before = std::mem::replace(&mut station.lanes[lane].owner, to);
        if let Some(link) = station.links.get_mut(before).filter(|link| link.lane == lane as u32) {
            link.lane = NO_LANE;
        }
    }

    /// Gives free initiators to the peers that have waited longest.
    fn serve_waiting(&mut self, station: &mut Station<Self>) {
        while let Some(&peer) = self.waiting.front() {
            let Some(link) = station.links.get(peer).filter(|link| !link.failed) else {
                self.waiting.pop_front();
                continue;
            };
            let path = self.routes.path(link.target, link.token);
            let mut lanes = (self.next..self.next + INITIATORS).map(|lane| lane % INITIATORS);
            let first = lanes.find(|&lane| self.is_free(station, lane));
            let Some(lane) = first.or_else(|| self.free_extra(station)) else {
                return (0..INITIATORS).for_each(|lane| station.confirm(lane));
            };
            self.waiting.pop_front();
            self.next = lane + 1;
            Self::hand_over(station, lane, peer);
            station.lanes[lane].turn = Turn { kept_until: self.rounds + GRACE, path, ..Turn::default() };
            if let Some(link) = station.links.get_mut(peer) {
                (link.lane, link.waiting) = (lane as u32, false);
            }
            station.lane_given(peer);
        }
        self.waiting.shrink_to(KEPT_PEERS);
    }

    /// Every request has completed, so the completion queue holds nothing of this initiator's.
    #[cold]
    fn repair(&mut self, station: &mut Station<Self>, lane: usize) {
        let pair = station.lanes[lane].queue.pair();
        match pair.move_to(IBV_QPS_RESET, 0, Default::default()).and_then(|()| station.adapter.start_initiator(pair)) {
            Ok(()) => station.restart(lane),
            Err(error) => station.fail_all(self, &Error::from_verb("restart a DC initiator", &error)),
        }
    }
}

impl Wiring for Dc {
    type Driver = Mlx5;
    type Target = Destination;
    type Turn = Turn;

    const INLINE: usize = INLINE_ADDRESSED;
    const NAMES_SENDER: bool = true;
    const SHARES_LANES: bool = true;

    fn target(&mut self, adapter: &Adapter, address: &Address) -> Result<Destination, Error> {
        self.routes.locate(adapter, address)
    }

    #[inline]
    fn sender(link: &Link<Destination>) -> u64 {
        link.token
    }

    /// Every DC target is an mlx5 card, which ignores the key of an empty read.
    fn probe_target(_: &Destination) -> Segment {
        Segment::default()
    }

    #[inline(always)]
    fn path(turn: &Turn) -> Option<&Path<Self>> {
        Some(&turn.path)
    }

    /// Only a completion shows that an initiator is free. But a peer that outlasts its quota has no rival, and
    /// one that comes can ask for the completion then.
    #[inline(always)]
    fn signal(turn: &Turn) -> Signal {
        if turn.posts > QUOTA { Signal::Seldom } else { Signal::Always }
    }

    #[inline(always)]
    fn admit(&self, turn: &mut Turn) -> bool {
        if !self.waiting.is_empty() && turn.posts >= QUOTA {
            return false;
        }
        turn.posts += 1;
        true
    }

    /// A peer that has used its quota joins the queue only once its initiator has drained and been given away.
    fn find_lane(&mut self, station: &mut Station<Self>, peer: PeerId) {
        if let Some(link) = station.links.get_mut(peer).filter(|link| link.lane == NO_LANE && !link.waiting) {
            link.waiting = true;
            self.waiting.push_back(peer);
            self.serve_waiting(station);
            if !self.waiting.is_empty() {
                self.waits += 1;
                station.hurry();
            }
        }
    }

    #[inline]
    fn lane_of(&self, _: &Station<Self>, queue: u32) -> Option<u32> {
        let first = self.numbers.iter().position(|&number| number == queue).map(|lane| lane as u32);
        first.or_else(|| self.extras.lanes.get(&queue).copied())
    }

    #[inline]
    fn lane_drained(&mut self, station: &mut Station<Self>, lane: u32) {
        if station.lanes[lane as usize].broken {
            self.repair(station, lane as usize);
        }
        if lane as usize >= INITIATORS {
            self.extra_drained(station, lane as usize);
        }
        if !self.waiting.is_empty() {
            self.serve_waiting(station);
        }
    }

    fn meet(&mut self, station: &mut Station<Self>, packet: &[u8], sink: &mut dyn Sink) {
        let Some((header, body)) = Header::parse::<Self>(0, packet) else { return };
        let Ok(address) = Address::parse(body) else { return };
        if header.kind() != Some(PacketKind::Hello) || header.sender != address.token.get() {
            return;
        }
        let peer = sink.identify(address.name());
        match station.adapter.address.reaches(&address).and_then(|()| station.link(self, peer, &address).map(drop)) {
            Ok(()) => station.add_sender(peer),
            Err(error) => station.fail(self, peer, &error),
        }
    }

    fn tend(&mut self, station: &mut Station<Self>, _: &mut dyn Sink) -> usize {
        if self.waiting.is_empty() && station.lanes.len() == INITIATORS {
            return 0;
        }
        self.rounds += 1;
        let events = self.tend_extras(station);
        self.serve_waiting(station);
        station.hurry();
        events
    }

    /// Its requests fail by themselves, and it leaves the queue when its turn comes.
    fn abandon(&mut self, _: &mut Station<Self>, _: PeerId) {}

    /// The kernel drains a target before it destroys it.
    fn close(&mut self, _: &mut Station<Self>) {
        self.target = None;
    }

    fn counters(&self, _: &Station<Self>, report: &mut dyn FnMut(&'static str, u64)) {
        report("initiator_waits", self.waits);
        report("extra_initiators", self.extras.made);
    }
}

const _: () = assert!(size_of::<Option<Link<Destination>>>() <= 40, "an idle peer has a budget");
