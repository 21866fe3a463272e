//! Tagged point-to-point messages with MPI's rules, over shared memory, RDMA and TCP. It needs no MPI.
//!
//! Each process of a job opens an [`Endpoint`] under a rank of its own, and adds its peers from their addresses, which
//! the program carries between them by any means. The example `processes` uses a folder.
//!
//! | To | Call |
//! |---|---|
//! | send or receive a typed slice, and block | [`Endpoint::send_slice`], [`Endpoint::receive_into`], [`Endpoint::receive_vec`] |
//! | have several operations under way on borrowed slices | [`Endpoint::scope`] |
//! | start one that owns its bytes, and so may outlive the caller | [`Endpoint::send`], [`Endpoint::receive`], and then [`Endpoint::wait`] |
//! | wait for any of several, or with a time limit | [`Endpoint::wait_any`], [`Endpoint::wait_timeout`], and the same on a [`Scope`] |
//!
//! Matching follows MPI: of one sender's messages that fit a receive, it takes the first sent, and of the receives that
//! fit a message, the first posted takes it. Warnings, and the reasons for each choice of transport, go to `tracing`.
//! If a process hangs, the command `rustmx why PID` says what its endpoints are waiting for.
//!
//! ```
#![doc = include_str!("../examples/greeting.rs")]
//! ```
#![warn(missing_docs)]

mod element;
mod endpoint;
mod error;
mod held;
mod request;
mod roster;
mod scope;
mod settings;
mod slices;
mod status;
mod waits;

pub use element::Element;
pub use endpoint::{Endpoint, MAX_TAG};
pub use error::Error;
pub use request::{Completion, Failure, Request};
pub use scope::{Pending, Scope};
pub use settings::Settings;
pub use status::Status;

/// So that the manual's programs are compiled as tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;
