//! Drives any provider through libibverbs.

mod inbox;
mod send;

use super::{Driver, INLINE_CONNECTED};
use crate::{During, Error};
use inbox::{Receives, VerbsInbox};
use rustmx_verbs_sys::{AddressHandle, CompletionQueue, QueuePair, QueuePairSpec, SharedReceiveQueue};
use std::sync::Arc;

pub enum Verbs {}

pub struct VerbsPath {
    handle: AddressHandle,
    queue: u32,
    key: u32,
}

impl Driver for Verbs {
    type Path = VerbsPath;
    type Queue = send::VerbsQueue;
    type SharedInbox = VerbsInbox;
    type OwnInbox = VerbsInbox;

    fn datagram_path(handle: AddressHandle, queue: u32, key: u32) -> Result<VerbsPath, Error> {
        Ok(VerbsPath { handle, queue, key })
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
