//! Tagged point-to-point messages with MPI's rules, over shared memory and RDMA.

mod address;
mod error;
mod router;
mod settings;

pub use error::Error;
pub use settings::Settings;

/// For rustmx's own crates. Nothing here is stable.
#[doc(hidden)]
pub mod internal {
    pub use crate::router::{Place, Router};
    pub use crate::settings::{SETTINGS, Setting, engine_options, priority, verbose};
}
