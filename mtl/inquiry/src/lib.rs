//! Internal to rustmx, with no stable interface: how `rustmx why` asks a running rank what it waits for.
//!
//! Each rank keeps a memfd, and looks at its first bytes once a second while it polls. The asker opens it through
//! `/proc/PID/fd`, which the kernel allows only to the process's owner and to root. So a rank needs no thread, socket or
//! signal for this, and can be asked from outside its container's namespaces.

mod answer;
mod file;

pub use answer::{Answer, Rank, Wait};
pub use file::{Answerer, Asker, LINK};
