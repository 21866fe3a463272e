//! The memory that rings are made of. The model checker's tests put their own in its place.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::Range;

pub use std::sync::atomic::AtomicU64;

/// Bytes that one side writes and the other reads, taking turns.
#[repr(C)]
pub struct Bytes<const N: usize>(UnsafeCell<[u8; N]>);

// SAFETY: the bytes are reached only through an `Area`, whose users take turns.
unsafe impl<const N: usize> Sync for Bytes<N> {}

impl<const N: usize> Bytes<N> {
    pub fn area(&self) -> Area<'_> {
        Area { start: self.0.get().cast(), len: N as u32, bytes: PhantomData }
    }
}

/// `Bytes` of any length.
#[derive(Clone, Copy)]
pub struct Area<'a> {
    start: *mut u8,
    len: u32,
    bytes: PhantomData<&'a ()>,
}

// SAFETY: it is a shared reference to `Bytes`.
unsafe impl Send for Area<'_> {}
// SAFETY: likewise.
unsafe impl Sync for Area<'_> {}

impl Area<'_> {
    pub fn len(self) -> u32 {
        self.len
    }

    /// # Safety
    /// `range` lies inside, and nobody writes to it meanwhile.
    #[inline(always)]
    pub unsafe fn read<R>(self, range: Range<usize>, reader: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: the caller's promise.
        reader(unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.end - range.start) })
    }

    /// # Safety
    /// `range` lies inside, and nobody else uses it meanwhile.
    #[inline(always)]
    pub unsafe fn write<R>(self, range: Range<usize>, writer: impl FnOnce(&mut [u8]) -> R) -> R {
        // SAFETY: the caller's promise.
        writer(unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.end - range.start) })
    }

    pub fn address(self, offset: usize) -> *const u8 {
        self.start.wrapping_add(offset)
    }
}

#[inline(always)]
pub fn prefetch_to_read<T>(line: *const T) {
    // SAFETY: a prefetch reads and writes nothing, at any address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) line.addr(), options(nostack, nomem, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line.addr(), options(nostack, nomem, preserves_flags));
    }
}

#[inline(always)]
pub fn prefetch_to_write<T>(line: *const T) {
    // SAFETY: as above. An x86-64 that lacks the instruction does nothing.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) line.addr(), options(nostack, nomem, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line.addr(), options(nostack, nomem, preserves_flags));
    }
}
