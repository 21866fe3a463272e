//! Starts and ends a receive whose message comes in several pieces, or has to be fetched.

use rustmx_fabric::{Health, Peers};
use rustmx_transport::{PeerId, RemoteKey};

use crate::buffer::{Buffer, unpack_clipped};
use crate::flow::Arriving;
use crate::operation::{Outcome, Status};
use crate::records::{Receive, Transfer};
use crate::slab::Handle;
use crate::state::{Deferred, State};
use crate::wire::{Announcement, Control, Lead};

impl<B: Buffer> State<B> {
    /// Gives a matched receive what has come of its message: `bytes` is the payload so far, or an offer's key.
    pub(crate) fn start_transfer(
        &mut self,
        peers: &Peers,
        slot: u32,
        peer: PeerId,
        message: Announcement,
        offered: bool,
        bytes: &[u8],
    ) {
        let (handle, receive) = self.receives.at(slot);
        let (key, payload) = if offered { (bytes, &[][..]) } else { (&[][..], bytes) };
        unpack_clipped(&mut receive.buffer, 0, payload);
        // An eager message's pieces all come, whether or not they fit.
        let back = if offered { message.len.min(receive.buffer.size()) } else { message.len };
        receive.transfer = Some(Box::new(Transfer {
            peer,
            status: Status::of(message.envelope, message.len),
            send: message.send,
            owes_done: true,
            lead: Lead::Dropped,
            has_pulled: false,
            key: RemoteKey::from_slice(key),
            wanted: back,
            front: payload.len(),
            back,
            reading: 0,
        }));
        self.bytes_wanted += back;
        if offered && peers.lane(peer).is_some_and(|lane| lane.same_process) {
            self.copy_from_self(handle);
        } else if payload.len() == back || peers.health(peer) >= Health::Failed {
            self.finish_transfer(handle);
        } else if offered {
            self.deferred.push_back(Deferred::Fetch(handle));
        } else {
            self.flows.of(peer).arriving = Some(Arriving::Receive(handle));
        }
    }

    /// For a receive that has matched an offer before any of its `Lead` frames came.
    pub(crate) fn keep_lead(&mut self, receive: Handle) {
        if let Some((_, transfer)) = self.transfer(receive) {
            transfer.lead = Lead::Kept;
            let sender = transfer.peer;
            self.flows.of(sender).arriving = Some(Arriving::Lead(receive));
        }
    }

    /// For the offer that has just come from `sender`, with the promise of a whole lead. Says whether it is taken up.
    pub(crate) fn trust_lead(&mut self, sender: PeerId) -> bool {
        let Some(Arriving::Lead(receive)) = self.flows.of(sender).arriving else { return false };
        let whole = self.transfer(receive).filter(|(_, transfer)| transfer.back == transfer.status.len);
        whole.map(|(_, transfer)| transfer.lead = Lead::Trusted).is_some()
    }

    /// Ends a matched receive with no read in flight. If bytes are missing, its peer has failed.
    pub(crate) fn finish_transfer(&mut self, receive: Handle) {
        let Receive { mut buffer, pattern, transfer } = self.receives.take(receive.slot());
        let transfer = transfer.expect("a matched receive");
        self.bytes_wanted -= transfer.wanted;
        assert_eq!(transfer.reading, 0, "the transport still writes to this buffer");
        if transfer.front < transfer.back {
            return self.complete_failed(buffer, pattern.context, pattern.tag, transfer.peer);
        }
        if let Some(send) = transfer.send.filter(|_| transfer.owes_done) {
            self.tell(transfer.peer, Control::Done(send));
        } else if transfer.send.is_none() && buffer.as_slice().is_some() && buffer.received(transfer.status) {
            return;
        }
        self.complete(buffer, Outcome::Received(transfer.status));
    }

    /// A matched receive's buffer and transfer, unless it has finished.
    pub(crate) fn transfer(&mut self, receive: Handle) -> Option<(&mut B, &mut Transfer)> {
        let receive = self.receives.get_mut(receive)?;
        Some((&mut receive.buffer, receive.transfer.as_deref_mut()?))
    }
}
