//! An operation under way, and the two ways in which it ends.

use crate::{Error, Status};

/// Stands for a send or a receive until [`Endpoint::wait`](crate::Endpoint::wait) takes it.
///
/// If it is dropped, the operation goes on, and the endpoint keeps its buffer until it closes.
#[derive(Debug)]
#[must_use = "only `Endpoint::wait` gives the buffer back and reports errors"]
pub struct Request {
    pub(crate) endpoint: u64,
    pub(crate) slot: usize,
}

/// An operation that succeeded.
#[derive(derive_more::Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The message that was sent or received.
    pub status: Status,
    /// The operation's buffer, as long as ever. The message is its first `status.len` bytes.
    #[debug(skip)]
    pub buffer: Vec<u8>,
}

impl Completion {
    /// The part of the buffer that holds the message.
    pub fn message(&self) -> &[u8] {
        &self.buffer[..self.status.len]
    }
}

/// An operation that did not succeed.
#[derive(derive_more::Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Failure {
    /// Why not.
    pub error: Error,
    /// The operation's buffer, as long as ever. After [`Error::Truncated`] it holds the start of the message, and after
    /// [`Error::PeerFailed`] a receive's may hold any part of it. Otherwise it is unchanged.
    #[debug(skip)]
    pub buffer: Vec<u8>,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}
