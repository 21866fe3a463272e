//! The memory that rings are made of. The model checker's tests put their own in its place.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::Range;

pub use std::sync::atomic::AtomicU64;

/// Bytes that one side writes and the other reads, taking turns.
#[repr(transparent)]
pub struct Bytes<const N: usize>(UnsafeCell<[u8; N]>);

// SAFETY: the bytes are reached only through the unsafe methods below, whose callers take turns.
unsafe impl<const N: usize> Sync for Bytes<N> {}

impl<const N: usize> Bytes<N> {
    /// The same bytes without their length, so that one reader serves areas of either size.
    #[inline(always)]
    pub fn erased(&self) -> Area<'_> {
        Area(self.0.get().cast(), PhantomData)
    }

    /// # Safety
    /// `range` lies inside, and nobody else uses it meanwhile.
    #[inline(always)]
    pub unsafe fn write<R>(&self, range: Range<usize>, writer: impl FnOnce(&mut [u8]) -> R) -> R {
        // SAFETY: the caller's promise.
        writer(unsafe {
            std::slice::from_raw_parts_mut(self.0.get().cast::<u8>().add(range.start), range.end - range.start)
        })
    }
}

pub struct Area<'a>(*const u8, PhantomData<&'a ()>);

impl Area<'_> {
    /// # Safety
    /// `range` lies inside, and nobody writes to it meanwhile.
    #[inline(always)]
    pub unsafe fn read<R>(self, range: Range<usize>, reader: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: the caller's promise.
        reader(unsafe { std::slice::from_raw_parts(self.0.add(range.start), range.end - range.start) })
    }
}
