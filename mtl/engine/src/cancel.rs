//! Withdraws operations that have not matched. The receiver's queue decides each race, so it has one winner.

use rustmx_transport::{PeerId, Transport};

use crate::send::Stage;
use crate::slab::Handle;
use crate::wire::Control;
use crate::{Buffer, Engine, Mode, Outcome, ReceiveId, SendId, State};

impl<T: Transport, B: Buffer> Engine<T, B> {
    /// Completes the receive as cancelled, unless it has matched.
    pub fn cancel_receive(&mut self, receive: ReceiveId) {
        if let Some(receive) = Handle::from_bits(receive.0) {
            self.state.end_unmatched(receive, Outcome::Cancelled);
        }
    }

    /// Makes the send complete as cancelled, unless it matches first or has begun to go as a standard eager message.
    pub fn cancel_send(&mut self, send: SendId) {
        let Some(handle) = Handle::from_bits(send.0) else { return };
        let Some(send) = self.state.sends.get_mut(handle) else { return };
        let (peer, context) = (send.peer, send.envelope.context);
        match send.stage {
            Stage::Queued => self.state.finish_send(handle, Outcome::Cancelled),
            Stage::Pushing if send.mode == Mode::Standard => {}
            Stage::Pushing | Stage::Pushed | Stage::Offered { .. } => {
                self.state.peers.tell(peer, Control::Cancel { context, send: handle });
            }
            Stage::Streaming { .. } | Stage::Streamed => {}
        }
        self.settle();
        if self.state.peers.route(peer).is_some_and(|route| route.same_process) {
            // One round for the request, and one for the answer.
            self.progress_aside();
            self.progress_aside();
        }
    }
}

impl<B: Buffer> State<B> {
    pub(crate) fn end_unmatched(&mut self, handle: Handle, outcome: Outcome) {
        if let Some(receive) = self.receives.get_mut(handle).filter(|receive| receive.transfer.is_none()) {
            self.matcher.remove_receive(receive.pattern, handle.slot());
            let buffer = self.receives.take(handle.slot()).buffer;
            self.complete(buffer, outcome);
        }
    }

    /// Cancels are rare, so they search the queue rather than make every arrival keep an index for them.
    pub(crate) fn on_cancel(&mut self, from: PeerId, context: u32, send: Handle) {
        let waiting = self.matcher.messages(context).find(|&slot| {
            let message = self.messages.at(slot).1;
            message.peer == from && message.announcement.send == Some(send)
        });
        if let Some(slot) = waiting {
            self.matcher.remove_message(context, slot);
            self.drop_message(slot);
        }
        if waiting.is_some() || self.orphans.remove(&(from, send)) {
            self.peers.tell(from, Control::Cancelled(send));
        }
    }
}
