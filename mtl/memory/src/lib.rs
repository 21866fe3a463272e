//! Internal to rustmx, with no stable interface: registrations of users' memory, and how best to copy it.
//!
//! A transport opens a [`Cache`] on a [`Device`], and leases a registration for each transfer. Registrations are kept
//! for reuse only while memory hooks report every page that leaves the process. All devices draw on one limit on
//! locked memory, so whoever pins anything else does so through [`with_room`].
//!
//! Memory that the processor cannot reach is the business of [`gpu`].

mod cache;
mod copy;
#[allow(unsafe_code)]
mod fork;
pub mod gpu;
mod heap;
mod hooks;
mod kernel;
mod machine;
mod non_temporal;
mod process;
mod released;
mod table;

pub use cache::{Cache, Lease, Purpose};
pub use copy::{SHORTEST_STREAMED, Stores, copy_ahead_of, copy_short, copy_with};
pub use heap::release_free_pages;
pub use hooks::{Hooks, hooks_are_trusted, watch_memory_hooks};
pub use machine::{Machine, machine};
pub use process::{transfers_hold_memory, with_room};
pub use released::memory_released;
pub use rustix::param::page_size;

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

/// Whatever can pin pages: for RDMA, a protection domain.
pub trait Device: Send {
    /// Equal for two open devices if, and only if, each can use the other's keys.
    fn identity(&self) -> usize;

    /// Pins whole pages. It fails with `ENOMEM` at the limit on locked memory, and with `EFAULT` if it may not
    /// reach them. Children of `fork` must still get the pages.
    fn register(&self, pages: Range<usize>, writable: bool) -> io::Result<Box<dyn Registration>>;

    /// Registers all of a dmabuf, for writing too, under the addresses `pages`.
    fn register_dmabuf(&self, _file: BorrowedFd, _pages: Range<usize>) -> io::Result<Box<dyn Registration>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether the kernel gives a forked child its own copy of pinned pages.
    fn copies_on_fork(&self) -> bool;
}

/// Pages that stay pinned until this is dropped.
pub trait Registration: Send {
    fn keys(&self) -> Keys;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keys {
    pub local: u32,
    pub remote: u32,
}
