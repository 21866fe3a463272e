//! The sending half of the UD protocol.

use super::channel::{FIRST_WAIT, SMALLEST_WINDOW};
use super::packet::{ACK_NOW, HEADER_LEN, HELLO, MORE};
use super::protocol::{Flight, Index, Protocol, Wire};
use crate::driver::copy_of;
use crate::ticker::{LONGEST_WAIT, PATIENCE, TICK};
use rustmx_transport::{MIN_FRAME_LIMIT, PeerId, SendError};
use zerocopy::IntoBytes;

/// A hello and the two fragments of a frame.
const BUFFERS_PER_FRAME: usize = 3;

impl<W: Wire> Protocol<W> {
    /// With so few buffers left, peers that are stuck get no more, and acknowledgements are asked for at once.
    const SCARCE: usize = W::BUFFERS as usize / 4;

    #[inline(always)]
    pub fn send_with(
        &mut self,
        to: PeerId,
        max_len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        let index = *self.by_peer.get(to).ok_or(SendError::PeerFailed)?;
        let channel = &self.channels[index as usize];
        if channel.failed {
            return Err(SendError::PeerFailed);
        }
        let spare = self.wire.spare_buffers();
        let has_buffers = spare > Self::SCARCE || (spare >= BUFFERS_PER_FRAME && channel.in_flight < SMALLEST_WINDOW);
        if !has_buffers || channel.in_flight >= channel.window.size || !self.wire.has_room() {
            self.hurry(index);
            return Err(SendError::Full);
        }
        if !channel.greeted || HEADER_LEN + max_len > channel.mtu.into() {
            self.send_slowly(index, max_len, fill);
        } else {
            self.send_packet(index, 0, max_len, fill);
        }
        Ok(())
    }

    #[cold]
    fn send_slowly(&mut self, index: Index, max_len: usize, fill: impl FnOnce(&mut [u8]) -> usize) {
        let channel = &mut self.channels[index as usize];
        let room = usize::from(channel.mtu) - HEADER_LEN;
        if !std::mem::replace(&mut channel.greeted, true) {
            let local = self.local;
            self.send_bytes(index, HELLO, local.as_bytes());
        }
        let mut frame = vec![0; max_len];
        let len = fill(&mut frame);
        debug_assert!(len <= room.max(MIN_FRAME_LIMIT));
        let last = len.div_ceil(room) - 1;
        for (number, fragment) in frame[..len].chunks(room).enumerate() {
            self.send_bytes(index, if number == last { 0 } else { MORE }, fragment);
        }
    }

    fn send_bytes(&mut self, index: Index, flags: u32, body: &[u8]) {
        self.send_packet(index, flags, body.len(), copy_of(body));
    }

    #[inline(always)]
    fn send_packet(&mut self, index: Index, mut flags: u32, max_len: usize, fill: impl FnOnce(&mut [u8]) -> usize) {
        let channel = &mut self.channels[index as usize];
        // Ask four times a window, but not of a peer whose replies acknowledge as we go.
        channel.unasked = channel.unasked.min(channel.in_flight) + 1;
        if channel.unasked > channel.window.size / 4 || self.wire.spare_buffers() <= Self::SCARCE {
            channel.unasked = 0;
            flags |= ACK_NOW;
        }
        let buffer = self.wire.take_buffer();
        let (header, body) = self.wire.buffer(buffer, HEADER_LEN + max_len).split_at_mut(HEADER_LEN);
        header.copy_from_slice(channel.header(flags).as_bytes());
        let len = HEADER_LEN + fill(body);
        self.wire.send(&channel.path, buffer, len, false);

        self.flights[usize::from(buffer)] = Flight { len: len as u16, next: 0, resent_before: None };
        if channel.in_flight == 0 {
            channel.oldest = buffer;
        } else {
            self.flights[usize::from(channel.newest)].next = buffer;
        }
        channel.newest = buffer;
        channel.in_flight += 1;
        channel.next = channel.next.wrapping_add(1);
        if !channel.active {
            channel.active = true;
            self.active.push(index);
        }
    }

    /// Asks for an acknowledgement of all that is in flight, unless the newest packet did.
    #[inline(never)]
    pub(super) fn hurry(&mut self, index: Index) {
        let channel = &mut self.channels[index as usize];
        if channel.in_flight > 0 && channel.unasked > 0 && self.wire.has_room() {
            channel.unasked = 0;
            self.acknowledge(index, ACK_NOW);
        }
    }

    /// Takes the cumulative acknowledgement of a packet that arrived. Returns false if it is stale.
    #[inline(always)]
    pub(super) fn take_ack(&mut self, index: Index, ack: u32) -> bool {
        let channel = &mut self.channels[index as usize];
        let count = ack.wrapping_sub(channel.unacknowledged());
        if count > channel.in_flight.into() {
            return false;
        }
        if count > 0 {
            (channel.waited, channel.wait, channel.silence) = (0, FIRST_WAIT, 0);
            channel.recovering = channel.recovering.saturating_sub(count as u8);
            channel.window.grow(count as u8);
            self.retire(index, count as u8);
        }
        true
    }

    /// Frees the `count` oldest packets in flight.
    #[inline(always)]
    pub(super) fn retire(&mut self, index: Index, count: u8) {
        let channel = &mut self.channels[index as usize];
        channel.in_flight -= count;
        for _ in 0..count {
            let flight = self.flights[usize::from(channel.oldest)];
            self.wire.free_buffer(channel.oldest, flight.resent_before.is_some());
            channel.oldest = flight.next;
        }
    }

    /// Resends what the peer lacks: each packet that a later one has overtaken or, if it was `refused`, all.
    /// Bit `n` of `arrived` stands for the `n`th packet in flight.
    #[inline(never)]
    pub(super) fn fill_gaps(&mut self, index: Index, arrived: u128, refused: bool) {
        let channel = &self.channels[index as usize];
        let (first, mut buffer) = (channel.unacknowledged(), channel.oldest);
        let reach = if refused { u128::BITS } else { u128::BITS - arrived.leading_zeros() };
        let mut lost = false;
        for place in 0..reach.min(channel.in_flight.into()) {
            let flight = self.flights[usize::from(buffer)];
            // A copy is lost in its turn once a packet that left after it has arrived.
            let overtaken = flight.resent_before.is_none_or(|later| later.wrapping_sub(first) < reach);
            if arrived >> place & 1 == 0 && (overtaken || refused) {
                self.resend(index, buffer);
                lost = true;
            }
            buffer = flight.next;
        }
        if lost && !refused {
            self.note_loss(index);
        }
    }

    fn note_loss(&mut self, index: Index) {
        let channel = &mut self.channels[index as usize];
        if channel.recovering == 0 {
            channel.recovering = channel.in_flight;
            channel.window.halve();
        }
    }

    fn resend(&mut self, index: Index, buffer: u16) {
        if self.wire.has_room() {
            let (channel, flight) = (&self.channels[index as usize], &mut self.flights[usize::from(buffer)]);
            flight.resent_before = Some(channel.next);
            self.wire.send(&channel.path, buffer, flight.len.into(), true);
            self.retransmissions += 1;
        }
    }

    /// One tick has passed with packets in flight.
    pub(super) fn run_timer(&mut self, index: Index) {
        let channel = &mut self.channels[index as usize];
        (channel.waited, channel.silence) = (channel.waited + 1, channel.silence + 1);
        if channel.silence >= PATIENCE {
            let seconds = (TICK * PATIENCE.into()).as_secs();
            return self
                .fail(index, &format!("it does not answer for {seconds} s; the process, its node or a link is down"));
        }
        if channel.waited < channel.wait {
            return;
        }
        (channel.waited, channel.wait) = (0, (channel.wait * 2).min(LONGEST_WAIT));
        // The copies in between count as overtaken, so the answer to the newest brings all that are missing.
        let (first, oldest, newest) = (channel.unacknowledged(), channel.oldest, channel.newest);
        let mut buffer = oldest;
        for place in 0..channel.in_flight {
            let flight = &mut self.flights[usize::from(buffer)];
            flight.resent_before = flight.resent_before.map(|_| first.wrapping_add(place.into()));
            buffer = flight.next;
        }
        // The window shrinks only if that answer shows a gap: the peer may just be waiting for a core.
        self.resend(index, oldest);
        if newest != oldest {
            self.resend(index, newest);
        }
        self.acknowledge(index, ACK_NOW);
    }
}
