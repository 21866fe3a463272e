//! Finds out that a peer has died, and ends this process so that its peers do not take it for dead.
//!
//! Silence is not death: a peer fails only on a transport's word. One that ends cleanly first says goodbye.

use rustmx_transport::{PeerId, PeerName, Transport};

use crate::arrival::{Arrivals, GOODBYE};
use crate::client::Client;
use crate::fabric::Fabric;
use crate::peers::Health;
use crate::watch::Look;

/// Polls that may find what a peer sent before it failed. All are made, since one may pass over a quiet lane.
const LAST_POLLS: usize = 1024;

/// The peers that a parting process still waits for, each with whether it has been told.
pub struct Parting(Vec<(PeerId, bool)>);

impl<T: Transport> Fabric<T> {
    #[cold]
    pub(crate) fn look_around(&mut self, client: &mut impl Client) {
        let look = self.watch.look();
        client.look_around(self, &look);
        if look.starts_round {
            let backlogged: Vec<_> = self.peers.backlogs.iter().map(|&(peer, _)| peer).collect();
            let awaited = self.awaited_by_guest();
            backlogged.into_iter().chain(awaited).for_each(|peer| self.check(peer, &look));
            self.settle(client);
        }
    }

    /// Asks after a peer that something waits for. Call it when a round starts.
    pub fn check(&mut self, peer: PeerId, look: &Look) {
        // Only connecting shows that a peer is unreachable, and a process that waits for it would otherwise hang.
        if (look.is_stuck() || self.peers.lane(peer).is_some()) && self.lane(peer).is_some() {
            self.transport.check(peer);
        }
    }

    pub(crate) fn abandon(&mut self, client: &mut impl Client, peer: PeerId, sentence: String) {
        for _ in 0..LAST_POLLS {
            self.transport.poll(&mut Arrivals { peers: &mut self.peers, client });
        }
        self.peers.worsen(peer, Health::Failed);
        // Its goodbye may have been among those last frames.
        if !self.peers.has_left(peer) && (!self.parting || client.creditors().contains(&peer)) {
            self.peers.report_failure(peer, sentence);
        } else {
            tracing::info!("{sentence}; no message is lost");
        }
        client.peer_failed(&mut self.peers, peer);
        self.peers.tell_guest(|guest, _| guest.peer_gone(peer));
    }

    /// Starts to take leave of the known peers that `outlives_us` picks. No operation may start afterwards.
    pub fn start_parting(&mut self, outlives_us: impl Fn(PeerName) -> bool) -> Parting {
        self.parting = true;
        Parting(self.peers.ids().filter(|&peer| outlives_us(self.peers.name(peer))).map(|peer| (peer, false)).collect())
    }

    /// Makes progress, and says whether each of those peers has all that we owe it, has left too, or has failed.
    pub fn part(&mut self, client: &mut impl Client, Parting(waiting): &mut Parting) -> bool {
        self.drain_until(client, |_| false);
        let creditors = client.creditors();
        waiting.retain_mut(|(peer, told)| {
            if self.peers.is_present(*peer) && self.peers.backlog(*peer).is_none() && !std::mem::replace(told, true) {
                self.notify(*peer, GOODBYE);
            }
            self.peers.is_present(*peer)
                && (self.peers.backlog(*peer).is_some()
                    || creditors.contains(peer)
                    || !self.transport.flush_peer(*peer))
        });
        waiting.is_empty()
    }
}
