//! Writes, reads and atomics on memory that a peer keeps open, for the transports whose cards do them unaided.
#![allow(unsafe_code)]

use crate::peer::PeerId;
use crate::region::Region;
use crate::remote::{Exposure, ReadFailed, ReadToken, RemoteKey};

/// Every method that takes a peer takes one that the same transport has connected, which may be this process.
pub trait WindowMemory {
    /// Opens exactly `region` to every peer that is given the key. `None` makes the client use frames.
    ///
    /// # Safety
    /// `region` must stay writable until [`close`](Self::close), or until the transport is dropped.
    unsafe fn open(&mut self, region: Region) -> Option<(Exposure, RemoteKey)>;

    /// Ends an exposure. Its key fails from then on.
    fn close(&mut self, exposure: Exposure);

    /// The atomics that this process can aim at the region that `peer` opened as `key`. Whatever any process is
    /// promised for one key runs on one card, so all of it is atomic together.
    fn atomics(&mut self, peer: PeerId, key: &[u8]) -> Atomics;

    /// Starts an access at `offset` bytes into the region that `peer` opened as `key`. The caller has checked its range.
    /// The transport queues and splits it as it needs, and it finishes while the peer makes no call.
    ///
    /// After `Ok`, a later poll calls [`Sink::read_finished`](crate::Sink::read_finished) exactly once, even if the peer
    /// fails. If that says `Ok`, the peer's processor and every later access see the effect. Atomics on one key take
    /// effect in the order of their calls, and nothing else is ordered. After an error here, nothing has happened.
    ///
    /// # Safety
    /// The local memory of `access` must stay valid until then, or until the transport is dropped.
    unsafe fn access(
        &mut self,
        peer: PeerId,
        key: &[u8],
        offset: usize,
        access: Access,
        token: ReadToken,
    ) -> Result<(), ReadFailed>;
}

/// Each names this process's side, which is longer than zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Write(Region),
    Read(Region),
    Atomic(Atomic),
}

/// On an integer in the processor's byte order, which is aligned to its width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    pub operation: AtomicOperation,
    pub operand: u64,
    /// Takes the value that was there. Its length, 4 or 8, is the integer's width. It needs no alignment.
    pub result: Region,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOperation {
    Add,
    And,
    Or,
    Xor,
    Swap,
    /// Stores the operand if this value is there.
    CompareSwap(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Atomics {
    None,
    /// `Add` and `CompareSwap`, on 8 bytes.
    Standard,
    /// Every operation, on 4 or 8 bytes.
    Masked,
}
