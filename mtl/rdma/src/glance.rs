//! The result of the short poll, which all three services give.

/// What [`Rdma::glance`](crate::Rdma::glance) found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Glance {
    Nothing,
    /// It gave the sink a frame, and that will do for now.
    Frame,
    /// It gave the sink this many, and a whole poll must follow.
    More(usize),
}
