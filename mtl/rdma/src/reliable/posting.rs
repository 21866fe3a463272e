//! Posts packets, once their peer has a credit and a QP, and the CQ has room for them to fail.
//!
//! Each WQEBB that is posted or booked counts as one CQE. A short frame goes into booked ones, and so counts nothing.

use super::packet::{self, PacketKind};
use super::qp::{Qp, Work};
use super::queues::FRAME_LIMIT;
use super::{Iface, Link, QpPolicy};
use crate::adapter::Adapter;
use crate::driver::{Fault, Fill, SendQueue, Signal, WqeIndex, copy_of};
use rustmx_transport::{PeerId, SendError};
use zerocopy::IntoBytes;

/// The most CQEs that one post takes, with the no-op that may go before it.
const CQES_PER_POST: i32 = 5;
/// The most that a QP holds once half of all CQEs are taken, so that slow peers leave some for the others.
const SCARCE_CQES_PER_QP: WqeIndex = 16;

impl<S: QpPolicy> Iface<S> {
    #[inline(always)]
    pub(super) fn send(&mut self, to: PeerId, max_len: usize, fill: impl Fill) -> Result<(), SendError> {
        let packet_len = packet::header_len::<S>() + max_len;
        if max_len <= FRAME_LIMIT
            && let Some(link) = self.links.get_mut(to)
            && let Some(qp) = self.qps.get_mut(link.qp as usize)
            && link.credits > 0
            && (link.greeted || !S::NAMES_SENDER)
            && qp.sq.takes_short(S::av(&qp.state), packet_len)
            && self.service.admit(&mut qp.state)
        {
            qp.frames_end = qp.sq.send_short(
                S::av(&qp.state),
                packet_len,
                S::signal(&qp.state),
                #[inline(always)]
                |packet| link.write_frame::<S>(&self.adapter, packet, fill),
            );
            return Ok(());
        }
        let mut fill = Some(fill);
        self.send_slowly(to, max_len, &mut |space| fill.take().map_or(0, |fill| fill(space)))
    }

    /// Takes any frame that is not short, and now and then one that is.
    #[inline(never)]
    fn send_slowly(
        &mut self,
        to: PeerId,
        max_len: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        let max_len = packet::header_len::<S>() + max_len;
        self.send_packet(to, max_len, |link, adapter, packet| link.write_frame::<S>(adapter, packet, fill))
    }

    /// Sends a packet on which `write` spends a credit.
    #[inline(always)]
    pub(super) fn send_packet(
        &mut self,
        to: PeerId,
        max_len: usize,
        write: impl FnOnce(&mut Link<S::Target>, &Adapter, &mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        let copied = self.links.get(to).is_some_and(|link| max_len > S::inline_limit(&link.target));
        let index = self.qp_for_frame(to, copied)?;
        let (Some(link), qp) = (self.links.get_mut(to), &mut self.qps[index]) else {
            return Err(SendError::PeerFailed);
        };
        let write = |packet: &mut [u8]| write(link, &self.adapter, packet);
        let (start, av, signal) = (qp.sq.cursors().head, S::av(&qp.state), qp.signal(self.spare_cqes));
        let posted = match copied.then(|| self.send_buffers.take()).flatten() {
            Some((buffer, memory, slot)) => {
                let len = write(memory.bytes_mut(slot, max_len));
                let posted = qp.sq.send(av, memory.sge(slot, len), Signal::Always);
                match posted {
                    Ok(()) => qp.hold(start, Work::Buffer(buffer)),
                    Err(_) => self.send_buffers.give_back(buffer),
                }
                posted
            }
            None => qp.sq.send_inline(av, max_len, signal, write),
        };
        qp.frames_end = qp.sq.cursors().head;
        self.account(index, posted);
        Ok(())
    }

    /// Says whether all frames on the QP have arrived or its owner has failed, and if not, asks for a CQE.
    pub(super) fn flush_qp(&mut self, index: usize) -> bool {
        let qp = &self.qps[index];
        let alive = self.links.get(qp.owner).is_some_and(|link| !link.failed);
        let awaited = alive && qp.sq.cursors().awaits(qp.frames_end);
        if awaited {
            self.request_cqe(index);
        }
        !awaited
    }

    /// The QP on which `peer` may post one WQE now.
    #[inline]
    pub(super) fn qp_for(&mut self, peer: PeerId) -> Result<usize, SendError> {
        for first_try in [true, false] {
            let link = self.links.get(peer).filter(|link| !link.failed).ok_or(SendError::PeerFailed)?;
            let index = link.qp as usize;
            if let Some(qp) = self.qps.get(index) {
                if !qp.sq.has_room() || !self.has_cq_room() {
                    break;
                } else if self.has_its_cqes(qp) {
                    self.request_cqe(index);
                    break;
                } else if self.service.admit(&mut self.qps[index].state) {
                    return Ok(index);
                }
            }
            if first_try {
                S::find_qp(self, peer);
            }
        }
        Err(SendError::Full)
    }

    /// The same for a packet, which the peer must be able to tell as ours.
    #[inline]
    pub(super) fn qp_for_packet(&mut self, peer: PeerId) -> Result<usize, SendError> {
        let qp = self.qp_for(peer)?;
        if self.links.get_mut(peer).is_some_and(|link| !std::mem::replace(&mut link.greeted, true)) {
            let address = self.adapter.address;
            self.send_control(qp, PacketKind::Hello, address.as_bytes());
            if !self.qps[qp].sq.has_room() || !self.has_cq_room() {
                return Err(SendError::Full);
            }
        }
        Ok(qp)
    }

    /// The same for a frame, which also needs a credit and, if it is `copied`, a buffer.
    pub(super) fn qp_for_frame(&mut self, peer: PeerId, copied: bool) -> Result<usize, SendError> {
        let link = self.links.get_mut(peer).filter(|link| !link.failed).ok_or(SendError::PeerFailed)?;
        if link.credits == 0 {
            self.credit_stalls += u64::from(link.silence.stalls == 0);
            link.silence.stalls = link.silence.stalls.saturating_add(1);
            return Err(SendError::Full);
        }
        let held = self.qps.get(link.qp as usize).map_or(0, |qp| qp.buffers);
        if copied && !self.send_buffers.offers(held.into(), &self.adapter.context) {
            return Err(SendError::Full);
        }
        self.qp_for_packet(peer)
    }

    fn has_cq_room(&self) -> bool {
        self.spare_cqes + self.reserve_cqes >= CQES_PER_POST
    }

    /// Whether the QP holds its share of scarce CQEs. In the last quarter that is one WQE.
    fn has_its_cqes(&self, qp: &Qp<S>) -> bool {
        let share = || if self.spare_cqes > -self.reserve_cqes / 2 { SCARCE_CQES_PER_QP } else { 1 };
        self.spare_cqes <= 0 && qp.sq.cursors().outstanding() >= share()
    }

    /// Follows each post on `qp` but a short one.
    #[inline]
    pub(super) fn account(&mut self, qp: usize, posted: Result<(), Fault>) {
        let run = self.spare_cqes > 0;
        self.spare_cqes -= i32::from(self.qps[qp].sq.book(run));
        if let Err(fault) = posted {
            self.fail(self.qps[qp].owner, &fault);
        }
    }

    /// Has all that is posted on `qp` complete without another post.
    pub fn request_cqe(&mut self, qp: usize) {
        if self.has_cq_room() && !self.qps[qp].broken {
            let Qp { sq, state, .. } = &mut self.qps[qp];
            sq.request_cqe(S::av(state));
            self.spare_cqes -= i32::from(sq.book(false));
        }
    }

    /// A QP that falls silent keeps its CQEs. Before busy ones go short, one after another gives them back.
    pub(super) fn reclaim_cqes(&mut self) {
        if self.spare_cqes < self.reserve_cqes / 4 && !self.qps.is_empty() {
            let qp = self.rounds as usize % self.qps.len();
            self.spare_cqes += i32::from(self.qps[qp].sq.unbook());
            self.request_cqe(qp);
        }
    }

    /// Sends a packet that needs no credit to the owner of `qp`, which has room.
    pub(super) fn send_control(&mut self, qp: usize, kind: PacketKind, body: &[u8]) {
        let Qp { sq, state, owner, .. } = &mut self.qps[qp];
        let Some(link) = self.links.get_mut(*owner) else { return };
        let header = link.header(kind, &self.adapter);
        let fill = copy_of(body);
        let len = packet::header_len::<S>() + body.len();
        let posted = sq.send_inline(S::av(state), len, Signal::Always, |packet| header.write::<S>(packet, fill));
        self.account(qp, posted);
    }
}
