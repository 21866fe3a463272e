//! Learns when a process gives up registered pages.
//!
//! A card keeps the pages that it pinned, whereas the model follows addresses, and would hide a stale registration.
//! A userfaultfd reports every munmap, mremap, brk and madvise in a range, however it was called.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use crate::abi::*;

pub struct Unmaps {
    pub file: OwnedFd,
}

impl Unmaps {
    pub fn new(file: OwnedFd) -> Option<Self> {
        let features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        let mut api = uffdio_api { api: MODEL_UFFD_API, features: features.into(), ioctls: 0 };
        // SAFETY: the request takes this struct.
        (unsafe { libc::ioctl(file.as_raw_fd(), MODEL_UFFDIO_API, &mut api) } == 0).then_some(Self { file })
    }

    /// Returns false for memory that the kernel cannot watch, such as a mapped file.
    pub fn watch(&self, pages: &Range<u64>) -> bool {
        // No page is ever write-protected, so in this mode the process never waits on a fault.
        let mut request = uffdio_register { range: range(pages), mode: MODEL_UFFDIO_MODE_WP, ioctls: 0 };
        // SAFETY: the request takes this struct.
        unsafe { libc::ioctl(self.file.as_raw_fd(), MODEL_UFFDIO_REGISTER, &mut request) == 0 }
    }

    pub fn forget(&self, pages: &Range<u64>) {
        // SAFETY: the request takes this struct. It fails only if the pages have gone.
        unsafe { libc::ioctl(self.file.as_raw_fd(), MODEL_UFFDIO_UNREGISTER, &range(pages)) };
    }

    /// The next range that was given up. Its process waits in the system call until this reads it.
    pub fn next(&self) -> Option<Range<u64>> {
        let mut bytes = [0; size_of::<uffd_msg>()];
        rustix::io::read(&self.file, &mut bytes).ok()?;
        let message = uffd_msg::from_prefix(&bytes);
        // SAFETY: both views are plain integers.
        let (moved, removed) = unsafe { (message.arg.remap, message.arg.remove) };
        let was_moved = u32::from(message.event) == UFFD_EVENT_REMAP;
        Some(if was_moved { moved.from..moved.from + moved.len } else { removed.start..removed.end })
    }
}

fn range(pages: &Range<u64>) -> uffdio_range {
    uffdio_range { start: pages.start, len: pages.end - pages.start }
}
