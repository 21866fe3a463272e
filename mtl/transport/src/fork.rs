//! Descriptors that `fork` closes in the child. Linux has no flag for that.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// A bit for each descriptor up to Linux's usual ceiling, which the child can read without a lock.
static MARKS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

extern "C" fn close_all() {
    for (word, marks) in (0..).zip(&MARKS).take(WORDS_USED.load(SeqCst)) {
        let marks = marks.swap(0, SeqCst);
        for bit in (0..64).filter(|bit| marks >> bit & 1 == 1) {
            // SAFETY: its owner promised that no child uses it.
            unsafe { libc::close(64 * word + bit) };
        }
    }
}

pub struct CloseOnFork {
    descriptor: usize,
    owner: u32,
}

impl CloseOnFork {
    /// # Safety
    /// The descriptor stays open until this is dropped, and no child uses or closes it.
    pub unsafe fn new(descriptor: BorrowedFd) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler takes no lock, and the C library forgets it when this library is unloaded.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_all)) });
        let descriptor = descriptor.as_raw_fd() as usize;
        WORDS_USED.fetch_max(descriptor / 64 + 1, SeqCst);
        MARKS.get(descriptor / 64).map(|marks| marks.fetch_or(1 << (descriptor % 64), SeqCst));
        Self { descriptor, owner: std::process::id() }
    }

    /// Whether this is a forked child, where the descriptor has been closed.
    pub fn is_inherited(&self) -> bool {
        self.owner != std::process::id()
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        if let Some(marks) = MARKS.get(self.descriptor / 64).filter(|_| !self.is_inherited()) {
            marks.fetch_and(!(1 << (self.descriptor % 64)), SeqCst);
        }
    }
}
