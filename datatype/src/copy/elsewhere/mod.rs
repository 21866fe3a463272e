//! What takes the place of `x86_64` on other processors: the portable kernels, with ordinary loads and stores.

mod windows;

pub(crate) use windows::{Avx512, Windows};

use super::{Node, Packer, Unpacker};

pub(crate) unsafe fn pack_streaming(node: &Node, memory: *mut u8, skip: usize, out: &mut [u8]) {
    // SAFETY: the caller keeps the copy contract.
    unsafe { node.copy(memory, skip, out.len(), &mut Packer::new(out.as_mut_ptr())) }
}

pub(crate) unsafe fn unpack_prefetching(node: &Node, memory: *mut u8, skip: usize, bytes: &[u8]) {
    // SAFETY: the caller keeps the copy contract.
    unsafe { node.copy(memory, skip, bytes.len(), &mut Unpacker::new(bytes.as_ptr())) }
}
