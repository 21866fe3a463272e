//! Opens a UD queue pair, for the UD service and for making RC connections.

use crate::adapter::Adapter;
use crate::address::{Address, datagram_key};
use crate::driver::{Driver, REFILL_BATCH, Ringer, SendQueue};
use crate::{During, Error};
use rustmx_verbs_sys::abi::IBV_QPT_UD;
use rustmx_verbs_sys::{CompletionQueue, QueuePairSpec};

/// Every datagram arrives behind room for a global route header.
const ROUTE_HEADER: usize = 40;

/// Twice a peer's window, so that the queue is not what limits a burst.
const SENDS: u32 = 256;

/// Opens a queue pair that can hold `slots` datagrams of `len` bytes, and enters it in the adapter's address.
pub fn open<D: Driver>(
    adapter: &mut Adapter,
    slots: u32,
    len: usize,
    ringer: Ringer,
) -> Result<(D::Queue, D::OwnInbox), Error> {
    let limits = adapter.limits;
    let most = 1 << limits.queue_depth.min(limits.completions / 4).max(1).ilog2();
    let (sends, receives) = (SENDS.min(most), slots.min(most));
    // A driver may fit two requests where one was asked for.
    let entries = 2 * sends + receives + REFILL_BATCH as u32;
    let completions = &CompletionQueue::new(&adapter.context, entries).during("create a completion queue")?;
    let pair = D::queue_pair(IBV_QPT_UD, QueuePairSpec { completions, shared: None, sends, receives, inline: 0 })?;
    adapter.start_datagrams(&pair).during("start a UD queue pair")?;
    adapter.address.queue = pair.number().into();
    let inbox = D::own_inbox(completions, &pair, receives as usize, (ROUTE_HEADER + len).next_multiple_of(64))?;
    Ok((D::Queue::new(pair, ringer)?, inbox))
}

/// The key of a path to the queue pair of the end with this token.
pub fn path_key(token: u64) -> u64 {
    u64::from(datagram_key(token)) << 32
}

/// A path that shares its route with no other.
pub fn path<D: Driver>(adapter: &Adapter, to: &Address) -> Result<D::Path, Error> {
    let (route, lid) = D::route(adapter.handle_for(to)?, to)?;
    Ok(D::path(&route, lid, to.queue.get(), path_key(to.token.get())))
}

/// What the peer sent, of what the card delivered.
#[inline]
pub fn payload(packet: &[u8]) -> Option<&[u8]> {
    packet.get(ROUTE_HEADER..)
}
