//! DC: one target that every peer sends to, and a pool of initiators that peers take turns with.
//!
//! Order holds only within one initiator, so a peer keeps its own until all that it posted has completed. An
//! error fails a whole initiator, and so only the traffic of the one peer that has it.

use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::mlx5::Mlx5;
use crate::driver::{INLINE_ADDRESSED, Ringer, SendQueue, Signal};
use crate::reliable::packet::{Header, PacketKind};
use crate::reliable::{KEPT_PEERS, Link, NO_LANE, NOBODY, Path, Queue, Receiving, Reliable, Station, Wiring};
use crate::routes::{Destination, Routes};
use crate::{During, Error};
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
const GRACE: u8 = 4;
/// 512 KiB: room for every place of every initiator.
const COMPLETIONS: u32 = 4096;

#[derive(Clone, Copy, Default)]
struct Turn {
    posts: u64,
    grace: u8,
    path: Path<Dc>,
}

pub struct Dc {
    target: Option<Arc<QueuePair>>,
    numbers: [u32; INITIATORS],
    turns: [Turn; INITIATORS],
    routes: Routes<Mlx5>,
    waiting: VecDeque<PeerId>,
    /// Where the search for an idle initiator starts, so that the one taken is the one given longest ago.
    next: usize,
    waits: u64,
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
        let mut numbers = [0; INITIATORS];
        for number in &mut numbers {
            let spec = QueuePairSpec { shared: None, sends: spec.sends / 2, ..spec };
            let pair = QueuePair::dc_initiator(spec).during("create a DC initiator")?;
            station.adapter.start_initiator(&pair).during("start a DC initiator")?;
            *number = pair.number();
            station.add_lane(Queue::<Self>::new(pair, Ringer::Foreground)?, NOBODY, false);
        }
        let (turns, waiting) = Default::default();
        let dc = Self { target: Some(target), numbers, turns, routes: Routes::new(), waiting, next: 0, waits: 0 };
        Ok(Reliable::new(dc, station, inbox))
    }

    fn is_free(&self, station: &Station<Self>, lane: usize) -> bool {
        let kept = self.turns[lane].posts == 0 && self.turns[lane].grace > 0;
        station.lanes[lane].is_idle() && !station.lanes[lane].broken && !kept
    }

    /// Gives free initiators to the peers that have waited longest.
    fn serve_waiting(&mut self, station: &mut Station<Self>) {
        while let Some(&peer) = self.waiting.front() {
            let mut lanes = (self.next..self.next + INITIATORS).map(|lane| lane % INITIATORS);
            let Some(lane) = lanes.find(|&lane| self.is_free(station, lane)) else {
                return (0..INITIATORS).for_each(|lane| station.confirm(self, lane));
            };
            self.waiting.pop_front();
            self.next = lane + 1;
            let before = std::mem::replace(&mut station.lanes[lane].owner, peer);
            if let Some(link) = station.links.get_mut(before).filter(|link| link.lane == lane as u32) {
                link.lane = NO_LANE;
            }
            let Some(link) = station.links.get_mut(peer) else { continue };
            self.turns[lane] = Turn { posts: 0, grace: GRACE, path: self.routes.path(link.target, link.token) };
            (link.lane, link.waiting) = (lane as u32, false);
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

    #[inline(always)]
    fn path(&self, lane: usize) -> Option<&Path<Self>> {
        Some(&self.turns[lane % INITIATORS].path)
    }

    /// Only a completion shows that an initiator is free. But a peer that outlasts its quota has no rival, and
    /// one that comes can ask for the completion then.
    #[inline(always)]
    fn signal(&self, lane: usize) -> Signal {
        if self.turns[lane % INITIATORS].posts > QUOTA { Signal::Seldom } else { Signal::Always }
    }

    #[inline(always)]
    fn admit(&mut self, lane: u32) -> bool {
        let turn = &mut self.turns[lane as usize % INITIATORS];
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
            self.waits += u64::from(!self.waiting.is_empty());
        }
    }

    #[inline]
    fn lane_of(&self, _: &Station<Self>, queue: u32) -> Option<u32> {
        self.numbers.iter().position(|&number| number == queue).map(|lane| lane as u32)
    }

    #[inline]
    fn lane_drained(&mut self, station: &mut Station<Self>, lane: u32) {
        if station.lanes[lane as usize].broken {
            self.repair(station, lane as usize);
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

    fn tend(&mut self, station: &mut Station<Self>, _: &mut dyn Sink) {
        if !self.waiting.is_empty() {
            self.turns.iter_mut().for_each(|turn| turn.grace = turn.grace.saturating_sub(1));
            self.serve_waiting(station);
        }
    }

    fn abandon(&mut self, _: &mut Station<Self>, peer: PeerId) {
        self.waiting.retain(|&waiter| waiter != peer);
    }

    /// The kernel drains a target before it destroys it.
    fn close(&mut self, _: &mut Station<Self>) {
        self.target = None;
    }

    fn counters(&self, _: &Station<Self>, report: &mut dyn FnMut(&'static str, u64)) {
        report("initiator_waits", self.waits);
    }
}

const _: () = assert!(size_of::<Option<Link<Destination>>>() <= 40, "an idle peer has a budget");
