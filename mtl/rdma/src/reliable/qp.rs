//! One RC QP or DCI, and what its outstanding WQEs hold.

use super::{ReliableService, Sq};
use crate::driver::{SendQueue, Signal, WqeIndex};
use rustmx_transport::PeerId;
use rustmx_verbs_sys::QueuePair;
use rustmx_verbs_sys::abi::IBV_QPS_ERR;
use std::collections::VecDeque;
use std::sync::Arc;

/// The owner of a QP that no link has.
pub const NOBODY: PeerId = PeerId(u32::MAX);

/// What a WQE holds until it completes.
#[derive(Clone, Copy)]
pub enum Work {
    Buffer(u32),
    /// Of this transfer, whose own memory the card uses.
    Piece(usize),
    Staged(Staged),
}

/// A piece of a transfer that the card brings into a send buffer.
#[derive(Clone, Copy)]
pub struct Staged {
    pub transfer: u32,
    pub buffer: u32,
    pub offset: usize,
    pub len: u32,
}

impl Work {
    pub fn buffer(self) -> Option<u32> {
        match self {
            Self::Buffer(buffer) | Self::Staged(Staged { buffer, .. }) => Some(buffer),
            Self::Piece(_) => None,
        }
    }
}

/// A QP that sends for one peer at a time. Order holds within it, so its owner changes only while it is idle.
pub struct Qp<S: ReliableService> {
    pub sq: Sq<S>,
    /// Where the card matches tags, the owner's packets arrive on this one.
    pub receiver: Option<Arc<QueuePair>>,
    pub state: S::QpState,
    /// All that is outstanding is for this peer.
    pub owner: PeerId,
    /// Just past the last frame. Credits that follow it need not arrive.
    pub frames_end: WqeIndex,
    /// A WQE has failed, so the card flushes the rest.
    pub broken: bool,
    /// It may take from the SRQ.
    pub receives: bool,
    pub buffers: u16,
    pub held: VecDeque<(WqeIndex, Work)>,
}

impl<S: ReliableService> Qp<S> {
    pub fn hold(&mut self, position: WqeIndex, work: Work) {
        self.buffers += u16::from(work.buffer().is_some());
        self.held.push_back((position, work));
    }

    pub fn is_idle(&self) -> bool {
        self.sq.cursors().outstanding() == 0
    }

    /// For a WQE that holds nothing. Once the CQ has no `spare_cqes`, each must bring its own back.
    pub fn signal(&self, spare_cqes: i32) -> Signal {
        if spare_cqes > 0 { S::signal(&self.state) } else { Signal::Always }
    }

    /// Whether its oldest WQE is a piece of a long read or write.
    pub fn is_transferring(&self) -> bool {
        matches!(self.held.front(), Some(&(position, Work::Piece(_))) if position == self.sq.cursors().tail)
    }

    pub fn stop(&mut self) {
        self.broken = true;
        // Its event then comes before the other's. Only a device that has died refuses.
        self.receiver.iter().for_each(|receiver| _ = receiver.move_to(IBV_QPS_ERR, 0, Default::default()));
        self.receives &= self.sq.stop();
    }
}
