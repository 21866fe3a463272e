//! How best to copy contiguous bytes on this machine.

use crate::machine::machine;
use crate::{kernel, non_temporal};

/// Below this, non-temporal stores would not repay their wait.
pub const SHORTEST_STREAMED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    Cached,
    /// The reader's core is further away than memory is, so its lines should be written without being fetched.
    Streaming,
}

/// Copies a piece that will be read only after `to_come` more bytes have been. Past the caches, if it would leave them first.
pub fn copy_ahead_of(to_come: usize, from: &[u8], to: &mut [u8]) {
    if to_come > machine().cache_share { non_temporal::past_the_caches(from, to) } else { copy_long(from, to) }
}

fn copy_long(from: &[u8], to: &mut [u8]) {
    #[inline(never)]
    fn by_kernel(from: &[u8], to: &mut [u8]) {
        machine().kernel.copy(from, to);
    }

    if from.len() < kernel::SHORTEST { to.copy_from_slice(from) } else { by_kernel(from, to) }
}

/// `to.copy_from_slice(from)`, by the kind of store that suits the transport.
#[inline]
pub fn copy_with(stores: Stores, from: &[u8], to: &mut [u8]) {
    match stores {
        Stores::Streaming if machine().streams_far => non_temporal::past_the_caches(from, to),
        _ => copy_long(from, to),
    }
}

/// `to.copy_from_slice(from)`, without the call to `memcpy` that costs more than a short payload's copy.
#[inline(always)]
pub fn copy_short(from: &[u8], to: &mut [u8]) {
    fn both_ends<const N: usize>(from: &[u8], to: &mut [u8]) {
        *to.first_chunk_mut::<N>().expect("N bytes") = *from.first_chunk().expect("N bytes");
        *to.last_chunk_mut::<N>().expect("N bytes") = *from.last_chunk().expect("N bytes");
    }

    let to = &mut to[..from.len()];
    match from.len() {
        8..=16 => both_ends::<8>(from, to),
        4..8 => both_ends::<4>(from, to),
        17..=32 => both_ends::<16>(from, to),
        0 => {}
        1 => to[0] = from[0],
        2 | 3 => both_ends::<2>(from, to),
        33..=64 => both_ends::<32>(from, to),
        _ => copy_long(from, to),
    }
}
