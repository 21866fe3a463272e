//! Initiators that stand in for those which slow peers hold.
//!
//! A peer that is out of receive buffers, or dead, keeps its initiator waiting. That cannot be taken back, since
//! stopping it would leave unknown which frames had arrived. So the pool grows, by at most one initiator for each
//! peer, and shrinks when it moves again. Extra initiators bring their own CQs, so no number of them can overrun one.

use super::{Dc, INITIATORS, add_initiator};
use crate::driver::mlx5::SendInbox;
use crate::driver::{Fault, Handler, Inbox, Position, REFILL_BATCH, SendQueue};
use crate::reliable::{NO_LANE, NOBODY, Station};
use crate::{During, Error};
use hashbrown::HashMap;
use rustmx_verbs_sys::CompletionQueue;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Between looks at which initiators have moved: thousands of round trips, and several times what a new one takes.
const LOOK_PERIOD: Duration = Duration::from_millis(5);
/// Looks without a completion after which an initiator is stuck.
const STUCK_LOOKS: u8 = 2;
/// The same if its oldest request is a read, which needs no receive buffer but may be long.
const STUCK_READ_LOOKS: u8 = 100;
/// How long extra initiators outlast the need for them, and how long a failure to make one is remembered.
const LINGER: Duration = Duration::from_secs(1);
/// One short of a power of two, which leaves room for the completions that have yet to be acknowledged.
const INITIATORS_PER_QUEUE: usize = 15;

pub struct Extras {
    queues: Vec<(Arc<CompletionQueue>, SendInbox)>,
    /// By queue pair number.
    pub lanes: HashMap<u32, u32>,
    /// Lanes that have drained, oldest first. Their owners may have posted again since.
    drained: VecDeque<u32>,
    next_look: Instant,
    /// When most of the first initiators were last seen stuck, unless that is over [`LINGER`] ago.
    needed_at: Option<Instant>,
    warned: bool,
    pub made: u64,
}

impl Extras {
    pub fn new() -> Self {
        let (queues, lanes, drained) = Default::default();
        Self { queues, lanes, drained, next_look: Instant::now(), needed_at: None, warned: false, made: 0 }
    }
}

impl Dc {
    /// Takes the extra initiators' completions, and returns how many. Now and then it adds or removes some.
    pub(super) fn tend_extras(&mut self, station: &mut Station<Self>) -> usize {
        let mut queues = std::mem::take(&mut self.extras.queues);
        let mut sends = Sends { dc: self, station };
        // These queues get nothing but what we post, so they run dry.
        let taken = queues.iter_mut().map(|(_, inbox)| (0..).take_while(|_| inbox.take(&mut sends)).count()).sum();
        self.extras.queues = queues;
        let now = Instant::now();
        if now >= self.extras.next_look {
            self.extras.next_look = now + LOOK_PERIOD;
            self.resize(station, now);
        }
        taken
    }

    /// An extra initiator that can be given to another peer.
    pub(super) fn free_extra(&mut self, station: &mut Station<Self>) -> Option<usize> {
        while let Some(lane) = self.extras.drained.pop_front().map(|lane| lane as usize) {
            station.lanes[lane].turn.listed = false;
            if self.is_free(station, lane) {
                return Some(lane);
            }
        }
        None
    }

    /// The extra initiator is idle. It is offered to the peers that wait, or withdrawn if it is no longer needed.
    pub(super) fn extra_drained(&mut self, station: &mut Station<Self>, lane: usize) {
        if self.extras.needed_at.is_none() {
            Self::hand_over(station, lane, NOBODY);
        } else if !std::mem::replace(&mut station.lanes[lane].turn.listed, true) {
            self.extras.drained.push_back(lane as u32);
        }
    }

    fn resize(&mut self, station: &mut Station<Self>, now: Instant) {
        let first_moving = (0..INITIATORS).filter(|&lane| moves(station, lane)).count();
        let moving = first_moving + (INITIATORS..station.lanes.len()).filter(|&lane| moves(station, lane)).count();
        if first_moving < INITIATORS / 2 {
            self.extras.needed_at = Some(now);
        } else if self.extras.needed_at.take_if(|at| now - *at > LINGER).is_some() {
            while self.free_extra(station).is_some() {}
        }
        for lane in INITIATORS..station.lanes.len() {
            if station.lanes[lane].is_idle() {
                self.extra_drained(station, lane);
            }
        }
        if self.extras.needed_at.is_none() {
            self.shrink(station);
        } else if moving < INITIATORS / 2 {
            // Doubling gets past any number of slow peers in a few looks.
            let more = if moving == 0 { station.lanes.len() } else { INITIATORS - moving };
            if let Err(error) = (0..more.min(self.waiting.len())).try_for_each(|_| self.grow(station)) {
                self.extras.next_look = now + LINGER;
                if !std::mem::replace(&mut self.extras.warned, true) {
                    let cause = station.adapter.cause(&error.to_string());
                    tracing::warn!("{cause}. Until then, slow peers delay the messages to others");
                }
            }
        }
    }

    fn grow(&mut self, station: &mut Station<Self>) -> Result<(), Error> {
        let (lane, queues) = (station.lanes.len(), &mut self.extras.queues);
        let places = station.lanes[0].queue.cursors().most_places();
        let queue = (lane - INITIATORS) / INITIATORS_PER_QUEUE;
        if queue == queues.len() {
            let entries = (INITIATORS_PER_QUEUE * usize::from(places) + REFILL_BATCH) as u32;
            let completions =
                CompletionQueue::new(&station.adapter.context, entries).during("create a completion queue")?;
            let inbox = SendInbox::for_sends(&completions)?;
            queues.push((completions, inbox));
        }
        let number = add_initiator(station, &queues[queue].0, self.depth)?;
        station.add_places(places.into());
        self.extras.lanes.insert(number, lane as u32);
        self.extras.made += 1;
        self.extra_drained(station, lane);
        Ok(())
    }

    /// Lanes keep their numbers, so only the last can go.
    fn shrink(&mut self, station: &mut Station<Self>) {
        while station.lanes.len() > INITIATORS
            && let Some(mut lane) = station.lanes.pop_if(|lane| lane.is_idle())
        {
            debug_assert!(station.links.get(lane.owner).is_none_or(|link| link.lane == NO_LANE));
            station.add_places(i32::from(lane.queue.unbook()) - i32::from(lane.queue.cursors().most_places()));
            self.extras.lanes.remove(&lane.queue.pair().number());
        }
        self.extras.queues.truncate((station.lanes.len() - INITIATORS).div_ceil(INITIATORS_PER_QUEUE));
        if station.lanes.len() == INITIATORS {
            station.lanes.shrink_to_fit();
            self.extras.lanes.shrink_to_fit();
            self.extras.drained.shrink_to_fit();
        }
    }
}

/// Looks at one initiator, and says whether it is idle or has lately completed a request.
fn moves(station: &mut Station<Dc>, index: usize) -> bool {
    station.confirm(index);
    let lane = &mut station.lanes[index];
    let tail = lane.queue.cursors().tail;
    let moved = std::mem::replace(&mut lane.turn.seen_tail, tail) != tail || lane.is_idle();
    lane.turn.still_looks = if moved { 0 } else { lane.turn.still_looks.saturating_add(1) };
    lane.turn.still_looks < if lane.is_reading() { STUCK_READ_LOOKS } else { STUCK_LOOKS }
}

struct Sends<'a> {
    dc: &'a mut Dc,
    station: &'a mut Station<Dc>,
}

/// An initiator receives nothing.
impl Handler for Sends<'_> {
    fn received(&mut self, _: u32, _: &[u8]) {}

    fn receive_failed(&mut self, _: u32, _: Fault) {}

    fn sent(&mut self, queue: u32, position: Position, result: Result<(), Fault>) {
        self.station.request_completed(self.dc, queue, position, result);
    }
}
