//! What the fabric asks of whoever gives its frames a meaning.

use hashbrown::HashSet;
use rustmx_transport::{
    Lane, PeerId, PieceHeader, Polling, Read, ReadFailed, ReadToken, SendError, TagEvent, Transport,
};

use crate::backlog::{Queue, Ticket};
use crate::fabric::Fabric;
use crate::peers::Peers;
use crate::watch::Look;

/// What a peer sent that no sound peer would, in words that follow "sent".
pub type Violation = &'static str;

/// A protocol over the fabric. A frame's first byte says whose it is: 0 is the fabric's own, the client has 1
/// to 31, and a [`Guest`](crate::Guest) the rest.
///
/// Methods that get only the peers run while a transport is lending a frame, and so cannot send. They leave that to `work`.
pub trait Client {
    /// The next frame from `from`, lent for this call only. It refuses one that is not its own. `body` is empty, unless
    /// `frame` is only the header.
    fn frame(&mut self, peers: &mut Peers, from: PeerId, frame: &[u8], body: &[u8]) -> Result<Polling, Violation>;

    /// See [`Sink::place`](rustmx_transport::Sink::place).
    fn place(&mut self, from: PeerId, header: &PieceHeader, len: usize, read: Read) -> Option<Polling>;

    /// Like `frame`, on a thread that is not the program's. After `false` nothing has changed, and `frame` follows later.
    fn frame_unattended(&mut self, peers: &mut Peers, from: PeerId, frame: &[u8]) -> bool;

    fn read_finished(&mut self, peers: &Peers, token: ReadToken, result: Result<(), ReadFailed>);

    /// Unlike frames, these come from a garbled peer too, since they may give a receive back.
    fn tag_event(&mut self, peers: &Peers, from: PeerId, event: TagEvent, bytes: &[u8]) -> Result<(), Violation>;

    /// The peer's lane has new limits. The old ones still work.
    fn lane_changed(&mut self, peer: PeerId);

    /// The peer has said goodbye. It starts nothing more, but finishes what it has started.
    fn peer_left(&mut self, peers: &Peers, peer: PeerId);

    /// The peer is gone, with a goodbye or without, and its last frames have been delivered.
    fn peer_failed(&mut self, peers: &mut Peers, peer: PeerId);

    /// The peers that must still get something before this process may end.
    fn creditors(&self) -> HashSet<PeerId>;

    fn has_work(&self) -> bool;

    /// Does what has been left for the transport, until `has_work` says no, and returns how much that was.
    fn work(&mut self, fabric: &mut Fabric<impl Transport>) -> usize;

    /// Sends some of what a ticket stands for, and says whether that was the last. After an error it is asked again later.
    fn resume(
        &mut self,
        fabric: &mut Fabric<impl Transport>,
        lane: &Lane,
        queue: Queue,
        ticket: Ticket,
    ) -> Result<bool, SendError>;

    /// Called every few hundred polls, for what only the clock can show.
    fn look_around(&mut self, fabric: &mut Fabric<impl Transport>, look: &Look);
}
