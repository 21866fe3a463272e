//! Acts on each frame that arrives.

use rustmx_fabric::{Health, Peers, Violation};
use rustmx_transport::{PeerId, Polling};

use crate::buffer::{Buffer, unpack_clipped};
use crate::flow::Arriving;
use crate::matching::Envelope;
use crate::operation::Outcome;
use crate::state::State;
use crate::wire::{self, Announcement, Control, Frame};

impl<B: Buffer> State<B> {
    #[inline(always)]
    pub(crate) fn on_short(&mut self, from: PeerId, envelope: Envelope, payload: &[u8]) -> Polling {
        let Some(slot) = self.matcher.take_receive(envelope) else {
            self.keep_short(from, envelope.context, envelope.source, envelope.tag, payload);
            return Polling::Continue;
        };
        self.finish_whole(slot, envelope.source, envelope.tag, payload);
        if self.receives.is_empty() { Polling::Stop } else { Polling::Continue }
    }

    /// Takes the envelope in pieces, which then stay in registers on the short path.
    #[inline(never)]
    fn keep_short(&mut self, from: PeerId, context: u32, source: u32, tag: i32, payload: &[u8]) {
        let envelope = Envelope { context, source, tag };
        self.keep_message(from, Announcement { envelope, len: payload.len(), send: None }, false, payload);
    }

    #[inline(never)]
    pub(crate) fn on_other(
        &mut self,
        peers: &mut Peers,
        from: PeerId,
        frame: &[u8],
        body: &[u8],
    ) -> Result<Polling, Violation> {
        let posted = |state: &mut Self, envelope| state.matcher.take_receive(envelope);
        match wire::parse_parts(frame, body).ok_or("a malformed frame")? {
            Frame::Begin(message, payload) => self.on_announcement(peers, from, message, false, payload, posted)?,
            Frame::Offer(message, key) => self.on_announcement(peers, from, message, true, key, posted)?,
            Frame::LedOffer(message, key) => {
                self.on_announcement(peers, from, message, true, key, posted)?;
                // In an exchange, our answer should leave before we start to copy, since the peer's send waits for it.
                if self.trust_lead(from) && !self.sends.is_empty() {
                    return Ok(Polling::Stop);
                }
            }
            // What these frames name went with the peer.
            _ if peers.health(from) >= Health::Failed => {}
            Frame::More(bytes) => self.on_more(from, bytes)?,
            Frame::Lead { offset, bytes } => match &mut self.flows.of(from).arriving {
                &mut Some(Arriving::Lead(receive)) => self.on_data(from, receive, offset, bytes)?,
                arriving => _ = arriving.take_if(|arriving| matches!(arriving, Arriving::Offer(_))),
            },
            Frame::Data { receive, offset, bytes } => self.on_data(from, receive, offset, bytes)?,
            Frame::Control(control) => self.on_control(peers, from, control)?,
        }
        let answered = !(self.completions.is_empty() && self.deferred.is_empty());
        Ok(if self.receives.is_empty() && answered { Polling::Stop } else { Polling::Continue })
    }

    #[inline(always)]
    pub(crate) fn on_control(&mut self, peers: &mut Peers, from: PeerId, control: Control) -> Result<(), Violation> {
        match control {
            Control::Pull { send, receive, start, end, lead } => {
                self.on_pull(peers, from, (send, receive), start..end, lead)?
            }
            Control::Paused(send) => self.on_paused(from, send),
            Control::Done(send) => self.on_verdict(from, send, Outcome::Sent)?,
            Control::Cancelled(send) => self.on_verdict(from, send, Outcome::Cancelled)?,
            Control::Cancel(send) => self.on_cancel(from, send),
            Control::Hold => self.set_holding(from, true),
            Control::Resume => self.set_holding(from, false),
            Control::Broken { context, culprit } => self.on_broken(peers, from, context, culprit),
        }
        Ok(())
    }

    /// `take_receive` is not called if the message is refused.
    #[inline(always)]
    pub(crate) fn on_announcement(
        &mut self,
        peers: &Peers,
        from: PeerId,
        message: Announcement,
        offered: bool,
        bytes: &[u8],
        take_receive: impl FnOnce(&mut Self, Envelope) -> Option<u32>,
    ) -> Result<(), Violation> {
        let interrupted = match self.flows.of(from).arriving.take() {
            Some(Arriving::Receive(_)) => true,
            // A cancelled message's last pieces never come.
            Some(Arriving::Message(message)) => self.messages.get_mut(message).is_some(),
            Some(Arriving::Lead(_) | Arriving::Offer(_)) | None => false,
        };
        if interrupted {
            return Err("a message inside another");
        }
        match take_receive(self, message.envelope) {
            Some(slot) if !offered && bytes.len() == message.len => {
                message.send.into_iter().for_each(|send| self.tell(from, Control::Done(send)));
                // Not on the spot: the caller looks for answers that are owed when it takes a completion.
                unpack_clipped(&mut self.receives.at(slot).1.buffer, 0, bytes);
                self.queue_whole(slot, message.envelope.source, message.envelope.tag, bytes.len());
            }
            Some(slot) => {
                let receive = self.receives.at(slot).0;
                self.start_transfer(peers, slot, from, message, offered, bytes);
                if offered {
                    self.keep_lead(receive);
                }
            }
            None => self.keep_message(from, message, offered, bytes),
        }
        Ok(())
    }

    fn on_more(&mut self, from: PeerId, bytes: &[u8]) -> Result<(), Violation> {
        const TOO_LONG: Violation = "more bytes than it announced";
        match self.flows.of(from).arriving.ok_or(TOO_LONG)? {
            Arriving::Receive(receive) => {
                let (buffer, transfer) = self.transfer(receive).expect("an arriving receive");
                if bytes.len() > transfer.back - transfer.front {
                    return Err(TOO_LONG);
                }
                unpack_clipped(buffer, transfer.front, bytes);
                transfer.front += bytes.len();
                if transfer.front == transfer.back {
                    self.flows.of(from).arriving = None;
                    self.finish_transfer(receive);
                }
            }
            Arriving::Lead(_) | Arriving::Offer(_) => return Err(TOO_LONG),
            Arriving::Message(message) => {
                let Some(message) = self.messages.get_mut(message) else { return Ok(()) };
                if bytes.len() > message.announcement.len - message.bytes.len() {
                    return Err(TOO_LONG);
                }
                message.bytes.extend_from_slice(bytes);
                if message.bytes.len() == message.announcement.len {
                    self.flows.of(from).arriving = None;
                }
            }
        }
        Ok(())
    }
}
