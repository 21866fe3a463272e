//! Drives any provider through libibverbs.

mod inbox;
mod send;

use super::{Driver, INLINE_CONNECTED};
use crate::address::Address;
use crate::{During, Error};
use inbox::{Receives, VerbsInbox};
use rustmx_verbs_sys::{AddressHandle, CompletionQueue, QueuePair, QueuePairSpec, SharedReceiveQueue};
use std::sync::Arc;
use zerocopy::IntoBytes;

pub enum Verbs {}

/// The peers on one port share a handle.
pub struct VerbsRoute {
    port: Vec<u8>,
    handle: Arc<AddressHandle>,
}

impl AsRef<[u8]> for VerbsRoute {
    fn as_ref(&self) -> &[u8] {
        &self.port
    }
}

pub struct VerbsPath {
    handle: Arc<AddressHandle>,
    queue: u32,
    key: u32,
}

impl Driver for Verbs {
    type Path = VerbsPath;
    type Route = VerbsRoute;
    type Queue = send::VerbsQueue;
    type SharedInbox = VerbsInbox;
    type OwnInbox = VerbsInbox;

    fn route(handle: AddressHandle, to: &Address) -> Result<(VerbsRoute, u16), Error> {
        let port = [to.lid.as_bytes(), &to.gid.0, &[to.global]].concat();
        Ok((VerbsRoute { port, handle: Arc::new(handle) }, 0))
    }

    fn path(route: &VerbsRoute, _: u16, queue: u32, key: u64) -> VerbsPath {
        VerbsPath { handle: route.handle.clone(), queue, key: (key >> 32) as u32 }
    }

    fn queue_pair(service: u32, spec: QueuePairSpec) -> Result<Arc<QueuePair>, Error> {
        // No attribute gives the inline limit: a provider just refuses more than it has.
        let with = |inline| QueuePair::new(service, QueuePairSpec { inline, ..spec });
        with(INLINE_CONNECTED as u32).or_else(|_| with(64)).or_else(|_| with(0)).during("create a queue pair")
    }

    fn shared_inbox(
        completions: &Arc<CompletionQueue>,
        shared: &Arc<SharedReceiveQueue>,
        slots: usize,
        slot_len: usize,
    ) -> Result<VerbsInbox, Error> {
        VerbsInbox::new(completions, Receives::Shared(shared.clone()), slots, slot_len)
    }

    fn own_inbox(
        completions: &Arc<CompletionQueue>,
        pair: &Arc<QueuePair>,
        slots: usize,
        slot_len: usize,
    ) -> Result<VerbsInbox, Error> {
        VerbsInbox::new(completions, Receives::Own(pair.clone()), slots, slot_len)
    }
}
