//! MPI's rules as tests that run on every transport, and a seeded network to run engines on.

mod buffer;
mod fabric;
mod job;
pub mod network;
pub mod rules;

pub use buffer::{TestBuffer, pattern_bytes};
pub use fabric::{Fabric, Names, World, routers};
pub use job::{ANY_SOURCE, ANY_TAG, Job, Op};
