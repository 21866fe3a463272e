//! Safe forms of what rsmpi cannot say: error codes, persistent and freed requests, several type constructors, and
//! the system calls that the cases need. All of the suite's `unsafe` is here.

/// Makes an MPI call that must succeed.
macro_rules! must {
    ($call:expr) => {{
        let code = $call;
        assert!(code == 0, "{} returned error {code}", stringify!($call));
    }};
}

mod buffer;
mod datatype;
pub mod job;
mod pages;
mod request;
mod route;
pub mod system;
mod window;

pub use buffer::{Buffer, Layout};
pub use datatype::{Datatype, Distribution, Order};
pub use pages::{Pages, Remap};
pub use request::{Matched, Request, Status};
pub use route::{ANY_SOURCE, ANY_TAG, Mode, Route, from, to};
pub use window::Window;

fn int(value: usize) -> i32 {
    value.try_into().expect("too large for an MPI count")
}
