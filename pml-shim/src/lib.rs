//! Internal to rustmx, with no stable interface: the Rust half of the Open MPI component.
//!
//! The C half owns every Open MPI structure and reaches us through `c/rustmx.h`. We reach it through [`host::Host`].
//! The modules that are that boundary allow `unsafe`. Panics abort.

mod buffer;
mod completion;
mod counters;
mod courier;
mod gpu;
mod host;
mod lifecycle;
mod log;
mod messages;
mod plans;
mod state;
mod window_operations;
mod window_staging;
mod windows;
