//! The round that a rank makes about once a second, for what only the clock can show.

use std::time::Duration;

use hashbrown::HashSet;
use rustmx_fabric::{Fabric, Look, Peers};
use rustmx_transport::{PeerId, Transport};

use crate::buffer::Buffer;
use crate::matching::{Pattern, is_collective};
use crate::records::{Receive, Stage};
use crate::slab::KEPT_ENTRIES;
use crate::state::State;

/// After this long with nothing happening, a send that the receiver's budget holds back is worth a warning.
const LONG_HOLD: Duration = Duration::from_secs(5);
/// How long a waiting rank has to cancel its sends to a peer that has left, before they fail.
const TIME_TO_CANCEL: Duration = Duration::from_secs(5);

impl<B: Buffer> State<B> {
    pub(crate) fn make_round(&mut self, fabric: &mut Fabric<impl Transport>, look: &Look) {
        // First, since the rest forgets the last probe.
        self.answer_if_asked(fabric, look.idle.end);
        self.receives.trim();
        rustmx_memory::gpu::tidy();
        if self.completions.is_empty() {
            self.completions.shrink_to(KEPT_ENTRIES);
        }
        self.deferred.shrink_to(KEPT_ENTRIES);
        for peer in self.awaited_peers(&mut fabric.peers, look.is_stuck()) {
            fabric.check(peer, look);
        }
        // Only this process could still end these, and it has waited in vain.
        if look.is_stuck() && !self.deserted.is_empty() {
            self.fail_receives(Self::deserter);
        }
        if look.idle.end >= TIME_TO_CANCEL {
            let receivers = self.sends.iter().map(|(_, send)| send.peer);
            let left: HashSet<_> = receivers.filter(|&peer| fabric.peers.has_left(peer)).collect();
            left.into_iter().for_each(|peer| self.fail_sends_to(peer));
        }
        if look.idle.end >= LONG_HOLD && !self.warned_of_hold {
            self.warn_of_hold(&mut fabric.peers);
        }
    }

    /// The peers whose death would leave an operation waiting. Wildcards count only once the rank is `stuck`.
    fn awaited_peers(&mut self, peers: &mut Peers, stuck: bool) -> HashSet<PeerId> {
        let mut awaited: HashSet<_> = self.sends.iter().map(|(_, send)| send.peer).collect();
        let mut under_way = Vec::new();
        let mut patterns: HashSet<_> = self.probed.take().into_iter().collect();
        for (_, Receive { pattern, transfer, .. }) in self.receives.iter() {
            match transfer {
                Some(transfer) => under_way.push(transfer.peer),
                None => drop(patterns.insert(Pattern { tag: pattern.tag.clamp(-2, 0), ..*pattern })),
            }
        }
        for pattern in patterns {
            if pattern.source != Pattern::ANY_SOURCE {
                awaited.extend(self.groups.source(pattern).map(|name| peers.identify(name)));
            } else if stuck && is_collective(pattern.tag) {
                awaited.extend(self.groups.other_members(pattern.context).into_iter().map(|name| peers.identify(name)));
            } else if stuck {
                awaited.extend(self.surviving_source(peers, pattern.context));
            }
        }
        // Only frames that are under way wait for one that has left.
        awaited.retain(|&peer| !peers.has_left(peer));
        awaited.extend(under_way);
        awaited
    }

    fn warn_of_hold(&mut self, peers: &mut Peers) {
        let Some((_, send)) = self.sends.iter().find(|(_, send)| send.stage == Stage::Offered { held: true }) else {
            return;
        };
        self.warned_of_hold = true;
        tracing::warn!(
            "a send has waited {} s for {}, which holds as many unreceived messages as mtl_rustmx_unexpected_limit \
             allows. It goes on when that rank receives it; if that rank is waiting for a later message, raise the limit",
            LONG_HOLD.as_secs(),
            peers.describe(send.peer),
        );
    }
}
