//! Memory layouts compiled into plans that pack and unpack any byte range.
//!
//! A [`Layout`] says where the bytes of one element lie. A *message* is any number of elements, a fixed extent apart,
//! with their bytes packed end to end. A [`Plan`] copies any range of a message, in any order and from any thread,
//! and touches no byte of memory but those of the range.
//!
//! ```
//! use rustmx_datatype::{Layout, Plan};
//!
//! // One column of a matrix with three rows of four bytes. The next column is one byte further on.
//! let matrix = *b"abcdefghijkl";
//! let plan = Plan::compile(Layout::new().blocks(0, 1, 3, 4), 1)?;
//!
//! let mut packed = [0; 5];
//! plan.pack(&matrix, 0, 1, &mut packed)?;
//! assert_eq!(&packed, b"eibfj");
//!
//! let mut copy = [b'.'; 12];
//! plan.unpack(&mut copy, 0, 1, &packed)?;
//! assert_eq!(&copy, b".b..ef..ij..");
//! # Ok::<(), rustmx_datatype::Error>(())
//! ```
#![warn(missing_docs)]

mod compile;
#[allow(unsafe_code)]
mod copy;
mod error;
mod layout;
#[allow(unsafe_code)]
mod plan;

pub use error::Error;
pub use layout::{Layout, MAX_DEPTH};
pub use plan::Plan;
