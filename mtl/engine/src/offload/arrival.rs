//! Acts on what the card says of messages and receives.

use rustmx_fabric::{Health, Peers, Violation};
use rustmx_transport::{PeerId, TagEvent, TagToken};

use super::{Listed, Listing, tag};
use crate::buffer::Buffer;
use crate::operation::{Outcome, Status};
use crate::state::State;
use crate::wire::{self, Announcement, Control, Frame};

/// With whether it is an offer, and its key.
fn parse(frame: &[u8]) -> Result<(Announcement, bool, &[u8]), Violation> {
    match wire::parse(frame) {
        Some(Frame::Begin(message, payload)) => Ok((message, false, payload)),
        Some(Frame::Offer(message, key)) => Ok((message, true, key)),
        _ => Err("a tag for what is no message"),
    }
}

impl<B: Buffer> State<B> {
    #[cold]
    pub(crate) fn on_tag_event(
        &mut self,
        peers: &Peers,
        from: PeerId,
        event: TagEvent,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        self.tend_offload_soon();
        let is_garbled = peers.health(from) == Health::Garbled;
        match event {
            TagEvent::Whole(_) | TagEvent::Announced | TagEvent::Fetched { .. } if is_garbled => {}
            TagEvent::Whole(tag) => {
                let envelope = tag::decode(tag);
                match self.take_any_receive(envelope) {
                    Some(slot) => self.finish_whole(slot, envelope.source, envelope.tag, bytes),
                    None => {
                        self.keep_message(from, Announcement { envelope, len: bytes.len(), send: None }, false, bytes)
                    }
                }
            }
            TagEvent::Announced => {
                let (message, offered, bytes) = parse(bytes)?;
                self.on_announcement(peers, from, message, offered, bytes, Self::take_any_receive)?;
            }
            TagEvent::Fetched { cookie } => self.on_fetched(from, cookie),
            TagEvent::Matched(receive) => {
                let listed = self.offload().listed.iter_mut().find(|listed| listed.receive.bits() == receive.0);
                listed.expect("the card never matches a receive that we have").state = Listing::Matched;
            }
            TagEvent::Placed { receive, tag, len } if !is_garbled => {
                self.end_listed(receive, Outcome::Received(Status::of(tag::decode(tag), len)));
            }
            TagEvent::Claimed { receive, fetched } if !is_garbled => {
                let listed = self.unlist(receive).expect("it has matched");
                let started = self.on_claimed(peers, from, &listed, fetched, bytes);
                started.inspect_err(|_| self.finish_receive(listed.receive.slot(), Outcome::Failed(from)))?;
            }
            TagEvent::Withdrawn(receive) => {
                if let Some(Listed { receive, state: Listing::Ending(outcome), .. }) = self.unlist(receive) {
                    self.finish_receive(receive.slot(), outcome);
                }
            }
            TagEvent::Lost(receive) | TagEvent::Placed { receive, .. } | TagEvent::Claimed { receive, .. } => {
                self.end_listed(receive, Outcome::Failed(from));
            }
        }
        Ok(())
    }

    /// `None` if we have matched it ourselves.
    fn unlist(&mut self, receive: TagToken) -> Option<Listed> {
        let listed = &mut self.offload().listed;
        Some(listed.remove(listed.iter().position(|listed| listed.receive.bits() == receive.0)?))
    }

    fn end_listed(&mut self, receive: TagToken, outcome: Outcome) {
        self.unlist(receive).into_iter().for_each(|listed| self.finish_receive(listed.receive.slot(), outcome));
    }

    /// After an error, the receive is as it was.
    fn on_claimed(
        &mut self,
        peers: &Peers,
        from: PeerId,
        listed: &Listed,
        fetched: bool,
        frame: &[u8],
    ) -> Result<(), Violation> {
        let ((message, offered, bytes), slot) = (parse(frame)?, listed.receive.slot());
        if !listed.pattern.matches(message.envelope) || (fetched && !offered) {
            return Err("a message that differs from its tag");
        }
        if fetched {
            message.send.into_iter().for_each(|send| self.tell(from, Control::Done(send)));
            self.queue_whole(slot, message.envelope.source, message.envelope.tag, message.len);
        } else if offered {
            // The card may have kept it back until the middle of a later message.
            self.start_transfer(peers, slot, from, message, true, bytes);
        } else {
            self.on_announcement(peers, from, message, false, bytes, |_, _| Some(slot))?;
        }
        Ok(())
    }
}
