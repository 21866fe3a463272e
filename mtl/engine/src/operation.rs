//! What callers say of an operation, and what they hear of it.

use rustmx_transport::PeerId;

use crate::matching::Envelope;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Standard,
    /// Completes only once a receive has matched.
    Synchronous,
}

/// Names an operation until it completes, and nothing afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SendId(pub u64);

/// Names an operation until it completes, and nothing afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReceiveId(pub u64);

/// A message that `Engine::claim` took out of matching.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MessageId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub source: u32,
    pub tag: i32,
    /// As sent. A shorter buffer took the bytes that fit.
    pub len: usize,
}

impl Status {
    pub(crate) fn of(envelope: Envelope, len: usize) -> Self {
        Self { source: envelope.source, tag: envelope.tag, len }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Sent,
    Received(Status),
    Cancelled,
    /// `Peers::failure` has the cause.
    Failed(PeerId),
}

#[derive(Debug)]
pub struct Completion<B> {
    pub buffer: B,
    pub outcome: Outcome,
}
