//! MPI programs that test rustmx, and the launcher that runs them under the real `mpirun`.
//!
//! The `mpi-cases` binary holds the [`cases`]. The harness in `tests/mpirun` starts it through a [`Launcher`].

#[macro_use]
mod watchdog;

pub mod cases;
mod fabrics;
mod launcher;
mod pattern;
pub mod runner;
pub mod settings;
mod talk;
#[allow(unsafe_code)]
mod wrapper;

pub use launcher::{Launcher, Layer, Outcome};
