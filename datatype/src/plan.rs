//! A compiled layout, and the public ways to copy with it.

use std::ptr;

use crate::compile::{Chooser, Measure, simplify};
use crate::copy::{self, Avx512, Node, Packer, Unpacker};
use crate::{Error, Layout, MAX_DEPTH};

/// Below this, waiting for streaming stores to reach memory takes longer than they save.
const FEWEST_STREAMED: usize = 320;
/// Below this, the processor has every line on its way before a prefetch would.
const FEWEST_PREFETCHED: usize = 512;

/// A layout ready to copy. It never changes, so any number of threads may use it at once.
///
/// Every copy names a `position`, which is any byte of the packed message, and takes its length from the packed slice.
/// Finding that byte takes a division or a binary search at each level of the layout, never a walk from the start.
/// Where blocks overlap, unpacking leaves any one of the values meant for a byte.
#[derive(Debug)]
pub struct Plan {
    /// The whole message: elements without end.
    root: Node,
    element: Measure,
    extent: isize,
}

impl Plan {
    /// Compiles `layout`, for messages whose elements lie `extent` bytes apart, with the best kernels that this
    /// processor runs. The time and memory needed grow with the number of entries, not with their counts.
    ///
    /// # Errors
    /// [`Error::TooDeep`] or [`Error::Overflow`].
    pub fn compile(layout: &Layout, extent: isize) -> Result<Plan, Error> {
        Self::compile_with(Chooser(Avx512::detect()), layout, extent)
    }

    /// As [`Plan::compile`], but with only the kernels that every processor runs. It is for tests and comparisons.
    pub fn compile_portable(layout: &Layout, extent: isize) -> Result<Plan, Error> {
        Self::compile_with(Chooser(None), layout, extent)
    }

    fn compile_with(chooser: Chooser, layout: &Layout, extent: isize) -> Result<Plan, Error> {
        if layout.depth > MAX_DEPTH {
            return Err(Error::TooDeep);
        }
        let element = Measure::of(&layout.entries).ok_or(Error::Overflow)?;
        Ok(Plan { root: chooser.repeated(&simplify(&layout.entries), extent), element, extent })
    }

    /// Packed bytes per element.
    pub fn size(&self) -> usize {
        self.element.size
    }

    /// The heap bytes that this plan holds.
    pub fn footprint(&self) -> usize {
        self.root.footprint()
    }

    /// Fills `out` with the message's bytes from `position` on. The first element's offset 0 is `memory[origin]`.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`] unless every element that the range touches lies wholly in `memory`.
    pub fn pack(&self, memory: &[u8], origin: usize, position: usize, out: &mut [u8]) -> Result<(), Error> {
        self.check(memory.len(), origin, position, out.len())?;
        // SAFETY: the range lies in `memory`, which the borrows keep apart from `out`.
        unsafe { self.pack_raw(memory.as_ptr().wrapping_add(origin), position, out) };
        Ok(())
    }

    /// Stores `bytes` as the message's bytes from `position` on. The first element's offset 0 is `memory[origin]`.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`] unless every element that the range touches lies wholly in `memory`.
    pub fn unpack(&self, memory: &mut [u8], origin: usize, position: usize, bytes: &[u8]) -> Result<(), Error> {
        self.check(memory.len(), origin, position, bytes.len())?;
        // SAFETY: the range lies in `memory`, which the borrows keep apart from `bytes`.
        unsafe { self.unpack_raw(memory.as_mut_ptr().wrapping_add(origin), position, bytes) };
        Ok(())
    }

    fn check(&self, memory_len: usize, origin: usize, position: usize, len: usize) -> Result<(), Error> {
        let holds = |byte: usize| {
            // 128 bits hold the product of any index and extent; the sums can overflow only far outside any buffer.
            let shift = byte.checked_div(self.size())? as i128 * self.extent as i128;
            let start = shift.checked_add(origin as i128)?;
            let (low, high) =
                (start.checked_add(self.element.low as i128)?, start.checked_add(self.element.high as i128)?);
            (low >= 0 && high <= memory_len as i128).then_some(())
        };
        // The elements between the first and the last lie between them in memory too.
        let inside = || holds(position).and(holds(position.checked_add(len)? - 1));
        if len == 0 { Ok(()) } else { inside().ok_or(Error::OutOfBounds) }
    }

    /// Fills `out` with the message's bytes from `position` on. The first element's offset 0 is `base`, which may be
    /// null if the offsets are addresses. A plan of size 0 copies nothing.
    ///
    /// # Safety
    /// The bytes of memory that the range names must be readable, must not be written meanwhile, and must not overlap
    /// `out`. No other byte is read. `position + out.len()` must not overflow.
    #[inline]
    pub unsafe fn pack_raw(&self, base: *const u8, position: usize, out: &mut [u8]) {
        if self.copies(out.len()) {
            // SAFETY: the caller vouches for the range, and the root has no end.
            unsafe { self.root.copy(anywhere(base), position, out.len(), &mut Packer::new(out.as_mut_ptr())) }
        }
    }

    /// As [`Plan::pack_raw`], for an `out` that another core reads next and has read before, such as a piece of a
    /// shared ring. On x86-64, 320 bytes or more are written past the caches, so that no line has to be won back from the
    /// reader. The stores are ordered before any later one, as ordinary stores are.
    ///
    /// # Safety
    /// As for [`Plan::pack_raw`].
    #[inline]
    pub unsafe fn pack_streaming_raw(&self, base: *const u8, position: usize, out: &mut [u8]) {
        // SAFETY: the caller vouches for the range, and the root has no end.
        unsafe {
            if out.len() < FEWEST_STREAMED {
                self.pack_raw(base, position, out);
            } else if self.copies(out.len()) {
                copy::pack_streaming(&self.root, anywhere(base), position, out);
            }
        }
    }

    /// Stores `bytes` as the message's bytes from `position` on. The first element's offset 0 is `base`, which may be
    /// null if the offsets are addresses. A plan of size 0 copies nothing.
    ///
    /// # Safety
    /// The bytes of memory that the range names must be writable, must not be used meanwhile, and must not overlap
    /// `bytes`. No other byte is read or written. `position + bytes.len()` must not overflow.
    #[inline]
    pub unsafe fn unpack_raw(&self, base: *mut u8, position: usize, bytes: &[u8]) {
        if !self.copies(bytes.len()) {
            return;
        }
        // SAFETY: the caller vouches for the range, the root has no end, and these cursors only read.
        unsafe {
            if bytes.len() < FEWEST_PREFETCHED {
                self.root.copy(anywhere(base), position, bytes.len(), &mut Unpacker::new(bytes.as_ptr()));
            } else {
                copy::unpack_prefetching(&self.root, anywhere(base), position, bytes);
            }
        }
    }

    #[inline]
    fn copies(&self, len: usize) -> bool {
        len > 0 && self.size() > 0
    }
}

/// `base`, free of its tie to one allocation: offsets may lead from it, or from null, into any other.
#[inline]
fn anywhere(base: *const u8) -> *mut u8 {
    ptr::with_exposed_provenance_mut(base.expose_provenance())
}
