//! Takes each kind of QP through INIT, RTR and RTS.

use super::Adapter;
use crate::address::{Address, datagram_key};
use rustmx_verbs_sys::QueuePair;
use rustmx_verbs_sys::abi::*;
use std::io;

/// The card waits 4.096 µs × 2^18, about a second, for an acknowledgement: long enough for a congested network.
const ACK_TIMEOUT: u8 = 18;
/// A silent peer fails after seven timeouts. The field holds one more, but Soft-RoCE takes that to mean for ever.
const RETRIES: u8 = 6;
/// Seven means for ever: a receiver that has no buffer posted is busy, not dead.
const RNR_RETRIES: u8 = 7;
/// Code 12 makes such a sender pause for 0.64 ms, in which a polling receiver empties its whole queue.
const RNR_TIMER: u8 = 12;

impl Adapter {
    /// Every attribute of a QP that talks to `peer`. Each step's mask picks from them.
    fn attributes(&self, peer: &Address) -> ibv_qp_attr {
        let reads = self.address.reads.min(peer.reads);
        let atomics = if self.offloads.atomics { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        ibv_qp_attr {
            pkey_index: self.partition_index,
            port_num: self.port,
            qkey: datagram_key(self.address.token.get()),
            // A DCT cannot gain a right later. Only the keys of windows let a peer use these two.
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics,
            ah_attr: self.ah_attr(peer),
            path_mtu: self.address.mtu.min(peer.mtu).into(),
            rq_psn: peer.first_packet(),
            sq_psn: self.address.first_packet(),
            max_rd_atomic: reads,
            max_dest_rd_atomic: reads,
            min_rnr_timer: RNR_TIMER,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: RNR_RETRIES,
            ..Default::default()
        }
    }

    pub fn start_ud(&self, qp: &QueuePair) -> io::Result<()> {
        start(qp, self.attributes(&self.address), &[ON_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN])
    }

    /// Joins a new RC QP to the peer's, whose number is `theirs`.
    pub fn start_rc(&self, qp: &QueuePair, peer: &Address, theirs: u32) -> io::Result<()> {
        let receiving = RECEIVING | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
        let attributes = ibv_qp_attr { dest_qp_num: theirs, ..self.attributes(peer) };
        start(qp, attributes, &[ON_PORT | IBV_QP_ACCESS_FLAGS, receiving, SENDING])
    }

    pub fn start_dci(&self, qp: &QueuePair) -> io::Result<()> {
        let mut attributes = self.attributes(&self.address);
        start(qp, attributes, &[ON_PORT, IBV_QP_AV | IBV_QP_PATH_MTU])?;
        // DC has a limit of its own on reads in flight, which the device's attributes do not give.
        loop {
            match qp.move_to(IBV_QPS_RTS, SENDING, attributes) {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) && attributes.max_rd_atomic > 1 => {
                    attributes.max_rd_atomic /= 2;
                }
                result => return result,
            }
        }
    }

    pub fn start_dct(&self, qp: &QueuePair) -> io::Result<()> {
        start(qp, self.attributes(&self.address), &[ON_PORT | IBV_QP_ACCESS_FLAGS, RECEIVING])
    }
}

const ON_PORT: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
const RECEIVING: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER;
const SENDING: u32 = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

fn start(qp: &QueuePair, attributes: ibv_qp_attr, masks: &[u32]) -> io::Result<()> {
    let states = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS];
    states.into_iter().zip(masks).try_for_each(|(state, &mask)| qp.move_to(state, mask, attributes))
}
