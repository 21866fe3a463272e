//! The key that an RDMA read is given, and the reads that are under way or waiting.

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
    /// The address and card's key of `len` bytes at `offset`. A read that the card refuses would end the connection.
    pub fn locate(bytes: &[u8], offset: usize, len: usize) -> Option<(u64, u32)> {
        let key = Self::read_from_bytes(bytes).ok()?;
        key.address.get().checked_add(key.len.get())?;
        let inside = len > 0 && offset.checked_add(len)? as u64 <= key.len.get();
        inside.then(|| (key.address.get() + offset as u64, key.remote_key.get()))
    }
}

pub struct Read {
    pub peer: PeerId,
    pub token: ReadToken,
    pub source: u64,
    pub remote_key: u32,
    pub into: Region,
    pub lease: Lease,
    /// Bytes posted so far.
    pub posted: usize,
    /// Its pieces in flight, and one more while it has pieces to post.
    pub holds: u32,
    pub failed: bool,
}

#[derive(Default)]
pub struct Reads {
    pub all: Slab<Read>,
    /// By peer, so that those of a slow one are in nobody's way.
    pub waiting: HashMap<PeerId, VecDeque<usize>>,
    /// The keys of `waiting`, in the order in which they are tried again.
    pub order: VecDeque<PeerId>,
    pub finished: Vec<usize>,
    pub bytes: u64,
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
