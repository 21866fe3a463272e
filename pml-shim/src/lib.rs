//! Internal to rustmx, with no stable interface: the Rust half of the Open MPI component.
//!
//! The C half owns every Open MPI structure and reaches us through `c/rustmx.h`. We reach it through [`host::Host`].
//! Every module but `plans` is that boundary, so `unsafe` is allowed throughout. Panics abort.
#![allow(unsafe_code)]

mod buffer;
mod completion;
mod counters;
mod courier;
mod host;
mod lifecycle;
mod log;
mod messages;
#[deny(unsafe_code)]
mod plans;
mod state;
