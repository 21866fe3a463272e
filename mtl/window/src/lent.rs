//! An origin's buffer, which an operation has until it is released.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice;

use rustmx_transport::Region;

pub struct Lent(Region);

impl Lent {
    pub const NOTHING: Self = Self(Region { address: 0, len: 0 });

    /// # Safety
    /// The bytes stay valid until the operation that takes this is released, and writable if they are its result.
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self(Region::new(start, len))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len
    }

    pub(crate) fn region(&self, range: Range<usize>) -> Region {
        self.0.part(range.start, range.len())
    }

    #[inline]
    pub(crate) fn get(&self, range: Range<usize>) -> &[u8] {
        if range.is_empty() {
            return &[];
        }
        // SAFETY: `new`'s promise, and `region` checks the range.
        unsafe { slice::from_raw_parts(self.region(range.clone()).as_ptr(), range.len()) }
    }

    /// Only of a result.
    #[inline]
    pub(crate) fn get_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        if range.is_empty() {
            return &mut [];
        }
        // SAFETY: as in `get`.
        unsafe { slice::from_raw_parts_mut(self.region(range.clone()).as_ptr(), range.len()) }
    }
}
