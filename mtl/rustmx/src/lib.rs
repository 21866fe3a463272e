//! Tagged point-to-point messages with MPI's rules, over shared memory and RDMA.

mod address;
mod error;
mod pairing;
mod ports;
mod rails;
mod router;
mod settings;
mod stripes;

pub use error::Error;
pub use settings::Settings;

/// For rustmx's own crates. Nothing here is stable.
#[doc(hidden)]
pub mod internal {
    pub use crate::router::{Place, Router, has_network};
    pub use crate::settings::{SETTINGS, Setting, engine_options, priority, verbose};
    pub use rustmx_rdma::memory_released;
}
