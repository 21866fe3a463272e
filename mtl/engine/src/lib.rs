//! Internal to rustmx, with no stable interface: MPI's point-to-point rules, as a client of the fabric.
//!
//! An operation owns its [`Buffer`] until [`Engine::next_completion`] hands it back, so the caller acts on
//! completions only after its borrow of the engine has ended.

mod arrival;
mod budget;
mod buffer;
mod cancel;
mod client;
mod collectives;
mod counters;
mod engine;
mod failure;
mod flow;
mod group;
mod in_place;
pub mod matching;
mod offload;
mod operation;
mod outgoing;
mod receive;
mod records;
mod remote;
mod rendezvous;
mod report;
mod send;
mod slab;
mod state;
mod to_self;
mod transfer;
mod verdict;
mod watch;
mod wire;

pub use buffer::Buffer;
pub use counters::counter_names;
pub use engine::Engine;
pub use group::Group;
pub use matching::{Envelope, MAX_CONTEXT, Pattern};
pub use operation::{Completion, MessageId, Mode, Outcome, ReceiveId, SendId, Status};
pub use state::Options;
