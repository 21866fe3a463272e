//! Memory on a GPU, which the processor must not touch.
//!
//! A [`Buffer`] is one message's part of it. Its bytes are staged through pinned chunks, or else copied from a neighbour's
//! mapping, or lent to a card. All of it goes through one [`Driver`], which [`start`] takes for the life of the process.

mod buffer;
#[allow(unsafe_code)]
mod cuda;
#[allow(unsafe_code)]
mod cuda_abi;
pub(crate) mod direct;
#[allow(unsafe_code)]
mod driver;
#[allow(unsafe_code)]
mod ipc;
mod kept;
mod process;
#[allow(unsafe_code)]
mod queues;
mod shape;
#[allow(unsafe_code)]
mod staging;
mod tile;

pub use buffer::Buffer;
pub use cuda::{Cuda, DeviceInfo, Owned};
pub use direct::{has_peermem, is_lent};
pub use driver::{Direction, Driver, Error, Event, Place, Stream};
pub use ipc::IPC_KEY;
pub use process::{Backend, COUNTERS, Choice, Options, counters, cuda, locate, start};
pub use shape::{Shape, ShapeBuilder};

use std::time::Duration;

/// Reopening takes a millisecond or so, which is nothing beside this.
const LONGEST_IDLE: Duration = Duration::from_secs(5);

/// Closes the mappings and registrations that have long been idle, since they keep freed memory from its next user.
pub fn tidy() {
    ipc::close_idle(LONGEST_IDLE);
    direct::close_idle(LONGEST_IDLE);
}

/// Closes every mapping. Streams and pinned chunks stay, since a program may have destroyed their context by now.
pub fn stop() {
    ipc::close_idle(Duration::ZERO);
}
