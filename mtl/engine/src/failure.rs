//! Ends what depends on a failed peer, and nothing else.

use std::fmt;

use rustmx_transport::{PeerId, Transport};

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

    /// The failed peer that `pattern` waits for, if any.
    #[inline]
    pub fn failed_source(&mut self, pattern: Pattern) -> Option<PeerId> {
        if self.state.peers.failures.is_empty() { None } else { self.state.failed_source(pattern) }
    }

    pub(crate) fn abandon(&mut self, peer: PeerId) {
        let state = &mut self.state;
        for _ in 0..LAST_POLLS {
            self.transport.poll(state);
        }
        state.peers[peer].health = state.peers[peer].health.max(Health::Failed);
        state.peers[peer].arriving = None;
        state.orphans.retain(|&(sender, _)| sender != peer);

        let sends: Vec<_> = state.sends.iter().filter(|(_, send)| send.peer == peer).map(|(send, _)| send).collect();
        for send in sends {
            state.finish_send(send, Outcome::Failed(peer));
        }
        let receives: Vec<_> = state.receives.iter().map(|(receive, _)| receive).collect();
        for receive in receives {
            match state.transfer(receive) {
                // One with a read in flight ends when the read does.
                Some((_, transfer)) if transfer.peer == peer && transfer.reading == 0 => state.finish_transfer(receive),
                Some(_) => {}
                None => state.fail_if_source_failed(receive),
            }
        }
    }
}

impl<B: Buffer> State<B> {
    /// Reports the peer's first failure. `what` goes on from its name.
    #[cold]
    pub(crate) fn fail(&mut self, peer: PeerId, health: Health, what: fmt::Arguments) {
        if self.peers[peer].health == Health::Sound {
            let sentence = format!("{} {what}", self.peers.describe(peer));
            tracing::error!("{sentence}");
            self.peers.failures.insert(peer, sentence);
            self.chores.push_back(Chore::Abandon(peer));
        }
        let peer = &mut self.peers[peer];
        peer.allowance = 0;
        peer.health = peer.health.max(health);
    }

    /// The peer that `pattern` names, if it names one.
    pub(crate) fn source(&mut self, pattern: Pattern) -> Option<PeerId> {
        if pattern.source == Pattern::ANY_SOURCE {
            return None;
        }
        let name = self.peers.directory.member(pattern.context, pattern.source)?;
        Some(self.peers.identify(name))
    }

    #[cold]
    fn failed_source(&mut self, pattern: Pattern) -> Option<PeerId> {
        self.source(pattern).filter(|&peer| self.peers[peer].health >= Health::Failed)
    }

    #[cold]
    pub(crate) fn fail_if_source_failed(&mut self, handle: Handle) {
        let pattern = self.receives.at(handle.slot()).1.pattern;
        if let Some(peer) = self.failed_source(pattern) {
            self.end_unmatched(handle, Outcome::Failed(peer));
        }
    }
}
