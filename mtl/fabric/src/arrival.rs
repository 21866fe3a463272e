//! Hands what a transport finds to the client that it is for.

use rustmx_transport::{Lane, PeerId, PeerName, PieceHeader, Polling, Read, ReadFailed, ReadToken, Sink, TagEvent};

use crate::client::{Client, Violation};
use crate::guest::{FIRST_GUEST_KIND, is_guests};
use crate::peers::{Health, Peers};

/// The fabric's one frame of its own: the sender is ending cleanly.
pub const GOODBYE: &[u8] = &[0];

pub struct Arrivals<'a, C> {
    pub peers: &'a mut Peers,
    pub client: &'a mut C,
}

/// A frame that the client has refused. It may be the guest's, or our own.
#[inline(never)]
fn refused(peers: &mut Peers, client: &mut impl Client, from: PeerId, frame: &[u8], violation: Violation) -> Polling {
    let verdict = match frame.first() {
        Some(FIRST_GUEST_KIND..) => peers.tell_guest(|guest, peers| guest.frame(peers, from, frame)),
        _ => None,
    };
    if frame == GOODBYE {
        tracing::info!("{} has said goodbye", peers.describe(from));
        peers.left.insert(from);
        client.peer_left(peers, from);
        peers.tell_guest(|guest, _| guest.peer_gone(from));
    } else if let Err(violation) = verdict.unwrap_or(Err(violation)) {
        garbled(peers, from, violation);
    }
    verdict.and_then(Result::ok).unwrap_or(Polling::Continue)
}

fn garbled(peers: &mut Peers, from: PeerId, violation: Violation) {
    peers.fail(from, Health::Garbled, format_args!("sent {violation}; is its memory or the link corrupt?"));
}

impl<C: Client> Arrivals<'_, C> {
    #[inline(always)]
    fn hand_over(&mut self, from: PeerId, frame: &[u8], body: &[u8]) -> Polling {
        if self.peers.any_garbled && self.peers.health(from) == Health::Garbled {
            return Polling::Continue;
        }
        match self.client.frame(self.peers, from, frame, body) {
            Ok(polling) => polling,
            Err(violation) => refused(self.peers, self.client, from, frame, violation),
        }
    }

    #[inline(never)]
    fn hand_over_whole(&mut self, from: PeerId, frame: &[u8]) -> Polling {
        self.hand_over(from, frame, &[])
    }
}

impl<C: Client> Sink for Arrivals<'_, C> {
    fn identify(&mut self, name: PeerName) -> PeerId {
        self.peers.identify(name)
    }

    #[inline(always)]
    fn frame(&mut self, from: PeerId, frame: &[u8]) -> Polling {
        self.hand_over(from, frame, &[])
    }

    /// Only the client gives its frames a header of their own.
    #[inline(always)]
    fn frame_in_parts(&mut self, from: PeerId, header: &[u8], body: &[u8]) -> Polling {
        if header.is_empty() { self.hand_over_whole(from, body) } else { self.hand_over(from, header, body) }
    }

    fn place(&mut self, from: PeerId, header: &PieceHeader, len: usize, read: Read) -> Option<Polling> {
        if self.peers.health(from) == Health::Sound { self.client.place(from, header, len, read) } else { None }
    }

    fn read_finished(&mut self, token: ReadToken, result: Result<(), ReadFailed>) {
        if is_guests(token) {
            self.peers.tell_guest(|guest, _| guest.access_finished(token, result));
        } else {
            self.client.read_finished(self.peers, token, result);
        }
    }

    fn tag_event(&mut self, from: PeerId, event: TagEvent, bytes: &[u8]) {
        if let Err(violation) = self.client.tag_event(self.peers, from, event, bytes) {
            garbled(self.peers, from, violation);
        }
    }

    fn peer_failed(&mut self, peer: PeerId, cause: String) {
        self.peers.fail(peer, Health::Failing, format_args!("has failed: {cause}"));
    }

    fn peer_silent(&mut self, peer: PeerId, cause: String) {
        if self.peers.is_present(peer) {
            tracing::warn!("{} is silent: {cause}", self.peers.describe(peer));
        }
    }

    fn lane_settled(&mut self, peer: PeerId, lane: Lane) {
        self.peers.set_lane(peer, lane);
        self.client.lane_changed(peer);
    }
}
