//! Internal to rustmx, with no stable interface: libibverbs and libmlx5, loaded at run time.
//!
//! [`abi`] holds the C types. The rest are owning handles: each keeps alive whatever must be destroyed after it.

pub mod abi;
#[allow(unsafe_code)]
mod context;
#[allow(unsafe_code)]
mod handle;
#[allow(unsafe_code)]
mod library;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod mlx5dv;
#[allow(unsafe_code)]
mod offloads;
#[allow(unsafe_code)]
mod queues;

pub use context::{Context, Device, Event};
pub use library::{Library, LoadError};
pub use memory::MemoryRegion;
pub use offloads::Offloads;
pub use queues::{AddressHandle, CompletionQueue, QueuePair, QueuePairSpec, SharedReceiveQueue};
