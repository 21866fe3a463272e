//! What the engine keeps of each unfinished send, unfinished receive and unexpected message.

use rustmx_transport::{Exposure, PeerId, RemoteKey};
use smallvec::SmallVec;

use crate::matching::{Envelope, Pattern};
use crate::operation::{Mode, Status};
use crate::slab::Handle;
use crate::wire::{Announcement, Lead};

pub struct Send<B> {
    pub buffer: B,
    pub peer: PeerId,
    pub envelope: Envelope,
    pub mode: Mode,
    pub stage: Stage,
    /// The next byte to pack.
    pub position: usize,
    /// The key that was offered, and the transport's exposure if the key is the transport's.
    pub exposed: Option<Box<(Option<Exposure>, RemoteKey)>>,
    /// Nobody waits for it: see `Engine::detach`.
    pub detached: bool,
    /// A `Cancel` has gone to the receiver.
    pub cancelling: bool,
}

impl<B> Send<B> {
    pub fn new(buffer: B, peer: PeerId, envelope: Envelope, mode: Mode) -> Self {
        let (stage, exposed) = (Stage::Queued, None);
        Self { buffer, peer, envelope, mode, stage, position: 0, exposed, detached: false, cancelling: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The receiver knows nothing of it yet.
    Queued,
    /// Eager, with pieces left.
    Pushing,
    /// Synchronous and eager, all sent.
    Pushed,
    /// `held` if it would have been eager, but for the receiver's budget.
    Offered {
        held: bool,
    },
    Streaming {
        receive: Handle,
        end: usize,
    },
    /// The receiver may still be reading through the key.
    Streamed,
}

pub struct Receive<B> {
    pub buffer: B,
    pub pattern: Pattern,
    /// Present once it has matched a message that is not all here.
    pub transfer: Option<Box<Transfer>>,
}

pub struct Transfer {
    pub peer: PeerId,
    pub status: Status,
    /// The send that waits for our answer.
    pub send: Option<Handle>,
    /// Whether that answer is `Done`. A sender that gave no key finishes by itself once it has been pulled.
    pub owes_done: bool,
    /// What its first `Pull` says, or has said.
    pub lead: Lead,
    pub has_pulled: bool,
    /// Empty if there is none, or it has failed us.
    pub key: RemoteKey,
    /// Bytes that come, by any way.
    pub wanted: usize,
    /// Frames have brought the bytes before this.
    pub front: usize,
    /// Frames need bring nothing from here on: it does not fit, or remote reads cover it.
    pub back: usize,
    /// The length of the read in flight, which starts at `back`.
    pub reading: usize,
}

/// An unexpected payload this short needs no allocation.
pub const KEPT_INLINE: usize = 32;

/// A message that arrived before its receive.
pub struct Message {
    pub peer: PeerId,
    pub announcement: Announcement,
    pub offered: bool,
    /// A matched probe has taken it out of the matcher.
    pub claimed: bool,
    /// The payload so far, or the key of an offer.
    pub bytes: SmallVec<[u8; KEPT_INLINE]>,
}

impl Message {
    pub fn status(&self) -> Status {
        Status::of(self.announcement.envelope, self.announcement.len)
    }
}
