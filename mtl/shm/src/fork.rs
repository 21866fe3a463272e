//! Descriptors that `fork` closes in the child. Linux has no flag for that.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Once, OnceLock};

const VACANT: i32 = -1;

/// A list that only grows, so that the child can walk it without a lock.
struct Entry {
    descriptor: AtomicI32,
    next: OnceLock<Box<Entry>>,
}

impl Entry {
    const fn new() -> Self {
        Self { descriptor: AtomicI32::new(VACANT), next: OnceLock::new() }
    }
}

static FIRST: Entry = Entry::new();

extern "C" fn close_all() {
    for entry in std::iter::successors(Some(&FIRST), |entry| entry.next.get().map(Box::as_ref)) {
        let descriptor = entry.descriptor.swap(VACANT, SeqCst);
        if descriptor != VACANT {
            // SAFETY: its owner promised that no child uses it.
            unsafe { libc::close(descriptor) };
        }
    }
}

pub struct CloseOnFork(&'static Entry);

impl CloseOnFork {
    /// # Safety
    /// The descriptor stays open until this is dropped, and no child uses or closes it.
    pub unsafe fn new(descriptor: BorrowedFd) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler takes no lock, and the C library forgets it when this library is unloaded.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_all)) });
        let mut entry = &FIRST;
        while entry.descriptor.compare_exchange(VACANT, descriptor.as_raw_fd(), SeqCst, SeqCst).is_err() {
            entry = entry.next.get_or_init(|| Box::new(Entry::new()));
        }
        Self(entry)
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        self.0.descriptor.store(VACANT, SeqCst);
    }
}
