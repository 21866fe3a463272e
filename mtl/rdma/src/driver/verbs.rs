//! Drives any provider through libibverbs.

#[allow(unsafe_code)]
mod cq;
#[allow(unsafe_code)]
mod sq;

use super::{Driver, INLINE_CONNECTED};
use crate::address::Address;
use crate::{During, Error};
use cq::{Receives, VerbsCq};
use rustmx_verbs_sys::{AddressHandle, CompletionQueue, QueuePair, QueuePairSpec, SharedReceiveQueue};
use sq::{VerbsAv, VerbsSq};
use std::sync::Arc;
use zerocopy::IntoBytes;

pub enum Verbs {}

/// The peers on one port share a handle.
pub struct VerbsAh {
    port: Vec<u8>,
    handle: Arc<AddressHandle>,
}

impl AsRef<[u8]> for VerbsAh {
    fn as_ref(&self) -> &[u8] {
        &self.port
    }
}

impl Driver for Verbs {
    type Av = VerbsAv;
    type Ah = VerbsAh;
    type Sq = VerbsSq;
    type SrqCq = VerbsCq;
    type RqCq = VerbsCq;

    fn ah(handle: AddressHandle, to: &Address) -> Result<(VerbsAh, u16), Error> {
        let port = [to.lid.as_bytes(), &to.gid.0, &[to.global]].concat();
        Ok((VerbsAh { port, handle: Arc::new(handle) }, 0))
    }

    fn av(ah: &VerbsAh, _: u16, qpn: u32, key: u64, _: bool) -> VerbsAv {
        VerbsAv { handle: ah.handle.clone(), qpn, key: (key >> 32) as u32 }
    }

    fn queue_pair(service: u32, spec: QueuePairSpec) -> Result<Arc<QueuePair>, Error> {
        // No attribute gives the inline limit: a provider just refuses more than it has.
        let with = |inline| QueuePair::new(service, QueuePairSpec { inline, ..spec });
        with(INLINE_CONNECTED as u32).or_else(|_| with(64)).or_else(|_| with(0)).during("create a queue pair")
    }

    fn cq_with_srq(
        cq: &Arc<CompletionQueue>,
        srq: &Arc<SharedReceiveQueue>,
        slots: usize,
        len: usize,
    ) -> Result<VerbsCq, Error> {
        VerbsCq::new(cq, Receives::Shared(srq.clone()), slots, len)
    }

    fn cq_with_rq(qp: &Arc<QueuePair>, slots: usize, len: usize) -> Result<VerbsCq, Error> {
        VerbsCq::new(qp.completions(), Receives::Own(qp.clone()), slots, len)
    }
}
