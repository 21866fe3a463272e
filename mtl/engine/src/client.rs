//! The engine as the fabric sees it.

use hashbrown::HashSet;
use rustmx_fabric::{Client, Fabric, Look, Peers, Queue, Ticket, Violation};
use rustmx_transport::{
    Lane, PeerId, PieceHeader, Polling, Read, ReadFailed, ReadToken, SendError, TagEvent, Transport,
};
use zerocopy::IntoBytes;

use crate::buffer::Buffer;
use crate::outgoing::Start;
use crate::slab::Handle;
use crate::state::{Deferred, State};
use crate::wire::{self, Control, ControlFrame, Frame};

const EXPOSED: &str = "the transport made the exposure";

impl<B: Buffer> Client for State<B> {
    #[inline(always)]
    fn frame(&mut self, peers: &mut Peers, from: PeerId, frame: &[u8], body: &[u8]) -> Result<Polling, Violation> {
        match wire::parse_short(frame) {
            Some((envelope, payload)) => Ok(self.on_short(from, envelope, wire::either(payload, body))),
            None => self.on_other(peers, from, frame, body),
        }
    }

    fn place(&mut self, from: PeerId, header: &PieceHeader, len: usize, read: Read) -> Option<Polling> {
        self.read_in_place(from, header, len, read)?;
        Some(if self.receives.is_empty() { Polling::Stop } else { Polling::Continue })
    }

    fn frame_unattended(&mut self, peers: &mut Peers, from: PeerId, frame: &[u8]) -> bool {
        // These two concern only our sends, so they may overtake the rest. One that is wrong is reported later.
        matches!(wire::parse(frame), Some(Frame::Control(control @ (Control::Pull { .. } | Control::Done(_))))
            if self.on_control(peers, from, control).is_ok())
    }

    fn read_finished(&mut self, peers: &Peers, token: ReadToken, result: Result<(), ReadFailed>) {
        self.on_read(peers, Handle::from_bits(token.0).expect("a token of ours"), result);
    }

    fn tag_event(&mut self, peers: &Peers, from: PeerId, event: TagEvent, bytes: &[u8]) -> Result<(), Violation> {
        self.on_tag_event(peers, from, event, bytes)
    }

    fn lane_changed(&mut self, peer: PeerId) {
        self.flows.of(peer).allowance = 0;
    }

    fn peer_left(&mut self, peers: &Peers, peer: PeerId) {
        // Its receives stay posted, and sends to it stay unfinished for a while, since a program may yet cancel either.
        self.flows.of(peer).allowance = 0;
        // It will not answer those whose cancel is on its way.
        for send in self.sends.handles(|send| send.peer == peer && send.cancelling) {
            self.withdraw_send(peers, send);
        }
    }

    fn peer_failed(&mut self, peers: &mut Peers, peer: PeerId) {
        self.abandon(peers, peer);
    }

    fn creditors(&self) -> HashSet<PeerId> {
        self.sends.iter().filter(|(_, send)| send.detached).map(|(_, send)| send.peer).collect()
    }

    fn has_work(&self) -> bool {
        !self.deferred.is_empty()
    }

    fn work(&mut self, fabric: &mut Fabric<impl Transport>) -> usize {
        let mut events = 0;
        while let Some(deferred) = self.deferred.pop_front() {
            events += 1;
            match deferred {
                Deferred::Tell(peer, control) => fabric.notify(peer, ControlFrame::new(control).as_bytes()),
                Deferred::Fetch(receive) => self.fetch(fabric, receive),
                Deferred::Withdraw(reader, it) => fabric.transport.remote_memory().expect(EXPOSED).withdraw(reader, it),
                Deferred::Revoke(reader, it) => fabric.transport.remote_memory().expect(EXPOSED).revoke(reader, it),
                Deferred::TendOffload => self.tend_offload(fabric),
                Deferred::Blame(context, tag, culprit) => self.blame(&mut fabric.peers, context, tag, culprit),
            }
        }
        events
    }

    fn resume(
        &mut self,
        fabric: &mut Fabric<impl Transport>,
        lane: &Lane,
        queue: Queue,
        ticket: Ticket,
    ) -> Result<bool, SendError> {
        let handle = Handle::from_bits(ticket.0).expect("a ticket of ours");
        // A send that has been cancelled or has failed leaves its ticket behind.
        let Some(send) = self.sends.get_mut(handle) else { return Ok(true) };
        if fabric.is_unattended() && !send.buffer.packs_unattended() {
            return Err(SendError::Full);
        }
        match queue {
            Queue::Ordered => self.launch(&mut fabric.transport, handle, lane, Start::Queued).map(|()| true),
            Queue::Bulk => self.stream(&mut fabric.transport, handle, lane),
        }
    }

    fn look_around(&mut self, fabric: &mut Fabric<impl Transport>, look: &Look) {
        if self.options.hang_report.is_some_and(|limit| look.idle.contains(&limit)) {
            tracing::error!("{}{}", self.hang_report(&mut fabric.peers, look.idle.end), fabric.hang_report());
        }
        if look.starts_round {
            self.make_round(fabric, look);
        }
    }
}
