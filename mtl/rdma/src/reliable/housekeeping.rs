//! The work that a poll does only now and then, or when something has asked for it.

use super::iface::{EVENT_PERIOD, KEPT_PEERS, RETRY_BATCH};
use super::link::WINDOW;
use super::packet::PacketKind;
use super::{Iface, QpPolicy};
use crate::driver::Driver;
use rustmx_transport::{PeerId, SendError, Sink};

impl<S: QpPolicy> Iface<S> {
    /// Returns how much it told `sink`.
    #[inline(never)]
    pub(super) fn keep_house(&mut self, sink: &mut dyn Sink) -> usize {
        let tended = S::progress(self, sink);
        // A shared QP is not kept for long, so these cannot wait behind the rest.
        while let Some(peer) = self.served.pop() {
            self.return_credits_to(peer);
            self.post_waiting_transfers(peer);
        }
        if !self.grants_due.is_empty() {
            self.return_credits();
        }
        if !self.keepalives.is_empty() {
            self.send_keepalives();
        }
        self.rounds = self.rounds.wrapping_add(1);
        self.event_countdown -= 1;
        if self.event_countdown == 0 {
            self.event_countdown = EVENT_PERIOD;
            self.take_async_events(0);
        }
        self.reclaim_cqes();
        self.registrations.forget_released();
        if S::Driver::MATCHES_TAGS && !self.unreported.is_empty() {
            self.lose_matches(sink);
        }
        let events = tended + self.advance_transfers(sink) + self.unreported.len();
        for (peer, cause) in self.unreported.drain(..) {
            sink.peer_failed(peer, cause);
        }
        events
    }

    fn return_credits(&mut self) {
        for _ in 0..self.grants_due.len().min(RETRY_BATCH) {
            if let Some(peer) = self.grants_due.pop_front().filter(|&peer| !self.return_credits_to(peer)) {
                self.grants_due.push_back(peer);
            }
        }
        if self.grants_due.is_empty() {
            self.grants_due.shrink_to(KEPT_PEERS);
        } else {
            self.schedule_housekeeping();
        }
    }

    /// Returns false if a grant is due and must wait.
    fn return_credits_to(&mut self, peer: PeerId) -> bool {
        let due = self.links.get(peer).is_some_and(|link| link.owed >= WINDOW / 2);
        !due || self.grant(peer) != Err(SendError::Full)
    }

    fn grant(&mut self, peer: PeerId) -> Result<(), SendError> {
        // The peer may have left, having had all our frames. Their CQE must not wait behind the grant's failure.
        if let Some(link) = self.links.get(peer).filter(|link| (link.qp as usize) < self.qps.len()) {
            self.request_cqe(link.qp as usize);
        }
        let qp = self.qp_for_packet(peer)?;
        self.send_control(qp, PacketKind::Grant, &[]);
        Ok(())
    }
}
