//! Fails peers, and hears from the device that it has died or that a QP has left the SRQ.

use super::iface::NO_SENDER;
use super::{Iface, NO_QP, QpPolicy};
use crate::driver::{Fault, SendQueue};
use rustmx_transport::PeerId;
use rustmx_verbs_sys::Event;
use std::fmt::Display;

impl<S: QpPolicy> Iface<S> {
    /// Only the first cause for a peer is reported.
    #[cold]
    pub fn fail(&mut self, peer: PeerId, cause: &dyn Display) {
        match self.links.get_mut(peer) {
            Some(link) if link.failed => return,
            Some(link) => (link.failed, link.qp) = (true, NO_QP),
            None => {}
        }
        self.last_sender = NO_SENDER;
        S::abandon(self, peer);
        self.unreported.push((peer, self.adapter.cause(&cause.to_string())));
        self.schedule_housekeeping();
    }

    #[cold]
    pub fn fail_all(&mut self, cause: &dyn Display) {
        let peers: Vec<_> = self.links.iter_mut().map(|(peer, _)| peer).collect();
        peers.into_iter().for_each(|peer| self.fail(peer, cause));
    }

    /// Waits at most `milliseconds` for each.
    pub(super) fn take_async_events(&mut self, milliseconds: i32) {
        while let Some(event) = self.adapter.context.next_event(milliseconds) {
            match event {
                Event::LastReceive(qpn) => {
                    // Only a QP whose peer has no link needs the search.
                    let search = || self.qps.iter().position(|qp| qp.sq.queue_pair().number() == qpn);
                    if let Some(qp) = S::qp_of(self, qpn).map(|qp| qp as usize).or_else(search) {
                        self.qps[qp].receives = false;
                    }
                }
                Event::Fatal => self.device_died(),
                Event::Other => {}
            }
        }
    }

    /// A dead device completes nothing, not even with an error.
    #[cold]
    pub(super) fn device_died(&mut self) {
        self.dead = true;
        self.fail_all(&Fault::Device);
        for index in 0..self.qps.len() {
            let qp = &mut self.qps[index];
            qp.stop();
            if let Some(&(last, _)) = qp.held.back() {
                qp.sq.complete(last);
                self.release_completed(index, false);
            }
        }
    }
}
