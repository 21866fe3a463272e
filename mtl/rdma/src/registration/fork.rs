//! Fork on a kernel that shares pinned pages with the child (before Linux 5.12).
//!
//! There the parent's next store moves it to a new page, and leaves the card with the old one. libibverbs
//! prevents that by hiding registered pages from children, which then crash if they touch one. We hide
//! only the buffers of transfers that are under way at the fork, and afterwards reuse no older registration.

use super::memory_released;
use crate::ticker::lock;
use std::ops::Range;
use std::sync::{Mutex, Once};

static IN_USE: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

pub fn enter(pages: &Range<usize>) {
    static INSTALLED: Once = Once::new();
    // SAFETY: the handlers may run on any thread, and the C library removes them if this code is unloaded.
    INSTALLED.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
    lock(&IN_USE).push(pages.clone());
}

pub fn leave(pages: &Range<usize>) {
    let mut in_use = lock(&IN_USE);
    if let Some(index) = in_use.iter().position(|entered| entered == pages) {
        in_use.swap_remove(index);
    }
}

pub fn show_to_children(pages: &Range<usize>) {
    advise(pages, libc::MADV_DOFORK);
}

extern "C" fn before_fork() {
    lock(&IN_USE).iter().for_each(|pages| advise(pages, libc::MADV_DONTFORK));
}

extern "C" fn in_parent() {
    lock(&IN_USE).iter().for_each(show_to_children);
    memory_released(0, usize::MAX);
}

/// The parent's transfers are none of the child's, which may fork in its turn.
extern "C" fn in_child() {
    if let Ok(mut in_use) = IN_USE.try_lock() {
        in_use.clear();
    }
}

fn advise(pages: &Range<usize>, advice: i32) {
    // SAFETY: neither advice changes what this process sees. If it fails, nothing better can be done.
    unsafe { libc::madvise(pages.start as *mut _, pages.len(), advice) };
}
