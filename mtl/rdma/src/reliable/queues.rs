//! The CQ and SRQ of one RC or DC transport, and their sizes.

use super::link::WINDOW;
use crate::adapter::Adapter;
use crate::driver::{Driver, REFILL_BATCH};
use crate::{During, Error};
use rustmx_verbs_sys::{CompletionQueue, Context, QueuePairSpec, SharedReceiveQueue};
use std::io;
use std::sync::Arc;

/// Two packets on most networks: long enough to hide the cost of a WQE, and short enough to overlap copies.
pub const PIECE: usize = 8 << 10;
/// A piece with the engine's header.
pub const FRAME_LIMIT: usize = PIECE + 64;
/// A frame with our header, in whole cache lines.
pub const SLOT_LEN: usize = FRAME_LIMIT + 64;
/// Without a cache each transfer pays for its registrations, which only one of this length earns back.
pub const UNCACHED_FROM: usize = 1 << 20;
/// 16 MiB, of which a quarter is registered at first.
const RECEIVE_SLOTS: u32 = 2048;
/// What cards have. The client searches its copy of the list from end to end.
const MOST_TAGS: u32 = 127;
/// Its append, match, end, removal and rescue, and a share of one sync.
const CQES_PER_TAG: i32 = 6;

/// The queues that all of a transport's QPs complete on and receive through.
#[derive(Clone)]
pub struct SharedQueues {
    completions: Arc<CompletionQueue>,
    shared: Arc<SharedReceiveQueue>,
    depth: u32,
    /// Entries of the CQ that are left for sends.
    pub(super) cqes: i32,
    /// Entries of the SRQ's tag list, if it has one.
    pub(super) tags: u32,
}

impl SharedQueues {
    pub fn open<D: Driver>(
        adapter: &Adapter,
        entries: u32,
        create: fn(&Arc<Context>, u32) -> io::Result<Arc<CompletionQueue>>,
    ) -> Result<(Self, D::SrqCq), Error> {
        // Providers add one to each size, and round up to a power of two.
        let entries = (entries - 1).min(adapter.limits.completions);
        let slots = (RECEIVE_SLOTS - 1).min(adapter.limits.shared_receives).min((1 << (entries + 1).ilog2()) / 2 - 1);
        let completions = create(&adapter.context, entries).during("create a completion queue")?;
        let tags = if D::MATCHES_TAGS { adapter.offloads.tags.min(MOST_TAGS) } else { 0 };
        let shared = match tags {
            0 => SharedReceiveQueue::new(&adapter.context, slots).during("create a shared receive queue")?,
            _ => SharedReceiveQueue::with_tags(&completions, slots, tags).during("create a tag list")?,
        };
        let cq = D::cq_with_srq(&completions, &shared, slots as usize, SLOT_LEN)?;
        let cqes = entries as i32 - (slots + 1).next_power_of_two() as i32 - REFILL_BATCH as i32;
        let cqes = cqes - CQES_PER_TAG * tags as i32;
        Ok((Self { completions, shared, depth: adapter.limits.queue_depth.min(WINDOW.into()), cqes, tags }, cq))
    }

    pub fn spec(&self) -> QueuePairSpec<'_> {
        let Self { completions, shared, depth, .. } = self;
        QueuePairSpec { completions, shared: Some(shared), sends: *depth, receives: 0, inline: 0 }
    }
}
