//! What a driver's CQ offers.

use super::{Fault, TagCqe, WqeIndex};
use crate::Error;

/// CQEs are acknowledged, and receive slots posted again, this many at a time.
pub const REFILL_BATCH: usize = 16;

/// What a CQE says.
pub enum Cqe<'a> {
    Received(&'a [u8]),
    ReceiveFailed(Fault),
    /// The send WQE here has completed, and so have those before it.
    Sent(WqeIndex, Result<(), Fault>),
    /// Only where the driver matches tags.
    Tagged(TagCqe<'a>),
}

/// A CQ, with the receive queue and buffers that complete on it. It posts each buffer again by itself.
pub trait Cq: Watch {
    type Watch: Watch;

    /// Hands over the next CQE and the number of its QP, if there is one.
    fn poll(&mut self, handle: impl FnMut(u32, Cqe)) -> bool;

    /// The same for a sound receive only, which stays in the CQ if `take` returns `None`. A driver may always decline.
    fn poll_receive<T>(&mut self, _take: impl FnOnce(u32, &[u8]) -> Option<T>) -> Option<T> {
        None
    }

    /// Posts the slots that an SRQ started without.
    fn widen(&mut self) -> Result<(), Error>;

    fn watch(&self) -> Self::Watch;

    /// Moves one of this CQ's watches to its next CQE.
    fn rewatch(&self, _watch: &mut Self::Watch) {}
}

/// Looks at a CQ without polling it. A CQ's [`watch`](Cq::watch) does so without its lock, until someone takes a CQE.
pub trait Watch: Send {
    /// False only if a poll would find nothing. Under verbs, only the provider can tell.
    fn may_have_cqe(&self) -> bool {
        true
    }
}

impl Watch for () {}
