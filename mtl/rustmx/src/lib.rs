//! Tagged point-to-point messages with MPI's rules, over shared memory and RDMA. It needs no MPI.
//!
//! Each process of a job opens an [`Endpoint`] under a rank of its own, and adds its peers from their addresses, which
//! the program carries between them by any means. A send or a receive owns its buffer until [`Endpoint::wait`] gives it
//! back, in a [`Completion`] or a [`Failure`].
//!
//! Matching follows MPI: of one sender's messages that fit a receive, it takes the first sent, and of the receives that
//! fit a message, the first posted takes it. Warnings, and the reasons for each choice of transport, go to `tracing`.
//!
//! ```
#![doc = include_str!("../examples/greeting.rs")]
//! ```
#![warn(missing_docs)]

mod address;
mod endpoint;
mod error;
mod held;
mod inquiry;
mod inspect;
mod pairing;
mod plans;
mod ports;
mod rails;
mod request;
mod roster;
mod scouting;
// These two are public only through `internal`, but for `Settings`.
#[allow(missing_docs)]
mod router;
#[allow(missing_docs)]
mod settings;
mod stripes;

pub use endpoint::{Endpoint, MAX_TAG};
pub use error::Error;
pub use request::{Completion, Failure, Request, Status};
pub use settings::Settings;

/// For rustmx's own crates. Nothing here is stable.
#[doc(hidden)]
pub mod internal {
    pub use crate::inspect::{all_ports, asks_for_rdma, listed_transports};
    pub use crate::roster::node;
    pub use crate::router::{Place, Router, has_network};
    pub use crate::settings::{
        SETTINGS, Setting, counter_names, engine_options, priority, shortcut, transport_names, verbose,
    };
    pub use rustmx_rdma::{Hooks, memory_released};
}
