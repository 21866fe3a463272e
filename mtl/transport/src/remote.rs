//! Reads of a peer's memory, for the transports that have them.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use crate::peer::PeerId;
use crate::region::Region;

/// The longest [`RemoteKey`]: one must fit the shortest frame limit beside a client's header.
pub const MAX_KEY_LEN: usize = 192;

/// Every method takes a peer that the same transport has connected.
pub trait RemoteMemory {
    /// Lets `reader` read `region`. `None` makes the client copy instead.
    ///
    /// # Safety
    /// `region` must stay readable until [`withdraw`](Self::withdraw), or until the transport is dropped.
    unsafe fn expose(&mut self, reader: PeerId, region: Region) -> Option<(Exposure, RemoteKey)>;

    /// Ends an exposure made for `reader`.
    fn withdraw(&mut self, reader: PeerId, exposure: Exposure);

    /// Ends an exposure whose reader may still try its key, which must then fail.
    fn revoke(&mut self, reader: PeerId, exposure: Exposure);

    /// Starts to fill `into`, of any length above zero, from `offset` bytes into the region that `from`
    /// exposed as `key`. The transport queues and splits the read as it needs. After `Ok`, a later
    /// poll calls [`Sink::read_finished`](crate::Sink::read_finished) exactly once, even if the peer fails.
    ///
    /// # Safety
    /// `into` must stay writable, and otherwise unused, until then or until the transport is dropped.
    unsafe fn read(
        &mut self,
        from: PeerId,
        key: &[u8],
        offset: usize,
        into: Region,
        token: ReadToken,
    ) -> Result<(), ReadFailed>;
}

/// Tells a reader where an exposed region is. At most [`MAX_KEY_LEN`] bytes, which arrive from the wire unchecked.
pub type RemoteKey = SmallVec<[u8; 16]>;

/// The transport's own handle on an exposed region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exposure(pub u64);

/// The caller's own handle on a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadToken(pub u64);

/// The client asks the sender to copy instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the remote read failed")]
pub struct ReadFailed;
