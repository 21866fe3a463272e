//! Keeps unexpected messages, within a soft budget.
//!
//! The receiver never refuses a frame. Over budget, it tells senders to offer their messages instead of sending them,
//! so envelopes still flow and the message sent last can be received first.

use std::collections::BTreeSet;

use rustmx_transport::PeerId;
use smallvec::SmallVec;

use crate::buffer::copy_short;
use crate::peers::Arriving;
use crate::receive::{KEPT_INLINE, Message};
use crate::wire::{Announcement, Control};
use crate::{Buffer, State, heap};

/// A payload this short costs the receiver less than its envelope does, so holding it back would save nothing.
pub const ALWAYS_EAGER: usize = 64;
/// What a waiting message takes beside its payload: its entry, its place in the queues, the allocator's header.
const OVERHEAD: usize = size_of::<Message>() + 64;
/// The heap's pages go back after it has held this much. A collective's lesser bursts would only fault them in again.
const FLOOD: usize = 64 << 20;
/// A flood is over with this little left, since a program may leave some messages unreceived for long.
const EBB: usize = 1 << 20;

pub struct Budget {
    limit: usize,
    used: usize,
    /// The most used since the last flood ended.
    crest: usize,
    earlier_peak: usize,
    /// The peers that we have told to hold their payloads.
    held: BTreeSet<PeerId>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: 0, crest: 0, earlier_peak: 0, held: BTreeSet::new() }
    }

    pub fn peak(&self) -> usize {
        self.crest.max(self.earlier_peak)
    }

    #[cold]
    fn end_flood(&mut self) {
        (self.earlier_peak, self.crest) = (self.peak(), self.used);
        heap::release_free_pages();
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
            kept.bytes.reserve_exact(if whole { bytes.len() } else { announcement.len });
            kept.bytes.extend_from_slice(bytes);
        }
        if !whole {
            self.peers[peer].arriving = Some(Arriving::Message(message));
        }
        self.budget.used += cost(&announcement, offered);
        self.budget.crest = self.budget.crest.max(self.budget.used);

        self.cancellable.add(peer, announcement.send, message.slot());
        if !self.matcher.add_message(announcement.envelope, message.slot()) {
            return self.orphan(message.slot());
        }
        if self.budget.used > self.budget.limit {
            self.hold(peer);
        }
    }

    /// Forgets a message that has left the matcher.
    pub(crate) fn drop_message(&mut self, slot: u32) {
        self.cancellable.remove(self.messages.at(slot).1);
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
        if taken.is_none() {
            return false;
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
        if !self.budget.held.is_empty() && self.budget.used <= self.budget.limit / 2 {
            self.resume_all();
        }
        true
    }

    #[cold]
    fn hold(&mut self, sender: PeerId) {
        if self.budget.held.insert(sender) {
            self.peers.tell(sender, Control::Hold);
        }
    }

    #[cold]
    fn resume_all(&mut self) {
        for sender in std::mem::take(&mut self.budget.held) {
            self.peers.tell(sender, Control::Resume);
        }
    }

    /// Whether a payload must wait with us for its receive, because its receiver is over budget.
    pub(crate) fn must_hold(&self, receiver: PeerId, len: usize) -> bool {
        len > ALWAYS_EAGER && self.peers[receiver].holds_us
    }

    pub(crate) fn set_holding(&mut self, receiver: PeerId, holding: bool) {
        let peer = &mut self.peers[receiver];
        peer.holds_us = holding;
        peer.allowance = 0; // The next send works out the short path's limit again.
    }
}
