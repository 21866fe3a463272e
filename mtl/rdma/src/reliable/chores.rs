//! The work that a poll does only now and then, or when something has asked for it.

use super::packet::PacketKind;
use super::station::WINDOW;
use super::{KEPT_PEERS, Station, Wiring};
use crate::driver::{Fault, SendQueue};
use rustmx_transport::{PeerId, SendError, Sink};
use rustmx_verbs_sys::Event;

/// Rounds between looks at the device's events, each a system call: about a million polls.
pub const EVENT_PERIOD: u32 = 8192;
/// Waiting peers that one round tries again, so that its cost does not grow with their number.
pub const RETRY_BATCH: usize = 16;

impl<W: Wiring> Station<W> {
    /// Returns how much it told `sink`.
    #[inline(never)]
    pub(super) fn do_chores(&mut self, wiring: &mut W, sink: &mut dyn Sink) -> usize {
        let tended = wiring.tend(self, sink);
        // A shared lane is not kept for long, so these cannot wait for their turn among the rest.
        while let Some(peer) = self.served.pop() {
            self.return_credits_to(wiring, peer);
            self.post_waiting_reads(wiring, peer);
        }
        if !self.creditors.is_empty() {
            self.return_credits(wiring);
        }
        if !self.probes.is_empty() {
            self.send_probes(wiring);
        }
        self.rounds = self.rounds.wrapping_add(1);
        self.event_countdown -= 1;
        if self.event_countdown == 0 {
            self.event_countdown = EVENT_PERIOD;
            self.take_events(wiring, 0);
        }
        self.reclaim_places();
        self.cache.forget_released();
        let events = tended + self.advance_reads(wiring, sink) + self.unreported.len();
        for (peer, cause) in self.unreported.drain(..) {
            sink.peer_failed(peer, cause);
        }
        events
    }

    fn return_credits(&mut self, wiring: &mut W) {
        for _ in 0..self.creditors.len().min(RETRY_BATCH) {
            if let Some(peer) = self.creditors.pop_front().filter(|&peer| !self.return_credits_to(wiring, peer)) {
                self.creditors.push_back(peer);
            }
        }
        if self.creditors.is_empty() {
            self.creditors.shrink_to(KEPT_PEERS);
        } else {
            self.hurry();
        }
    }

    /// Returns false if a grant is due and must wait.
    fn return_credits_to(&mut self, wiring: &mut W, peer: PeerId) -> bool {
        let due = self.links.get(peer).is_some_and(|link| link.owed >= WINDOW / 2);
        !due || self.grant(wiring, peer) != Err(SendError::Full)
    }

    fn grant(&mut self, wiring: &mut W, peer: PeerId) -> Result<(), SendError> {
        // The peer may have left, having had all our frames. Their completion must not wait behind the grant's failure.
        if let Some(link) = self.links.get(peer).filter(|link| (link.lane as usize) < self.lanes.len()) {
            self.confirm(link.lane as usize);
        }
        let lane = self.lane_for_packet(wiring, peer)?;
        self.send_control(wiring, lane, PacketKind::Grant, &[]);
        Ok(())
    }

    /// Waits at most `milliseconds` for each.
    pub(super) fn take_events(&mut self, wiring: &mut W, milliseconds: i32) {
        while let Some(event) = self.adapter.context.next_event(milliseconds) {
            match event {
                Event::LastReceive(queue) => {
                    // Only a queue pair whose peer has no link needs the search.
                    let search = || self.lanes.iter().position(|lane| lane.queue.pair().number() == queue);
                    if let Some(lane) = wiring.lane_of(self, queue).map(|lane| lane as usize).or_else(search) {
                        self.lanes[lane].receives = false;
                    }
                }
                Event::Fatal => self.device_died(wiring),
                Event::Other => {}
            }
        }
    }

    /// A dead device completes nothing, not even with an error.
    #[cold]
    pub(super) fn device_died(&mut self, wiring: &mut W) {
        self.dead = true;
        self.fail_all(wiring, &Fault::Device);
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            lane.stop();
            if let Some(&(last, _)) = lane.held.back() {
                lane.queue.complete(last);
                self.release_completed(index, false);
            }
        }
    }
}
