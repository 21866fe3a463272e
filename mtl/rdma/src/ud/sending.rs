//! The sending half of the UD protocol.

use super::channel::{FIRST_WAIT, SMALLEST_WINDOW};
use super::packet::{ACK_NOW, HEADER_LEN, HELLO, MORE};
use super::peers::Peer;
use super::protocol::{Index, News, Protocol, SHORT, Wire};
use crate::driver::copy_of;
use crate::patience::Verdict;
use crate::ticker::{CHECKS_PER_PROBE, LONGEST_WAIT};
use rustmx_transport::{MIN_FRAME_LIMIT, PeerId, SendError};
use zerocopy::IntoBytes;

/// A hello and the two fragments of a frame.
const BUFFERS_PER_FRAME: usize = 3;

impl<W: Wire> Protocol<W> {
    /// With so few buffers left, peers that are stuck give theirs back, and acknowledgements are asked for at once.
    const SCARCE: usize = W::BUFFERS as usize / 4;

    #[inline(always)]
    pub fn send_with(
        &mut self,
        to: PeerId,
        max_len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        if max_len <= SHORT - HEADER_LEN
            && let Some(&Peer::Awake { channel, .. }) = self.peers.get(to)
            && let Some(channel) = self.channels.get_mut(channel as usize)
            && channel.ready
            && channel.in_flight < channel.standing.window.size
            && self.wire.spare_buffers() > Self::SCARCE
            && self.wire.takes_short(&channel.path)
        {
            let (buffer, flags) = (self.wire.take_buffer(), channel.ask(false));
            let header = channel.header(flags);
            let len = self.wire.send_short(
                &channel.path,
                buffer,
                #[inline(always)]
                |packet| header.write(&mut packet[..HEADER_LEN + max_len], fill),
            );
            channel.launch(&mut self.flights, buffer, len);
            return Ok(());
        }
        let mut fill = Some(fill);
        self.send_any(to, max_len, &mut |space| fill.take().map_or(0, |fill| fill(space)))
    }

    /// Takes any frame that is not short, and now and then one that is.
    #[inline(never)]
    fn send_any(
        &mut self,
        to: PeerId,
        max_len: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        let index = self.wake(to).ok_or(SendError::PeerFailed)?;
        let channel = &self.channels[index as usize];
        if channel.standing.failed {
            return Err(SendError::PeerFailed);
        }
        let spare = self.wire.spare_buffers();
        let has_buffers = spare > Self::SCARCE || (spare >= BUFFERS_PER_FRAME && channel.in_flight < SMALLEST_WINDOW);
        let has_window = channel.in_flight < channel.standing.window.size && !channel.is_parked();
        if !has_buffers || !has_window || !self.wire.has_room() {
            self.hurry(index);
            return Err(SendError::Full);
        }
        if !channel.standing.greeted || HEADER_LEN + max_len > channel.standing.mtu.into() {
            self.send_slowly(index, max_len, fill);
        } else {
            self.send_packet(index, 0, max_len, fill);
        }
        Ok(())
    }

    #[cold]
    fn send_slowly(&mut self, index: Index, max_len: usize, fill: impl FnOnce(&mut [u8]) -> usize) {
        let channel = &mut self.channels[index as usize];
        let room = usize::from(channel.standing.mtu) - HEADER_LEN;
        if !channel.standing.greeted {
            self.greet(index, 0);
        }
        let mut frame = vec![0; max_len];
        let len = fill(&mut frame);
        debug_assert!(len <= room.max(MIN_FRAME_LIMIT));
        let last = len.div_ceil(room) - 1;
        for (number, fragment) in frame[..len].chunks(room).enumerate() {
            self.send_bytes(index, if number == last { 0 } else { MORE }, fragment);
        }
    }

    fn greet(&mut self, index: Index, flags: u32) {
        self.channels[index as usize].standing.greeted = true;
        let local = self.local;
        self.send_bytes(index, HELLO | flags, local.as_bytes());
    }

    /// Probes a peer that has been silent for some checks. The probe is a packet like any other, which the peer's
    /// thread acknowledges and does not keep, so the timer finds out the rest.
    pub fn check(&mut self, peer: PeerId) {
        let standing = match self.peers.get_mut(peer) {
            Some(Peer::Resting(standing)) => standing,
            Some(&mut Peer::Awake { channel, .. }) => &mut self.channels[channel as usize].standing,
            None => return,
        };
        standing.silent_checks = standing.silent_checks.saturating_add(1);
        if standing.silent_checks >= CHECKS_PER_PROBE
            && !standing.failed
            && self.wire.spare_buffers() > Self::SCARCE
            && self.wire.has_room()
            && let Some(index) = self.wake(peer)
            && !self.channels[index as usize].active
        {
            self.greet(index, ACK_NOW);
        }
    }

    fn send_bytes(&mut self, index: Index, flags: u32, body: &[u8]) {
        self.send_packet(index, flags, body.len(), copy_of(body));
    }

    #[inline(always)]
    fn send_packet(&mut self, index: Index, flags: u32, max_len: usize, fill: impl FnOnce(&mut [u8]) -> usize) {
        let channel = &mut self.channels[index as usize];
        let flags = flags | channel.ask(self.wire.spare_buffers() <= Self::SCARCE);
        let buffer = self.wire.take_buffer();
        let len = channel.header(flags).write(self.wire.buffer(buffer, HEADER_LEN + max_len), fill);
        self.wire.send(&channel.path, buffer, len, false);
        channel.launch(&mut self.flights, buffer, len);
        channel.ready = true;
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

    /// Resends what the peer lacks: each packet that a later one has overtaken or, if it was `refused`, all.
    /// Bit `n` of `arrived` stands for the `n`th packet in flight.
    #[inline(never)]
    pub(super) fn fill_gaps(&mut self, index: Index, arrived: u128, refused: bool) {
        let channel = &self.channels[index as usize];
        let (first, mut buffer) = (channel.unacknowledged(), channel.oldest);
        let reach = if refused { u128::BITS } else { u128::BITS - arrived.leading_zeros() };
        let mut lost = false;
        for place in 0..reach.min(channel.in_flight.into()) {
            let flight = self.flights[buffer];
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
            channel.standing.window.halve();
        }
    }

    fn resend(&mut self, index: Index, buffer: u16) {
        if self.wire.has_room() {
            let (channel, flight) = (&self.channels[index as usize], &mut self.flights[buffer]);
            flight.resent_before = Some(channel.standing.next);
            self.wire.send(&channel.path, buffer, flight.len.into(), true);
            self.retransmissions += 1;
        }
    }

    /// One tick has passed with packets unacknowledged.
    pub(super) fn run_timer(&mut self, index: Index) {
        let channel = &mut self.channels[index as usize];
        match self.patience.tick(&mut channel.silence, || self.wire.is_down()) {
            Verdict::Wait => {}
            Verdict::Warn(cause) => self.news.push_back((index, News::Silent(self.wire.cause(&cause)))),
            Verdict::GiveUp(cause) => return self.fail(index, &cause),
        }
        channel.waited += 1;
        let (due, overdue) = (channel.waited >= channel.wait, channel.wait > FIRST_WAIT);
        if due {
            (channel.waited, channel.wait) = (0, (channel.wait * 2).min(LONGEST_WAIT));
        }
        let scarce = self.wire.spare_buffers() <= Self::SCARCE;
        if (due || overdue) && scarce && channel.in_flight > 0 && self.wire.has_room() {
            let oldest = channel.oldest;
            self.resend(index, oldest);
            self.park(index);
        } else if !due {
            return;
        } else if channel.is_parked() {
            self.retry_parked(index);
        } else {
            self.resend_ends(index);
        }
        self.acknowledge(index, ACK_NOW);
    }

    /// Resends the oldest and the newest packet in flight.
    fn resend_ends(&mut self, index: Index) {
        let channel = &self.channels[index as usize];
        // The copies in between count as overtaken, so the answer to the newest brings all that are missing.
        let (first, oldest, newest) = (channel.unacknowledged(), channel.oldest, channel.newest);
        let mut buffer = oldest;
        for place in 0..channel.in_flight {
            let flight = &mut self.flights[buffer];
            flight.resent_before = flight.resent_before.map(|_| first.wrapping_add(place.into()));
            buffer = flight.next;
        }
        // The window shrinks only if that answer shows a gap: the peer may just be waiting for a core.
        self.resend(index, oldest);
        if newest != oldest {
            self.resend(index, newest);
        }
    }
}
