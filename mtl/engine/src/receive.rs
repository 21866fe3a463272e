//! Starts receives and probes, and pairs a receive with its message.

use rustmx_transport::{PeerId, RemoteKey, Transport};
use smallvec::SmallVec;

use crate::buffer::unpack_clipped;
use crate::peers::{Arriving, Health};
use crate::slab::Handle;
use crate::wire::{Announcement, Control};
use crate::{Buffer, Chore, Engine, Envelope, MessageId, Outcome, Pattern, ReceiveId, State, Status};

pub struct Receive<B> {
    pub buffer: B,
    pub pattern: Pattern,
    /// Present once it has matched a message that is not all here.
    pub transfer: Option<Box<Transfer>>,
}

pub struct Transfer {
    pub peer: PeerId,
    pub status: Status,
    /// The send that waits for our answer.
    pub send: Option<Handle>,
    /// Whether that answer is `Done`. A sender that gave no key finishes by itself once it has been pulled.
    pub owes_done: bool,
    /// Empty if there is none, or it has failed us.
    pub key: RemoteKey,
    /// Bytes that come, by any way.
    pub wanted: usize,
    /// Frames have brought the bytes before this.
    pub front: usize,
    /// Frames need bring nothing from here on: it does not fit, or remote reads cover it.
    pub back: usize,
    /// The length of the read in flight, which starts at `back`.
    pub reading: usize,
}

/// An unexpected payload this short needs no allocation.
pub const KEPT_INLINE: usize = 32;

/// A message that arrived before its receive.
pub struct Message {
    pub peer: PeerId,
    pub announcement: Announcement,
    pub offered: bool,
    /// A matched probe has taken it out of the matcher.
    pub claimed: bool,
    /// The payload so far, or the key of an offer.
    pub bytes: SmallVec<[u8; KEPT_INLINE]>,
}

impl Status {
    #[inline]
    pub(crate) fn of(envelope: Envelope, len: usize) -> Self {
        Self { source: envelope.source, tag: envelope.tag, len }
    }
}

impl Message {
    fn status(&self) -> Status {
        Status::of(self.announcement.envelope, self.announcement.len)
    }
}

impl<T: Transport, B: Buffer> Engine<T, B> {
    /// Starts a receive. It never waits and never refuses: trouble comes as its outcome.
    #[inline(always)]
    pub fn receive(&mut self, pattern: Pattern, buffer: B) -> ReceiveId {
        if self.state.matcher.has_messages(pattern.context) || !self.state.peers.failures.is_empty() {
            return self.receive_among_messages(pattern.context, pattern.source, pattern.tag, (buffer,));
        }
        ReceiveId(self.state.post(pattern, buffer).bits())
    }

    /// Takes the pattern in pieces and the buffer wrapped anew, so that the short path keeps both in registers.
    #[inline(never)]
    fn receive_among_messages(&mut self, context: u32, source: u32, tag: i32, (buffer,): (B,)) -> ReceiveId {
        let pattern = Pattern { context, source, tag };
        if let Some(message) = self.state.matcher.take_message(pattern) {
            return self.deliver(message, pattern, buffer);
        }
        let receive = self.state.post(pattern, buffer);
        if !self.state.peers.failures.is_empty() {
            self.state.fail_if_source_failed(receive);
            self.settle();
        }
        ReceiveId(receive.bits())
    }

    /// The message that a receive would take now. It makes progress if none is queued.
    pub fn probe(&mut self, pattern: Pattern) -> Option<Status> {
        let message = self.find_or_await(pattern)?;
        Some(self.state.messages.at(message).1.status())
    }

    /// Like `probe`, but only [`Self::receive_claimed`] can receive the message afterwards.
    pub fn claim(&mut self, pattern: Pattern) -> Option<(MessageId, Status)> {
        let slot = self.find_or_await(pattern)?;
        self.state.matcher.remove_message(pattern.context, slot);
        let (handle, message) = self.state.messages.at(slot);
        message.claimed = true;
        self.state.cancellable.remove(message);
        Some((MessageId(handle.bits()), message.status()))
    }

    /// Looks in the transport too, so that one call sees a message that came long ago. A blocking probe is a loop of
    /// these, and must hear if its source has ended.
    #[inline]
    fn find_or_await(&mut self, pattern: Pattern) -> Option<u32> {
        let mut message = self.state.matcher.find_message(pattern);
        if message.is_none() {
            self.drain_until(|state| {
                message = state.matcher.find_message(pattern);
                message.is_some()
            });
        }
        self.state.watch.probed = message.is_none().then_some(pattern);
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
                    unpack_clipped(&mut buffer, 0, &message.bytes);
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
        if self.state.peers.any_backlog() {
            self.work();
        }
        ReceiveId(0)
    }

    #[inline(never)]
    fn deliver_in_part(&mut self, slot: u32, receive: Receive<B>) -> ReceiveId {
        let state = &mut self.state;
        let (handle, message) = state.messages.at(slot);
        let Message { peer, announcement, offered, .. } = *message;
        let bytes = std::mem::take(&mut message.bytes);
        if state.peers[peer].arriving == Some(Arriving::Message(handle)) {
            state.peers[peer].arriving = None;
        }
        let receive = state.receives.insert(receive);
        state.start_transfer(receive.slot(), peer, announcement, offered, &bytes);
        state.drop_message(slot);
        if !self.state.chores.is_empty() || self.state.peers.any_backlog() {
            self.work();
        }
        ReceiveId(receive.bits())
    }
}

impl<B: Buffer> State<B> {
    #[inline(always)]
    fn post(&mut self, pattern: Pattern, buffer: B) -> Handle {
        let receive = self.receives.insert(Receive { buffer, pattern, transfer: None });
        self.matcher.add_receive(pattern, receive.slot());
        receive
    }

    /// Ends a receive with a message that has come in one piece.
    #[inline(always)]
    pub(crate) fn finish_whole(&mut self, slot: u32, source: u32, tag: i32, payload: &[u8]) {
        let announced = self.receives.take_if(
            slot,
            #[inline(always)]
            |Receive { buffer, .. }| {
                unpack_clipped(buffer, 0, payload);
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
    fn queue_whole(&mut self, slot: u32, source: u32, tag: i32, len: usize) {
        let buffer = self.receives.take(slot).buffer;
        self.complete(buffer, Outcome::Received(Status { source, tag, len }));
    }

    /// Gives a matched receive what has come of its message: `bytes` is the payload so far, or an offer's key.
    pub(crate) fn start_transfer(
        &mut self,
        slot: u32,
        peer: PeerId,
        message: Announcement,
        offered: bool,
        bytes: &[u8],
    ) {
        let (handle, receive) = self.receives.at(slot);
        let (key, payload) = if offered { (bytes, &[][..]) } else { (&[][..], bytes) };
        unpack_clipped(&mut receive.buffer, 0, payload);
        // An eager message's pieces all come, whether or not they fit.
        let back = if offered { message.len.min(receive.buffer.size()) } else { message.len };
        receive.transfer = Some(Box::new(Transfer {
            peer,
            status: Status::of(message.envelope, message.len),
            send: message.send,
            owes_done: true,
            key: RemoteKey::from_slice(key),
            wanted: back,
            front: payload.len(),
            back,
            reading: 0,
        }));
        self.bytes_wanted += back;
        if offered && self.peers.route(peer).is_some_and(|route| route.same_process) {
            self.copy_from_self(handle);
        } else if payload.len() == back || self.peers[peer].health >= Health::Failed {
            self.finish_transfer(handle);
        } else if offered {
            self.chores.push_back(Chore::Fetch(handle));
        } else {
            self.peers[peer].arriving = Some(Arriving::Receive(handle));
        }
    }

    /// Ends a matched receive with no read in flight. If bytes are missing, its peer has failed.
    pub(crate) fn finish_transfer(&mut self, receive: Handle) {
        let Receive { buffer, pattern, transfer } = self.receives.take(receive.slot());
        let transfer = transfer.expect("a matched receive");
        self.bytes_wanted -= transfer.wanted;
        assert_eq!(transfer.reading, 0, "the transport still writes to this buffer");
        if transfer.front < transfer.back {
            return self.complete_failed(buffer, pattern.context, pattern.tag, transfer.peer);
        }
        if let Some(send) = transfer.send.filter(|_| transfer.owes_done) {
            self.peers.tell(transfer.peer, Control::Done(send));
        }
        self.complete(buffer, Outcome::Received(transfer.status));
    }

    /// A matched receive's buffer and transfer, unless it has finished.
    #[inline]
    pub(crate) fn transfer(&mut self, receive: Handle) -> Option<(&mut B, &mut Transfer)> {
        let receive = self.receives.get_mut(receive)?;
        Some((&mut receive.buffer, receive.transfer.as_deref_mut()?))
    }

    pub(crate) fn close_context(&mut self, context: u32) {
        self.groups.remove(&context);
        self.broken.remove(&context);
        self.deserted.remove(&context);
        for slot in self.matcher.close(context) {
            self.orphan(slot);
        }
    }

    /// Drops a message of a closed context.
    #[cold]
    pub(crate) fn orphan(&mut self, slot: u32) {
        let Message { peer, announcement, .. } = *self.messages.at(slot).1;
        self.orphans.extend(announcement.send.map(|send| (peer, send)));
        self.drop_message(slot);
    }
}
