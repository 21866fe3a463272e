//! Internal to rustmx, with no stable interface: libibverbs and libmlx5, loaded at run time.
//!
//! [`abi`] holds the C types. The rest are owning handles: each keeps alive whatever must be destroyed after it.

pub mod abi;
#[allow(unsafe_code)]
mod context;
#[allow(unsafe_code)]
mod library;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod mlx5dv;
#[allow(unsafe_code)]
mod queues;

pub use context::{Context, Device, Event};
pub use library::{Library, LoadError};
pub use memory::MemoryRegion;
pub use queues::{AddressHandle, CompletionQueue, QueuePair, QueuePairSpec, SharedReceiveQueue};

use std::{ffi::c_int, io, ptr::NonNull};

/// Most verbs return the error's number, and a few return -1 and set `errno`.
fn check(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(status)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// An object of libibverbs.
struct Handle<T>(NonNull<T>);

impl<T> Handle<T> {
    fn new(created: *mut T) -> io::Result<Self> {
        NonNull::new(created).map(Self).ok_or_else(io::Error::last_os_error)
    }

    /// For a queue, whose rings count against the limit on locked memory.
    fn of_queue(mut create: impl FnMut() -> *mut T) -> io::Result<Self> {
        rustmx_memory::with_room(|| Self::new(create()))
    }

    #[inline]
    fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

#[allow(unsafe_code)]
// SAFETY: libibverbs lets any thread use any of its objects.
unsafe impl<T> Send for Handle<T> {}
#[allow(unsafe_code)]
// SAFETY: it also takes its own locks.
unsafe impl<T> Sync for Handle<T> {}
