//! Starts receives and probes, and pairs a receive with its message.

use rustmx_transport::Transport;

use crate::buffer::{Buffer, unpack_whole};
use crate::engine::Engine;
use crate::flow::Arriving;
use crate::matching::{Envelope, Matcher, Pattern};
use crate::operation::{MessageId, Outcome, ReceiveId, Status};
use crate::records::{Message, Receive};
use crate::slab::Handle;
use crate::state::State;

impl<T: Transport, B: Buffer> Engine<T, B> {
    /// Starts a receive. It never waits and never refuses: trouble comes as its outcome.
    #[inline(always)]
    pub fn receive(&mut self, pattern: Pattern, buffer: B) -> ReceiveId {
        if let Some(post) = self.state.matcher.poster(pattern).filter(|_| !self.state.is_wary) {
            let receive = self.state.receives.insert(Receive { buffer, pattern, transfer: None });
            post(receive.slot());
            return ReceiveId(receive.bits());
        }
        self.receive_among_messages(pattern.context, pattern.source, pattern.tag, (buffer,))
    }

    /// Takes the pattern in pieces and the buffer wrapped anew, so that the short path keeps both in registers.
    #[inline(never)]
    fn receive_among_messages(&mut self, context: u32, source: u32, tag: i32, (buffer,): (B,)) -> ReceiveId {
        let pattern = Pattern { context, source, tag };
        if let Some(message) = self.state.matcher.take_message(pattern) {
            return self.deliver(message, pattern, buffer);
        }
        let receive = self.state.receives.insert(Receive { buffer, pattern, transfer: None });
        self.state.matcher.add_receive(pattern, receive.slot());
        if self.fabric.peers.any_failure()
            && let Some(peer) = self.state.failed_source(&self.fabric.peers, pattern)
        {
            self.state.end_unmatched(receive, Outcome::Failed(peer));
            self.settle();
        } else if self.state.offload.is_some() {
            self.offer_to_card(receive);
        }
        ReceiveId(receive.bits())
    }

    #[cold]
    #[inline(never)]
    fn offer_to_card(&mut self, receive: Handle) {
        if self.state.queue_for_card(receive) {
            // A message that we have yet to see would keep the card from matching until our next call.
            self.fabric.progress_aside(&mut self.state);
        }
    }

    /// The message that a receive would take now. It makes progress if none is queued.
    pub fn probe(&mut self, pattern: Pattern) -> Option<Status> {
        let message = self.find_or_await(pattern, Matcher::find_message)?;
        Some(self.state.messages.at(message).1.status())
    }

    /// Like `probe`, but only [`Self::receive_claimed`] can receive the message afterwards.
    pub fn claim(&mut self, pattern: Pattern) -> Option<(MessageId, Status)> {
        let slot = self.find_or_await(
            pattern,
            #[inline(always)]
            |matcher, pattern| matcher.take_message(pattern),
        )?;
        self.state.end_cancellability(slot);
        let (handle, message) = self.state.messages.at(slot);
        message.claimed = true;
        Some((MessageId(handle.bits()), message.status()))
    }

    /// Looks in the transport too, so that one call sees a message that came long ago. A blocking probe is a loop of
    /// these, and must hear if its source has ended.
    #[inline]
    fn find_or_await(&mut self, pattern: Pattern, find: impl Fn(&mut Matcher, Pattern) -> Option<u32>) -> Option<u32> {
        let mut message = find(&mut self.state.matcher, pattern);
        if message.is_none() {
            self.fabric.drain_until(&mut self.state, |state| {
                message = find(&mut state.matcher, pattern);
                message.is_some()
            });
        }
        self.state.probed = message.is_none().then_some(pattern);
        message
    }

    /// # Panics
    /// If the message has been received already.
    pub fn receive_claimed(&mut self, message: MessageId, buffer: B) -> ReceiveId {
        let message = Handle::from_bits(message.0).filter(|&message| self.state.messages.get_mut(message).is_some());
        let (message, claimed) = self.state.messages.at(message.expect("a claimed message is received once").slot());
        let Envelope { context, source, tag } = claimed.announcement.envelope;
        self.deliver(message.slot(), Pattern { context, source, tag }, buffer)
    }

    /// Gives a receive the message that was waiting for it.
    #[inline(always)]
    fn deliver(&mut self, slot: u32, pattern: Pattern, mut buffer: B) -> ReceiveId {
        let mut unannounced = None;
        let whole = self.state.drop_message_if(
            slot,
            #[inline(always)]
            |message| {
                // An offer names its send too.
                let whole = message.announcement.send.is_none() && message.bytes.len() == message.announcement.len;
                if whole {
                    unpack_whole(&mut buffer, &message.bytes);
                    unannounced = Some(message.status()).filter(|&status| !buffer.received(status));
                }
                whole
            },
        );
        if !whole {
            return self.deliver_in_part(slot, Receive { buffer, pattern, transfer: None });
        }
        if let Some(status) = unannounced {
            self.state.complete(buffer, Outcome::Received(status));
        }
        // The room that this made may have let senders resume.
        if !self.state.deferred.is_empty() {
            self.settle();
        }
        ReceiveId(0)
    }

    #[inline(never)]
    fn deliver_in_part(&mut self, slot: u32, receive: Receive<B>) -> ReceiveId {
        let state = &mut self.state;
        let (handle, message) = state.messages.at(slot);
        let Message { peer, announcement, offered, .. } = *message;
        let bytes = std::mem::take(&mut message.bytes);
        state.flows.of(peer).arriving.take_if(|arriving| *arriving == Arriving::Message(handle));
        let receive = state.receives.insert(receive);
        state.start_transfer(&self.fabric.peers, receive.slot(), peer, announcement, offered, &bytes);
        if state.flows.of(peer).arriving == Some(Arriving::Offer(handle)) {
            state.keep_lead(receive);
        }
        state.drop_message(slot);
        self.settle();
        ReceiveId(receive.bits())
    }
}

impl<B: Buffer> State<B> {
    /// Ends a receive with a message that has come in one piece.
    #[inline(always)]
    pub(crate) fn finish_whole(&mut self, slot: u32, source: u32, tag: i32, payload: &[u8]) {
        let announced = self.receives.take_if(
            slot,
            #[inline(always)]
            |Receive { buffer, .. }| {
                unpack_whole(buffer, payload);
                buffer.received(Status { source, tag, len: payload.len() })
            },
        );
        match announced {
            // It has no transfer, and saying so spares the short path its drop code.
            Some(Receive { transfer, buffer: _buffer, .. }) => std::mem::forget(transfer),
            None => self.queue_whole(slot, source, tag, payload.len()),
        }
    }

    #[inline(never)]
    pub(crate) fn queue_whole(&mut self, slot: u32, source: u32, tag: i32, len: usize) {
        let buffer = self.receives.take(slot).buffer;
        self.complete(buffer, Outcome::Received(Status { source, tag, len }));
    }
}
