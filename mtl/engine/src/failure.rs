//! Ends what depends on a failed peer, and nothing else.

use rustmx_fabric::Peers;
use rustmx_transport::{PeerId, Transport};

use crate::buffer::Buffer;
use crate::engine::Engine;
use crate::matching::{Pattern, is_collective};
use crate::operation::Outcome;
use crate::state::{Deferred, State};

impl<T: Transport, B: Buffer> Engine<T, B> {
    /// The failed peer without which no message can come for a probe of `pattern`, if any.
    #[inline]
    pub fn failed_source(&self, pattern: Pattern) -> Option<PeerId> {
        if !self.fabric.peers.any_failure() {
            return None;
        }
        self.state.deserter(pattern).or_else(|| self.state.failed_source(&self.fabric.peers, pattern))
    }
}

impl<B: Buffer> State<B> {
    pub(crate) fn abandon(&mut self, peers: &Peers, peer: PeerId) {
        self.is_wary = true;
        self.abandon_on_card(peer);
        let flow = self.flows.of(peer);
        (flow.allowance, flow.arriving) = (0, None);
        self.orphans.retain(|&(sender, _)| sender != peer);
        if peers.has_died(peer) && peers.failure(peer).is_some() {
            self.fail_sends_to(peer);
            self.fail_receives(|state, pattern| state.failed_source(peers, pattern));
        }
        // One with a read in flight ends when the read does.
        let cut_off = self.receives.handles(|receive| {
            receive.transfer.as_ref().is_some_and(|transfer| transfer.peer == peer && transfer.reading == 0)
        });
        cut_off.into_iter().for_each(|receive| self.finish_transfer(receive));
    }

    /// Ends an operation in `context` that `culprit` has doomed.
    #[cold]
    pub(crate) fn complete_failed(&mut self, buffer: B, context: u32, tag: i32, culprit: PeerId) {
        self.deferred.push_back(Deferred::Blame(context, tag, culprit));
        self.complete(buffer, Outcome::Failed(culprit));
    }

    #[cold]
    pub(crate) fn blame(&mut self, peers: &mut Peers, context: u32, tag: i32, culprit: PeerId) {
        if peers.has_left(culprit) {
            let sentence = format!("{} has ended, and cannot finish a message", peers.describe(culprit));
            peers.report_failure(culprit, sentence);
        }
        if is_collective(tag) {
            self.break_collectives(peers, context, culprit);
        }
    }

    pub(crate) fn fail_sends_to(&mut self, peer: PeerId) {
        for send in self.sends.handles(|send| send.peer == peer) {
            self.finish_send(send, Outcome::Failed(peer));
        }
    }

    /// Fails each unmatched receive for which `culprit` names a peer.
    pub(crate) fn fail_receives(&mut self, culprit: impl Fn(&Self, Pattern) -> Option<PeerId>) {
        for receive in self.receives.handles(|receive| receive.transfer.is_none()) {
            let pattern = self.receives.at(receive.slot()).1.pattern;
            if let Some(peer) = culprit(self, pattern) {
                self.end_unmatched(receive, Outcome::Failed(peer));
            }
        }
    }

    #[cold]
    pub(crate) fn failed_source(&self, peers: &Peers, pattern: Pattern) -> Option<PeerId> {
        let dead = |name| peers.find(name).filter(|&peer| peers.has_died(peer));
        self.culprit(pattern.context, pattern.tag).or_else(|| match pattern.source {
            // A collective that takes any source needs them all.
            Pattern::ANY_SOURCE if is_collective(pattern.tag) => {
                self.groups.other_members(pattern.context).into_iter().find_map(dead)
            }
            _ => self.groups.source(pattern).and_then(dead),
        })
    }

    /// The first peer that could still send to a wildcard receive in `context`. With none left, and one that died, the
    /// context is noted as deserted.
    pub(crate) fn surviving_source(&mut self, peers: &mut Peers, context: u32) -> Option<PeerId> {
        let mut dead = None;
        for name in self.groups.other_sources(context) {
            match peers.identify(name) {
                peer if peers.has_died(peer) => dead = Some(peer),
                peer if peers.has_left(peer) => {}
                peer => return Some(peer),
            }
        }
        self.deserted.extend(dead.map(|peer| (context, peer)));
        None
    }

    /// The dead peer to blame, if `pattern` takes any source and none is left.
    pub(crate) fn deserter(&self, pattern: Pattern) -> Option<PeerId> {
        self.deserted.get(&pattern.context).copied().filter(|_| pattern.source == Pattern::ANY_SOURCE)
    }
}
