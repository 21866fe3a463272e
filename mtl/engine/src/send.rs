//! Starts sends, and acts on their receivers' answers.

use rustmx_transport::{Exposure, Lane, PeerId, Reads, RemoteKey, Stores, Transport};

use crate::arrival::Violation;
use crate::budget::ALWAYS_EAGER;
use crate::peers::Health;
use crate::slab::Handle;
use crate::stats::Protocol;
use crate::wire::ShortHeader;
use crate::{Buffer, Chore, Engine, Envelope, Mode, Outcome, SendId, State, buffer, remote};

/// A rank that only sends must still hear a `Hold`, so it polls each time it has sent about this many bytes.
const ALLOWANCE: u32 = 256 << 10;
/// What a message counts for beside its payload: a poll every thousand short messages is too rare to measure.
const MESSAGE_COST: usize = 256;

/// Payloads up to this long are copied in line, and the others' code stays out of their way.
const TINY: usize = 36;

/// Below this, streaming stores would not repay their wait, so the transport is not asked.
const NEVER_STREAMED: usize = 320;

pub struct Send<B> {
    pub buffer: B,
    pub peer: PeerId,
    pub envelope: Envelope,
    pub mode: Mode,
    pub stage: Stage,
    /// The next byte to pack.
    pub position: usize,
    pub exposed: Option<Box<(Exposure, RemoteKey)>>,
    /// Nobody waits for it: see [`Engine::detach`].
    pub detached: bool,
    /// A `Cancel` has gone to the receiver.
    pub cancelling: bool,
}

impl<B> Send<B> {
    fn new(buffer: B, peer: PeerId, envelope: Envelope, mode: Mode) -> Self {
        let (stage, exposed) = (Stage::Queued, None);
        Self { buffer, peer, envelope, mode, stage, position: 0, exposed, detached: false, cancelling: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The receiver knows nothing of it yet.
    Queued,
    /// Eager, with pieces left.
    Pushing,
    /// Synchronous and eager, all sent.
    Pushed,
    /// `held` if it would have been eager, but for the receiver's budget.
    Offered {
        held: bool,
    },
    Streaming {
        receive: Handle,
        end: usize,
    },
    /// The receiver may still be reading through the key.
    Streamed,
}

impl<T: Transport, B: Buffer> Engine<T, B> {
    /// Sends a short message in standard mode if it can go at once. If not, nothing has happened.
    #[inline(always)]
    pub fn try_send(&mut self, to: PeerId, envelope: Envelope, payload: &[u8]) -> bool {
        let (first, second) = ShortHeader::words(envelope);
        let len = payload.len();
        let in_line = len <= TINY
            && self.transport.sends_in_line(to)
            && self.send_if_allowed(
                to,
                len,
                #[inline(always)]
                |transport| {
                    let fill = short_frame(
                        (first, second),
                        len,
                        #[inline(always)]
                        |body| buffer::copy_short(payload, body),
                    );
                    transport.send_in_line(to, size_of::<ShortHeader>() + len, fill)
                },
            );
        in_line || self.try_send_by_call(to, first, second, payload)
    }

    /// The same for a buffer that is not contiguous.
    pub fn try_send_packed(&mut self, to: PeerId, envelope: Envelope, buffer: &mut B) -> bool {
        let len = buffer.size();
        let stores = if len < NEVER_STREAMED { Stores::Cached } else { self.transport.stores(to) };
        len > 0 && self.try_send_with(to, ShortHeader::words(envelope), len, |body| _ = buffer.pack(0, body, stores))
    }

    /// Connects to a peer, and registers the bytes of a message that is going to be read, before either is needed.
    pub fn prepare(&mut self, peer: PeerId, buffer: &B) {
        if let Some(Lane { reads: Reads::From(least), eager_limit, .. }) = self.route(peer)
            && buffer.size() > least.max(eager_limit) as usize
        {
            remote::register(&mut self.transport, peer, buffer);
        }
        self.settle();
    }

    /// Takes the header in pieces, which then stay in registers on the short path.
    #[inline(never)]
    fn try_send_by_call(&mut self, to: PeerId, first: u32, second: u64, payload: &[u8]) -> bool {
        if payload.len() > TINY {
            return self.try_send_medium(to, (first, second), payload);
        }
        self.try_send_with(
            to,
            (first, second),
            payload.len(),
            #[inline(always)]
            |body| buffer::copy_short(payload, body),
        )
    }

    #[inline(never)]
    fn try_send_medium(&mut self, to: PeerId, header: (u32, u64), payload: &[u8]) -> bool {
        let stores = if payload.len() < NEVER_STREAMED { Stores::Cached } else { self.transport.stores(to) };
        self.try_send_with(to, header, payload.len(), |body| buffer::copy_with(stores, payload, body))
    }

    #[inline(always)]
    fn try_send_with(&mut self, to: PeerId, header: (u32, u64), len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.send_if_allowed(
            to,
            len,
            #[inline(always)]
            |transport| transport.send_with(to, size_of::<ShortHeader>() + len, short_frame(header, len, fill)).is_ok(),
        )
    }

    #[inline(always)]
    fn send_if_allowed(&mut self, to: PeerId, len: usize, put: impl FnOnce(&mut T) -> bool) -> bool {
        let Some(peer) = self.state.peers.get_mut(to) else { return false };
        let cost = (len + MESSAGE_COST) as u32;
        let sent = len <= usize::from(peer.short_limit) && cost <= peer.allowance && put(&mut self.transport);
        if sent {
            peer.allowance -= cost;
            self.state.stats.count(peer.stats_row, Protocol::Eager, len);
        }
        sent
    }

    /// Starts a send. It never waits and never refuses: trouble comes as its outcome.
    pub fn send(&mut self, to: PeerId, envelope: Envelope, mode: Mode, buffer: B) -> SendId {
        let Some(route) = self.route(to).filter(|_| self.state.may_send(to, envelope)) else {
            return self.refuse(Send::new(buffer, to, envelope, mode));
        };
        if route.same_process {
            let send = self.state.send_to_self(Send::new(buffer, to, envelope, mode), &route);
            // It may have told itself to hold its payloads, or to resume.
            if self.settle() > 0 || self.state.peers[to].holds_us {
                self.progress_aside();
            }
            return send;
        }
        let peer = &mut self.state.peers[to];
        let spent = buffer.size().saturating_add(MESSAGE_COST);
        peer.allowance = (peer.allowance as usize).saturating_sub(spent) as u32;
        if peer.allowance == 0 {
            self.progress_aside();
            if !self.state.may_send(to, envelope) {
                return self.refuse(Send::new(buffer, to, envelope, mode));
            }
            self.renew_allowance(to, &route);
        }

        let state = &mut self.state;
        let send = state.sends.insert(Send::new(buffer, to, envelope, mode));
        let first_in_line = state.peers[to].backlog.as_ref().is_none_or(|backlog| backlog.sends.is_empty());
        if !(first_in_line && self.launch(send, &route, &mut 0).is_ok()) {
            self.state.peers.backlog(to).sends.push_back(send);
            self.state.peers[to].allowance = 0;
        }
        if !self.state.chores.is_empty() {
            self.work();
        }
        SendId(send.bits())
    }

    /// Fails a send that cannot go. One to a peer that has left waits instead, since it may be cancelled.
    #[cold]
    fn refuse(&mut self, send: Send<B>) -> SendId {
        self.settle();
        let Envelope { context, tag, .. } = send.envelope;
        match self.state.culprit(context, tag) {
            None if self.state.peers.has_left(send.peer) => return SendId(self.state.sends.insert(send).bits()),
            culprit => self.state.complete_failed(send.buffer, context, tag, culprit.unwrap_or(send.peer)),
        }
        self.settle();
        SendId(0)
    }

    /// Opens the short path again, unless a send is waiting: it must not be overtaken.
    fn renew_allowance(&mut self, to: PeerId, route: &Lane) {
        let peer = &mut self.state.peers[to];
        if self.state.broken.is_empty() && peer.backlog.as_ref().is_none_or(|backlog| backlog.sends.is_empty()) {
            peer.allowance = ALLOWANCE;
            peer.short_limit =
                if peer.holds_us { ALWAYS_EAGER } else { short_limit(route) }.try_into().unwrap_or(u16::MAX);
        }
    }
}

/// Puts a `Short` header before the `len` bytes that `fill` writes.
#[inline(always)]
fn short_frame(header: (u32, u64), len: usize, fill: impl FnOnce(&mut [u8])) -> impl FnOnce(&mut [u8]) -> usize {
    #[inline(always)]
    move |frame| {
        let (front, body) = frame.split_at_mut(size_of::<ShortHeader>());
        fill(body);
        front[..4].copy_from_slice(&header.0.to_le_bytes());
        front[4..].copy_from_slice(&header.1.to_le_bytes());
        size_of::<ShortHeader>() + len
    }
}

/// The longest payload that `route` always carries in one frame.
fn short_limit(route: &Lane) -> usize {
    (route.min_piece.min(route.eager_limit) as usize).min(route.frame_limit as usize - size_of::<ShortHeader>())
}

impl<B: Buffer> State<B> {
    #[inline]
    fn may_send(&self, to: PeerId, Envelope { context, tag, .. }: Envelope) -> bool {
        self.peers[to].health == Health::Sound && !self.peers.has_left(to) && self.culprit(context, tag).is_none()
    }

    pub(crate) fn finish_send(&mut self, send: Handle, outcome: Outcome) {
        let Some(Send { buffer, peer, envelope, stage, exposed, detached, .. }) = self.sends.remove(send) else {
            return;
        };
        self.detached_sends -= usize::from(detached);
        self.sends.trim();
        if outcome == Outcome::Sent {
            let protocol = match stage {
                Stage::Queued | Stage::Pushing | Stage::Pushed => Protocol::Eager,
                Stage::Streamed => Protocol::Pipelined,
                Stage::Offered { .. } | Stage::Streaming { .. } => Protocol::Direct,
            };
            self.stats.count(self.peers[peer].stats_row, protocol, buffer.size());
        }
        if let Some(exposed) = exposed {
            // A receiver that does not know of the failure must not read what the user puts in the buffer next.
            let end = if matches!(outcome, Outcome::Failed(_)) { Chore::Revoke } else { Chore::Withdraw };
            self.chores.push_back(end(peer, exposed.0));
        }
        let culprit = match outcome {
            Outcome::Failed(culprit) => Some(culprit),
            Outcome::Cancelled => self.culprit(envelope.context, envelope.tag),
            _ => None,
        };
        match culprit {
            Some(culprit) => self.complete_failed(buffer, envelope.context, envelope.tag, culprit),
            None => self.complete(buffer, outcome),
        }
    }

    /// The send that a peer's answer names, if that peer has been told of it.
    fn answered(&mut self, from: PeerId, send: Handle) -> Result<&mut Send<B>, Violation> {
        let send = self.sends.get_mut(send).filter(|send| send.peer == from && send.stage != Stage::Queued);
        send.ok_or("an answer to no message")
    }

    pub(crate) fn on_verdict(&mut self, from: PeerId, send: Handle, outcome: Outcome) -> Result<(), Violation> {
        self.answered(from, send)?;
        self.finish_send(send, outcome);
        Ok(())
    }

    pub(crate) fn on_pull(
        &mut self,
        from: PeerId,
        handle: Handle,
        receive: Handle,
        range: std::ops::Range<usize>,
    ) -> Result<(), Violation> {
        let send = self.answered(from, handle)?;
        // Only a receiver with a key, whose read failed, pulls again or from further in.
        let allowed = send.exposed.is_some() || (matches!(send.stage, Stage::Offered { .. }) && range.start == 0);
        if !allowed || range.is_empty() || range.end > send.buffer.size() {
            return Err("a request for bytes that are not on offer");
        }
        let was_streaming = matches!(send.stage, Stage::Streaming { .. });
        send.position = range.start;
        send.stage = Stage::Streaming { receive, end: range.end };
        if !was_streaming {
            self.peers.backlog(from).streams.push_back(handle);
        }
        Ok(())
    }
}
