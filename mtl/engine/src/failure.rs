//! Ends what depends on a failed peer, and nothing else.

use std::fmt;

use rustmx_transport::{PeerId, Transport};

use crate::matching::is_collective;
use crate::peers::Health;
use crate::slab::Handle;
use crate::{Buffer, Chore, Engine, Outcome, Pattern, State};

/// Polls that may find what a peer sent before it failed. All are made, since one may pass over a quiet lane.
const LAST_POLLS: usize = 1024;

impl<T: Transport, B: Buffer> Engine<T, B> {
    /// What became of a peer, as a sentence for users that names it.
    pub fn failure(&self, peer: PeerId) -> Option<&str> {
        self.state.peers.failures.get(&peer).map(String::as_str)
    }

    /// The failed peer without which no message can come for a probe of `pattern`, if any.
    #[inline]
    pub fn failed_source(&mut self, pattern: Pattern) -> Option<PeerId> {
        if self.state.peers.failures.is_empty() {
            return None;
        }
        let deserted = self.state.deserted.get(&pattern.context).filter(|_| pattern.source == Pattern::ANY_SOURCE);
        deserted.copied().or_else(|| self.state.failed_source(pattern))
    }

    pub(crate) fn abandon(&mut self, peer: PeerId, sentence: String) {
        let state = &mut self.state;
        for _ in 0..LAST_POLLS {
            self.transport.poll(state);
        }
        state.peers[peer].health = state.peers[peer].health.max(Health::Failed);
        state.peers[peer].arriving = None;
        state.orphans.retain(|&(sender, _)| sender != peer);
        // Its goodbye may have been among those last frames.
        let matters = !state.parting || state.sends.iter().any(|(_, send)| send.peer == peer);
        if matters && !state.peers.has_left(peer) {
            state.report_failure(peer, sentence);
            state.fail_sends_to(peer);
            state.fail_receives(State::failed_source);
        }
        // One with a read in flight ends when the read does.
        let cut_off = state.receives.iter().filter(|(_, receive)| {
            receive.transfer.as_ref().is_some_and(|transfer| transfer.peer == peer && transfer.reading == 0)
        });
        let cut_off: Vec<_> = cut_off.map(|(receive, _)| receive).collect();
        cut_off.into_iter().for_each(|receive| state.finish_transfer(receive));
    }
}

impl<B: Buffer> State<B> {
    /// Starts to give a peer up. `what` goes on from its name.
    #[cold]
    pub(crate) fn fail(&mut self, peer: PeerId, health: Health, what: fmt::Arguments) {
        if self.peers[peer].health == Health::Sound {
            let sentence = format!("{} {what}", self.peers.describe(peer));
            if health == Health::Garbled {
                // The short path would go on believing its frames.
                self.report_failure(peer, sentence.clone());
            }
            self.chores.push_back(Chore::Abandon(peer, sentence));
        }
        let peer = &mut self.peers[peer];
        peer.allowance = 0;
        peer.health = peer.health.max(health);
    }

    /// Tells the user, once for each peer.
    pub(crate) fn report_failure(&mut self, peer: PeerId, sentence: String) {
        if let Ok(sentence) = self.peers.failures.try_insert(peer, sentence) {
            tracing::error!("{sentence}");
        }
    }

    /// Ends an operation in `context` that `culprit` has doomed.
    #[cold]
    pub(crate) fn complete_failed(&mut self, buffer: B, context: u32, tag: i32, culprit: PeerId) {
        if self.peers.has_left(culprit) {
            let sentence = format!("{} has ended, and cannot finish a message", self.peers.describe(culprit));
            self.report_failure(culprit, sentence);
        }
        self.break_if_collective(context, tag, culprit);
        self.complete(buffer, Outcome::Failed(culprit));
    }

    pub(crate) fn fail_sends_to(&mut self, peer: PeerId) {
        let sends: Vec<_> = self.sends.iter().filter(|(_, send)| send.peer == peer).map(|(send, _)| send).collect();
        sends.into_iter().for_each(|send| self.finish_send(send, Outcome::Failed(peer)));
    }

    /// Fails each unmatched receive for which `culprit` names a peer.
    pub(crate) fn fail_receives(&mut self, culprit: impl Fn(&mut Self, Pattern) -> Option<PeerId>) {
        let unmatched = self.receives.iter().filter(|(_, receive)| receive.transfer.is_none());
        let unmatched: Vec<_> = unmatched.map(|(handle, receive)| (handle, receive.pattern)).collect();
        for (receive, pattern) in unmatched {
            if let Some(peer) = culprit(self, pattern) {
                self.end_unmatched(receive, Outcome::Failed(peer));
            }
        }
    }

    #[cold]
    fn failed_source(&mut self, pattern: Pattern) -> Option<PeerId> {
        if let Some(culprit) = self.culprit(pattern.context, pattern.tag) {
            return Some(culprit);
        }
        if pattern.source == Pattern::ANY_SOURCE && is_collective(pattern.tag) {
            // A collective that takes any source needs them all.
            let mut members = self.other_members(pattern.context).into_iter();
            return members.find_map(|name| self.peers.find(name).filter(|&peer| self.peers.has_died(peer)));
        }
        self.source(pattern).filter(|&peer| self.peers.has_died(peer))
    }

    #[cold]
    pub(crate) fn fail_if_source_failed(&mut self, handle: Handle) {
        let pattern = self.receives.at(handle.slot()).1.pattern;
        if let Some(peer) = self.failed_source(pattern) {
            self.end_unmatched(handle, Outcome::Failed(peer));
        }
    }

    /// The first peer that could still send to a wildcard receive in `context`. With none left, and one that died, the
    /// context is noted as deserted.
    pub(crate) fn surviving_source(&mut self, context: u32) -> Option<PeerId> {
        let mut dead = None;
        for name in self.other_sources(context) {
            match self.peers.identify(name) {
                peer if self.peers.has_died(peer) => dead = Some(peer),
                peer if self.peers.has_left(peer) => {}
                peer => return Some(peer),
            }
        }
        self.deserted.extend(dead.map(|peer| (context, peer)));
        None
    }
}
