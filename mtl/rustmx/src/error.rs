//! What can go wrong, worded for users.

use crate::Status;

/// Its text names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no setting of that name.
    #[error("there is no setting mtl_rustmx_{name}; did you mean mtl_rustmx_{nearest}?")]
    #[non_exhaustive]
    UnknownSetting {
        /// As given.
        name: String,
        /// The real name most like it.
        nearest: &'static str,
    },
    /// A setting cannot take that value.
    #[error("mtl_rustmx_{name} cannot be {value:?}: {allowed}")]
    #[non_exhaustive]
    BadSetting {
        /// The setting.
        name: &'static str,
        /// As given.
        value: String,
        /// What it takes.
        allowed: String,
    },
    /// A transport that is needed cannot be opened, or memory has run out.
    #[error("{0}")]
    Unavailable(String),
    /// A rank or a tag is out of range, or a rank has not been added.
    #[error("{0}")]
    BadArgument(String),
    /// The bytes are not the address of an endpoint that can join this job.
    #[error("cannot add the peer: {0}")]
    BadAddress(String),
    /// A message was longer than its receive's buffer. The rest of it is lost, and its send succeeds.
    #[error(
        "a message of {} bytes from rank {} with tag {} was cut to its buffer's {room}; probe to learn the length",
        status.len, status.source, status.tag
    )]
    #[non_exhaustive]
    Truncated {
        /// The message, with its whole length.
        status: Status,
        /// The buffer's length.
        room: usize,
    },
    /// A message is not a whole number of the elements that it was to be received as.
    #[error(
        "a message of {} bytes from rank {} with tag {} is no whole number of {element}-byte elements; receive it as \
         the type that was sent",
        status.len, status.source, status.tag
    )]
    #[non_exhaustive]
    PartialElement {
        /// The message.
        status: Status,
        /// The size of an element.
        element: usize,
    },
    /// A peer has ended or cannot be reached, for good. Other peers are not affected.
    #[error("{cause}")]
    #[non_exhaustive]
    PeerFailed {
        /// The peer.
        rank: u32,
        /// A sentence that names it, and says what happened.
        cause: String,
    },
    /// The operation was cancelled before it matched.
    #[error("the operation was cancelled")]
    Cancelled,
    /// The endpoint closed with messages that may never arrive.
    #[error("closed before all that was sent had left: a peer is gone, or is making no progress")]
    Unflushed,
}
