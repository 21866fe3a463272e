//! Finds out whether a silent peer, which operations wait for, still lives.
//!
//! The card notices a death only while it has something outstanding, so a keepalive gives it something.

use super::packet::PacketKind;
use super::qp::Qp;
use super::{Iface, KEPT_PEERS, NO_QP, QpPolicy};
use crate::driver::SendQueue;
use crate::timeout::CHECKS_PER_KEEPALIVE;
use rustmx_transport::{PeerId, SendError};

impl<S: QpPolicy> Iface<S> {
    pub(super) fn check(&mut self, peer: PeerId) {
        let Some(link) = self.links.get_mut(peer).filter(|link| !link.failed && !link.keepalive_due) else { return };
        link.silence.checks += 1;
        if link.silence.checks >= CHECKS_PER_KEEPALIVE {
            (link.silence.checks, link.keepalive_due) = (0, true);
            self.keepalives.push_back(peer);
            // A dead device would complete no keepalive.
            self.event_countdown = 1;
            self.schedule_housekeeping();
        }
    }

    /// One peer at a time waits for a shared QP, so that keepalives never crowd out frames.
    pub(super) fn send_keepalives(&mut self) {
        while let Some(&peer) = self.keepalives.front() {
            let sent = self.keepalive(peer);
            if let Some(link) = self.links.get_mut(peer) {
                // Otherwise a full QP, or a call for a connection, is as good as a keepalive.
                if sent == Err(SendError::Full) && S::SHARES_QPS && link.qp == NO_QP {
                    return;
                }
                link.keepalive_due = false;
            }
            self.keepalives.pop_front();
        }
        self.keepalives.shrink_to(KEPT_PEERS);
    }

    fn keepalive(&mut self, peer: PeerId) -> Result<(), SendError> {
        let link = self.links.get(peer).ok_or(SendError::PeerFailed)?;
        let cursors = self.qps.get(link.qp as usize).map(|qp| qp.sq.cursors());
        if cursors.is_some_and(|cursors| cursors.awaits(cursors.signalled)) {
            // The card is watching already.
            return Ok(());
        }
        if link.read_limit == 0 {
            // A card that serves no reads can only be sent a packet, which takes one of its buffers.
            let qp = self.qp_for_packet(peer)?;
            self.send_control(qp, PacketKind::Grant, &[]);
        } else {
            let qp = self.qp_for(peer)?;
            let target = S::keepalive_target(&self.links.get(peer).ok_or(SendError::PeerFailed)?.target);
            let Qp { sq, state, .. } = &mut self.qps[qp];
            let posted = sq.keepalive(S::av(state), target);
            self.account(qp, posted);
        }
        Ok(())
    }
}
