//! What a driver's send queue offers, and the counters that both keep.

use super::Fault;
use crate::Error;
use rustmx_transport::AtomicOperation;
use rustmx_verbs_sys::QueuePair;
use rustmx_verbs_sys::abi::IBV_QPS_ERR;
use std::sync::Arc;

/// The longest inline send on a connection: with its headers, it fills the 256 bytes of a BlueFlame write.
pub const INLINE_CONNECTED: usize = 236;
/// The same where each send also carries its 48-byte AV.
pub const INLINE_ADDRESSED: usize = 188;
/// And where that is a compact AV, of 16.
pub const INLINE_COMPACT: usize = 220;

/// Counts the WQEBBs of a send queue, and wraps. A WQE takes one to four on mlx5, and counts as one in verbs.
pub type WqeIndex = u16;
/// The WQEBBs after which a WQE asks for a CQE unbidden, if any.
pub type Gap = Option<WqeIndex>;
pub const MOST_WQEBBS_PER_WQE: WqeIndex = 4;

/// A scatter/gather entry: registered memory, here or at a peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sge {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct AtomicWork {
    pub operation: AtomicOperation,
    pub operand: u64,
    /// It waits for the reads and atomics before it.
    pub fenced: bool,
}

/// Whether a send must give a CQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Always,
    /// As often as the driver needs to keep its queue moving.
    Seldom,
}

/// Which threads ring a queue's doorbell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DoorbellUser {
    /// All such queues of a context are used by one thread at a time.
    Foreground,
    /// It may be rung at the same time as the others. It must be its open device's first queue.
    Background,
}

/// The sending half of a QP. Each method posts at most one WQE and rings the doorbell; a CQE later frees it and all
/// before it. `to` is `None` on RC. A post without [`has_room`](Self::has_room) panics.
pub trait SendQueue: Sized + Send {
    type Av;

    fn new(qp: Arc<QueuePair>, user: DoorbellUser) -> Result<Self, Error>;

    fn queue_pair(&self) -> &QueuePair;

    fn cursors(&self) -> &Cursors;

    fn has_room(&self) -> bool {
        self.cursors().outstanding() <= self.cursors().limit
    }

    fn inline_limit(&self, to: Option<&Self::Av>) -> usize {
        if to.is_some() { INLINE_ADDRESSED } else { INLINE_CONNECTED }
    }

    /// Sends as many bytes as `fill` writes, of `max_len`, which is within the inline limit.
    fn send_inline(
        &mut self,
        to: Option<&Self::Av>,
        max_len: usize,
        signal: Signal,
        fill: impl Fill,
    ) -> Result<(), Fault>;

    /// Whether [`send_short`](Self::send_short) may take `max_len` bytes now. That needs no other check for room.
    fn takes_short(&self, _to: Option<&Self::Av>, _max_len: usize) -> bool {
        false
    }

    /// `send_inline`, less the steps that booking has made needless. It gives a CQE only if told to,
    /// and returns where it ends.
    fn send_short(&mut self, _: Option<&Self::Av>, _: usize, _: Signal, _: impl Fill) -> WqeIndex {
        unreachable!("this queue takes no short sends");
    }

    /// With short sends in use, this follows every other post. It books the WQEBBs posted and, if
    /// asked, a `run` of WQEBBs for short sends. Returns how many more WQEBBs are booked now.
    fn book(&mut self, run: bool) -> WqeIndex;

    /// Gives up what is left of the run, and returns how many WQEBBs that was.
    fn unbook(&mut self) -> WqeIndex {
        0
    }

    /// Sends whatever `from`, which is not empty, holds when the card gets to it.
    fn send(&mut self, to: Option<&Self::Av>, from: Sge, signal: Signal) -> Result<(), Fault>;

    /// Always gives a CQE.
    ///
    /// # Safety
    /// `into` must be left to the card until then.
    unsafe fn read(&mut self, to: Option<&Self::Av>, from: Sge, into: Sge) -> Result<(), Fault>;

    /// The longest write that may be inline.
    fn inline_write_limit(&self, to: Option<&Self::Av>) -> usize;

    fn write_inline(&mut self, to: Option<&Self::Av>, bytes: &[u8], into: Sge, signal: Signal) -> Result<(), Fault>;

    /// Writes whatever `from`, which is not empty, holds when the card gets to it.
    fn write(&mut self, to: Option<&Self::Av>, from: Sge, into: Sge, signal: Signal) -> Result<(), Fault>;

    /// The card must have the operation at the width of `reply`. That takes the old value, which is big-endian if it
    /// has 4 bytes. Always gives a CQE.
    ///
    /// # Safety
    /// `reply` must be left to the card until then.
    unsafe fn atomic(&mut self, to: Option<&Self::Av>, atomic: AtomicWork, at: Sge, reply: Sge) -> Result<(), Fault>;

    /// Reads no bytes `from` the peer, which its card answers alone: it takes no buffer or CQE there.
    /// Always gives a CQE here.
    fn keepalive(&mut self, to: Option<&Self::Av>, from: Sge) -> Result<(), Fault> {
        // SAFETY: it names no memory of ours.
        unsafe { self.read(to, from, Sge::default()) }
    }

    /// On RC or DC, makes sure that a CQE will cover all that was posted. It needs nothing of the peer.
    fn request_cqe(&mut self, to: Option<&Self::Av>);

    /// Frees the WQE at `position` and all before it.
    fn complete(&mut self, position: WqeIndex);

    /// Makes the card flush what is posted, and take no more. Only a device that has died refuses.
    fn stop(&mut self) -> bool {
        self.queue_pair().move_to(IBV_QPS_ERR, 0, Default::default()).is_ok()
    }
}

/// Writes a packet into the space that it is lent, and returns its length.
pub trait Fill: FnOnce(&mut [u8]) -> usize {}

impl<F: FnOnce(&mut [u8]) -> usize> Fill for F {}

/// Fills a send with `bytes`.
pub fn copy_of(bytes: &[u8]) -> impl Fill {
    move |space| {
        space.copy_from_slice(bytes);
        bytes.len()
    }
}

/// How far a send queue has got.
#[derive(Clone, Copy, Debug)]
pub struct Cursors {
    /// Where the next WQE goes.
    pub head: WqeIndex,
    /// Just past the last WQE known to be complete.
    pub tail: WqeIndex,
    /// Just past the last WQE that asked for a CQE.
    pub signalled: WqeIndex,
    /// Just past the WQEBBs that are booked.
    pub booked: WqeIndex,
    /// The most WQEBBs that may be outstanding before a post.
    pub limit: WqeIndex,
}

impl Cursors {
    pub(super) fn new(limit: WqeIndex) -> Self {
        Self { head: 0, tail: 0, signalled: 0, booked: 0, limit }
    }

    /// No more than this can be outstanding.
    pub fn most_wqebbs(&self) -> WqeIndex {
        self.limit + MOST_WQEBBS_PER_WQE
    }

    pub fn outstanding(&self) -> WqeIndex {
        self.head.wrapping_sub(self.tail)
    }

    pub fn is_outstanding(&self, position: WqeIndex) -> bool {
        position.wrapping_sub(self.tail) < self.outstanding()
    }

    /// Whether the WQE that ends at `end` has yet to complete.
    pub fn awaits(&self, end: WqeIndex) -> bool {
        self.is_outstanding(end.wrapping_sub(1))
    }

    /// Books what is outstanding, and as many as there is room for of the `run` WQEBBs after it.
    #[inline]
    pub(super) fn book(&mut self, run: WqeIndex) -> WqeIndex {
        let wanted = self.outstanding().max(self.outstanding().saturating_add(run).min(self.limit));
        let more = wanted.saturating_sub(self.booked.wrapping_sub(self.tail));
        self.booked = self.booked.wrapping_add(more);
        more
    }

    /// Takes the WQEBBs before `head`, and says whether their WQE asks for a CQE.
    #[inline]
    pub(super) fn advance_to(&mut self, head: WqeIndex, signal: Signal, gap: Gap) -> bool {
        self.head = head;
        let signalled = signal == Signal::Always || gap.is_some_and(|gap| head.wrapping_sub(self.signalled) >= gap);
        if signalled {
            self.signalled = self.head;
        }
        signalled
    }
}
