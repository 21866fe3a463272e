//! Withdraws operations that have not matched. The receiver's queue decides each race, so it has one winner.

use hashbrown::HashMap;
use rustmx_transport::{PeerId, Transport};

use crate::peers::Health;
use crate::receive::Message;
use crate::send::Stage;
use crate::slab::Handle;
use crate::wire::Control;
use crate::{Buffer, Engine, Mode, Outcome, ReceiveId, SendId, State};

/// The slots of the waiting messages whose senders can cancel them, by sender and send. Most programs cancel no send,
/// so it is kept only from the first `Cancel` on.
#[derive(Default)]
pub struct Cancellable(Option<HashMap<(PeerId, Handle), u32>>);

impl Cancellable {
    #[inline(always)]
    pub fn add(&mut self, peer: PeerId, send: Option<Handle>, slot: u32) {
        if let (Some(send), Some(index)) = (send, &mut self.0) {
            index.insert((peer, send), slot);
        }
    }

    pub fn remove(&mut self, message: &Message) {
        if let (Some(send), Some(index)) = (message.announcement.send, &mut self.0) {
            index.remove(&(message.peer, send));
            if index.is_empty() {
                self.0 = Some(HashMap::new());
            }
        }
    }
}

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
        let Some(peer) = self.state.sends.get_mut(handle).map(|send| send.peer) else { return };
        self.state.withdraw_send(handle);
        self.settle();
        if self.state.peers.route(peer).is_some_and(|route| route.same_process) {
            // One round for the request, and one for the answer.
            self.progress_aside();
            self.progress_aside();
        }
    }
}

impl<B: Buffer> State<B> {
    pub(crate) fn withdraw_send(&mut self, handle: Handle) {
        let Some(send) = self.sends.get_mut(handle) else { return };
        match send.stage {
            Stage::Queued => self.finish_send(handle, Outcome::Cancelled),
            Stage::Pushing if send.mode == Mode::Standard => {}
            Stage::Streaming { .. } | Stage::Streamed => {}
            _ if self.peers.has_left(send.peer) => self.finish_send(handle, Outcome::Cancelled),
            Stage::Pushing | Stage::Pushed | Stage::Offered { .. } => {
                if !std::mem::replace(&mut send.cancelling, true) && self.peers[send.peer].health == Health::Sound {
                    self.peers.tell(send.peer, Control::Cancel(handle));
                }
            }
        }
    }

    pub(crate) fn end_unmatched(&mut self, handle: Handle, outcome: Outcome) {
        if let Some(receive) = self.receives.get_mut(handle).filter(|receive| receive.transfer.is_none()) {
            let pattern = receive.pattern;
            self.matcher.remove_receive(pattern, handle.slot());
            let buffer = self.receives.take(handle.slot()).buffer;
            match outcome {
                Outcome::Failed(peer) => self.complete_failed(buffer, pattern.context, pattern.tag, peer),
                _ => self.complete(buffer, outcome),
            }
        }
    }

    pub(crate) fn on_cancel(&mut self, from: PeerId, send: Handle) {
        let index = self.cancellable.0.get_or_insert_with(|| {
            let waiting = self.messages.iter().filter(|(_, message)| !message.claimed);
            waiting.filter_map(|(at, message)| Some(((message.peer, message.announcement.send?), at.slot()))).collect()
        });
        let waiting = index.get(&(from, send)).copied();
        if let Some(slot) = waiting {
            self.matcher.remove_message(self.messages.at(slot).1.announcement.envelope.context, slot);
            self.drop_message(slot);
        }
        if waiting.is_some() || self.orphans.remove(&(from, send)) {
            self.peers.tell(from, Control::Cancelled(send));
        }
    }
}
