//! The key to a peer's memory, and the reads, writes and atomics that are under way or waiting.

use crate::driver::AtomicWork;
use hashbrown::HashMap;
use rustmx_memory::Lease;
use rustmx_transport::{PeerId, ReadToken, Region};
use slab::Slab;
use std::collections::VecDeque;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct Key {
    pub address: U64,
    pub len: U64,
    pub remote_key: U32,
}

impl Key {
    pub fn new(region: Region, remote_key: u32) -> Self {
        Self { address: (region.address as u64).into(), len: (region.len as u64).into(), remote_key: remote_key.into() }
    }

    /// The address and card's key of `len` bytes at `offset`. An access that the card refuses would end the connection.
    pub fn locate(bytes: &[u8], offset: usize, len: usize) -> Option<(u64, u32)> {
        let key = Self::read_from_bytes(bytes).ok()?;
        key.address.get().checked_add(key.len.get())?;
        let inside = len > 0 && offset.checked_add(len)? as u64 <= key.len.get();
        inside.then(|| (key.address.get() + offset as u64, key.remote_key.get()))
    }
}

#[derive(Clone, Copy)]
pub enum Operation {
    /// A read of a message, which can also come by other ways.
    Fetch,
    Read,
    Write,
    Atomic(AtomicWork),
    /// Reads a byte that nobody wants. A card acknowledges a write before it reaches memory, but reads only after.
    Flush,
}

pub struct Transfer {
    pub peer: PeerId,
    pub token: ReadToken,
    pub operation: Operation,
    pub remote_address: u64,
    pub remote_key: u32,
    pub local: Region,
    /// Without one, its bytes go inline or through send buffers.
    pub lease: Option<Lease>,
    /// Bytes posted so far.
    pub posted: usize,
    /// Its pieces in flight, one more while it has pieces to post, and one while it waits for a flush.
    pub holds: u32,
    pub failed: bool,
    /// Links a flush to the last write or atomic that waits for it, and each of those to the one before.
    pub earlier: Option<usize>,
}

impl Transfer {
    /// `remote` is what [`Key::locate`] gave.
    pub fn new(peer: PeerId, token: ReadToken, operation: Operation, remote: (u64, u32), local: Region) -> Self {
        let ((remote_address, remote_key), (lease, posted, failed, earlier)) = (remote, Default::default());
        Self { peer, token, operation, remote_address, remote_key, local, lease, posted, holds: 1, failed, earlier }
    }
}

#[derive(Default)]
pub struct Transfers {
    pub all: Slab<Transfer>,
    /// By peer, so that those of a slow one are in nobody's way.
    pub waiting: HashMap<PeerId, VecDeque<usize>>,
    /// The keys of `waiting`, in the order in which they are tried again.
    pub order: VecDeque<PeerId>,
    /// Each peer's last write or atomic since its last flush.
    pub unflushed: HashMap<PeerId, usize>,
    pub finished: Vec<usize>,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub atomics: u64,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::tests::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_key_lets_a_read_leave_its_region(
            bytes in prop::collection::vec(prop_oneof![Just(0), Just(0xff), any::<u8>()], 19..22),
            offset in prop_oneof![0..9_usize, any::<usize>()],
            len in prop_oneof![0..9_usize, any::<usize>()],
        ) {
            if let Some((address, _)) = Key::locate(&bytes, offset, len) {
                let key = Key::read_from_bytes(&bytes).unwrap();
                let end = u128::from(key.address.get()) + u128::from(key.len.get());
                prop_assert!(len > 0 && key.address.get() <= address && u128::from(address) + len as u128 <= end);
            }
        }
    }
}
