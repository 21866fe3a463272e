//! Opens a UD QP, for the UD service and for control messages.

use crate::adapter::Adapter;
use crate::address::{Address, datagram_key};
use crate::driver::{DoorbellUser, Driver, REFILL_BATCH, SendQueue};
use crate::{During, Error};
use rustmx_verbs_sys::abi::IBV_QPT_UD;
use rustmx_verbs_sys::{CompletionQueue, QueuePairSpec};

/// Every datagram arrives behind room for a GRH.
const GRH_LEN: usize = 40;

/// Twice a peer's window, so that the queue is not what limits a burst.
const SENDS: u32 = 256;

/// Opens a QP that can hold `slots` datagrams of `len` bytes, and enters it in the adapter's address.
pub fn open<D: Driver>(
    adapter: &mut Adapter,
    slots: u32,
    len: usize,
    user: DoorbellUser,
) -> Result<(D::Sq, D::RqCq), Error> {
    let limits = adapter.limits;
    let most = 1 << limits.queue_depth.min(limits.completions / 4).max(1).ilog2();
    let (sends, receives) = (SENDS.min(most), slots.min(most));
    // A driver may fit two WQEs where one was asked for.
    let entries = 2 * sends + receives + REFILL_BATCH as u32;
    let completions = &CompletionQueue::new(&adapter.context, entries).during("create a completion queue")?;
    let qp = D::queue_pair(IBV_QPT_UD, QueuePairSpec { completions, shared: None, sends, receives, inline: 0 })?;
    adapter.start_ud(&qp).during("start a UD queue pair")?;
    adapter.address.qpn = qp.number().into();
    let cq = D::cq_with_rq(&qp, receives as usize, (GRH_LEN + len).next_multiple_of(64))?;
    Ok((D::Sq::new(qp, user)?, cq))
}

/// The key of an AV to the QP of the end with this token.
pub fn av_key(token: u64) -> u64 {
    u64::from(datagram_key(token)) << 32
}

/// An AV that shares its AH with no other.
pub fn av<D: Driver>(adapter: &Adapter, to: &Address) -> Result<D::Av, Error> {
    let (ah, lid) = D::ah(adapter.handle_for(to)?, to)?;
    Ok(D::av(&ah, lid, to.qpn.get(), av_key(to.token.get()), adapter.is_compact_to(to)))
}

/// What the peer sent, of what the card delivered, unless that is under `least` bytes.
#[inline]
pub fn payload(packet: &[u8], least: usize) -> Option<&[u8]> {
    (packet.len() >= GRH_LEN + least).then(|| &packet[GRH_LEN..])
}
