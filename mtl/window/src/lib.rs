//! Internal to rustmx, with no stable interface: MPI's one-sided operations, as the fabric's guest.
//!
//! An operation is cut into *pieces*, each of which names the target's bytes in full. Whoever can reach those bytes
//! carries a piece out: the origin, where they are mapped; the card, by RDMA; and otherwise the target, which gets it as
//! a frame. An origin takes its frames back from a neighbour that is computing, and goes through the kernel instead.

mod access;
mod action;
mod bounds;
mod card;
mod common;
mod control;
mod create;
mod epochs;
mod error;
mod guest;
mod handle;
mod ledger;
mod lent;
mod link;
mod memory;
mod neighbour;
mod node;
mod on_gpu;
mod operation;
mod origin;
mod reduce;
mod requests;
mod rescue;
mod shape;
mod specification;
mod target;
mod window;
mod wire;

pub use action::Action;
pub use epochs::Lock;
pub use error::Error;
pub use guest::Windows;
pub use handle::{Handle, Host};
pub use ledger::COUNTERS;
pub use lent::Lent;
pub use operation::Operation;
pub use reduce::{Element, ForeignReducer, Operator, Reduction};
pub use shape::{Entry, Shape};
pub use specification::{Flavor, Specification};
