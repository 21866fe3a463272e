//! What RC and DC do with each completion.

use super::packet::{Header, PacketKind, header_len};
use super::station::{Silence, WINDOW, Work};
use super::{Station, Wiring};
use crate::driver::{Fault, Handler, Position, SendQueue};
use rustmx_transport::{PeerId, Polling, Sink};

pub struct Completions<'a, W: Wiring, S> {
    pub wiring: &'a mut W,
    pub station: &'a mut Station<W>,
    pub sink: &'a mut S,
    pub polling: Polling,
}

const MALFORMED: &str = "it sent a malformed packet";

impl<W: Wiring> Station<W> {
    /// Takes a frame from the same peer as the last, which needs nothing but counting. Leaves any other packet alone.
    #[inline(always)]
    pub(super) fn receive_plain<'p>(&mut self, queue: u32, packet: &'p [u8]) -> Option<(PeerId, &'p [u8])> {
        let (sender, peer) = self.last_sender;
        if packet.len() <= header_len::<W>() {
            return None;
        }
        let (header, frame) = Header::parse::<W>(queue, packet)?;
        if header.sender != sender {
            return None;
        }
        let link = self.links.get_mut(peer)?;
        let credits = u64::from(link.credits) + u64::from(header.control);
        if credits > WINDOW.into() || link.owed == WINDOW / 2 - 1 {
            return None;
        }
        (link.credits, link.owed) = (credits as u16, link.owed.wrapping_add(1));
        link.silence = Silence::default();
        Some((peer, frame))
    }

    /// Takes any packet, and returns the sender if it is a sound frame.
    #[inline(never)]
    fn receive_slowly(&mut self, wiring: &mut W, queue: u32, packet: &[u8], sink: &mut dyn Sink) -> Option<PeerId> {
        let Some((header, body)) = Header::parse::<W>(queue, packet) else {
            self.blame(wiring, queue, &MALFORMED);
            return None;
        };
        let peer = self.sender(header.sender).or_else(|| {
            wiring.meet(self, packet, sink);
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
        link.silence = Silence::default();
        link.credits = link.credits.saturating_add(header.control as u16);
        match header.kind().filter(|_| link.credits <= WINDOW) {
            Some(PacketKind::Frame) if !body.is_empty() => {
                link.owed = link.owed.wrapping_add(1);
                if link.owed == WINDOW / 2 {
                    // No frame of ours has taken the credits along, so they need a packet of their own.
                    self.creditors.push_back(peer);
                    self.hurry();
                }
                return Some(peer);
            }
            Some(PacketKind::Grant | PacketKind::Hello) => {}
            _ => self.fail(wiring, peer, &MALFORMED),
        }
        None
    }

    /// Fails the peer that is connected to `queue`. Many send to a DC target, so nobody is blamed for that.
    #[cold]
    fn blame(&mut self, wiring: &mut W, queue: u32, cause: &dyn std::fmt::Display) {
        self.dropped_packets += 1;
        if let Some(lane) = wiring.lane_of(self, queue) {
            self.fail(wiring, self.lanes[lane as usize].owner, cause);
        }
    }
}

impl<W: Wiring, S: Sink> Handler for Completions<'_, W, S> {
    #[inline(always)]
    fn received(&mut self, queue: u32, packet: &[u8]) {
        let received = self.station.receive_plain(queue, packet).or_else(|| {
            let peer = self.station.receive_slowly(self.wiring, queue, packet, self.sink)?;
            Some((peer, &packet[header_len::<W>()..]))
        });
        if let Some((peer, frame)) = received {
            self.polling = self.sink.frame(peer, frame);
        }
    }

    fn receive_failed(&mut self, queue: u32, fault: Fault) {
        match fault {
            Fault::Aborted => {}
            Fault::Device => self.station.device_died(self.wiring),
            Fault::Refused(_) => self.station.fail_all(self.wiring, &fault),
            _ => self.station.blame(self.wiring, queue, &fault),
        }
    }

    #[inline(always)]
    fn sent(&mut self, queue: u32, position: Position, result: Result<(), Fault>) {
        self.station.request_completed(self.wiring, queue, position, result);
    }
}

impl<W: Wiring> Station<W> {
    #[inline(never)]
    pub fn request_completed(&mut self, wiring: &mut W, queue: u32, position: Position, result: Result<(), Fault>) {
        let Some(index) = wiring.lane_of(self, queue) else { return };
        let lane = &mut self.lanes[index as usize];
        let tail = lane.queue.cursors().tail;
        lane.queue.complete(position);
        self.spare_places += i32::from(lane.queue.cursors().tail.wrapping_sub(tail));
        let (drained, holds) = (lane.is_idle(), !lane.held.is_empty());
        if let Err(fault) = result {
            lane.broken = true;
            let owner = lane.owner;
            self.fail(wiring, owner, &fault);
        }
        if holds {
            self.release_completed(index as usize, result.is_ok());
        }
        if drained {
            wiring.lane_drained(self, index);
        }
    }

    /// Frees what the lane's completed requests held.
    #[inline(never)]
    pub(super) fn release_completed(&mut self, lane: usize, succeeded: bool) {
        while let lane = &mut self.lanes[lane]
            && let Some(&(position, work)) = lane.held.front()
            && !lane.queue.cursors().is_outstanding(position)
        {
            lane.held.pop_front();
            match work {
                Work::Buffer(buffer) => {
                    lane.buffers -= 1;
                    self.send_buffers.give_back(buffer);
                }
                Work::Read(read) => self.piece_completed(read, succeeded),
            }
        }
    }
}

/// Takes the completions of a transport that is closing.
pub struct Discard;

impl Handler for Discard {
    fn received(&mut self, _: u32, _: &[u8]) {}
    fn receive_failed(&mut self, _: u32, _: Fault) {}
    fn sent(&mut self, _: u32, _: Position, _: Result<(), Fault>) {}
}
