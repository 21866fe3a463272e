//! Mapped memory, and the ways to put other pages at the same address.

use std::{
    ffi::c_void,
    fs::File,
    io,
    ops::{Deref, DerefMut},
    os::fd::{AsRawFd, FromRawFd},
    ptr, slice,
};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MREMAP_FIXED, MREMAP_MAYMOVE};

pub struct Pages {
    start: *mut c_void,
    len: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Remap {
    UnmapThenMap,
    MapOver,
    /// `mremap` takes the old pages elsewhere, and new ones fill the hole.
    MoveAway,
    /// `mremap` brings other pages here. Open MPI 4.1's memory hooks do not report this.
    MoveOnto,
    DontNeed,
    /// Only one page in the middle is replaced.
    MapOverPart,
}

#[track_caller]
fn mapped(address: *mut c_void) -> *mut c_void {
    assert!(address != libc::MAP_FAILED, "cannot map memory: {}", io::Error::last_os_error());
    address
}

/// # Safety
/// With `MAP_FIXED`, the range must be the caller's.
unsafe fn map(at: *mut c_void, len: usize, flags: i32, fd: i32) -> *mut c_void {
    // SAFETY: the caller's promise.
    mapped(unsafe { libc::mmap(at, len, libc::PROT_READ | libc::PROT_WRITE, flags, fd, 0) })
}

impl Pages {
    pub fn new(len: usize) -> Self {
        // SAFETY: the kernel chooses the address.
        Self { start: unsafe { map(ptr::null_mut(), len, MAP_PRIVATE | MAP_ANONYMOUS, -1) }, len }
    }

    /// Pages at the same address in every rank.
    pub fn at_agreed_address(len: usize) -> Self {
        /// Far from the heap, stacks and libraries, and within a 39-bit address space.
        const ADDRESS: usize = 0x20_0000_0000;
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: the call fails if the range is taken.
        Self { start: unsafe { map(ptr::without_provenance_mut(ADDRESS), len, flags, -1) }, len }
    }

    /// Gigabytes, in huge pages where the kernel has them, which saves most of the page faults.
    pub fn huge(len: usize) -> Self {
        let pages = Self::new(len);
        // SAFETY: advice about our own range.
        unsafe { libc::madvise(pages.start, len, libc::MADV_HUGEPAGE) };
        pages
    }

    /// At least `len` bytes, in which the same `tile` bytes of memory appear over and over.
    pub fn tiled(len: usize, tile: usize) -> Self {
        let pages = Self::new(len.next_multiple_of(tile));
        // SAFETY: the descriptor is new, and the fixed ranges lie inside our own.
        unsafe {
            let fd = libc::memfd_create(c"tile".as_ptr(), 0);
            assert!(fd >= 0, "memfd_create: {}", io::Error::last_os_error());
            let file = File::from_raw_fd(fd);
            file.set_len(tile as u64).unwrap();
            for offset in (0..pages.len).step_by(tile) {
                map(pages.start.byte_add(offset), tile, libc::MAP_SHARED | MAP_FIXED, file.as_raw_fd());
            }
        }
        pages
    }

    /// Puts other physical pages behind the same addresses.
    pub fn remap(&mut self, how: Remap) {
        const FRESH: i32 = MAP_PRIVATE | MAP_ANONYMOUS;
        /// A whole number of pages on every architecture.
        const PART: usize = 64 << 10;
        let (start, len, mut other) = (self.start, self.len, Self::new(self.len));
        other.fill(0);
        // SAFETY: both ranges are ours, and each is mapped again before it is used. A hole is filled with
        // `MAP_FIXED_NOREPLACE`, which fails if another thread took it meanwhile.
        unsafe {
            let refill = |hole| map(hole, len, FRESH | libc::MAP_FIXED_NOREPLACE, -1);
            let shift = |from, onto: *mut c_void| {
                mapped(libc::mremap(from, len, len, MREMAP_MAYMOVE | MREMAP_FIXED, onto));
                refill(from);
            };
            match how {
                Remap::UnmapThenMap => {
                    assert_eq!(libc::munmap(start, len), 0);
                    refill(start);
                }
                Remap::MapOver => _ = map(start, len, FRESH | MAP_FIXED, -1),
                Remap::MoveAway => shift(start, other.start),
                Remap::MoveOnto => shift(other.start, start),
                Remap::DontNeed => assert_eq!(libc::madvise(start, len, libc::MADV_DONTNEED), 0),
                Remap::MapOverPart => {
                    assert!(len >= 2 * PART);
                    map(start.byte_add(PART), PART, FRESH | MAP_FIXED, -1);
                }
            }
        }
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped and ours.
        unsafe { slice::from_raw_parts(self.start.cast(), self.len) }
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped and ours.
        unsafe { slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and no borrow of it is left.
        unsafe { libc::munmap(self.start, self.len) };
    }
}
