//! Takes send buffers back from peers that do not acknowledge, so that any number of them hold up nobody else.
//!
//! Their packets wait on the heap, and borrow a buffer for each copy that is sent. The channel takes no new frame
//! until all have been acknowledged, so it never has packets both parked and in flight.

use super::channel::FIRST_WAIT;
use super::packet::{ACK_NOW, BARE_ACK, BUSY, Header, RESEND};
use super::protocol::{Index, Protocol};
use super::wire::Wire;

/// Parked packets that may be on their way at once, so that a full window needs eight round trips.
const BURST: usize = 16;

impl<W: Wire> Protocol<W> {
    /// Parks all that is in flight. A packet must just have been resent.
    #[cold]
    pub(super) fn park(&mut self, index: Index) {
        let channel = &mut self.channels[index as usize];
        let (parked, mut buffer) = (&mut channel.stash.get_or_insert_default().parked, channel.oldest);
        for _ in 0..channel.in_flight {
            let flight = self.flights[buffer];
            parked.packets.push_back(self.wire.sent_packet(buffer, flight.len.into()).into());
            // Not even the first copy is known to have left.
            self.wire.free_unacknowledged(buffer);
            buffer = flight.next;
        }
        (parked.sent, channel.in_flight, channel.recovering, channel.ready) = (0, 0, 0, false);
    }

    /// Takes the acknowledgement of a packet that arrived, and sends more if the peer is taking them.
    pub(super) fn acknowledge_parked(&mut self, index: Index, header: &Header) {
        let channel = &mut self.channels[index as usize];
        let Some(parked) = channel.stash.as_mut().map(|stash| &mut stash.parked) else { return };
        let first = channel.state.next.wrapping_sub(parked.packets.len() as u32);
        let count = header.ack.get().wrapping_sub(first) as usize;
        let flags = if header.flags.get() & BARE_ACK == 0 { 0 } else { header.flags.get() };
        if count > parked.packets.len() || (count == 0 && flags & RESEND == 0) {
            return;
        }
        parked.packets.drain(..count);
        parked.sent = if flags & RESEND == 0 { parked.sent.saturating_sub(count) } else { 0 };
        (channel.waited, channel.wait, channel.silence) = (0, FIRST_WAIT, 0);
        if flags & BUSY == 0 && self.send_parked(index, BURST) {
            self.acknowledge(index, ACK_NOW);
        }
        self.channels[index as usize].tidy();
    }

    /// The timer has run out, so whatever was on its way is lost.
    pub(super) fn retry_parked(&mut self, index: Index) {
        if let Some(stash) = &mut self.channels[index as usize].stash {
            stash.parked.sent = 0;
        }
        self.send_parked(index, 1);
    }

    /// Sends until `most` are on their way, and says whether it sent any.
    fn send_parked(&mut self, index: Index, most: usize) -> bool {
        let channel = &mut self.channels[index as usize];
        let Some(parked) = channel.stash.as_mut().map(|stash| &mut stash.parked) else { return false };
        let before = parked.sent;
        while let Some(packet) = parked.packets.get(parked.sent).filter(|_| parked.sent < most)
            && self.wire.spare_buffers() > 0
            && self.wire.has_room()
        {
            let buffer = self.wire.take_buffer();
            self.wire.buffer(buffer, packet.len()).copy_from_slice(packet);
            self.wire.send(&channel.av, buffer, packet.len(), true);
            self.wire.free_buffer(buffer, true);
            parked.sent += 1;
            self.retransmissions += 1;
        }
        parked.sent > before
    }
}
