//! Anonymous pages of our own.

use std::io;
use std::ops::Range;
use std::ptr::null_mut;

pub fn page_size() -> usize {
    // SAFETY: no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// A mapping that nothing reads or writes.
pub struct Blank(Range<usize>);

impl Blank {
    pub fn new(len: usize) -> io::Result<Self> {
        let len = len.next_multiple_of(page_size());
        // SAFETY: the kernel chooses addresses that are free.
        let start =
            unsafe { libc::mmap(null_mut(), len, libc::PROT_READ, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self(start.expose_provenance()..start.addr() + len))
    }

    pub fn pages(&self) -> Range<usize> {
        self.0.clone()
    }
}

impl Drop for Blank {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(self.0.start), self.0.len()) };
    }
}
