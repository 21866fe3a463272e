//! Posting and polling. A driver does not know which service uses it.

mod cq;
mod fault;
pub mod mlx5;
mod slots;
#[allow(unsafe_code)]
mod sq;
mod tags;
pub mod verbs;

pub use cq::{Cq, Cqe, REFILL_BATCH, Watch};
pub use fault::Fault;
pub use sq::*;
pub use tags::{Change, Landing, TagCqe, TagHeader};

use crate::Error;
use crate::address::Address;
use rustmx_verbs_sys::{AddressHandle, CompletionQueue, QueuePair, QueuePairSpec, SharedReceiveQueue};
use std::sync::Arc;

/// One way to work a card's queues: [`mlx5`] writes WQEs and reads CQEs itself, and [`verbs`] calls libibverbs.
pub trait Driver: Sized + Send + 'static {
    /// An address vector: where a datagram or DC packet goes.
    type Av: Send;
    /// An address handle: the part of an AV that peers may share. Two with the same bytes are interchangeable.
    type Ah: AsRef<[u8]> + Send;
    type Sq: SendQueue<Av = Self::Av>;
    /// A CQ whose receives come from an SRQ.
    type SrqCq: Cq;
    /// A CQ whose receives come from one QP's own receive queue.
    type RqCq: Cq;

    /// Whether its SRQ has a tag list, so that every packet starts with the card's opcode.
    const MATCHES_TAGS: bool = false;

    /// Also returns the LID, or whatever else stands in its place, if the AH leaves that out.
    fn ah(handle: AddressHandle, to: &Address) -> Result<(Self::Ah, u16), Error>;

    /// `key` is that of a DCT or, in its top half, of a UD QP. It may be `compact` if the card and the path allow.
    fn av(ah: &Self::Ah, lid: u16, qpn: u32, key: u64, compact: bool) -> Self::Av;

    /// `service` is `IBV_QPT_RC` or `IBV_QPT_UD`. The driver chooses `spec.inline`.
    fn queue_pair(service: u32, spec: QueuePairSpec) -> Result<Arc<QueuePair>, Error>;

    /// Each posts `slots` receives of `len` bytes.
    /// Nothing may have completed on the CQ yet, and nothing else may poll it.
    fn cq_with_srq(
        cq: &Arc<CompletionQueue>,
        srq: &Arc<SharedReceiveQueue>,
        slots: usize,
        len: usize,
    ) -> Result<Self::SrqCq, Error>;

    fn cq_with_rq(qp: &Arc<QueuePair>, slots: usize, len: usize) -> Result<Self::RqCq, Error>;
}
