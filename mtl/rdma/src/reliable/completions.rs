//! What RC and DC do with each completion.

use super::packet::{Header, PacketKind};
use super::station::{WINDOW, Work};
use super::{Station, Wiring};
use crate::driver::{Fault, Handler, Position, SendQueue};
use rustmx_transport::{Appetite, PeerId, Sink};

pub struct Completions<'a, W: Wiring, S> {
    pub wiring: &'a mut W,
    pub station: &'a mut Station<W>,
    pub sink: &'a mut S,
    pub sated: bool,
}

impl<W: Wiring, S: Sink> Completions<'_, W, S> {
    #[inline(never)]
    fn identify(&mut self, sender: u64, packet: &[u8]) -> Option<PeerId> {
        let peer = self.station.senders.get(&sender).copied().or_else(|| {
            self.wiring.meet(self.station, packet, self.sink);
            self.station.senders.get(&sender).copied()
        });
        self.station.dropped_packets += u64::from(peer.is_none());
        self.station.last_sender = peer.map(|peer| (sender, peer));
        peer
    }

    /// Fails the peer that is connected to `queue`. Many send to a DC target, so nobody is blamed for that.
    #[cold]
    fn blame(&mut self, queue: u32, cause: &dyn std::fmt::Display) {
        self.station.dropped_packets += 1;
        if let Some(lane) = self.wiring.lane_of(self.station, queue) {
            self.station.fail(self.wiring, self.station.lanes[lane as usize].owner, cause);
        }
    }
}

const MALFORMED: &str = "it sent a malformed packet";

impl<W: Wiring, S: Sink> Handler for Completions<'_, W, S> {
    #[inline(always)]
    fn received(&mut self, queue: u32, packet: &[u8]) {
        let Some((header, body)) = Header::parse::<W>(queue, packet) else { return self.blame(queue, &MALFORMED) };
        let peer = match self.station.last_sender {
            Some((sender, peer)) if sender == header.sender => peer,
            _ => match self.identify(header.sender, packet) {
                Some(peer) => peer,
                None => return,
            },
        };
        let Some(link) = self.station.links.get_mut(peer).filter(|link| !link.failed) else { return };
        let credits = u32::from(link.credits) + u32::from(header.credits);
        link.credits = credits as u16;
        if credits <= WINDOW.into() && header.kind == PacketKind::Frame as u16 && !body.is_empty() {
            link.owed = link.owed.wrapping_add(1);
            if link.owed == WINDOW / 2 {
                self.station.owe(peer);
            }
            self.sated = self.sink.frame(peer, body) == Appetite::Sated;
        } else if credits > WINDOW.into()
            || ![PacketKind::Grant as u16, PacketKind::Hello as u16].contains(&header.kind)
        {
            self.station.fail(self.wiring, peer, &MALFORMED);
        }
    }

    fn receive_failed(&mut self, queue: u32, fault: Fault) {
        match fault {
            Fault::Aborted => {}
            Fault::Refused(_) => self.station.fail_all(self.wiring, &fault),
            _ => self.blame(queue, &fault),
        }
    }

    #[inline]
    fn sent(&mut self, queue: u32, position: Position, result: Result<(), Fault>) {
        let Some(index) = self.wiring.lane_of(self.station, queue) else { return };
        let lane = &mut self.station.lanes[index as usize];
        let tail = lane.queue.cursors().tail;
        lane.queue.complete(position);
        self.station.spare_places += i32::from(lane.queue.cursors().tail.wrapping_sub(tail));
        let (drained, holds) = (lane.is_idle(), !lane.held.is_empty());
        if let Err(fault) = result {
            lane.broken = true;
            let owner = lane.owner;
            self.station.fail(self.wiring, owner, &fault);
        }
        if holds {
            self.station.release_completed(index as usize, result.is_ok());
        }
        if drained {
            self.wiring.lane_drained(self.station, index);
        }
    }
}

impl<W: Wiring> Station<W> {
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
                    self.pool.free.push(buffer);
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
