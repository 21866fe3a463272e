//! One RC QP or DCI, and what its outstanding WQEs hold.

use super::{ReliableService, Sq};
use crate::driver::{SendQueue, WqeIndex};
use rustmx_transport::PeerId;
use std::collections::VecDeque;

/// The owner of a QP that no link has.
pub const NOBODY: PeerId = PeerId(u32::MAX);

/// What a WQE holds until it completes.
#[derive(Clone, Copy)]
pub enum Work {
    Buffer(u32),
    Read(usize),
}

/// A QP that sends for one peer at a time. Order holds within it, so its owner changes only while it is idle.
pub struct Qp<S: ReliableService> {
    pub sq: Sq<S>,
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
        self.buffers += u16::from(matches!(work, Work::Buffer(_)));
        self.held.push_back((position, work));
    }

    pub fn is_idle(&self) -> bool {
        self.sq.cursors().outstanding() == 0
    }

    /// Whether its oldest WQE is a read.
    pub fn is_reading(&self) -> bool {
        matches!(self.held.front(), Some(&(position, Work::Read(_))) if position == self.sq.cursors().tail)
    }

    pub fn stop(&mut self) {
        self.broken = true;
        self.receives &= self.sq.stop();
    }
}
