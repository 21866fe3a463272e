//! Keeps unexpected messages, within a soft budget.
//!
//! The receiver never refuses a frame. Over budget, it tells senders to offer their messages instead of sending them,
//! so envelopes still flow and the message sent last can be received first.

use std::collections::BTreeSet;

use rustmx_transport::PeerId;
use smallvec::SmallVec;

use crate::peers::Arriving;
use crate::receive::{KEPT_INLINE, Message};
use crate::wire::{Announcement, Control};
use crate::{Buffer, State, copy_short};

/// A payload this short costs the receiver less than its envelope does, so holding it back would save nothing.
pub const ALWAYS_EAGER: usize = 64;
/// What a waiting message takes beside its payload: its entry, its place in the queues, the allocator's header.
const OVERHEAD: usize = size_of::<Message>() + 64;

pub struct Budget {
    limit: usize,
    used: usize,
    pub peak: usize,
    /// The peers that we have told to hold their payloads.
    held: BTreeSet<PeerId>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: 0, peak: 0, held: BTreeSet::new() }
    }
}

fn cost(announcement: &Announcement, offered: bool) -> usize {
    OVERHEAD + if offered { 0 } else { announcement.len }
}

impl<B: Buffer> State<B> {
    /// `bytes` is the payload so far, or an offer's key.
    #[inline(always)]
    pub(crate) fn keep_message(&mut self, peer: PeerId, announcement: Announcement, offered: bool, bytes: &[u8]) {
        let message = self.messages.insert(Message { peer, announcement, offered, bytes: SmallVec::new() });
        let kept = &mut self.messages.at(message.slot()).1.bytes;
        if !offered && bytes.len() < announcement.len {
            kept.reserve_exact(announcement.len);
            self.peers[peer].arriving = Some(Arriving::Message(message));
            kept.extend_from_slice(bytes);
        } else if bytes.len() <= KEPT_INLINE {
            let mut inline = [0; KEPT_INLINE];
            copy_short(bytes, &mut inline);
            *kept = SmallVec::from_buf_and_len(inline, bytes.len());
        } else {
            *kept = SmallVec::from_slice(bytes);
        }
        self.budget.used += cost(&announcement, offered);
        self.budget.peak = self.budget.peak.max(self.budget.used);

        if self.matcher.is_closed(announcement.envelope.context) {
            self.orphans.extend(announcement.send.map(|send| (peer, send)));
            return self.drop_message(message.slot());
        }
        self.matcher.add_message(announcement.envelope, message.slot());
        if self.budget.used > self.budget.limit {
            self.hold(peer);
        }
    }

    /// Forgets a message that has left the matcher.
    #[inline(always)]
    pub(crate) fn drop_message(&mut self, slot: u32) {
        let message = self.messages.at(slot).1;
        self.budget.used -= cost(&message.announcement, message.offered);
        self.messages.take(slot);
        if self.messages.is_empty() {
            self.messages.trim();
            self.matcher.trim_messages();
        }
        // Resuming at half the limit keeps a steady flood from switching at every message.
        if !self.budget.held.is_empty() && self.budget.used <= self.budget.limit / 2 {
            self.resume_all();
        }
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

    pub(crate) fn set_holding(&mut self, receiver: PeerId, holding: bool) {
        let peer = &mut self.peers[receiver];
        peer.holds_us = holding;
        peer.allowance = 0; // The next send works out the short path's limit again.
    }
}
