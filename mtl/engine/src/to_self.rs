//! Messages from a process to itself. They take no frame, so that one call ends both their sides.

use rustmx_transport::{Lane, PeerId, Stores};

use crate::buffer::{self, Buffer};
use crate::counters::Protocol;
use crate::operation::{Mode, Outcome, SendId, Status};
use crate::records::{Send, Stage};
use crate::slab::Handle;
use crate::state::State;
use crate::wire::Announcement;

impl<B: Buffer> State<B> {
    pub(crate) fn send_to_self(&mut self, mut send: Send<B>, lane: &Lane) -> SendId {
        let (us, envelope, len) = (send.peer, send.envelope, send.buffer.size());
        let protocol = if let Some(slot) = self.matcher.take_receive(envelope) {
            let mut target = self.receives.take(slot).buffer;
            buffer::copy(&mut send.buffer, &mut target);
            self.complete(target, Outcome::Received(Status::of(envelope, len)));
            Protocol::Direct
        } else if send.mode == Mode::Standard && len <= lane.eager_limit as usize && !self.must_hold(us, len) {
            self.keep_copy(us, Announcement { envelope, len, send: None }, &mut send.buffer);
            Protocol::Eager
        } else {
            send.stage = Stage::Offered { held: send.mode == Mode::Standard && len <= lane.eager_limit as usize };
            let send = self.sends.insert(send);
            self.keep_message(us, Announcement { envelope, len, send: Some(send) }, true, &[]);
            return SendId(send.bits());
        };
        self.counters.count(self.flows.of(us).counter_row, protocol, len);
        self.complete(send.buffer, Outcome::Sent);
        SendId(0)
    }

    fn keep_copy(&mut self, us: PeerId, message: Announcement, buffer: &mut B) {
        let mut packed = Vec::new();
        if buffer.as_slice().is_none() && message.len > 0 {
            packed.resize(message.len, 0);
            buffer.pack(0, &mut packed, Stores::Cached);
        }
        self.keep_message(us, message, false, buffer.as_slice().unwrap_or(&packed));
    }

    /// Ends a receive that has matched one of our own offers, and that offer's send.
    pub(crate) fn copy_from_self(&mut self, handle: Handle) {
        let receive = self.receives.get_mut(handle).expect("a matched receive");
        let transfer = receive.transfer.as_mut().expect("a matched receive");
        let send = transfer.send.take().expect("an offer names its send");
        buffer::copy(&mut self.sends.get_mut(send).expect("our own send").buffer, &mut receive.buffer);
        transfer.front = transfer.back;
        self.finish_transfer(handle);
        self.finish_send(send, Outcome::Sent);
    }
}
