//! Withdraws operations that have not matched. The receiver's queue decides each race, so it has one winner.

use hashbrown::HashMap;
use rustmx_fabric::Peers;
use rustmx_transport::{PeerId, Transport};

use crate::buffer::Buffer;
use crate::engine::Engine;
use crate::operation::{Mode, Outcome, ReceiveId, SendId};
use crate::records::{Receive, Stage};
use crate::slab::Handle;
use crate::state::State;
use crate::wire::Control;

impl<T: Transport, B: Buffer> Engine<T, B> {
    /// Completes the receive as cancelled, unless it has matched. If a card has it, that takes a later call of `progress`.
    pub fn cancel_receive(&mut self, receive: ReceiveId) {
        if let Some(receive) = Handle::from_bits(receive.0) {
            self.state.end_unmatched(receive, Outcome::Cancelled);
            if self.state.offload.is_some() {
                self.settle();
            }
        }
    }

    /// Makes the send complete as cancelled, unless it matches first or has begun to go as a standard eager message.
    pub fn cancel_send(&mut self, send: SendId) {
        let Some(handle) = Handle::from_bits(send.0) else { return };
        let Some(peer) = self.state.sends.get_mut(handle).map(|send| send.peer) else { return };
        self.state.withdraw_send(&self.fabric.peers, handle);
        self.settle();
        if self.fabric.peers.lane(peer).is_some_and(|lane| lane.same_process) {
            // The request and its answer are both ours to take in.
            self.drain();
        }
    }
}

impl<B: Buffer> State<B> {
    pub(crate) fn withdraw_send(&mut self, peers: &Peers, handle: Handle) {
        let Some(send) = self.sends.get_mut(handle) else { return };
        match send.stage {
            Stage::Queued => self.finish_send(handle, Outcome::Cancelled),
            Stage::Pushing if send.mode == Mode::Standard => {}
            Stage::Streaming { .. } | Stage::Streamed => {}
            _ if peers.has_left(send.peer) => self.finish_send(handle, Outcome::Cancelled),
            Stage::Pushing | Stage::Pushed | Stage::Offered { .. } => {
                if !std::mem::replace(&mut send.cancelling, true) {
                    let receiver = send.peer;
                    self.tell(receiver, Control::Cancel(handle));
                }
            }
        }
    }

    pub(crate) fn end_unmatched(&mut self, handle: Handle, outcome: Outcome) {
        if let Some(receive) = self.receives.get_mut(handle).filter(|receive| receive.transfer.is_none()) {
            let pattern = receive.pattern;
            if !self.end_on_card(handle, outcome) {
                self.matcher.remove_receive(pattern, handle.slot());
                self.finish_receive(handle.slot(), outcome);
            }
        }
    }

    /// Ends a receive that has no transfer, and that neither the matcher nor a card has.
    pub(crate) fn finish_receive(&mut self, slot: u32, outcome: Outcome) {
        let Receive { buffer, pattern, .. } = self.receives.take(slot);
        match outcome {
            Outcome::Failed(peer) => self.complete_failed(buffer, pattern.context, pattern.tag, peer),
            _ => self.complete(buffer, outcome),
        }
    }

    /// The message in `slot` has been matched or dropped.
    #[inline]
    pub(crate) fn end_cancellability(&mut self, slot: u32) {
        if let Some(index) = &mut self.cancellable
            && let message = self.messages.at(slot).1
            && let Some(send) = message.announcement.send
        {
            index.remove(&(message.peer, send));
            if index.is_empty() {
                *index = HashMap::new();
            }
        }
    }

    pub(crate) fn on_cancel(&mut self, from: PeerId, send: Handle) {
        let index = self.cancellable.get_or_insert_with(|| {
            let waiting = self.messages.iter().filter(|(_, message)| !message.claimed);
            waiting.filter_map(|(at, message)| Some(((message.peer, message.announcement.send?), at.slot()))).collect()
        });
        let waiting = index.get(&(from, send)).copied();
        if let Some(slot) = waiting {
            self.matcher.remove_message(self.messages.at(slot).1.announcement.envelope.context, slot);
            self.drop_message(slot);
        }
        if waiting.is_some() || self.orphans.remove(&(from, send)) {
            self.tell(from, Control::Cancelled(send));
        }
    }
}
