//! All of the engine but its fabric: what an arriving frame may change.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use derive_where::derive_where;
use hashbrown::{HashMap, HashSet};
use rustmx_transport::{Exposure, PeerId};

use crate::counters::Counters;
use crate::flow::Flows;
use crate::group::Groups;
use crate::matching::{Matcher, Pattern};
use crate::offload::Offload;
use crate::operation::{Completion, Outcome};
use crate::records::{Message, Receive, Send};
use crate::slab::{Handle, Slab};
use crate::wire::Control;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Bytes of unexpected messages past which senders are told to keep their payloads.
    pub unexpected_limit: usize,
    /// How long a sender may send no fragment before the receiver reads the message itself.
    pub stall: Duration,
    /// After this long with nothing happening, log what the queues hold.
    pub hang_report: Option<Duration>,
    /// Log the counters when the engine is dropped.
    pub stats: bool,
}

impl Default for Options {
    fn default() -> Self {
        // The stall outlasts a round trip and a piece. A receiver that reads too soon had nothing else to do.
        Self { unexpected_limit: 256 << 20, stall: Duration::from_micros(5), hang_report: None, stats: false }
    }
}

#[derive_where(Default)]
pub struct State<B> {
    pub options: Options,
    pub flows: Flows,
    pub matcher: Matcher,
    pub sends: Slab<Send<B>>,
    pub receives: Slab<Receive<B>>,
    pub messages: Slab<Message>,
    /// What the last short unexpected payload lay in.
    pub spare_room: Vec<u8>,
    pub completions: VecDeque<Completion<B>>,
    pub deferred: VecDeque<Deferred>,
    pub counters: Counters,
    /// The sum of `wanted` over the receives' transfers.
    pub bytes_wanted: usize,
    pub detached_sends: usize,
    pub budget: Budget,
    /// Pulled receives that could be read instead, by sender.
    pub pulled: HashMap<PeerId, Pulled>,
    /// Receives that a GPU is filling from a neighbour's, oldest first. `pulled` is not empty while there are any, so
    /// that progress tests only that.
    pub imports: VecDeque<Handle>,
    pub next_stall_check: Option<Instant>,
    /// Of the polls made while there are such receives: how many found something, and whether the last did.
    pub busy_polls: u32,
    pub was_busy: bool,
    /// Senders still waiting on messages whose context closed: they can only cancel.
    pub orphans: HashSet<(PeerId, Handle)>,
    /// The slots of the waiting messages whose senders can cancel them. Most programs cancel no send, so it is kept only
    /// from the first `Cancel` on.
    pub cancellable: Option<HashMap<(PeerId, Handle), u32>>,
    pub groups: Groups,
    /// Contexts in which a collective has failed, each with the peer to blame.
    pub broken: HashMap<u32, PeerId>,
    /// Contexts with no other source left, each with one that died.
    pub deserted: HashMap<u32, PeerId>,
    /// What the last probe did not find.
    pub probed: Option<Pattern>,
    /// The fabric's count of polls when the last long send started.
    pub polls_at_send: u32,
    pub warned_of_hold: bool,
    /// Present if a card matches tags.
    pub offload: Option<Box<Offload>>,
    /// There is that, or a failure that may doom a new receive. The short path tests only this.
    pub is_wary: bool,
}

/// Work that needs the fabric, found while a transport may have been lending a frame.
pub enum Deferred {
    Tell(PeerId, Control),
    Fetch(Handle),
    Withdraw(PeerId, Exposure),
    Revoke(PeerId, Exposure),
    /// An operation with this context and tag has failed because of this peer.
    Blame(u32, i32, PeerId),
    TendOffload,
}

/// The bytes that unexpected messages take.
#[derive(Default)]
pub struct Budget {
    pub used: usize,
    /// The most used since the last flood ended.
    pub crest: usize,
    pub earlier_peak: usize,
    /// The peers that we have told to hold their payloads.
    pub held: BTreeSet<PeerId>,
}

#[derive(Default)]
pub struct Pulled {
    /// In the order in which the sender serves them, so only the first need be looked at.
    pub receives: VecDeque<Handle>,
    /// The sender's count of fragments at the last check.
    pub fragments: Option<u16>,
}

impl<B> State<B> {
    pub fn complete(&mut self, buffer: B, outcome: Outcome) {
        self.completions.push_back(Completion { buffer, outcome });
    }

    pub fn tell(&mut self, peer: PeerId, control: Control) {
        self.deferred.push_back(Deferred::Tell(peer, control));
    }
}
