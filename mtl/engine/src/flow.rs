//! What the engine keeps for each peer that it has sent to or heard from at length.

use rustmx_transport::{PeerId, PeerTable};

use crate::slab::Handle;

#[derive(Default)]
pub struct Flow {
    /// What short sends may still spend before one must take the long path and poll.
    /// Zero while anything else stands in their way.
    pub allowance: u32,
    /// The longest payload that goes in a single frame now.
    pub short_limit: u16,
    /// Where `More` and `Lead` frames go.
    pub arriving: Option<Arriving>,
    /// Counts `Data` frames, to tell a slow sender from a stalled one.
    pub fragments: u16,
    /// It told us to hold our payloads.
    pub holds_us: bool,
    pub counter_row: u8,
}

const _: () =
    assert!(size_of::<Option<Flow>>() <= 24, "an idle peer has 128 bytes in all, and its transport needs most");

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arriving {
    Receive(Handle),
    /// A stale handle means that the message was dropped, and so are its pieces.
    Message(Handle),
    /// The receive that has matched the last offer.
    Lead(Handle),
    /// The last offer, unmatched. A receive that follows a probe may yet come before its first `Lead` frame.
    Offer(Handle),
}

#[derive(Default)]
pub struct Flows(pub PeerTable<Flow>);

impl Flows {
    #[inline(always)]
    pub fn of(&mut self, peer: PeerId) -> &mut Flow {
        if self.0.get(peer).is_none() {
            return self.add(peer);
        }
        self.0.get_mut(peer).expect("just seen")
    }

    #[cold]
    fn add(&mut self, peer: PeerId) -> &mut Flow {
        self.0.insert(peer, Flow::default())
    }
}
