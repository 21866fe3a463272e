//! Moves receives from the matcher to the card, and asks for them back.

use rustmx_fabric::{Fabric, Peers};
use rustmx_transport::{NotPosted, PeerId, Region, TagOffload, TagToken, Transport, WHOLE_LIMIT};
use smallvec::SmallVec;

use super::{Listed, Listing, Offload, is_mostly_stale, tag};
use crate::buffer::Buffer;
use crate::matching::{Envelope, Pattern};
use crate::operation::Outcome;
use crate::records::Receive;
use crate::slab::Handle;
use crate::state::{Deferred, State};

/// A receive with more than this many older ones in the matcher stays there for now, which bounds the cost of a look.
const MOST_OLDER: usize = 32;

impl<B: Buffer> State<B> {
    pub(super) fn offload(&mut self) -> &mut Offload {
        self.offload.as_mut().expect("a card matches tags")
    }

    pub(super) fn tend_offload_soon(&mut self) {
        if !std::mem::replace(&mut self.offload().is_due, true) {
            self.deferred.push_back(Deferred::TendOffload);
        }
    }

    /// Notes a receive that has just joined the matcher, and says whether a card might take it.
    pub(crate) fn queue_for_card(&mut self, handle: Handle) -> bool {
        let Self { offload: Some(offload), receives, .. } = self else { return false };
        if is_mostly_stale(offload.waiting.len(), receives.len()) {
            offload.waiting.retain(|&(receive, _)| receives.get_mut(receive).is_some());
            offload.waiting.shrink_to(2 * offload.waiting.len());
        }
        let Receive { buffer, pattern, .. } = receives.at(handle.slot()).1;
        let suits = buffer.as_mut_slice().is_some_and(|bytes| bytes.len() >= WHOLE_LIMIT)
            && tag::encode_pattern(*pattern).is_some();
        offload.waiting.push_back((handle, suits));
        if suits {
            self.tend_offload_soon();
        }
        suits
    }

    /// Asks for an unmatched receive back, if a card has it.
    pub(crate) fn end_on_card(&mut self, receive: Handle, outcome: Outcome) -> bool {
        let Some(offload) = &mut self.offload else { return false };
        let Some(listed) = offload.listed.iter_mut().find(|listed| listed.receive == receive) else { return false };
        if listed.state == Listing::Open {
            listed.state = Listing::Ending(outcome);
            offload.withdrawals.push(receive);
            self.tend_offload_soon();
        }
        true
    }

    pub(crate) fn abandon_on_card(&mut self, peer: PeerId) {
        if let Some(offload) = &mut self.offload {
            offload.abandoned.push(peer);
            offload.fetched.retain(|&(receiver, _)| receiver != peer);
            self.tend_offload_soon();
        }
    }

    /// The oldest receive for a message that the card did not match. If that is the card's, it reached the list too late
    /// for this message, and lies dormant there until it is withdrawn.
    pub(super) fn take_any_receive(&mut self, envelope: Envelope) -> Option<u32> {
        let offload = self.offload();
        let takes = |Listed { pattern, state, .. }: &Listed| {
            *state == Listing::Open && pattern.context == envelope.context && pattern.matches(envelope)
        };
        let Some(place) = offload.listed.iter().position(takes) else { return self.matcher.take_receive(envelope) };
        let receive = offload.listed.remove(place).receive;
        offload.withdrawals.push(receive);
        Some(receive.slot())
    }

    #[cold]
    pub(crate) fn tend_offload(&mut self, fabric: &mut Fabric<impl Transport>) {
        let (card, offload) = (fabric.transport.tag_offload().expect("a card matches tags"), self.offload());
        offload.is_due = false;
        offload.abandoned.drain(..).for_each(|peer| card.abandon(peer));
        offload.withdrawals.drain(..).for_each(|receive| card.withdraw(TagToken(receive.bits())));
        card.acknowledge();
        self.hand_over(card, &fabric.peers);
    }

    fn hand_over(&mut self, card: &mut dyn TagOffload, peers: &Peers) {
        let mut older = SmallVec::<[Pattern; MOST_OLDER]>::new();
        while let place @ ..MOST_OLDER = older.len()
            && let Some(&(handle, suits)) = self.offload().waiting.get(place)
        {
            let pattern = self.receives.get_mut(handle).filter(|it| it.transfer.is_none()).map(|it| it.pattern);
            let posted = match pattern {
                None => Ok(()),
                Some(_) if !suits => Err(NotPosted::Ever),
                Some(pattern) if older.iter().any(|older| older.overlaps(pattern)) => Err(NotPosted::Yet),
                Some(_) => self.post(card, peers, handle),
            };
            match posted {
                Ok(()) => _ = self.offload().waiting.remove(place),
                Err(why) => {
                    self.offload().waiting[place].1 = why == NotPosted::Yet;
                    older.extend(pattern);
                }
            }
        }
    }

    fn post(&mut self, card: &mut dyn TagOffload, peers: &Peers, receive: Handle) -> Result<(), NotPosted> {
        let &mut Receive { ref mut buffer, pattern, .. } = self.receives.at(receive.slot()).1;
        let source = peers.find(self.groups.source(pattern).ok_or(NotPosted::Ever)?).ok_or(NotPosted::Yet)?;
        let ((tag, mask), bytes) = tag::encode_pattern(pattern).zip(buffer.as_mut_slice()).ok_or(NotPosted::Ever)?;
        // SAFETY: `Buffer` keeps the bytes in place. A listed receive ends only on the card's word, or when we match it,
        // and then it is withdrawn before anything is acknowledged. The engine drops its transport before its buffers.
        unsafe {
            card.post(source, tag, mask, Region::new(bytes.as_mut_ptr(), bytes.len()), TagToken(receive.bits()))
        }?;
        self.matcher.remove_receive(pattern, receive.slot());
        self.offload().listed.push(Listed { receive, pattern, state: Listing::Open });
        Ok(())
    }
}
