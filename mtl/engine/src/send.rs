//! Starts sends.

use rustmx_fabric::{Queue, Ticket};
use rustmx_memory::{SHORTEST_STREAMED, copy_short, copy_with};
use rustmx_transport::{Lane, Pace, PeerId, Reads, SendError, Stores, TINY_FRAME, Transport};
use zerocopy::IntoBytes;

use crate::budget::ALWAYS_EAGER;
use crate::buffer::Buffer;
use crate::counters::Protocol;
use crate::engine::Engine;
use crate::matching::Envelope;
use crate::operation::{Mode, SendId};
use crate::outgoing::Start;
use crate::records::{Send, Stage};
use crate::remote;
use crate::wire::{Announcement, LongHeader, PieceHeader, ShortHeader};

/// A rank that only sends must still hear a `Hold`, so it polls each time it has sent about this many bytes.
const ALLOWANCE: u32 = 256 << 10;
/// What a message counts for beside its payload: a poll every thousand short messages is too rare to measure.
const MESSAGE_COST: usize = 256;

impl<T: Transport, B: Buffer> Engine<T, B> {
    /// Sends a short message in standard mode if it can go at once. If not, nothing has happened.
    #[inline(always)]
    pub fn try_send(&mut self, to: PeerId, envelope: Envelope, payload: &[u8]) -> bool {
        let header = ShortHeader::words(envelope);
        if payload.len() > TINY_FRAME - size_of::<ShortHeader>() {
            return self.try_send_longer(to, header.0, header.1, payload);
        }
        self.try_send_with(
            to,
            header,
            payload.len(),
            #[inline(always)]
            |body| copy_short(payload, body),
        )
    }

    /// Apart, and with the header in pieces, so that the shortest messages keep everything in registers.
    #[inline(never)]
    fn try_send_longer(&mut self, to: PeerId, first: u32, second: u64, payload: &[u8]) -> bool {
        if payload.len() >= SHORTEST_STREAMED {
            return self.try_send_long(to, first, second, payload);
        }
        self.try_send_with(
            to,
            (first, second),
            payload.len(),
            #[inline(always)]
            |body| copy_short(payload, body),
        )
    }

    #[inline(never)]
    fn try_send_long(&mut self, to: PeerId, first: u32, second: u64, payload: &[u8]) -> bool {
        let Some(flow) = self.state.flows.0.get(to).filter(|flow| flow.allowance > 0) else { return false };
        let (is_short, pace) = (payload.len() <= flow.short_limit.into(), self.fabric.transport.pace(to));
        if is_short {
            return self
                .try_send_with(to, (first, second), payload.len(), |body| copy_with(pace.stores, payload, body));
        }
        self.try_send_in_pieces(to, (first, second), payload, pace)
    }

    /// For a payload that is eager, but too long to go whole to a receiver that is waiting for it.
    #[inline(always)]
    fn try_send_in_pieces(&mut self, to: PeerId, header: (u32, u64), payload: &[u8], pace: Pace) -> bool {
        let (alone, len, flow) = (self.start() == Start::Alone, payload.len(), self.state.flows.of(to));
        let is_eager = |lane: &Lane| len <= lane.eager_limit as usize && len + MESSAGE_COST <= flow.allowance as usize;
        let lane = self.fabric.peers.lane(to).filter(|lane| is_eager(lane) && !flow.holds_us);
        let Some((lane, first_step)) = lane.zip(pace.first_step) else { return false };
        let (transport, longest) = (&mut self.fabric.transport, lane.frame_limit as usize - size_of::<LongHeader>());
        if !alone && len <= longest && !pace.gathers {
            let fill = |front: &mut [u8], body: &mut [u8]| {
                copy_with(pace.stores, payload, body);
                ShortHeader::write(front, header);
                len
            };
            if transport.send_in_parts::<ShortHeader>(to, len, fill).is_err() {
                return false;
            }
        } else if transport.reserve_pieces(to, len) {
            let (more, piece) = (PieceHeader::more(0), if alone { first_step as usize } else { longest & !63 });
            let begin = |frame: &mut [u8]| LongHeader::write_begin(frame, header, len);
            let begun = transport.send_with(to, size_of::<LongHeader>(), begin);
            let sent = begun.and_then(|()| transport.send_pieces(to, zerocopy::transmute!(more), payload, piece));
            if sent == Err(SendError::PeerFailed) {
                return false;
            }
            assert_eq!(sent, Ok(len), "the room was reserved");
        } else {
            return false;
        }
        flow.allowance -= (len + MESSAGE_COST) as u32;
        self.state.counters.count(flow.counter_row, Protocol::Eager, len);
        self.state.polls_at_send = self.fabric.polls();
        true
    }

    /// Like `try_send`, for a buffer that is not contiguous.
    pub fn try_send_packed(&mut self, to: PeerId, envelope: Envelope, buffer: &mut B) -> bool {
        let len = buffer.size();
        let stores = self.stores(to, len);
        len > 0 && self.try_send_with(to, ShortHeader::words(envelope), len, |body| _ = buffer.pack(0, body, stores))
    }

    fn start(&self) -> Start {
        let in_burst = self.state.polls_at_send == self.fabric.polls();
        if in_burst || !self.state.receives.is_empty() { Start::Busy } else { Start::Alone }
    }

    fn stores(&mut self, to: PeerId, len: usize) -> Stores {
        if len < SHORTEST_STREAMED { Stores::Cached } else { self.fabric.transport.pace(to).stores }
    }

    #[inline(always)]
    fn try_send_with(&mut self, to: PeerId, header: (u32, u64), len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let row = self.put::<ShortHeader>(
            to,
            len,
            #[inline(always)]
            move |front, body| {
                fill(body);
                ShortHeader::write(front, header);
            },
        );
        row.map(|row| self.state.counters.count(row, Protocol::Eager, len)).is_some()
    }

    /// Sends a header `H` and a payload, if nothing is in its way, and returns its row of counters.
    #[inline(always)]
    fn put<H>(&mut self, to: PeerId, body_len: usize, fill: impl FnOnce(&mut [u8], &mut [u8])) -> Option<u8> {
        let len = size_of::<H>() - size_of::<ShortHeader>() + body_len;
        let (flow, cost) = (self.state.flows.0.get_mut(to)?, (len + MESSAGE_COST) as u32);
        if len > usize::from(flow.short_limit) || cost > flow.allowance {
            return None;
        }
        let sent = self.fabric.transport.send_in_parts::<H>(
            to,
            body_len,
            #[inline(always)]
            move |header: &mut [u8], body: &mut [u8]| {
                fill(header, body);
                body.len()
            },
        );
        sent.ok()?;
        flow.allowance -= cost;
        Some(flow.counter_row)
    }

    /// Connects to a peer, and registers the bytes of a message that is going to be read, before either is needed.
    pub fn prepare(&mut self, peer: PeerId, buffer: &B) {
        if let Some(Lane { reads: Reads::From(least), eager_limit, .. }) = self.fabric.lane(peer)
            && buffer.size() > least.max(eager_limit) as usize
        {
            remote::register(&mut self.fabric.transport, peer, buffer);
        }
        self.settle();
    }

    /// Starts a send. It never waits and never refuses: trouble comes as its outcome.
    #[inline]
    pub fn send(&mut self, to: PeerId, envelope: Envelope, mode: Mode, buffer: B) -> SendId {
        if mode == Mode::Synchronous
            && let Some(payload) = buffer.as_slice()
        {
            let (len, send) = (payload.len(), self.state.sends.next_handle());
            let header = LongHeader::begin(Announcement { envelope, len, send: Some(send) });
            let fill = |front: &mut [u8], body: &mut [u8]| {
                copy_short(payload, body);
                front.copy_from_slice(header.as_bytes());
            };
            if self.put::<LongHeader>(to, len, fill).is_some() {
                let send = Send { stage: Stage::Pushed, ..Send::new(buffer, to, envelope, mode) };
                return SendId(self.state.sends.insert(send).bits());
            }
        }
        self.send_in_turn(to, envelope, mode, buffer)
    }

    #[inline(never)]
    fn send_in_turn(&mut self, to: PeerId, envelope: Envelope, mode: Mode, buffer: B) -> SendId {
        let start = self.start();
        let flow = self.state.flows.of(to);
        // An offer costs its receiver nothing for the payload.
        let eager = self.fabric.peers.lane(to).is_none_or(|lane| buffer.size() <= lane.eager_limit as usize);
        let cost = MESSAGE_COST.saturating_add(if eager { buffer.size() } else { 0 });
        flow.allowance = (flow.allowance as usize).saturating_sub(cost) as u32;
        // Whatever forbids a send also ends the allowance.
        let lane = if flow.allowance > 0 { self.fabric.lane(to) } else { self.renew_allowance(to, envelope) };
        let send = Send::new(buffer, to, envelope, mode);
        let Some(lane) = lane else { return self.refuse(send) };
        if lane.same_process {
            let send = self.state.send_to_self(send, &lane);
            // It may have told itself to hold its payloads, or to resume.
            if self.settle() > 0 || self.state.flows.of(to).holds_us {
                self.fabric.progress_aside(&mut self.state);
            }
            return send;
        }
        let send = self.state.sends.insert(send);
        self.state.polls_at_send = self.fabric.polls();
        if self.fabric.peers.has_queue(to) || self.state.launch(&mut self.fabric.transport, send, &lane, start).is_err()
        {
            self.fabric.peers.queue(to, Queue::Ordered, Ticket(send.bits()));
            self.state.flows.of(to).allowance = 0;
        }
        if !self.state.deferred.is_empty() {
            self.settle();
        }
        SendId(send.bits())
    }

    /// Polls, and opens the short path again unless a send is waiting: it must not be overtaken. `None` if the message
    /// cannot go.
    fn renew_allowance(&mut self, to: PeerId, envelope: Envelope) -> Option<Lane> {
        let (fabric, state) = (&mut self.fabric, &mut self.state);
        if !fabric.lane(to)?.same_process {
            fabric.progress_aside(state);
        }
        let doomed = fabric.peers.has_left(to) || state.culprit(envelope.context, envelope.tag).is_some();
        let lane = fabric.lane(to).filter(|_| !doomed)?;
        let flow = state.flows.of(to);
        flow.counter_row = state.counters.row(lane.transport);
        let untagged = state.offload.is_none() || fabric.transport.takes_tags(to) == Ok(false);
        if untagged && state.broken.is_empty() && !lane.same_process && !fabric.peers.has_queue(to) {
            let one_frame = lane.frame_limit as usize - size_of::<ShortHeader>();
            let limit = if flow.holds_us { ALWAYS_EAGER } else { lane.min_piece.min(lane.eager_limit) as usize };
            (flow.allowance, flow.short_limit) = (ALLOWANCE, limit.min(one_frame).try_into().unwrap_or(u16::MAX));
        }
        Some(lane)
    }

    /// Fails a send that cannot go. One to a peer that has left waits instead, since it may be cancelled.
    #[cold]
    fn refuse(&mut self, send: Send<B>) -> SendId {
        self.settle();
        let Envelope { context, tag, .. } = send.envelope;
        match self.state.culprit(context, tag) {
            None if self.fabric.peers.has_left(send.peer) => return SendId(self.state.sends.insert(send).bits()),
            culprit => self.state.complete_failed(send.buffer, context, tag, culprit.unwrap_or(send.peer)),
        }
        self.settle();
        SendId(0)
    }
}
