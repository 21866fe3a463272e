//! What only x86-64 has: AVX-512 windows, streaming stores and prefetches.

mod prefetch;
mod stream;
mod windows;

pub(crate) use prefetch::unpack_prefetching;
pub(crate) use stream::pack_streaming;
pub(crate) use windows::{Avx512, Windows};

/// The bytes of a cache line.
const LINE: usize = 64;
