//! Posting and polling. A driver does not know which service uses it.

#[allow(unsafe_code)]
pub mod mlx5;
mod slots;
#[allow(unsafe_code)]
pub mod verbs;

use crate::Error;
use crate::address::Address;
use rustmx_verbs_sys::abi::IBV_QPS_ERR;
use rustmx_verbs_sys::{AddressHandle, CompletionQueue, QueuePair, QueuePairSpec, SharedReceiveQueue};
use std::fmt;
use std::sync::Arc;

/// The longest inline send on a connection: with its headers, it fills the 256 bytes of a BlueFlame write.
pub const INLINE_CONNECTED: usize = 236;
/// The same where each send also carries its 48-byte path.
pub const INLINE_ADDRESSED: usize = 188;
/// Completions are acknowledged, and receive slots posted again, this many at a time.
pub const REFILL_BATCH: usize = 16;

pub trait Driver: Sized + Send + 'static {
    /// Where a datagram or DC packet goes.
    type Path: Send;
    /// The part of a path that peers may share. Two with the same bytes are interchangeable.
    type Route: AsRef<[u8]> + Send;
    type Queue: SendQueue<Path = Self::Path>;
    /// Receives through a shared receive queue.
    type SharedInbox: Inbox;
    /// Receives through the ring of one queue pair.
    type OwnInbox: Inbox;

    /// Also returns the LID, or whatever else stands in its place, if the route leaves that out.
    fn route(handle: AddressHandle, to: &Address) -> Result<(Self::Route, u16), Error>;

    /// `key` is that of a DC target or, in its top half, of a UD queue pair.
    fn path(route: &Self::Route, lid: u16, queue: u32, key: u64) -> Self::Path;

    /// `service` is `IBV_QPT_RC` or `IBV_QPT_UD`. The driver chooses `spec.inline`.
    fn queue_pair(service: u32, spec: QueuePairSpec) -> Result<Arc<QueuePair>, Error>;

    fn shared_inbox(
        completions: &Arc<CompletionQueue>,
        shared: &Arc<SharedReceiveQueue>,
        slots: usize,
        slot_len: usize,
    ) -> Result<Self::SharedInbox, Error>;

    fn own_inbox(
        completions: &Arc<CompletionQueue>,
        pair: &Arc<QueuePair>,
        slots: usize,
        slot_len: usize,
    ) -> Result<Self::OwnInbox, Error>;
}

/// A place in a send queue. It wraps, and a request takes one to four, so no queue holds more requests than places.
pub type Position = u16;
const MOST_PLACES_PER_REQUEST: Position = 4;

/// Registered memory, here or at a peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Segment {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// Whether a send must give a completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Always,
    /// As often as the driver needs to keep its queue moving.
    Seldom,
}

/// Which threads ring a queue's doorbell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ringer {
    /// All such queues of a context are used by one thread at a time.
    Foreground,
    /// It may be rung at the same time as the others. It must be its open device's first queue.
    Background,
}

/// The sending half of a queue pair. `to` is `None` on a connection. Each post needs [`has_room`](Self::has_room).
pub trait SendQueue: Sized + Send {
    type Path;

    fn new(pair: Arc<QueuePair>, ringer: Ringer) -> Result<Self, Error>;

    fn pair(&self) -> &QueuePair;

    fn cursors(&self) -> &Cursors;

    #[inline]
    fn has_room(&self) -> bool {
        self.cursors().outstanding() <= self.cursors().limit
    }

    /// Sends as many bytes as `fill` writes, of `max_len`, which is within the inline limit.
    fn send_inline(
        &mut self,
        to: Option<&Self::Path>,
        max_len: usize,
        signal: Signal,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), Fault>;

    /// Whether [`send_short`](Self::send_short) may take `max_len` bytes now. That needs no other check for room.
    fn takes_short(&self, _to: Option<&Self::Path>, _max_len: usize) -> bool {
        false
    }

    /// An inline send in the fewest instructions. It gives a completion only if told to, and cannot fail.
    fn send_short(
        &mut self,
        _to: Option<&Self::Path>,
        _max_len: usize,
        _signal: Signal,
        _fill: impl FnOnce(&mut [u8]) -> usize,
    ) {
        unreachable!("this queue takes no short sends");
    }

    /// With short sends in use, this follows every other post. It books the places posted and, if
    /// asked, a `run` of places for short sends. Returns how many more places are booked now.
    fn book(&mut self, run: bool) -> Position;

    /// Gives up what is left of the run, and returns how many places that was.
    fn unbook(&mut self) -> Position {
        0
    }

    /// Sends whatever `from`, which is not empty, holds when the card gets to it.
    fn send(&mut self, to: Option<&Self::Path>, from: Segment, signal: Signal) -> Result<(), Fault>;

    /// Always gives a completion.
    ///
    /// # Safety
    /// `into` must be left to the card until then.
    #[allow(unsafe_code)]
    unsafe fn read(&mut self, to: Option<&Self::Path>, from: Segment, into: Segment) -> Result<(), Fault>;

    /// Reads no bytes `from` the peer, which its card answers alone: it takes no buffer or completion there.
    /// Always gives a completion here.
    fn probe(&mut self, to: Option<&Self::Path>, from: Segment) -> Result<(), Fault>;

    /// On RC or DC, makes sure that a completion will cover all that was posted. It needs nothing of the peer.
    fn confirm(&mut self, to: Option<&Self::Path>);

    /// Frees the request at `position` and all before it.
    fn complete(&mut self, position: Position);

    /// Makes the card flush what is posted, and take no more. Only a device that has died refuses.
    fn stop(&mut self) -> bool {
        self.pair().move_to(IBV_QPS_ERR, 0, Default::default()).is_ok()
    }

    /// The queue pair has been through the reset state.
    fn restart(&mut self);
}

/// Fills a send with `bytes`.
#[inline(always)]
pub fn copy_of(bytes: &[u8]) -> impl FnOnce(&mut [u8]) -> usize {
    move |space| {
        space.copy_from_slice(bytes);
        bytes.len()
    }
}

/// How far a send queue has got.
#[derive(Clone, Copy, Debug)]
pub struct Cursors {
    /// Where the next request goes.
    pub head: Position,
    /// Just past the last request known to be complete.
    pub tail: Position,
    /// Just past the last request that asked for a completion.
    pub signalled: Position,
    /// Just past the places that are booked.
    pub booked: Position,
    /// The most places that may be outstanding before a post.
    limit: Position,
}

impl Cursors {
    fn new(limit: Position) -> Self {
        Self { head: 0, tail: 0, signalled: 0, booked: 0, limit }
    }

    /// No more than this can be outstanding.
    pub fn most_places(&self) -> Position {
        self.limit + MOST_PLACES_PER_REQUEST
    }

    #[inline]
    pub fn outstanding(&self) -> Position {
        self.head.wrapping_sub(self.tail)
    }

    #[inline]
    pub fn is_outstanding(&self, position: Position) -> bool {
        position.wrapping_sub(self.tail) < self.outstanding()
    }

    /// Whether the request that ends at `end` has yet to complete.
    #[inline]
    pub fn awaits(&self, end: Position) -> bool {
        self.is_outstanding(end.wrapping_sub(1))
    }

    /// Books what is outstanding, and as many as there is room for of the `run` places after it.
    #[inline]
    fn book(&mut self, run: Position) -> Position {
        let wanted = self.outstanding().max(self.outstanding().saturating_add(run).min(self.limit));
        let more = wanted.saturating_sub(self.booked.wrapping_sub(self.tail));
        self.booked = self.booked.wrapping_add(more);
        more
    }

    /// Takes `places`, and says whether that request asks for a completion: one does after each `gap` places.
    #[inline]
    fn advance(&mut self, places: Position, signal: Signal, gap: Position) -> bool {
        self.head = self.head.wrapping_add(places);
        let signalled = signal == Signal::Always || self.head.wrapping_sub(self.signalled) >= gap;
        if signalled {
            self.signalled = self.head;
        }
        signalled
    }
}

/// A completion queue, and the receive buffers that complete on it.
pub trait Inbox: Send {
    type Watch: Watch;

    /// False only if [`take`](Self::take) would find nothing.
    fn may_have_news(&self) -> bool;

    /// Hands over the next completion, if there is one, and then recycles its buffer.
    fn take(&mut self, handler: &mut impl Handler) -> bool;

    /// The next completion's queue and packet, if it is a sound receive and the driver can tell without taking it.
    fn peek(&self) -> Option<(u32, &[u8])> {
        None
    }

    /// Takes the completion that [`peek`](Self::peek) has just shown.
    fn skip(&mut self) {
        unreachable!("this inbox shows no completion");
    }

    /// Posts the slots that a shared receive queue started without.
    fn widen(&mut self) -> Result<(), Error>;

    fn watch(&self) -> Self::Watch;

    /// Moves one of this inbox's watches to its next completion.
    fn rewatch(&self, watch: &mut Self::Watch);
}

/// Answers [`Inbox::may_have_news`] without the inbox, and so without its lock, until someone takes a completion.
pub trait Watch: Send {
    fn may_have_news(&self) -> bool;
}

/// `queue` is the number of a queue pair of ours.
pub trait Handler {
    fn received(&mut self, queue: u32, packet: &[u8]);
    fn receive_failed(&mut self, queue: u32, fault: Fault);
    fn sent(&mut self, queue: u32, position: Position, result: Result<(), Fault>);
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    NoAnswer,
    Flushed,
    /// The sender gave up a message half way, and will send it again if it can.
    Aborted,
    RemoteAccess,
    RemoteRejection,
    LocalLength,
    LocalProtection,
    /// The provider would not take the request, with this error number.
    Refused(i32),
    /// The device or its completion queue has died, so nothing more will complete.
    Device,
    Other {
        status: u8,
        vendor: u8,
    },
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match *self {
            Self::NoAnswer => {
                "it does not answer (transport retries exceeded); the process, its node or a link is down"
            }
            Self::Flushed => "the queue pair has stopped and flushed its work",
            Self::Aborted => "it aborted a message",
            Self::RemoteAccess => "it refused a read of its memory (remote access error)",
            Self::RemoteRejection => "its card rejected a request (remote invalid request or operation error)",
            Self::LocalLength => "a packet was longer than its buffer (local length error)",
            Self::LocalProtection => "the card could not reach a buffer (local protection error)",
            Self::Device => "the device has reported a fatal error; see the kernel's log",
            Self::Refused(number) => {
                return write!(formatter, "cannot post a request: {}", std::io::Error::from_raw_os_error(number));
            }
            Self::Other { status, vendor } => {
                return write!(formatter, "a request failed with status {status:#x}, vendor code {vendor:#x}");
            }
        })
    }
}
