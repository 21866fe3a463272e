//! Sends packets that the peer's card matches, and gives receives to ours.
//!
//! Of a packet that matches, the receiver sees only the tag and 32 bits. That is enough for a whole message, whose 32 bits
//! are the credits. Any other is a claim, which has no payload, and straight after it a frame that says the rest.

use super::packet::{PacketKind, header_len};
use super::reads::remote_key_of;
use super::tag_list::{Entry, TagList};
use super::{Iface, QpPolicy};
use crate::driver::{SendQueue, Sge, Signal, TagHeader, copy_of};
use rustmx_transport::{Fetchable, NotPosted, PeerId, Region, SendError, TagOffload, TagToken, WHOLE_LIMIT};
use rustmx_verbs_sys::QueuePair;
use std::sync::Arc;
use zerocopy::IntoBytes;

/// Takes the place of the credits in a claim that is no rendezvous.
pub const CLAIM: u32 = u32::MAX;
/// No peer asks a card to fetch more.
const LONGEST_ENTRY: usize = 1 << 30;

impl<S: QpPolicy> Iface<S> {
    pub(super) fn tag_list(&mut self) -> &mut TagList {
        self.tags.as_mut().expect("the driver matches tags")
    }

    /// Gives the QP that was added last its other half, if it has one.
    pub fn add_receiver(&mut self, receiver: Option<Arc<QueuePair>>) {
        if let (Some(receiver), Some(tags), Some(qp)) = (receiver, &mut self.tags, self.qps.last_mut()) {
            tags.receivers.insert(receiver.number(), qp.sq.queue_pair().number());
            qp.receiver = Some(receiver);
        }
    }
}

impl<S: QpPolicy> TagOffload for Iface<S> {
    fn send_whole(
        &mut self,
        to: PeerId,
        tag: u64,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), SendError> {
        assert!(len <= WHOLE_LIMIT, "a longer message could overrun the receive that it matches");
        self.send_packet(to, size_of::<TagHeader>() + len, |link, adapter, packet| {
            let (header, payload) = packet.split_at_mut(size_of::<TagHeader>());
            link.credits -= 1;
            let credits = link.header(PacketKind::Frame, adapter).control;
            header.copy_from_slice(TagHeader::new(TagHeader::EAGER, credits, tag).as_bytes());
            if len > 0 {
                fill(payload);
            }
            packet.len()
        })
    }

    fn announce(&mut self, to: PeerId, tag: u64, frame: &[u8], source: Option<Fetchable>) -> Result<(), SendError> {
        let index = self.qp_for_frame(to, false)?;
        let (Some(link), qp) = (self.links.get_mut(to), &mut self.qps[index]) else {
            return Err(SendError::PeerFailed);
        };
        // The claim takes one WQEBB, and must leave room for the frame.
        if qp.sq.cursors().outstanding() >= qp.sq.cursors().limit {
            return Err(SendError::Full);
        }
        let claim = match source.filter(|source| source.region.len <= link.read_limit as usize) {
            Some(Fetchable { exposure, region: Region { address, len }, cookie }) => {
                let from = Sge { address: address as u64, len: len as u32, key: remote_key_of(exposure) };
                TagHeader::rendezvous(cookie, tag, from)
            }
            None => TagHeader::new(TagHeader::EAGER, CLAIM, tag).as_bytes().into(),
        };
        let (len, signal) = (header_len::<S>() + frame.len(), qp.signal(self.spare_cqes));
        let write = |packet: &mut [u8]| link.write_frame::<S>(&self.adapter, packet, copy_of(frame));
        let posted = qp.sq.send_inline(None, claim.len(), Signal::Seldom, copy_of(&claim));
        let posted = posted.and_then(|()| qp.sq.send_inline(None, len, signal, write));
        qp.frames_end = qp.sq.cursors().head;
        self.account(index, posted);
        Ok(())
    }

    unsafe fn post(
        &mut self,
        from: PeerId,
        tag: u64,
        mask: u64,
        into: Region,
        receive: TagToken,
    ) -> Result<(), NotPosted> {
        assert!(into.len >= WHOLE_LIMIT, "a whole message could overrun a shorter receive");
        if self.tag_list().is_full() || self.tag_list().senders.get(from).is_none() {
            return Err(NotPosted::Yet);
        }
        let into = into.part(0, into.len.min(LONGEST_ENTRY));
        let lease = (!self.dead).then(|| self.registrations.lease_pinned(&self.adapter, self.qps.len(), into));
        let lease = lease.flatten().ok_or(NotPosted::Ever)?;
        let sge = Sge { address: into.address as u64, len: into.len as u32, key: lease.keys.local };
        self.tag_list().append(Entry::new(receive, from, into, lease), tag, mask, sge);
        Ok(())
    }

    fn withdraw(&mut self, receive: TagToken) {
        self.tag_list().withdraw(receive);
    }

    fn acknowledge(&mut self) {
        self.tag_list().acknowledge();
    }

    fn abandon(&mut self, peer: PeerId) {
        if self.tag_list().senders.get(peer).is_some() {
            self.fail(peer, &"it has been given up");
        }
    }
}
