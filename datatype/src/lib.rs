//! Memory layouts compiled into plans that pack and unpack any byte range.

mod error;
mod layout;
#[allow(unsafe_code)]
mod plan;

pub use error::Error;
pub use layout::{Layout, MAX_DEPTH};
pub use plan::Plan;
