//! Sends what waits in the backlogs, from another thread, while the program is outside the library.
//!
//! An answer may find its lane full after the operation has completed, and must not wait for the program's next call.
//! This progress calls nothing of the program's: whatever would is set aside, for [`Fabric::catch_up`].

use rustmx_transport::{Lane, PeerId, PeerName, Polling, ReadFailed, ReadToken, Sink, TagEvent, Transport};

use crate::arrival::Arrivals;
use crate::client::Client;
use crate::fabric::{Fabric, SetAside};
use crate::guest::FIRST_GUEST_KIND;

/// No client's flow control sees frames that are set aside, so past this much the transport is left to stop the senders.
const MOST_BYTES: usize = 64 << 20;
/// What keeping a frame costs beside its bytes.
const OVERHEAD: usize = 96;

impl<T: Transport> Fabric<T> {
    /// Returns zero only if nothing happened. `catch_up` must come before any other progress or operation.
    pub fn progress_unattended(&mut self, client: &mut impl Client) -> usize {
        let aside = self.set_aside.get_or_insert_default();
        // Turns are far apart, so each looks at every lane.
        self.transport.wake_lanes();
        let has_room = aside.bytes < MOST_BYTES;
        let mut sink = Unattended { arrivals: Arrivals { peers: &mut self.peers, client }, aside };
        (if has_room { self.transport.poll(&mut sink) } else { 0 }) + self.pump_backlogs(client) + self.serve_guest()
    }

    /// Acts on what `progress_unattended` has set aside.
    pub fn catch_up(&mut self, client: &mut impl Client) {
        let Some(aside) = self.set_aside.take() else { return };
        aside.events.into_iter().for_each(|event| event(&mut Arrivals { peers: &mut self.peers, client }));
        self.settle(client);
    }
}

struct Unattended<'a, C> {
    arrivals: Arrivals<'a, C>,
    aside: &'a mut SetAside,
}

impl<C: Client> Sink for Unattended<'_, C> {
    fn identify(&mut self, name: PeerName) -> PeerId {
        self.arrivals.identify(name)
    }

    fn frame(&mut self, from: PeerId, frame: &[u8]) -> Polling {
        if frame.first() >= Some(&FIRST_GUEST_KIND) {
            // One that is wrong is refused again, and reported, on the program's thread.
            if self.arrivals.peers.tell_guest(|guest, peers| guest.frame(peers, from, frame).is_ok()) == Some(true) {
                return Polling::Continue;
            }
        }
        if !self.arrivals.client.frame_unattended(self.arrivals.peers, from, frame) {
            self.aside.bytes += OVERHEAD + frame.len();
            let frame = frame.to_vec();
            self.aside.events.push(Box::new(move |sink| _ = sink.frame(from, &frame)));
        }
        Polling::Continue
    }

    fn read_finished(&mut self, token: ReadToken, result: Result<(), ReadFailed>) {
        self.aside.events.push(Box::new(move |sink| sink.read_finished(token, result)));
    }

    fn tag_event(&mut self, from: PeerId, event: TagEvent, bytes: &[u8]) {
        self.aside.bytes += OVERHEAD + bytes.len();
        let bytes = bytes.to_vec();
        self.aside.events.push(Box::new(move |sink| sink.tag_event(from, event, &bytes)));
    }

    fn peer_failed(&mut self, peer: PeerId, cause: String) {
        self.aside.events.push(Box::new(move |sink| sink.peer_failed(peer, cause)));
    }

    fn peer_silent(&mut self, peer: PeerId, cause: String) {
        self.aside.events.push(Box::new(move |sink| sink.peer_silent(peer, cause)));
    }

    fn lane_settled(&mut self, peer: PeerId, lane: Lane) {
        self.arrivals.lane_settled(peer, lane);
    }
}
