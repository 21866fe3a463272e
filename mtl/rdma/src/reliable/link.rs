//! What RC and DC keep for each peer: its QP, and the credits in both directions.

use super::ReliableService;
use super::packet::{Header, PacketKind};
use crate::adapter::Adapter;
use crate::driver::Fill;

/// Frames that a peer may send before we return credits. Four peers can flood us before any meets an empty queue.
pub const WINDOW: u16 = 128;
pub const NO_QP: u32 = u32::MAX;

/// What has happened since a peer was last heard.
#[derive(Default)]
pub struct Silence {
    /// Since the last keepalive.
    pub checks: u8,
    /// Sends that found no credit.
    pub stalls: u8,
}

/// All that an idle peer costs, but for its entry among the senders.
#[derive(Default)]
pub struct Link<T> {
    /// The QP that it may post on, or [`NO_QP`].
    pub qp: u32,
    pub credits: u16,
    /// Frames received for which no credit has been returned.
    pub owed: u16,
    /// It has asked the policy for a QP.
    pub waiting: bool,
    /// That has been so since the warning.
    pub overdue: bool,
    pub failed: bool,
    /// It needs no [`PacketKind::Hello`], or has been sent ours.
    pub greeted: bool,
    /// It is in `Iface::keepalives`.
    pub keepalive_due: bool,
    /// A packet has come from it.
    pub heard: bool,
    pub silence: Silence,
    /// The longest read that both cards take, which is zero if either takes none.
    pub read_limit: u32,
    pub token: u64,
    pub target: T,
}

impl<T> Link<T> {
    /// The header of the next packet, which takes along the credits that are owed.
    pub fn header(&mut self, kind: PacketKind, adapter: &Adapter) -> Header {
        Header::new(kind, std::mem::take(&mut self.owed), adapter.address.token.get())
    }

    /// Spends a credit on the frame that `fill` writes behind its header, and returns the packet's length.
    #[inline(always)]
    pub fn write_frame<S: ReliableService>(&mut self, adapter: &Adapter, packet: &mut [u8], fill: impl Fill) -> usize {
        self.credits -= 1;
        self.header(PacketKind::Frame, adapter).write::<S>(packet, fill)
    }

    /// Counts a packet that has arrived, unless it returns more `credits` than were out.
    pub fn count_received(&mut self, credits: u32, is_frame: bool) -> bool {
        let credits = u64::from(self.credits) + u64::from(credits);
        if credits <= WINDOW.into() {
            (self.credits, self.owed) = (credits as u16, self.owed.wrapping_add(is_frame.into()));
            self.silence = Silence::default();
        }
        credits <= WINDOW.into()
    }
}
