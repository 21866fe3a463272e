//! Finds out whether a silent peer, which operations wait for, still lives.
//!
//! The card notices a death only while it has something outstanding, so a probe gives it something.

use super::packet::PacketKind;
use super::station::Lane;
use super::{KEPT_PEERS, NO_LANE, Station, Wiring};
use crate::driver::SendQueue;
use crate::ticker::CHECKS_PER_PROBE;
use rustmx_transport::{PeerId, SendError};

impl<W: Wiring> Station<W> {
    pub(super) fn check(&mut self, peer: PeerId) {
        let Some(link) = self.links.get_mut(peer).filter(|link| !link.failed && !link.probing) else { return };
        link.silence.checks += 1;
        if link.silence.checks >= CHECKS_PER_PROBE {
            (link.silence.checks, link.probing) = (0, true);
            self.probes.push_back(peer);
            // A dead device would complete no probe.
            self.event_countdown = 1;
            self.hurry();
        }
    }

    /// One peer at a time waits for a shared lane, so that probes never crowd out frames.
    pub(super) fn send_probes(&mut self, wiring: &mut W) {
        while let Some(&peer) = self.probes.front() {
            let sent = self.probe(wiring, peer);
            if let Some(link) = self.links.get_mut(peer) {
                // Otherwise a full lane, or a call for a connection, is as good as a probe.
                if sent == Err(SendError::Full) && W::SHARES_LANES && link.lane == NO_LANE {
                    return;
                }
                link.probing = false;
            }
            self.probes.pop_front();
        }
        self.probes.shrink_to(KEPT_PEERS);
    }

    fn probe(&mut self, wiring: &mut W, peer: PeerId) -> Result<(), SendError> {
        let link = self.links.get(peer).ok_or(SendError::PeerFailed)?;
        let cursors = self.lanes.get(link.lane as usize).map(|lane| lane.queue.cursors());
        if cursors.is_some_and(|cursors| cursors.awaits(cursors.signalled)) {
            // The card is watching already.
            return Ok(());
        }
        if link.read_limit == 0 {
            // A card that serves no reads can only be sent a packet, which takes one of its buffers.
            let lane = self.lane_for_packet(wiring, peer)?;
            self.send_control(wiring, lane, PacketKind::Grant, &[]);
        } else {
            let lane = self.lane_for(wiring, peer)?;
            let target = W::probe_target(&self.links.get(peer).ok_or(SendError::PeerFailed)?.target);
            let Lane { queue, turn, .. } = &mut self.lanes[lane];
            let posted = queue.probe(W::path(turn), target);
            self.account(wiring, lane, posted);
        }
        Ok(())
    }
}
