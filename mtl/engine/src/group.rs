//! Who belongs to a context.

use rustmx_transport::{PeerId, PeerName};

use crate::{Pattern, State};

/// The processes of a communicator. It is asked only while its context is open.
pub trait Group: Send {
    /// The process that a receive means by `rank`.
    fn source(&self, rank: u32) -> Option<PeerName>;

    /// Every other process that a wildcard receive may hear from, starting with the rank after ours. With none, such a
    /// receive never fails.
    fn other_sources(&self) -> Vec<PeerName> {
        Vec::new()
    }

    /// Every other process that takes part in the collectives.
    fn other_members(&self) -> Vec<PeerName> {
        self.other_sources()
    }
}

impl<B> State<B> {
    /// The peer that `pattern` names, if it names one.
    pub(crate) fn source(&mut self, pattern: Pattern) -> Option<PeerId> {
        let group = self.groups.get(&pattern.context).filter(|_| pattern.source != Pattern::ANY_SOURCE)?;
        Some(self.peers.identify(group.source(pattern.source)?))
    }

    pub(crate) fn other_sources(&self, context: u32) -> Vec<PeerName> {
        self.groups.get(&context).map(|group| group.other_sources()).unwrap_or_default()
    }

    pub(crate) fn other_members(&self, context: u32) -> Vec<PeerName> {
        self.groups.get(&context).map(|group| group.other_members()).unwrap_or_default()
    }
}
