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

mod endpoint;
mod error;
mod held;
mod request;
mod roster;
mod settings;
mod status;

pub use endpoint::{Endpoint, MAX_TAG};
pub use error::Error;
pub use request::{Completion, Failure, Request};
pub use settings::Settings;
pub use status::Status;
