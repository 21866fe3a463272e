//! The work that a poll does only now and then, or when something has asked for it.

use super::packet::PacketKind;
use super::station::WINDOW;
use super::{Station, Wiring};
use crate::driver::SendQueue;
use rustmx_transport::{PeerId, SendError, Sink};
use rustmx_verbs_sys::Event;
use std::mem::take;
use std::time::{Duration, Instant};

/// A sender that waits for credits has nothing in flight, so the card would not notice that the peer has died.
/// After this long it sends an empty grant, which the card of a busy peer acknowledges and that of a dead one cannot.
const PROBE_PERIOD: Duration = Duration::from_secs(2);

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
        if !self.starved.is_empty() {
            self.probe_starved(wiring);
        }
        self.rounds = self.rounds.wrapping_add(1);
        if self.rounds.is_multiple_of(EVENT_PERIOD) {
            self.take_events(wiring, 0);
        }
        self.reclaim_places();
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
        if !creditors.is_empty() {
            self.hurry();
        }
        self.creditors = creditors;
    }

    fn grant(&mut self, wiring: &mut W, peer: PeerId) -> Result<(), SendError> {
        // The peer may have left, having had all our frames. Their completion must not wait behind the grant's failure.
        if let Some(link) = self.links.get(peer).filter(|link| (link.lane as usize) < self.lanes.len()) {
            self.confirm(link.lane as usize);
        }
        let lane = self.lane_for(wiring, peer)?;
        self.send_control(wiring, lane, PacketKind::Grant, &[]);
        Ok(())
    }

    fn probe_starved(&mut self, wiring: &mut W) {
        let now = Instant::now();
        let mut starved = take(&mut self.starved);
        starved.retain_mut(|(peer, since)| {
            let Some(link) = self.links.get_mut(*peer) else { return false };
            link.starved = link.credits == 0 && !link.failed;
            let cursors = self.lanes.get(link.lane as usize).map(|lane| lane.queue.cursors());
            let watched_by_card = cursors.is_some_and(|cursors| cursors.awaits(cursors.signalled));
            let starved = link.starved;
            if starved && !watched_by_card && now - *since >= PROBE_PERIOD && self.grant(wiring, *peer).is_ok() {
                *since = now;
            }
            starved
        });
        self.starved = starved;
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
    fn device_died(&mut self, wiring: &mut W) {
        self.fail_all(wiring, &"the device has reported a fatal error; see the kernel's log");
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
