//! A span of this process's memory, as a card or the kernel is told of it.

/// Only numbers: whoever reaches through one needs a promise from an `unsafe` call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub address: usize,
    pub len: usize,
}

impl Region {
    pub fn new(start: *const u8, len: usize) -> Self {
        Self { address: start.expose_provenance(), len }
    }

    pub fn as_ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// The `len` bytes from `offset`, which must lie inside.
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "a part must lie inside its region");
        Self { address: self.address + offset, len }
    }
}
