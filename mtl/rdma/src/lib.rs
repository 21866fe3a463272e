//! Internal to rustmx, with no stable interface: the five RDMA transports.
//!
//! Three services (`rc`, `dc`, `ud`) run over two drivers (`driver::mlx5`, `driver::verbs`). RC and DC
//! leave reliability to the card and share `reliable`; they differ in how a peer gets a send queue.

mod adapter;
mod address;
mod ah_cache;
#[allow(unsafe_code)]
mod buffers;
mod control;
mod datagram;
mod dc;
mod driver;
mod glance;
mod kind;
mod listing;
mod lookup;
mod offloads;
mod paged;
mod port;
mod rc;
mod rdma;
#[allow(unsafe_code)]
mod registration;
mod reliable;
mod scout;
mod settings;
mod ticker;
mod timeout;
mod ud;

pub use glance::Glance;
pub use kind::{Kind, Service};
pub use listing::{Listing, Reach};
pub use offloads::Feature;
pub use port::{Limits, LinkLayer, Port, PortState, ports};
pub use rdma::Rdma;
pub use registration::expect_peers;
pub use rustmx_memory::{Hooks, memory_released, watch_memory_hooks};
pub use scout::Scout;
pub use settings::{Registration, Settings};
pub use timeout::{TICK, Verdict};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Why something cannot be done, and the remedy where there is one, worded for users.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

const RAISE_THE_LIMIT: &str = "; the limit on locked memory may be too low: raise `ulimit -l`";

impl Error {
    fn is_for_want_of_locked_memory(&self) -> bool {
        self.0.ends_with(RAISE_THE_LIMIT)
    }

    /// A verb failed while we tried to do `action`.
    fn from_verb(action: &str, error: &std::io::Error) -> Self {
        let remedy = match error.raw_os_error() {
            Some(libc::ENOMEM | libc::EPERM) => RAISE_THE_LIMIT,
            Some(libc::EACCES) => "; this user needs to read and write the files in /dev/infiniband",
            _ => "",
        };
        Self(format!("cannot {action}: {error}{remedy}"))
    }

    fn unknown_layout(of: &str) -> Self {
        Self(format!("libmlx5 laid out {of} in an unknown way; unset its MLX5_ variables, or use rc_verbs or ud_verbs"))
    }

    /// Names the port or device on which it happened.
    fn on(self, place: &str) -> Self {
        Self(format!("{place}: {}", self.0))
    }
}

/// Says what we were doing when a verb failed.
trait During<T> {
    fn during(self, action: &str) -> Result<T, Error>;
}

impl<T> During<T> for std::io::Result<T> {
    fn during(self, action: &str) -> Result<T, Error> {
        self.map_err(|error| Error::from_verb(action, &error))
    }
}

/// A panic aborts the process, so a poisoned lock is seen only by tests that have already failed.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
