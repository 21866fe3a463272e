//! Memory between pages that fault on any access.

use std::ops::Range;
use std::{ptr, slice};

pub fn page() -> usize {
    // SAFETY: `sysconf` has no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

pub struct Guarded {
    start: *mut u8,
    len: usize,
}

impl Guarded {
    /// At least `len` zeroed bytes, in whole pages that take memory only once touched.
    pub fn new(len: usize) -> Self {
        let len = len.next_multiple_of(page());
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping disturbs nothing.
        let mapping = unsafe { libc::mmap(ptr::null_mut(), len + 2 * page(), libc::PROT_NONE, flags, -1, 0) };
        assert_ne!(mapping, libc::MAP_FAILED);
        let mut memory = Self { start: mapping.cast::<u8>().wrapping_add(page()), len };
        memory.protect(0..len, libc::PROT_READ | libc::PROT_WRITE);
        memory
    }

    pub fn protect(&mut self, pages: Range<usize>, access: i32) {
        assert!(pages.end <= self.len);
        // SAFETY: the pages are ours, and nothing borrows them.
        assert_eq!(unsafe { libc::mprotect(self.start.add(pages.start).cast(), pages.len(), access) }, 0);
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// `len` bytes that touch the guard before them, or else the one after them.
    pub fn against_guard(&mut self, len: usize, at_start: bool) -> &mut [u8] {
        assert!(len <= self.len);
        // SAFETY: the bytes are ours, and initialised.
        unsafe { slice::from_raw_parts_mut(self.start.add(if at_start { 0 } else { self.len - len }), len) }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made.
        unsafe { libc::munmap(self.start.sub(page()).cast(), self.len + 2 * page()) };
    }
}
