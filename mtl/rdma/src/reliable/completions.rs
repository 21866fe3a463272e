//! What RC and DC do with each CQE.

use super::link::WINDOW;
use super::packet::{Header, PacketKind, header_len};
use super::qp::Work;
use super::{Iface, QpPolicy};
use crate::driver::{Cqe, Driver, Fault, SendQueue, WqeIndex};
use rustmx_transport::{PeerId, Polling, Sink};

pub const MALFORMED: &str = "it sent a malformed packet";

impl<S: QpPolicy> Iface<S> {
    /// Takes any CQE, and gives `sink` its frame if it has one.
    #[inline(always)]
    pub(super) fn handle(&mut self, qpn: u32, cqe: Cqe, sink: &mut impl Sink) -> Polling {
        if S::Driver::MATCHES_TAGS {
            self.handle_with_tags(qpn, cqe, sink);
            return Polling::Continue;
        }
        self.handle_untagged(qpn, cqe, sink)
    }

    #[inline(always)]
    pub(super) fn handle_untagged(&mut self, qpn: u32, cqe: Cqe, sink: &mut impl Sink) -> Polling {
        match cqe {
            Cqe::Received(packet) => {
                let plain = self.receive_plain(qpn, packet).map(|(peer, _)| peer);
                if let Some(peer) = plain.or_else(|| self.receive_slowly(qpn, packet, sink)) {
                    return sink.frame(peer, &packet[header_len::<S>()..]);
                }
            }
            Cqe::ReceiveFailed(Fault::Aborted) | Cqe::Tagged(_) => {}
            Cqe::ReceiveFailed(Fault::Device) => self.device_died(),
            Cqe::ReceiveFailed(fault @ Fault::Refused(_)) => self.fail_all(&fault),
            Cqe::ReceiveFailed(fault) => self.blame(qpn, &fault),
            Cqe::Sent(position, result) => self.wqe_completed(qpn, position, result),
        }
        Polling::Continue
    }

    /// Takes a frame from the same peer as the last, which needs nothing but counting. Leaves any other packet alone.
    #[inline(always)]
    pub(super) fn receive_plain<'p>(&mut self, qpn: u32, packet: &'p [u8]) -> Option<(PeerId, &'p [u8])> {
        let (sender, peer) = self.last_sender;
        if packet.len() <= header_len::<S>() {
            return None;
        }
        let (header, frame) = Header::parse::<S>(qpn, packet)?;
        if header.sender != sender {
            return None;
        }
        let link = self.links.get_mut(peer)?;
        (link.owed != WINDOW / 2 - 1 && link.count_received(header.control, true)).then_some((peer, frame))
    }

    /// Takes any packet, and returns the sender if it is a sound frame.
    #[inline(never)]
    pub(super) fn receive_slowly(&mut self, qpn: u32, packet: &[u8], sink: &mut dyn Sink) -> Option<PeerId> {
        let Some((header, body)) = Header::parse::<S>(qpn, packet) else {
            self.blame(qpn, &MALFORMED);
            return None;
        };
        let peer = self.sender(header.sender).or_else(|| {
            S::meet(self, packet, sink);
            self.sender(header.sender)
        });
        let Some((peer, link)) =
            peer.and_then(|peer| Some((peer, self.links.get_mut(peer).filter(|link| !link.failed)?)))
        else {
            self.dropped_packets += 1;
            return None;
        };
        self.last_sender = (header.sender, peer);
        if !link.heard {
            (link.heard, self.heard) = (true, self.heard + 1);
        }
        let is_frame = header.kind() == Some(PacketKind::Frame) && !body.is_empty();
        let sound = link.count_received((header.control as u16).into(), is_frame);
        match header.kind().filter(|_| sound) {
            Some(_) if is_frame => {
                if link.owed == WINDOW / 2 {
                    // No frame of ours has taken the credits along, so they need a packet of their own.
                    self.grants_due.push_back(peer);
                    self.schedule_housekeeping();
                }
                return Some(peer);
            }
            Some(PacketKind::Grant | PacketKind::Hello) => {}
            _ => self.fail(peer, &MALFORMED),
        }
        None
    }

    /// Fails the peer that is connected to `qpn`. Many send to a DCT, so nobody is blamed for that.
    #[cold]
    pub(super) fn blame(&mut self, qpn: u32, cause: &dyn std::fmt::Display) {
        self.dropped_packets += 1;
        if let Some(qp) = S::qp_of(self, qpn) {
            self.fail(self.qps[qp as usize].owner, cause);
        }
    }

    #[inline(never)]
    pub fn wqe_completed(&mut self, qpn: u32, position: WqeIndex, result: Result<(), Fault>) {
        let Some(index) = S::qp_of(self, qpn) else { return };
        let qp = &mut self.qps[index as usize];
        let tail = qp.sq.cursors().tail;
        qp.sq.complete(position);
        self.spare_cqes += i32::from(qp.sq.cursors().tail.wrapping_sub(tail));
        let (drained, holds) = (qp.is_idle(), !qp.held.is_empty());
        if let Err(fault) = result {
            qp.broken = true;
            let owner = qp.owner;
            self.fail(owner, &fault);
        }
        if holds {
            self.release_completed(index as usize, result.is_ok());
        }
        if drained {
            S::qp_drained(self, index);
        }
    }

    /// Frees what the QP's completed WQEs held.
    #[inline(never)]
    pub(super) fn release_completed(&mut self, qp: usize, succeeded: bool) {
        while let qp = &mut self.qps[qp]
            && let Some(&(position, work)) = qp.held.front()
            && !qp.sq.cursors().is_outstanding(position)
        {
            qp.held.pop_front();
            qp.buffers -= u16::from(work.buffer().is_some());
            match work {
                Work::Buffer(_) => {}
                Work::Piece(transfer) => self.piece_completed(transfer, succeeded),
                Work::Staged(staged) => self.unstage(staged, succeeded),
            }
            if let Some(buffer) = work.buffer() {
                self.send_buffers.give_back(buffer);
            }
        }
    }
}
