//! Acts on what the transport finds.

use rustmx_transport::{Lane, PeerId, PeerName, Polling, ReadFailed, ReadToken, Sink};

use crate::buffer::unpack_clipped;
use crate::peers::{Arriving, Health};
use crate::slab::Handle;
use crate::wire::{self, Announcement, Control, Frame};
use crate::{Buffer, Envelope, Outcome, State};

/// What a peer sent that no sound peer would.
pub type Violation = &'static str;

impl<B: Buffer> Sink for State<B> {
    #[inline]
    fn identify(&mut self, name: PeerName) -> PeerId {
        self.peers.identify(name)
    }

    #[inline(always)]
    fn frame(&mut self, from: PeerId, frame: &[u8]) -> Polling {
        match wire::parse_short(frame) {
            Some((envelope, payload)) if self.peers.failures.is_empty() => self.on_short(from, envelope, payload),
            _ => self.on_other(from, frame),
        }
    }

    fn read_finished(&mut self, token: ReadToken, result: Result<(), ReadFailed>) {
        self.on_read(Handle::from_bits(token.0).expect("a token of ours"), result);
    }

    fn peer_failed(&mut self, peer: PeerId, cause: String) {
        self.fail(peer, Health::Leaving, format_args!("has failed: {cause}"));
    }

    fn lane_settled(&mut self, peer: PeerId, route: Lane) {
        self.peers.set_route(peer, route);
        self.peers[peer].stats_row = self.stats.row(route.transport);
        self.peers[peer].allowance = 0;
    }

    fn peer_silent(&mut self, peer: PeerId, cause: String) {
        if self.peers[peer].health == Health::Sound && !self.peers.has_left(peer) {
            tracing::warn!("{} is silent: {cause}", self.peers.describe(peer));
        }
    }
}

impl<B: Buffer> State<B> {
    #[inline(always)]
    fn on_short(&mut self, from: PeerId, envelope: Envelope, payload: &[u8]) -> Polling {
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

    #[inline]
    fn polling(&self) -> Polling {
        if self.receives.is_empty() && !self.completions.is_empty() { Polling::Stop } else { Polling::Continue }
    }

    #[inline(never)]
    pub(crate) fn on_other(&mut self, from: PeerId, frame: &[u8]) -> Polling {
        if self.peers[from].health != Health::Garbled
            && let Err(violation) = self.dispatch(from, frame)
        {
            self.fail(from, Health::Garbled, format_args!("sent {violation}; is its memory or the link corrupt?"));
        }
        self.polling()
    }

    fn dispatch(&mut self, from: PeerId, frame: &[u8]) -> Result<(), Violation> {
        match wire::parse(frame).ok_or("a malformed frame")? {
            Frame::Short(envelope, payload) => drop(self.on_short(from, envelope, payload)),
            Frame::Begin(announcement, payload) => self.on_announcement(from, announcement, false, payload)?,
            Frame::Offer(announcement, key) => self.on_announcement(from, announcement, true, key)?,
            // What these frames name went with the peer.
            _ if self.peers[from].health >= Health::Failed => {}
            Frame::More(bytes) => self.on_more(from, bytes)?,
            Frame::Data { receive, offset, bytes } => self.on_data(from, receive, offset, bytes)?,
            Frame::Control(control) => self.on_control(from, control)?,
        }
        Ok(())
    }

    pub(crate) fn on_control(&mut self, from: PeerId, control: Control) -> Result<(), Violation> {
        match control {
            Control::Pull { send, receive, start, end } => self.on_pull(from, send, receive, start..end)?,
            Control::Done(send) => self.on_verdict(from, send, Outcome::Sent)?,
            Control::Cancelled(send) => self.on_verdict(from, send, Outcome::Cancelled)?,
            Control::Cancel(send) => self.on_cancel(from, send),
            Control::Hold => self.set_holding(from, true),
            Control::Resume => self.set_holding(from, false),
            Control::Goodbye => self.on_goodbye(from),
            Control::Broken { context, culprit } => self.on_broken(from, context, culprit),
        }
        Ok(())
    }

    fn on_announcement(
        &mut self,
        from: PeerId,
        message: Announcement,
        offered: bool,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let interrupted = match self.peers[from].arriving.take() {
            Some(Arriving::Receive(_)) => true,
            // A cancelled message's last pieces never come.
            Some(Arriving::Message(message)) => self.messages.get_mut(message).is_some(),
            None => false,
        };
        if interrupted {
            return Err("a message inside another");
        }
        match self.matcher.take_receive(message.envelope) {
            Some(slot) => self.start_transfer(slot, from, message, offered, bytes),
            None => self.keep_message(from, message, offered, bytes),
        }
        Ok(())
    }

    fn on_more(&mut self, from: PeerId, bytes: &[u8]) -> Result<(), Violation> {
        const TOO_LONG: Violation = "more bytes than it announced";
        match self.peers[from].arriving.ok_or(TOO_LONG)? {
            Arriving::Receive(receive) => {
                let (buffer, transfer) = self.transfer(receive).expect("an arriving receive");
                if bytes.len() > transfer.back - transfer.front {
                    return Err(TOO_LONG);
                }
                unpack_clipped(buffer, transfer.front, bytes);
                transfer.front += bytes.len();
                if transfer.front == transfer.back {
                    self.peers[from].arriving = None;
                    self.finish_transfer(receive);
                }
            }
            Arriving::Message(message) => {
                let Some(message) = self.messages.get_mut(message) else { return Ok(()) };
                if bytes.len() > message.announcement.len - message.bytes.len() {
                    return Err(TOO_LONG);
                }
                message.bytes.extend_from_slice(bytes);
                if message.bytes.len() == message.announcement.len {
                    self.peers[from].arriving = None;
                }
            }
        }
        Ok(())
    }
}
