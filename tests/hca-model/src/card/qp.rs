//! What the card knows of a queue pair.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::time::Duration;

use super::cq::Completion;
use super::device::Route;
use super::locked::Footprint;
use super::receive::{Receive, ReceiveRing};
use super::wqe::Request;
use super::{ContextId, Handle, QpId};
use crate::abi::*;
use crate::host::dma::Memory;

#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum Kind {
    #[strum(to_string = "RC QP")]
    Rc,
    #[strum(to_string = "UD QP")]
    Ud,
    #[strum(to_string = "DCI")]
    Dci,
    #[strum(to_string = "DCT")]
    Dct,
}

/// Indices count 64-byte blocks, modulo 65536.
#[derive(Default)]
pub struct SendQueue {
    pub fetched: u16,
    /// The end of the last request whose completion was written. Nothing else frees blocks.
    pub freed: u16,
    pub requests: VecDeque<Request>,
    /// Each with the time when it is due, and the index that it frees up to.
    pub completions: VecDeque<(Duration, u16, Completion)>,
    /// Since when the doorbell record has shown work that was not rung.
    pub unrung_since: Option<Duration>,
}

pub struct Qp {
    pub kind: Kind,
    pub number: u32,
    pub context: ContextId,
    pub memory: Memory,
    pub domain: Handle,
    /// As created: the queues' handles and sizes, and the name by which events know the QP.
    pub init: ib_uverbs_ex_create_qp,
    pub user_index: u32,
    pub dc_key: u64,
    pub srq: Option<Handle>,
    /// The most bytes that a CQE carries, for a receive and for a read.
    pub receive_scatter: u64,
    pub read_scatter: u64,

    /// The address of the doorbell records, and the offset of the doorbell register.
    pub record: u64,
    pub register: usize,
    pub send_ring: u64,
    pub send_blocks: u32,

    pub state: ibv_qp_state,
    pub attributes: ib_uverbs_modify_qp,
    pub route: Option<Route>,
    pub send: SendQueue,
    pub receive: ReceiveRing,
    /// The receives that messages are filling, by sender.
    pub claims: BTreeMap<QpId, Receive>,
}

impl Qp {
    pub fn footprint(&self) -> Footprint {
        let rings = self.receive.address..self.send_ring + u64::from(self.send_blocks * MLX5_SEND_WQE_BB);
        Footprint { context: self.context, rings, record: self.record }
    }

    pub fn path_mtu(&self) -> u64 {
        mtu_bytes(self.attributes.path_mtu)
    }

    pub fn can_receive(&self) -> bool {
        matches!(self.state, IBV_QPS_RTR | IBV_QPS_RTS | IBV_QPS_SQE)
    }
}

/// Decodes an `ibv_mtu`.
pub fn mtu_bytes(code: u8) -> u64 {
    128 << code
}

pub fn state_name(state: ibv_qp_state) -> &'static str {
    match state {
        IBV_QPS_RESET => "RESET",
        IBV_QPS_INIT => "INIT",
        IBV_QPS_RTR => "RTR",
        IBV_QPS_RTS => "RTS",
        IBV_QPS_SQD => "SQD",
        IBV_QPS_SQE => "SQE",
        IBV_QPS_ERR => "ERR",
        _ => "an unknown state",
    }
}

impl fmt::Display for Qp {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} {:#x}", self.kind, self.number)
    }
}
