//! What libibverbs returns: objects and statuses.

use std::{ffi::c_int, io, ptr::NonNull};

/// Most verbs return the error's number, and a few return -1 and set `errno`.
pub fn check(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(status)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// An object of libibverbs.
pub struct Handle<T>(pub NonNull<T>);

impl<T> Handle<T> {
    pub fn new(created: *mut T) -> io::Result<Self> {
        NonNull::new(created).map(Self).ok_or_else(io::Error::last_os_error)
    }

    /// For a queue, whose rings count against the limit on locked memory.
    pub fn of_queue(mut create: impl FnMut() -> *mut T) -> io::Result<Self> {
        rustmx_memory::with_room(|| Self::new(create()))
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

// SAFETY: libibverbs lets any thread use any of its objects.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: it also takes its own locks.
unsafe impl<T> Sync for Handle<T> {}
