//! Internal to rustmx, with no stable interface: the `shm` transport, between processes of one node.

mod access;
mod cell;
mod distance;
mod inbox;
mod lifeline;
mod link;
mod mailbox;
mod memfd;
mod pair;
mod pool;
mod receiver;
mod ring;
mod single_copy;
mod slots;
mod socket;
mod sysv;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use rustmx_transport::{
    Exposure, FillParts, Lane, Pace, PeerId, PeerName, PeerTable, PieceHeader, ReadFailed, ReadToken, Reads, Region,
    RemoteKey, RemoteMemory, SendError, Sink, Transport, Unreachable, joined,
};

pub use access::OpenError;
pub use mailbox::SEGMENT_LEN;
pub use sysv::Segment;

use access::{Access, Approach, Waiting};
use link::Link;
use receiver::Receiver;

/// Polls between reviews of the rings in our mailbox: a wait beside which one frame without its prefetch is nothing.
const REVIEW_POLLS: u32 = 1 << 10;
/// Those reviews between reviews of the rings that we hold: about a millisecond of waiting.
const REVIEWS_PER_LEASE: u32 = 64;
/// How long `connect` waits for a peer's memfd, so that a first send leaves before its sender goes off to compute.
/// Even on a crowded node only a stopped peer takes longer, and sends to it then find the lane full.
const PATIENCE: Duration = Duration::from_millis(500);

enum Event {
    Read(ReadToken),
    Failed(PeerId, String),
    /// Its link has gone, since it has ended.
    Departed(PeerId),
}

pub struct Shm {
    receiver: Receiver,
    links: PeerTable<Box<Link>>,
    /// Peers in whose mailbox we hold a ring.
    leases: Vec<PeerId>,
    /// Counts polls down to the next `tend`.
    countdown: u32,
    reviews: u32,
    /// Where the last frame went and its length, which is zero once a frame has come since.
    last_sent: (PeerId, u32),
    events: Vec<Event>,
    waiting: HashMap<PeerId, Waiting>,
    crowded: bool,
    /// Asked at the first exposure, and then `None`.
    readers_admitted: Option<extern "C" fn() -> bool>,
    connects_to_sweep: usize,
    /// Last, so that our lifelines outlast our last marker.
    access: Access,
}

impl Shm {
    pub const NAME: &str = "shm";

    pub const LANE: Lane = Lane {
        transport: Self::NAME,
        frame_limit: mailbox::FRAME_LIMIT as u32,
        // Below this, a further frame costs more than overlapping the two copies saves.
        min_piece: 8 << 10,
        // Past this, waiting for the receive adds a few percent, and spares an unexpected message its third copy.
        eager_limit: 64 << 10,
        // Far more than is copied during a round trip, since a receiver that is sending too answers late.
        lead: 256 << 10,
        // The kernel's copy pins page after page, and loses to two copies on two cores at every size.
        reads: Reads::OnStall,
        same_process: false,
    };

    /// Only processes that give the same `node` reach each other.
    pub fn open(name: PeerName, node: &str) -> Result<Self, OpenError> {
        let (access, receiver) = Access::open(name, node)?;
        // Measured now, so that no message waits for it.
        let machine = rustmx_memory::machine();
        tracing::info!("{machine}");
        tracing::info!("{}", distance::describe_steps());
        Ok(Self {
            receiver,
            links: PeerTable::default(),
            leases: Vec::new(),
            countdown: REVIEW_POLLS,
            reviews: 0,
            last_sent: (PeerId(0), 0),
            events: Vec::new(),
            waiting: HashMap::new(),
            crowded: false,
            readers_admitted: Some(single_copy::nobody_admitted),
            connects_to_sweep: 0,
            access,
        })
    }

    pub fn has_ring(&self, peer: PeerId) -> bool {
        self.links.get(peer).is_some_and(|link| link.has_ring())
    }

    /// For ranks that take turns on the cores.
    pub fn share_cores(&mut self) {
        self.crowded = true;
    }

    /// `admitted` says whether another library has let other processes read this one. We then leave its grant alone.
    pub fn respect_grant(&mut self, admitted: extern "C" fn() -> bool) {
        self.readers_admitted = Some(admitted);
    }

    /// Whether the kernel lets this process use single copy at all.
    pub fn single_copy(&self) -> io::Result<()> {
        self.access.process().verify()
    }

    fn admit_readers(&mut self) {
        if self.readers_admitted.take().is_some_and(|admitted| !admitted()) {
            single_copy::admit_siblings();
        }
    }

    #[inline(never)]
    fn send_to_inbox(
        &mut self,
        to: PeerId,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        if self.links.get(to).is_none() {
            self.finish_connect(to)?;
        }
        let link = self.links.get_mut(to).ok_or(SendError::PeerFailed)?;
        if link.push_to_inbox(len, fill).map_err(|_| SendError::Full)? {
            self.leases.push(to);
        }
        Ok(())
    }

    /// A rank that has sent and then received is likely to send the like again, once the frame has reached the program.
    #[inline(always)]
    fn expect_to_answer(&mut self) {
        let (to, len) = (self.last_sent.0, std::mem::take(&mut self.last_sent.1));
        if let Some(ring) = self.links.get_mut(to).and_then(|link| link.ring()) {
            ring.expect_to_push(len as usize);
        }
    }

    #[cold]
    fn finish_connect(&mut self, peer: PeerId) -> Result<(), SendError> {
        let waiting = self.waiting.get_mut(&peer).ok_or(SendError::PeerFailed)?;
        let link = waiting.link(Duration::ZERO).transpose().ok_or(SendError::Full)?;
        self.waiting.remove(&peer);
        match link {
            Ok(link) => self.add_link(peer, link),
            Err(why) => self.report(Event::Failed(peer, format!("shm: {why}"))),
        }
        Ok(())
    }

    fn add_link(&mut self, peer: PeerId, link: Link) {
        self.receiver.meet(peer, link.mailbox.clone());
        self.links.insert(peer, Box::new(link));
    }

    fn drop_link(&mut self, peer: PeerId) {
        self.links.remove(peer);
        self.report(Event::Departed(peer));
    }

    /// Our link keeps an ended peer's segment alive, so a rank that spawns again and again would use them all up.
    fn release_departed(&mut self) {
        if self.connects_to_sweep > 0 {
            self.connects_to_sweep -= 1;
            return;
        }
        let links: Vec<_> = self.links.iter_mut().map(|(peer, link)| (peer, link.lifeline.is_gone())).collect();
        for (peer, gone) in links {
            if gone {
                self.drop_link(peer);
            } else {
                // Waiting as many connects as there are live links makes the sweep O(1) for each.
                self.connects_to_sweep += 1;
            }
        }
    }

    fn report(&mut self, event: Event) {
        self.events.push(event);
        self.countdown = 1;
    }

    #[cold]
    fn tend(&mut self, sink: &mut impl Sink) -> usize {
        self.countdown = REVIEW_POLLS;
        let mut events = self.events.len();
        if events == 0 {
            self.reviews = self.reviews.wrapping_add(1);
            if self.reviews.is_multiple_of(REVIEWS_PER_LEASE) {
                self.leases.retain(|&peer| self.links.get_mut(peer).is_some_and(|link| link.review()));
            }
            self.receiver.review();
        }
        if self.events.iter().any(|event| !matches!(event, Event::Read(_))) {
            events += self.receiver.hear_last_words(sink);
        }
        for event in self.events.drain(..) {
            match event {
                Event::Read(token) => sink.read_finished(token, Ok(())),
                Event::Departed(peer) => self.receiver.forget(peer),
                Event::Failed(peer, cause) => sink.peer_failed(peer, cause),
            }
        }
        events
    }
}

impl Transport for Shm {
    fn address(&self) -> Vec<u8> {
        self.access.address()
    }

    fn connect(&mut self, peer: PeerId, _: PeerName, address: &[u8]) -> Result<Lane, Unreachable> {
        let approach = self.access.approach(address)?;
        self.release_departed();
        match approach {
            Approach::Linked(link) => self.add_link(peer, link),
            Approach::Waiting(mut waiting) => match waiting.link(PATIENCE)? {
                Some(link) => self.add_link(peer, link),
                None => _ = self.waiting.insert(peer, waiting),
            },
        }
        // Copies that take turns cannot overlap, and each ringful would cost two turns.
        Ok(if self.crowded {
            Lane { reads: Reads::From(Self::LANE.eager_limit), lead: 0, ..Self::LANE }
        } else {
            Self::LANE
        })
    }

    #[inline(always)]
    fn send_with(&mut self, to: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), SendError> {
        self.send_in_parts::<()>(
            to,
            len,
            #[inline(always)]
            |_: &mut [u8], frame: &mut [u8]| fill(frame),
        )
    }

    #[inline(always)]
    fn send_in_parts<H>(&mut self, to: PeerId, body_len: usize, fill: impl FillParts) -> Result<(), SendError> {
        let len = size_of::<H>() + body_len;
        if let Some(link) = self.links.get_mut(to)
            && let Some(ring) = link.ring()
        {
            ring.push::<H>(body_len, fill).map_err(|_| SendError::Full)?;
            self.last_sent = (to, len as u32);
            if len > ring::INLINE {
                link.keep_pace();
            }
            return Ok(());
        }
        self.send_to_inbox(to, len, joined::<H>(fill))
    }

    #[inline]
    fn send_pieces(
        &mut self,
        to: PeerId,
        header: PieceHeader,
        payload: &[u8],
        piece: usize,
    ) -> Result<usize, SendError> {
        if let Some(sent) = self.links.get_mut(to).and_then(|link| link.push_pieces(header, payload, piece)) {
            return sent.map_err(|_| SendError::Full);
        }
        let len = piece.min(payload.len());
        self.send_gathered(to, &header, &payload[..len]).map(|()| len)
    }

    #[inline]
    fn reserve_pieces(&mut self, to: PeerId, len: usize) -> bool {
        self.links.get_mut(to).and_then(|link| link.ring()).is_some_and(|ring| ring.make_room(len))
    }

    fn pace(&mut self, to: PeerId) -> Pace {
        self.links.get_mut(to).map_or_else(Pace::default, |link| link.pace())
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        let frames = self.receiver.poll(sink);
        if frames > 0 && self.last_sent.1 != 0 {
            self.expect_to_answer();
        }
        self.countdown -= 1;
        if self.countdown == 0 { frames + self.tend(sink) } else { frames }
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(self)
    }

    fn admit_neighbours(&mut self) -> Option<String> {
        self.admit_readers();
        Some(self.access.node.clone())
    }

    fn check(&mut self, peer: PeerId) {
        let linked = self.links.get(peer).map(|link| link.lifeline);
        let lifeline = linked.or_else(|| self.waiting.get(&peer).map(|waiting| waiting.lifeline));
        if lifeline.is_none_or(|lifeline| lifeline.is_gone()) {
            self.drop_link(peer);
            self.waiting.remove(&peer);
            self.report(Event::Failed(peer, "its process has ended (seen through shm)".into()));
        }
    }
}

#[allow(unsafe_code)]
impl RemoteMemory for Shm {
    /// An exposure is only an address, so there is nothing to undo.
    fn withdraw(&mut self, _: PeerId, _: Exposure) {}

    /// We give up a neighbour only when it has ended or is not to be believed, and the kernel's grant cannot be narrowed.
    fn revoke(&mut self, _: PeerId, _: Exposure) {}

    unsafe fn expose(&mut self, _: PeerId, region: Region) -> Option<(Exposure, RemoteKey)> {
        self.admit_readers();
        Some((Exposure(0), RemoteKey::from_slice(&region.address.to_ne_bytes())))
    }

    unsafe fn read(
        &mut self,
        from: PeerId,
        key: &[u8],
        offset: usize,
        into: Region,
        token: ReadToken,
    ) -> Result<(), ReadFailed> {
        let address = usize::from_ne_bytes(key.try_into().map_err(|_| ReadFailed)?);
        let link = self.links.get_mut(from).ok_or(ReadFailed)?;
        // SAFETY: the caller lends us `into`.
        unsafe { link.process.read(address.wrapping_add(offset), into) }?;
        self.report(Event::Read(token));
        Ok(())
    }
}
