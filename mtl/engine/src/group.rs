//! Who belongs to a context.

use hashbrown::HashMap;
use rustmx_transport::PeerName;

use crate::matching::Pattern;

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

    /// What the program calls the communicator.
    fn name(&self) -> Option<String> {
        None
    }

    /// The operation that a negative tag belongs to, such as `MPI_Barrier`.
    fn collective(&self, _tag: i32) -> Option<String> {
        None
    }
}

/// Those of the open contexts.
#[derive(Default)]
pub struct Groups(pub HashMap<u32, Box<dyn Group>>);

impl Groups {
    /// The process that `pattern` names, if it names one.
    pub fn source(&self, pattern: Pattern) -> Option<PeerName> {
        self.0.get(&pattern.context).filter(|_| pattern.source != Pattern::ANY_SOURCE)?.source(pattern.source)
    }

    pub fn other_sources(&self, context: u32) -> Vec<PeerName> {
        self.0.get(&context).map(|group| group.other_sources()).unwrap_or_default()
    }

    pub fn other_members(&self, context: u32) -> Vec<PeerName> {
        self.0.get(&context).map(|group| group.other_members()).unwrap_or_default()
    }
}
