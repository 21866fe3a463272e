//! A kernel that is never chosen, since nothing can prove AVX-512 here.

use crate::copy::Cursor;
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

    pub(crate) unsafe fn copy<C: Cursor>(&self, _: *mut u8, _: usize, _: usize, _: &mut C) {
        match self.0 {}
    }

    pub(crate) fn footprint(&self) -> usize {
        match self.0 {}
    }
}
