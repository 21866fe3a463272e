//! Keeps unexpected messages, within a soft budget.
//!
//! The receiver never refuses a frame. Over budget, it tells senders to offer their messages instead of sending them,
//! so envelopes still flow and the message sent last can be received first.

use rustmx_memory::{copy_short, release_free_pages};
use rustmx_transport::PeerId;
use smallvec::SmallVec;

use crate::buffer::Buffer;
use crate::flow::Arriving;
use crate::records::{KEPT_INLINE, Message};
use crate::state::{Budget, State};
use crate::wire::{Announcement, Control};

/// A payload this short costs the receiver less than its envelope does, so holding it back would save nothing.
pub const ALWAYS_EAGER: usize = 64;
/// What a waiting message takes beside its payload: its entry, its place in the queues, the allocator's header.
const OVERHEAD: usize = size_of::<Message>() + 64;
/// Room up to this long is kept for the next message. For a longer one, allocating costs little beside the copy.
const SPARE_ROOM: usize = 1 << 10;
/// The heap's pages go back after it has held this much. A collective's lesser bursts would only fault them in again.
const FLOOD: usize = 64 << 20;
/// A flood is over with this little left, since a program may leave some messages unreceived for long.
const EBB: usize = 1 << 20;

impl Budget {
    pub fn peak(&self) -> usize {
        self.crest.max(self.earlier_peak)
    }

    #[cold]
    fn end_flood(&mut self) {
        (self.earlier_peak, self.crest) = (self.peak(), self.used);
        release_free_pages();
    }
}

fn cost(announcement: &Announcement, offered: bool) -> usize {
    OVERHEAD + if offered { 0 } else { announcement.len }
}

impl<B: Buffer> State<B> {
    /// `bytes` is the payload so far, or an offer's key.
    #[inline(always)]
    pub(crate) fn keep_message(&mut self, peer: PeerId, announcement: Announcement, offered: bool, bytes: &[u8]) {
        let whole = offered || bytes.len() == announcement.len;
        let inline = whole && bytes.len() <= KEPT_INLINE;
        let room = if inline { SmallVec::from_buf_and_len([0; KEPT_INLINE], bytes.len()) } else { SmallVec::new() };
        let (message, kept) =
            self.messages.insert_and_lend(Message { peer, announcement, offered, claimed: false, bytes: room });
        if inline {
            copy_short(bytes, &mut kept.bytes);
        } else {
            let mut room = std::mem::take(&mut self.spare_room);
            room.clear();
            room.reserve_exact(if whole { bytes.len() } else { announcement.len });
            room.extend_from_slice(bytes);
            kept.bytes = SmallVec::from_vec(room);
        }
        if offered || !whole {
            self.flows.of(peer).arriving = Some(if offered { Arriving::Offer } else { Arriving::Message }(message));
        }
        self.budget.used += cost(&announcement, offered);
        self.budget.crest = self.budget.crest.max(self.budget.used);

        if let (Some(send), Some(index)) = (announcement.send, &mut self.cancellable) {
            index.insert((peer, send), message.slot());
        }
        if !self.matcher.add_message(announcement.envelope, message.slot()) {
            return self.orphan(message.slot());
        }
        if self.budget.used > self.options.unexpected_limit {
            self.hold(peer);
        }
    }

    /// Forgets a message that has left the matcher.
    pub(crate) fn drop_message(&mut self, slot: u32) {
        self.end_cancellability(slot);
        self.drop_message_if(slot, |_| true);
    }

    /// The same for one whose sender wants no answer, if `spent` says so.
    #[inline(always)]
    pub(crate) fn drop_message_if(&mut self, slot: u32, spent: impl FnOnce(&Message) -> bool) -> bool {
        let mut freed = 0;
        let taken = self.messages.take_if(
            slot,
            #[inline(always)]
            |message| {
                freed = cost(&message.announcement, message.offered);
                spent(message)
            },
        );
        let Some(Message { bytes, .. }) = taken else { return false };
        if bytes.spilled() && bytes.capacity() <= SPARE_ROOM {
            self.spare_room = bytes.into_vec();
        }
        self.budget.used -= freed;
        if self.messages.is_empty() {
            self.messages.trim();
            self.matcher.trim_messages();
        }
        if self.budget.crest >= FLOOD && self.budget.used <= EBB {
            self.budget.end_flood();
        }
        // Resuming at half the limit keeps a steady flood from switching at every message.
        if !self.budget.held.is_empty() && self.budget.used <= self.options.unexpected_limit / 2 {
            self.resume_all();
        }
        true
    }

    /// Drops a message of a closed context.
    #[cold]
    pub(crate) fn orphan(&mut self, slot: u32) {
        let Message { peer, announcement, .. } = *self.messages.at(slot).1;
        self.orphans.extend(announcement.send.map(|send| (peer, send)));
        self.drop_message(slot);
    }

    #[cold]
    fn hold(&mut self, sender: PeerId) {
        if self.budget.held.insert(sender) {
            self.tell(sender, Control::Hold);
        }
    }

    #[cold]
    fn resume_all(&mut self) {
        for sender in std::mem::take(&mut self.budget.held) {
            self.tell(sender, Control::Resume);
        }
    }

    /// Whether a payload must wait with us for its receive, because its receiver is over budget.
    pub(crate) fn must_hold(&mut self, receiver: PeerId, len: usize) -> bool {
        len > ALWAYS_EAGER && self.flows.of(receiver).holds_us
    }

    pub(crate) fn set_holding(&mut self, receiver: PeerId, holding: bool) {
        let flow = self.flows.of(receiver);
        flow.holds_us = holding;
        flow.allowance = 0; // The next send works out the short path's limit again.
    }
}
