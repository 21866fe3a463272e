//! What takes the place of `x86_64` on other processors: the portable kernels, with ordinary loads and stores.

use super::{Cursor, Node, Packer, Unpacker};
use crate::layout::Run;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Avx512 {}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        None
    }
}

#[derive(Debug)]
pub(crate) struct Windows(Avx512);

impl Windows {
    pub fn new(proof: Avx512, _: impl Iterator<Item = Run>, _: isize, _: usize) -> Option<Self> {
        Some(Self(proof))
    }

    pub fn repeated(self, _: isize) -> Self {
        self
    }

    pub(super) unsafe fn copy<C: Cursor>(&self, _: *mut u8, _: usize, _: usize, _: &mut C) {
        match self.0 {}
    }

    pub(super) fn footprint(&self) -> usize {
        match self.0 {}
    }
}

pub(crate) unsafe fn pack_streaming(node: &Node, memory: *mut u8, skip: usize, out: &mut [u8]) {
    // SAFETY: the caller keeps the copy contract.
    unsafe { node.copy(memory, skip, out.len(), &mut Packer::new(out.as_mut_ptr())) }
}

pub(crate) unsafe fn unpack_prefetching(node: &Node, memory: *mut u8, skip: usize, bytes: &[u8]) {
    // SAFETY: the caller keeps the copy contract.
    unsafe { node.copy(memory, skip, bytes.len(), &mut Unpacker::new(bytes.as_ptr())) }
}
