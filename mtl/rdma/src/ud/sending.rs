//! The sending half of the UD protocol.

use super::channel::{FIRST_WAIT, Peer, SMALLEST_WINDOW};
use super::packet::{ACK_NOW, HEADER_LEN, HELLO, MORE};
use super::protocol::{Event, Index, Protocol};
use super::wire::{SHORT, Wire};
use crate::driver::{Fill, copy_of};
use crate::timeout::{CHECKS_PER_KEEPALIVE, LONGEST_WAIT, Verdict};
use rustmx_transport::{MIN_FRAME_LIMIT, PeerId, SendError};
use zerocopy::IntoBytes;

/// A hello and the two fragments of a frame.
const BUFFERS_PER_FRAME: usize = 3;

impl<W: Wire> Protocol<W> {
    pub fn send_with(&mut self, to: PeerId, max_len: usize, fill: impl Fill) -> Result<(), SendError> {
        if max_len <= SHORT - HEADER_LEN
            && let Some(&Peer::Awake { channel, .. }) = self.peers.get(to)
            && let Some(channel) = self.channels.get_mut(channel as usize)
            && channel.ready
            && channel.in_flight < channel.state.window.size
            && !channel.is_due_to_ask()
            && self.wire.spare_buffers() > W::SCARCE
            && self.wire.takes_short(&channel.av)
        {
            channel.launch::<true, W>(&mut self.flights, &mut self.wire, 0, max_len, fill);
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
        if channel.state.failed {
            return Err(SendError::PeerFailed);
        }
        let spare = self.wire.spare_buffers();
        let has_buffers = spare > W::SCARCE || (spare >= BUFFERS_PER_FRAME && channel.in_flight < SMALLEST_WINDOW);
        let has_window = channel.in_flight < channel.state.window.size && !channel.is_parked();
        if !has_buffers || !has_window || !self.wire.has_room() {
            self.hurry(index);
            return Err(SendError::Full);
        }
        if !channel.state.greeted || HEADER_LEN + max_len > channel.state.mtu.into() {
            self.send_fragments(index, max_len, fill);
        } else {
            self.send_packet(index, 0, max_len, fill);
        }
        Ok(())
    }

    #[cold]
    fn send_fragments(&mut self, index: Index, max_len: usize, fill: impl Fill) {
        let channel = &mut self.channels[index as usize];
        let room = usize::from(channel.state.mtu) - HEADER_LEN;
        if !channel.state.greeted {
            self.greet(index, 0);
        }
        let mut frame = vec![0; max_len];
        let len = fill(&mut frame);
        debug_assert!(len <= room.max(MIN_FRAME_LIMIT));
        let last = len.div_ceil(room) - 1;
        for (number, fragment) in frame[..len].chunks(room).enumerate() {
            self.send_packet(index, if number == last { 0 } else { MORE }, fragment.len(), copy_of(fragment));
        }
    }

    fn greet(&mut self, index: Index, flags: u32) {
        self.channels[index as usize].state.greeted = true;
        let local = self.local;
        self.send_packet(index, HELLO | flags, size_of_val(&local), copy_of(local.as_bytes()));
    }

    /// Sends a keepalive to a peer that has been silent for some checks. It is a packet like any other, which
    /// the peer's thread acknowledges and does not keep, so the timer finds out the rest.
    pub fn check(&mut self, peer: PeerId) {
        let state = match self.peers.get_mut(peer) {
            Some(Peer::Resting(state)) => state,
            Some(&mut Peer::Awake { channel, .. }) => &mut self.channels[channel as usize].state,
            None => return,
        };
        state.silent_checks = state.silent_checks.saturating_add(1);
        if state.silent_checks >= CHECKS_PER_KEEPALIVE
            && !state.failed
            && self.wire.spare_buffers() > W::SCARCE
            && self.wire.has_room()
            && let Some(index) = self.wake(peer)
            && !self.channels[index as usize].active
        {
            self.greet(index, ACK_NOW);
        }
    }

    fn send_packet(&mut self, index: Index, flags: u32, max_len: usize, fill: impl Fill) {
        let channel = &mut self.channels[index as usize];
        channel.launch::<false, W>(&mut self.flights, &mut self.wire, flags, max_len, fill);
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
            // A copy is itself lost once a packet that left after it has arrived.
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
            channel.state.window.halve();
        }
    }

    fn resend(&mut self, index: Index, buffer: u16) {
        if self.wire.has_room() {
            let (channel, flight) = (&self.channels[index as usize], &mut self.flights[buffer]);
            flight.resent_before = Some(channel.state.next);
            self.wire.send(&channel.av, buffer, flight.len.into(), true);
            self.retransmissions += 1;
        }
    }

    /// One tick has passed with packets unacknowledged.
    pub(super) fn run_timer(&mut self, index: Index) {
        let channel = &mut self.channels[index as usize];
        match self.timeout.tick(&mut channel.silence, || self.wire.is_down()) {
            Verdict::Wait => {}
            Verdict::Warn(cause) => self.events.push_back((index, Event::Silent(self.wire.cause(&cause)))),
            Verdict::GiveUp(cause) => return self.fail(index, &cause),
        }
        channel.waited += 1;
        let (due, overdue) = (channel.waited >= channel.wait, channel.wait > FIRST_WAIT);
        if due {
            (channel.waited, channel.wait) = (0, (channel.wait * 2).min(LONGEST_WAIT));
        }
        let scarce = self.wire.spare_buffers() <= W::SCARCE;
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
