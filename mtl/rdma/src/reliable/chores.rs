//! The work that a poll does only now and then, or when something has asked for it.

use super::packet::PacketKind;
use super::station::WINDOW;
use super::{KEPT_PEERS, Station, Wiring};
use crate::driver::{Fault, SendQueue};
use rustmx_transport::{PeerId, SendError, Sink};
use rustmx_verbs_sys::Event;
use std::mem::take;

/// Rounds between looks at the device's events, each a system call: about a million polls.
const EVENT_PERIOD: u32 = 8192;

impl<W: Wiring> Station<W> {
    /// Returns how much it told `sink`.
    #[inline(never)]
    pub(super) fn do_chores(&mut self, wiring: &mut W, sink: &mut dyn Sink) -> usize {
        wiring.tend(self, sink);
        if !self.creditors.is_empty() {
            self.return_credits(wiring);
        }
        if !self.probes.is_empty() {
            self.send_probes(wiring);
        }
        self.rounds = self.rounds.wrapping_add(1);
        if self.rounds.is_multiple_of(EVENT_PERIOD) {
            self.take_events(wiring, 0);
        }
        self.reclaim_places(wiring);
        self.cache.forget_released();
        let events = self.advance_reads(wiring, sink) + self.unreported.len();
        for (peer, cause) in self.unreported.drain(..) {
            sink.peer_failed(peer, cause);
        }
        events
    }

    fn return_credits(&mut self, wiring: &mut W) {
        let mut creditors = take(&mut self.creditors);
        creditors.retain(|&peer| {
            let due = self.links.get(peer).is_some_and(|link| link.owed >= WINDOW / 2);
            due && self.grant(wiring, peer) == Err(SendError::Full)
        });
        if creditors.is_empty() {
            creditors.shrink_to(KEPT_PEERS);
        } else {
            self.hurry();
        }
        self.creditors = creditors;
    }

    fn grant(&mut self, wiring: &mut W, peer: PeerId) -> Result<(), SendError> {
        // The peer may have left, having had all our frames. Their completion must not wait behind the grant's failure.
        if let Some(link) = self.links.get(peer).filter(|link| (link.lane as usize) < self.lanes.len()) {
            self.confirm(wiring, link.lane as usize);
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
                    if let Some(lane) = self.lanes.iter_mut().find(|lane| lane.queue.pair().number() == queue) {
                        lane.receives = false;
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
