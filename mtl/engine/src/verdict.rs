//! Acts on a receiver's answers, and ends sends.

use rustmx_fabric::{Peers, Queue, Ticket, Violation};
use rustmx_transport::PeerId;

use crate::buffer::Buffer;
use crate::counters::Protocol;
use crate::operation::Outcome;
use crate::records::{Send, Stage};
use crate::slab::Handle;
use crate::state::{Deferred, State};
use crate::wire::Lead;

impl<B: Buffer> State<B> {
    pub(crate) fn finish_send(&mut self, send: Handle, outcome: Outcome) {
        let Some(Send { buffer, peer, envelope, stage, exposed, detached, .. }) = self.sends.remove(send) else {
            return;
        };
        self.detached_sends -= usize::from(detached);
        self.sends.trim();
        if outcome == Outcome::Sent {
            let protocol = match stage {
                Stage::Queued | Stage::Pushing | Stage::Pushed => Protocol::Eager,
                Stage::Streamed => Protocol::Pipelined,
                Stage::Offered { .. } | Stage::Streaming { .. } => Protocol::Direct,
            };
            self.counters.count(self.flows.of(peer).counter_row, protocol, buffer.size());
        }
        if let Some(exposure) = exposed.and_then(|exposed| exposed.0) {
            // A receiver that does not know of the failure must not read what the user puts in the buffer next.
            let end = if matches!(outcome, Outcome::Failed(_)) { Deferred::Revoke } else { Deferred::Withdraw };
            self.deferred.push_back(end(peer, exposure));
        }
        let culprit = match outcome {
            Outcome::Failed(culprit) => Some(culprit),
            Outcome::Cancelled => self.culprit(envelope.context, envelope.tag),
            _ => None,
        };
        match culprit {
            Some(culprit) => self.complete_failed(buffer, envelope.context, envelope.tag, culprit),
            None => self.complete(buffer, outcome),
        }
    }

    /// The send that a peer's answer names, if that peer has been told of it.
    fn answered(&mut self, from: PeerId, send: Handle) -> Result<&mut Send<B>, Violation> {
        let send = self.sends.get_mut(send).filter(|send| send.peer == from && send.stage != Stage::Queued);
        send.ok_or("an answer to no message")
    }

    pub(crate) fn on_verdict(&mut self, from: PeerId, send: Handle, outcome: Outcome) -> Result<(), Violation> {
        if let Err(violation) = self.answered(from, send) {
            return if self.card_has_answered(from, send) { Ok(()) } else { Err(violation) };
        }
        self.finish_send(send, outcome);
        Ok(())
    }

    pub(crate) fn on_pull(
        &mut self,
        peers: &mut Peers,
        from: PeerId,
        (handle, receive): (Handle, Handle),
        range: std::ops::Range<usize>,
        lead: Lead,
    ) -> Result<(), Violation> {
        let send = self.answered(from, handle)?;
        // Only a receiver with a key, whose read failed, pulls again or from further in.
        let keeps_lead = lead != Lead::Dropped;
        let first = matches!(send.stage, Stage::Offered { .. });
        let allowed = send.exposed.is_some() || (first && (keeps_lead || range.start == 0));
        if !allowed || range.is_empty() || range.end > send.buffer.size() {
            return Err("a request for bytes that are not on offer");
        }
        if first && lead == Lead::Trusted && send.position == send.buffer.size() {
            send.stage = Stage::Streamed;
            self.finish_send(handle, Outcome::Sent);
            return Ok(());
        }
        let was_streaming = matches!(send.stage, Stage::Streaming { .. });
        if !(first && keeps_lead) {
            send.position = range.start;
        }
        send.stage = Stage::Streaming { receive, end: range.end };
        if !was_streaming {
            peers.queue(from, Queue::Bulk, Ticket(handle.bits()));
        }
        Ok(())
    }
}
