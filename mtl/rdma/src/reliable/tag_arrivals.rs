//! What RC does with each CQE where the card matches tags.

use super::completions::MALFORMED;
use super::packet::header_len;
use super::tag_list::{Claim, Entry, Match};
use super::tag_offload::CLAIM;
use super::{Iface, QpPolicy};
use crate::driver::{Cqe, Fault, Landing, TagCqe, TagHeader};
use rustmx_transport::{PeerId, Sink, TagEvent};
use zerocopy::{FromBytes, IntoBytes};

const FORKED: &str = "this process forked while the card had a receive, and has too little locked memory to recover \
                      the message; raise `ulimit -l`";

fn is_whole(header: &TagHeader) -> bool {
    header.opcode == TagHeader::EAGER && header.context != CLAIM
}

impl<S: QpPolicy> Iface<S> {
    #[inline(never)]
    pub(super) fn handle_with_tags(&mut self, qpn: u32, cqe: Cqe, sink: &mut impl Sink) {
        match cqe {
            Cqe::Tagged(TagCqe::Changed { succeeded, count }) => {
                self.tag_list().changed(succeeded, count).into_iter().for_each(|index| self.settle_entry(index, sink));
            }
            // Without its list, the card could fill receives that we have given back.
            Cqe::Sent(_, Err(fault)) if qpn == self.tag_list().qpn() => {
                self.fail_all(&format_args!("the card refused a change to its tag list: {fault}"));
                self.device_died();
            }
            Cqe::Sent(..) if qpn == self.tag_list().qpn() => self.end_rescue(sink),
            Cqe::Sent(..) => _ = self.handle_untagged(qpn, cqe, sink),
            _ => {
                let qpn = self.sending_qpn(qpn, sink);
                self.handle_receive(qpn, cqe, sink);
            }
        }
    }

    /// A link is known by the QP that sends, but most packets arrive on the other.
    fn sending_qpn(&mut self, qpn: u32, sink: &mut dyn Sink) -> u32 {
        if !self.tag_list().receivers.contains_key(&qpn) && self.sender(qpn.into()).is_none() {
            S::meet(self, &[], sink);
        }
        self.tag_list().receivers.get(&qpn).copied().unwrap_or(qpn)
    }

    fn handle_receive(&mut self, qpn: u32, cqe: Cqe, sink: &mut impl Sink) {
        match cqe {
            Cqe::Received(packet) => self.receive_untagged(qpn, packet, sink),
            Cqe::Tagged(TagCqe::Unexpected(Ok(packet))) => self.receive_unexpected(qpn, packet, sink),
            Cqe::Tagged(TagCqe::Unexpected(Err(fault))) => {
                self.tag_list().count_unexpected();
                self.blame(qpn, &fault);
            }
            Cqe::Tagged(TagCqe::Entry { index, matched, declined, finished }) => {
                matched.into_iter().for_each(|header| self.entry_matched(qpn, index, header, sink));
                let message = self.tag_list().entry(index).and_then(|entry| entry.message.as_mut());
                message.into_iter().for_each(|message| message.declined |= declined);
                finished.into_iter().for_each(|landing| self.entry_finished(qpn, index, landing, sink));
            }
            _ => _ = self.handle_untagged(qpn, cqe, sink),
        }
    }

    fn sound_sender(&mut self, qpn: u32) -> Option<PeerId> {
        let peer = self.sender(qpn.into()).filter(|&peer| self.links.get(peer).is_some_and(|link| !link.failed));
        self.dropped_packets += u64::from(peer.is_none());
        peer
    }

    /// Returns the sender of a sound packet with a tag. `claim` is what that becomes, unless it is a whole message.
    fn receive_header(&mut self, qpn: u32, header: &TagHeader, claim: Claim, sink: &mut dyn Sink) -> Option<PeerId> {
        // From its context on, the header of a whole message reads as that of a frame.
        let as_frame = &header.as_bytes()[std::mem::offset_of!(TagHeader, context)..];
        let peer = if is_whole(header) { self.receive_slowly(qpn, as_frame, sink) } else { self.sound_sender(qpn) }?;
        if let Some(Some(_)) = self.tag_list().senders.get(peer) {
            self.fail(peer, &MALFORMED);
            return None;
        }
        self.tag_list().senders.insert(peer, (!is_whole(header)).then_some(claim));
        Some(peer)
    }

    fn receive_unexpected(&mut self, qpn: u32, packet: &[u8], sink: &mut dyn Sink) {
        let Ok((header, payload)) = TagHeader::read_from_prefix(packet) else {
            self.tag_list().count_unexpected();
            return self.blame(qpn, &MALFORMED);
        };
        match self.receive_header(qpn, &header, Claim::Unexpected, sink) {
            Some(peer) if is_whole(&header) => sink.tag_event(peer, TagEvent::Whole(header.tag.get()), payload),
            // It counts when its frame has come.
            Some(_) => return,
            None => {}
        }
        self.tag_list().count_unexpected();
    }

    fn receive_untagged(&mut self, qpn: u32, packet: &[u8], sink: &mut dyn Sink) {
        if let Ok((header @ TagHeader { opcode: TagHeader::FINISHED, .. }, _)) = TagHeader::read_from_prefix(packet) {
            let event = TagEvent::Fetched { cookie: header.context.get() };
            return self.sound_sender(qpn).into_iter().for_each(|peer| sink.tag_event(peer, event, &[]));
        }
        let Some(peer) = self.receive_slowly(qpn, packet, sink) else { return };
        let (frame, tags) = (&packet[header_len::<S>()..], self.tag_list());
        match tags.senders.get_mut(peer).and_then(Option::take) {
            None => _ = sink.frame(peer, frame),
            Some(Claim::Unexpected) => {
                tags.count_unexpected();
                sink.tag_event(peer, TagEvent::Announced, frame);
            }
            Some(Claim::Matched(index)) => {
                let message = tags.entry(index).and_then(|entry| entry.message.as_mut());
                message.into_iter().for_each(|message| message.announcement = Some(frame.into()));
                self.settle_entry(index, sink);
            }
        }
    }

    fn entry_matched(&mut self, qpn: u32, index: u16, header: TagHeader, sink: &mut dyn Sink) {
        let sender = self.receive_header(qpn, &header, Claim::Matched(index), sink);
        let Some(entry) = self.tag_list().entry(index) else { return };
        entry.message = Some(Match { header, len: 0, landed: 0, declined: false, announcement: None });
        if let (Some(peer), Some(receive)) = (sender, entry.receive) {
            entry.source = peer;
            self.tag_list().matches += 1;
            sink.tag_event(peer, TagEvent::Matched(receive), &[]);
        } else {
            // Stopping its QP stops the card from writing.
            self.blame(qpn, &MALFORMED);
            self.lose_entry(index, sink);
        }
    }

    fn entry_finished(&mut self, qpn: u32, index: u16, landing: Result<Landing, Fault>, sink: &mut dyn Sink) {
        let Some(entry) = self.tag_list().entry(index) else { return };
        entry.is_on_card = false;
        match (landing, &mut entry.message) {
            (Ok(Landing::InPlace(len)), Some(message)) => (message.len, message.landed) = (len, len),
            (Ok(Landing::Inline(bytes)), Some(message)) if entry.receive.is_some() => {
                message.len = bytes.len();
                // SAFETY: the buffer is ours until we give the receive back, and is longer than any CQE.
                unsafe { entry.into.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            }
            (landing, _) => {
                self.blame(qpn, &landing.err().unwrap_or(Fault::Aborted));
                self.lose_entry(index, sink);
            }
        }
        self.settle_entry(index, sink);
    }

    /// Gives the receive back if all has come, and reuses the entry if it can be.
    fn settle_entry(&mut self, index: u16, sink: &mut dyn Sink) {
        let Some(entry) = self.tag_list().entry(index) else { return };
        let awaits_frame = |message: &Match| !is_whole(&message.header) && message.announcement.is_none();
        let is_busy =
            entry.is_on_card || entry.rescued_from.is_some() || entry.message.as_ref().is_some_and(awaits_frame);
        if entry.receive.is_some() && !is_busy {
            let has_payload = |message: &&Match| !message.declined && message.landed > 0;
            let (lease, landed) =
                (entry.lease, entry.message.as_ref().filter(has_payload).map(|message| message.landed));
            match landed.filter(|_| !self.registrations.is_intact(lease.id)) {
                Some(len) => self.rescue(index, len, sink),
                None => self.give_back(index, sink),
            }
        }
        self.tag_list().free_if_spent(index);
    }

    fn give_back(&mut self, index: u16, sink: &mut dyn Sink) {
        let Some(entry) = self.tag_list().entry(index) else { return };
        let (Some(receive), source, lease) = (entry.receive.take(), entry.source, entry.lease) else { return };
        let message = entry.message.take();
        self.registrations.release(lease.id);
        let event = match &message {
            None => TagEvent::Withdrawn(receive),
            Some(Match { header, len, .. }) if is_whole(header) => {
                TagEvent::Placed { receive, tag: header.tag.get(), len: *len }
            }
            Some(Match { header, len, declined: false, .. }) if header.opcode == TagHeader::RENDEZVOUS => {
                self.transfers.bytes_read += *len as u64;
                self.tag_list().fetches += 1;
                TagEvent::Claimed { receive, fetched: true }
            }
            Some(_) => TagEvent::Claimed { receive, fetched: false },
        };
        sink.tag_event(source, event, &message.and_then(|message| message.announcement).unwrap_or_default());
    }

    /// After a fork on an old kernel, the card may have written to pages that the process no longer has. The sender has
    /// finished, so those pages hold the only copy.
    #[cold]
    fn rescue(&mut self, index: u16, len: usize, sink: &mut dyn Sink) {
        let Some(&mut Entry { source, into, .. }) = self.tag_list().entry(index) else { return };
        match self.registrations.lease_pinned(&self.adapter, self.qps.len(), into.part(0, len)) {
            Some(fresh) => self.tag_list().rescue(index, len, fresh),
            None => {
                self.fail(source, &FORKED);
                self.lose_entry(index, sink);
            }
        }
    }

    fn end_rescue(&mut self, sink: &mut dyn Sink) {
        let Some(index) = self.tag_list().rescued() else { return };
        let stale = self.tag_list().entry(index).and_then(|entry| entry.rescued_from.take());
        stale.into_iter().for_each(|lease| _ = self.registrations.release(lease.id));
        self.settle_entry(index, sink);
    }

    /// The card must have stopped writing to it.
    fn lose_entry(&mut self, index: u16, sink: &mut dyn Sink) {
        let Some(entry) = self.tag_list().entry(index) else { return };
        if let (Some(receive), &mut Entry { source, lease, rescued_from, .. }) = (entry.receive.take(), &mut *entry) {
            entry.rescued_from = None;
            rescued_from.into_iter().chain([lease]).for_each(|lease| self.registrations.revoke(lease.id));
            sink.tag_event(source, TagEvent::Lost(receive), &[]);
        }
        self.tag_list().free_if_spent(index);
    }

    /// Ends what waits for packets from the peers that have just failed.
    pub(super) fn lose_matches(&mut self, sink: &mut dyn Sink) {
        for peer in self.unreported.iter().map(|&(peer, _)| peer).collect::<Vec<_>>() {
            let (dead, tags) = (self.dead, self.tag_list());
            if dead {
                tags.stop();
            }
            if let Some(Claim::Unexpected) = tags.senders.get_mut(peer).and_then(Option::take) {
                tags.count_unexpected();
            }
            for index in 0..tags.entries.len() as u16 {
                let is_cut_off = |entry: &mut Entry| {
                    dead || (entry.source == peer && entry.message.is_some() && entry.rescued_from.is_none())
                };
                if self.tag_list().entry(index).is_some_and(is_cut_off) {
                    self.lose_entry(index, sink);
                }
            }
        }
    }
}
