//! The receiving half of the UD protocol.

use super::packet::{ACK_NOW, BARE_ACK, BUSY, HEADER_LEN, HELLO, Header, MORE, RESEND, sender_of};
use super::protocol::{Event, Index, KEEPING_COST, Protocol, frame_limit};
use super::wire::Wire;
use crate::address::Address;
use rustmx_transport::{PeerId, Polling, Sink};
use zerocopy::{FromBytes, IntoBytes};

/// Frames kept for a rank that computes. Past this, senders wait, and are told that the rank lives.
pub const MOST_KEPT_BYTES: usize = 8 << 20;
/// Packets kept behind gaps. Past this they are dropped, and sent again.
const MOST_EARLY_BYTES: usize = 4 << 20;
/// Copies of the last acknowledgement to a peer, which cannot ask again once we have closed.
const FINAL_ACKS: usize = 4;

/// Who takes the frames that are complete and in order. Without a sink, they are kept for the next poll.
#[derive(Default)]
pub struct Consumer<'a> {
    pub sink: Option<&'a mut dyn Sink>,
    /// The sink wants no more for now.
    pub stop: bool,
}

const MALFORMED: &str = "it sent a malformed packet";

impl<W: Wire> Protocol<W> {
    /// Takes the next frame from the same peer as the last packet, if it needs nothing but counting, for an engine
    /// that is present. Leaves any other packet alone.
    #[inline(always)]
    pub fn receive_plain<'p>(&mut self, packet: &'p [u8]) -> Option<(PeerId, &'p [u8])> {
        let (header, frame) = Header::ref_from_prefix((packet.len() > HEADER_LEN).then_some(packet)?).ok()?;
        let (key, index) = self.last_key;
        let channel = self.channels.get_mut(index as usize).filter(|_| header.key.get() == key)?;
        let peer = channel.peer.filter(|_| channel.active && channel.stash.is_none())?;
        if header.flags.get() != 0 || header.sequence.get() != channel.state.expected {
            return None;
        }
        (channel.state.expected, channel.owes_ack) = (channel.state.expected.wrapping_add(1), true);
        channel.take_ack(&self.flights, &mut self.wire, header.ack.get());
        Some((peer, frame))
    }

    /// Takes any packet.
    pub fn receive(&mut self, packet: &[u8], consumer: &mut Consumer) {
        let Ok((header, body)) = Header::ref_from_prefix(packet) else { return self.dropped_packets += 1 };
        let Some(index) = self.identify(header, body) else { return self.dropped_packets += 1 };
        match consumer.sink.is_some().then(|| self.receive_plain(packet)).flatten() {
            Some((_, frame)) => self.deliver(index, frame, consumer),
            None => self.receive_slowly(index, header, body, consumer),
        }
    }

    fn deliver(&mut self, index: Index, frame: &[u8], consumer: &mut Consumer) {
        let Some(sink) = &mut consumer.sink else {
            self.kept_bytes += frame.len() + KEEPING_COST;
            return self.events.push_back((index, Event::Frame(frame.into())));
        };
        if let Some(peer) = self.peer_of(index, *sink) {
            consumer.stop = sink.frame(peer, frame) == Polling::Stop;
        }
    }

    fn identify(&mut self, header: &Header, body: &[u8]) -> Option<Index> {
        let key = header.key.get();
        if key == self.last_key.0 && self.last_key != Self::NO_KEY {
            return Some(self.last_key.1);
        }
        let token = sender_of(key, self.local.token.get());
        let index = self.wake_by_token(token).or_else(|| {
            let hello = Some(body).filter(|_| header.flags.get() & HELLO != 0)?;
            let from = Address::parse(hello).ok().filter(|from| from.token.get() == token)?;
            self.local.reaches(&from).and_then(|()| self.meet(&from)).ok()
        })?;
        if !self.channels[index as usize].state.failed {
            self.last_key = (key, index);
        }
        Some(index)
    }

    #[inline(never)]
    fn receive_slowly(&mut self, index: Index, header: &Header, body: &[u8], consumer: &mut Consumer) {
        let (flags, channel) = (header.flags.get(), &mut self.channels[index as usize]);
        let current = channel.take_ack(&self.flights, &mut self.wire, header.ack.get());
        if channel.state.failed {
            return;
        }
        if channel.is_parked() {
            self.acknowledge_parked(index, header);
        }
        let channel = &mut self.channels[index as usize];
        if flags & BARE_ACK != 0 {
            let Ok(arrived) = body.try_into().map(u128::from_le_bytes) else { return self.fail(index, MALFORMED) };
            // No other answer stands in for progress: a path that loses only long packets is dead too.
            if flags & BUSY != 0 {
                channel.silence = 0;
            }
            if current && (arrived != 0 || flags & RESEND != 0) {
                self.fill_gaps(index, arrived, flags & RESEND != 0);
            }
            if flags & ACK_NOW != 0 {
                self.owe_ack(index, true);
            }
            return;
        }
        if flags & !(ACK_NOW | MORE | HELLO) != 0 || body.is_empty() {
            return self.fail(index, MALFORMED);
        }
        let ahead = header.sequence.get().wrapping_sub(channel.state.expected) as usize;
        let orderly = ahead == 0 && channel.stash.as_ref().is_none_or(|stash| stash.early.is_empty());
        if ahead == 0 && consumer.sink.is_none() && self.kept_bytes >= MOST_KEPT_BYTES {
            if !std::mem::replace(&mut channel.refused, true) {
                self.refused.push(index);
            }
        } else if ahead == 0 {
            self.accept_run(index, flags, body, consumer);
        } else if ahead < u128::BITS as usize && !channel.refused && self.early_bytes < MOST_EARLY_BYTES {
            let early = &mut channel.stash.get_or_insert_default().early;
            early.resize(early.len().max(ahead + 1), None);
            if early[ahead].is_none() {
                early[ahead] = Some((flags, body.into()));
                self.early_bytes += body.len() + KEEPING_COST;
            }
        }
        // Anything out of the ordinary is answered at once, since the sender is waiting to hear of it.
        self.owe_ack(index, flags & ACK_NOW != 0 || !orderly);
    }

    /// Accepts the packet expected, and the early ones that follow it.
    fn accept_run(&mut self, index: Index, flags: u32, body: &[u8], consumer: &mut Consumer) {
        self.accept(index, flags, body, consumer);
        while let Some(stash) = &mut self.channels[index as usize].stash {
            stash.early.pop_front();
            let Some((flags, body)) = stash.early.front_mut().and_then(Option::take) else {
                self.channels[index as usize].tidy();
                break;
            };
            self.early_bytes -= body.len() + KEEPING_COST;
            self.accept(index, flags, &body, consumer);
        }
    }

    fn accept(&mut self, index: Index, flags: u32, body: &[u8], consumer: &mut Consumer) {
        let channel = &mut self.channels[index as usize];
        channel.state.expected = channel.state.expected.wrapping_add(1);
        if flags & HELLO != 0 {
            return;
        }
        if flags & MORE == 0 && channel.stash.as_ref().is_none_or(|stash| stash.fragments.is_empty()) {
            return self.deliver(index, body, consumer);
        }
        let fragments = &mut channel.stash.get_or_insert_default().fragments;
        fragments.extend_from_slice(body);
        if fragments.len() > frame_limit(channel.state.mtu) {
            self.fail(index, MALFORMED);
        } else if flags & MORE == 0 {
            let frame = std::mem::take(fragments);
            self.deliver(index, &frame, consumer);
        }
    }

    /// Unless it is wanted `now`, the acknowledgement waits for a packet that goes the other way, or for the next tick.
    fn owe_ack(&mut self, index: Index, now: bool) {
        let channel = &mut self.channels[index as usize];
        channel.owes_ack = !channel.state.failed;
        if !channel.active {
            channel.active = true;
            self.active.push(index);
        }
        if now {
            self.acknowledge(index, 0);
        }
    }

    #[inline(never)]
    pub(super) fn acknowledge(&mut self, index: Index, flags: u32) {
        self.send_ack(index, flags, false);
    }

    /// Returns false if there was no room.
    pub fn send_ack(&mut self, index: Index, flags: u32, last: bool) -> bool {
        let channel = &mut self.channels[index as usize];
        if channel.state.failed || !self.wire.has_room() {
            return channel.state.failed;
        }
        let early = channel.stash.iter().flat_map(|stash| &stash.early);
        let arrived = early.rev().fold(0_u128, |arrived, packet| arrived << 1 | u128::from(packet.is_some()));
        let flags = flags | if channel.refused { BUSY } else { 0 };
        let mut packet = [0; HEADER_LEN + size_of::<u128>()];
        packet[..HEADER_LEN].copy_from_slice(channel.header(BARE_ACK | flags).as_bytes());
        packet[HEADER_LEN..].copy_from_slice(&arrived.to_le_bytes());
        self.wire.send_bare(&channel.av, &packet, last);
        true
    }

    /// There is memory again. If the invitation is lost, the sender's timer serves instead.
    pub(super) fn invite_refused(&mut self) {
        while let Some(index) = self.refused.pop() {
            self.channels[index as usize].refused = false;
            self.acknowledge(index, RESEND);
        }
    }

    /// The channels that get a `last` acknowledgement before closing: those whose peer may still be repeating a packet.
    pub fn final_acks(&self) -> Vec<Index> {
        let channels = (0..).zip(&self.channels).filter(|(_, channel)| !channel.is_quiet(self.now));
        channels.map(|(index, _)| index).collect::<Vec<_>>().repeat(FINAL_ACKS)
    }
}
