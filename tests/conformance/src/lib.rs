//! MPI's rules as tests that run on every transport, and a seeded network to run engines on.

mod buffer;
mod job;
mod medium;
pub mod network;
pub mod rules;

pub use buffer::{TestBuffer, pattern_bytes};
pub use job::{ANY_SOURCE, ANY_TAG, Job, Op};
pub use medium::{Medium, Names, World, open_transports, open_with};
