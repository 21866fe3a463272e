//! The packed side of a copy. Each kernel is written once, and its cursor decides the direction.

use super::{divide, moves};

/// The most bytes that a kernel moves between two calls of [`Cursor::advance`]. Few enough that a cursor's prefetches
/// or streaming stores overlap the kernel's work, and enough to pay for starting its loop.
pub(super) const BATCH: usize = 768;

pub(crate) trait Cursor {
    /// Whether bytes go from the layout's memory to the cursor.
    const PACKS: bool;

    /// The place of the next packed bytes: as many as are left, up to [`BATCH`].
    fn at(&mut self) -> *mut u8;

    /// # Safety
    /// The `len` bytes at [`Cursor::at`] have just been copied.
    unsafe fn advance(&mut self, len: usize);

    /// Copies `len` contiguous bytes, however many.
    ///
    /// # Safety
    /// The copy contract.
    #[inline(always)]
    unsafe fn run(&mut self, memory: *mut u8, len: usize) {
        let (to, from) = if Self::PACKS { (self.at(), memory) } else { (memory, self.at()) };
        // SAFETY: both sides hold `len` bytes. A cursor that lends only a batch at a time overrides this method.
        unsafe {
            moves::any(to, from, len);
            self.advance(len);
        }
    }
}

/// A cursor that is only a pointer.
pub(crate) struct Direct<const PACKS: bool>(pub *mut u8);
pub(crate) type Packer = Direct<true>;
pub(crate) type Unpacker = Direct<false>;

impl<const PACKS: bool> Direct<PACKS> {
    pub fn new(packed: *const u8) -> Self {
        Self(packed.cast_mut())
    }
}

impl<const PACKS: bool> Cursor for Direct<PACKS> {
    const PACKS: bool = PACKS;

    #[inline(always)]
    fn at(&mut self) -> *mut u8 {
        self.0
    }

    #[inline(always)]
    unsafe fn advance(&mut self, len: usize) {
        self.0 = self.0.wrapping_add(len);
    }
}

/// A kernel whose packed bytes are units of one size, no longer than [`moves::LONGEST_UNIT`].
pub(super) trait Units {
    fn unit(&self) -> usize;

    /// Copies `count` whole units from unit `first` on.
    ///
    /// # Safety
    /// Their bytes are valid in `memory` and at `packed`.
    unsafe fn whole<C: Cursor>(&self, memory: *mut u8, first: usize, count: usize, packed: *mut u8);

    /// Copies a range within unit `index`.
    ///
    /// # Safety
    /// The copy contract.
    unsafe fn part<C: Cursor>(&self, memory: *mut u8, index: usize, skip: usize, len: usize, cursor: &mut C);

    /// # Safety
    /// The copy contract.
    #[inline(never)]
    unsafe fn copy<C: Cursor>(&self, memory: *mut u8, skip: usize, mut len: usize, cursor: &mut C) {
        let unit = self.unit();
        let (mut index, skip) = divide(skip, unit);
        // SAFETY: the head, the batches and the tail divide the caller's range, and no batch exceeds `BATCH`.
        unsafe {
            if skip > 0 {
                let head = len.min(unit - skip);
                self.part(memory, index, skip, head, cursor);
                (index, len) = (index + 1, len - head);
            }
            let (mut count, tail) = divide(len, unit);
            let batch = if len <= BATCH { count } else { BATCH / unit };
            while count > 0 {
                let now = count.min(batch);
                self.whole::<C>(memory, index, now, cursor.at());
                cursor.advance(now * unit);
                (index, count) = (index + now, count - now);
            }
            if tail > 0 {
                self.part(memory, index, 0, tail, cursor);
            }
        }
    }
}
