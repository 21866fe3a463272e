//! Internal to rustmx, with no stable interface: the `shm` transport, between processes of one node.

mod cell;
mod distance;
mod link;
mod mailbox;
mod receiver;
mod ring;
mod single_copy;
mod sysv;

use std::io;

use rustmx_transport::{
    Exposure, PeerId, PeerName, PeerTable, ReadFailed, ReadToken, Reads, Region, RemoteKey, Route, SendError, Sink,
    Stores, Transport, Unreachable,
};
use zerocopy::little_endian::{I32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub use mailbox::SEGMENT_LEN;

use link::Link;
use mailbox::Remote;
use receiver::Receiver;
use single_copy::Process;
use sysv::Segment;

/// Polls between reviews of the rings in our mailbox: a wait beside which a sleeping ring's few polls are nothing.
const REVIEW_POLLS: u32 = 1 << 10;
/// Those reviews between reviews of the rings that we hold: about a millisecond of waiting.
const REVIEWS_PER_LEASE: u32 = 64;

/// The node's name follows it.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Address {
    cookie: U64,
    cookie_address: U64,
    segment: I32,
    lifeline: I32,
    pid: I32,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot create {kib} KiB of System V shared memory: {0}. Compare `ipcs -lm` with `ipcs -um`, and raise kernel.shmmax, \
     kernel.shmall or kernel.shmmni",
    kib = SEGMENT_LEN >> 10
)]
pub struct OpenError(#[from] io::Error);

enum Event {
    Read(ReadToken),
    Gone(PeerId),
}

pub struct Shm {
    receiver: Receiver,
    links: PeerTable<Box<Link>>,
    /// Peers in whose mailbox we hold a ring.
    leases: Vec<PeerId>,
    /// Counts polls down to the next `tend`.
    countdown: u32,
    reviews: u32,
    events: Vec<Event>,
    name: PeerName,
    node: String,
    cookie: u64,
    /// A segment that only this process ever attaches, so peers in any namespace can see whether it lives.
    lifeline: Segment,
    crowded: bool,
    siblings_admitted: bool,
    connects_to_sweep: usize,
}

impl Shm {
    pub const NAME: &str = "shm";

    pub const ROUTE: Route = Route {
        transport: Self::NAME,
        frame_limit: mailbox::FRAME_LIMIT as u32,
        // Below this, a further frame costs more than overlapping the two copies saves.
        min_piece: 8 << 10,
        // Past this, waiting for the receive adds a few percent, and spares an unexpected message its third copy.
        eager_limit: 64 << 10,
        // The kernel's copy pins page after page, and loses to two copies on two cores at every size.
        reads: Reads::OnStall,
        same_process: false,
    };

    /// Only processes that give the same `node` reach each other.
    pub fn open(name: PeerName, node: &str) -> Result<Self, OpenError> {
        let cookie = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let receiver = Receiver::new(cookie)?;
        let mut lifeline = Segment::create(size_of::<u64>())?;
        lifeline.keep_from_children()?;
        lifeline.write_first_word(cookie);
        Ok(Self {
            receiver,
            links: PeerTable::default(),
            leases: Vec::new(),
            countdown: REVIEW_POLLS,
            reviews: 0,
            events: Vec::new(),
            name,
            node: node.into(),
            cookie,
            lifeline,
            crowded: false,
            siblings_admitted: false,
            connects_to_sweep: 0,
        })
    }

    /// For ranks that take turns on the cores.
    pub fn share_cores(&mut self) {
        self.crowded = true;
    }

    /// Whether the kernel lets this process use single copy at all.
    pub fn single_copy(&self) -> io::Result<()> {
        Process::new(std::process::id() as i32, self.cookie, self.lifeline.start().addr().get()).verify()
    }

    #[inline(never)]
    fn send_to_inbox(
        &mut self,
        to: PeerId,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        let link = self.links.get_mut(to).ok_or(SendError::PeerFailed)?;
        if link.push_to_inbox(len, fill).map_err(|_| SendError::Full)? {
            self.leases.push(to);
        }
        Ok(())
    }

    /// Our link keeps an ended peer's segment alive, so a rank that spawns again and again would use them all up.
    fn release_departed(&mut self) {
        if self.connects_to_sweep > 0 {
            self.connects_to_sweep -= 1;
            return;
        }
        let links: Vec<_> = self.links.iter_mut().map(|(peer, link)| (peer, sysv::is_gone(link.lifeline))).collect();
        for (peer, gone) in links {
            if gone {
                self.links.remove(peer);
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
        let events = self.events.len();
        if events == 0 {
            self.reviews = self.reviews.wrapping_add(1);
            if self.reviews.is_multiple_of(REVIEWS_PER_LEASE) {
                self.leases.retain(|&peer| self.links.get_mut(peer).is_some_and(|link| link.review()));
            }
            // A poll that passed over a sleeping ring would give the core away.
            if !self.crowded {
                self.receiver.review();
            }
            self.receiver.skip_abandoned();
        }
        for event in self.events.drain(..) {
            match event {
                Event::Read(token) => sink.read_finished(token, Ok(())),
                Event::Gone(peer) => sink.peer_failed(peer, "its process has ended (seen through shm)".into()),
            }
        }
        events
    }
}

impl Transport for Shm {
    fn address(&self) -> Vec<u8> {
        let address = Address {
            cookie: self.cookie.into(),
            cookie_address: (self.lifeline.start().addr().get() as u64).into(),
            segment: self.receiver.segment().into(),
            lifeline: self.lifeline.id().into(),
            pid: (std::process::id() as i32).into(),
        };
        [address.as_bytes(), self.node.as_bytes()].concat()
    }

    fn connect(&mut self, peer: PeerId, _: PeerName, address: &[u8]) -> Result<Route, Unreachable> {
        let (address, node) =
            Address::ref_from_prefix(address).map_err(|_| Unreachable("its address is malformed".into()))?;
        if node != self.node.as_bytes() {
            return Err(Unreachable("it is on another node".into()));
        }
        let identity = (self.name.0, self.lifeline.id() as u32);
        let mailbox = Remote::attach(address.segment.get(), address.cookie.get(), identity).map_err(|error| {
            Unreachable(match error.kind() {
                io::ErrorKind::PermissionDenied => "it runs as another user".into(),
                io::ErrorKind::NotFound | io::ErrorKind::InvalidInput => {
                    "it has ended, or is in another IPC namespace (containers must share the host's)".into()
                }
                _ => format!("its shared memory cannot be attached: {error}"),
            })
        })?;
        let process = Process::new(address.pid.get(), address.cookie.get(), address.cookie_address.get() as usize);
        self.release_departed();
        self.links.insert(peer, Box::new(Link::new(mailbox, process, address.lifeline.get())));
        // Copies that take turns cannot overlap, and each ringful would cost two turns.
        let reads = if self.crowded { Reads::From(Self::ROUTE.eager_limit) } else { Self::ROUTE.reads };
        Ok(Route { reads, ..Self::ROUTE })
    }

    #[inline(always)]
    fn send_with(&mut self, to: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), SendError> {
        match self.links.get_mut(to).and_then(|link| link.ring()) {
            Some(ring) => ring.push(len, fill).map_err(|_| SendError::Full),
            None => self.send_to_inbox(to, len, fill),
        }
    }

    #[inline(always)]
    fn sends_in_line(&mut self, to: PeerId) -> bool {
        self.links.get_mut(to).is_some_and(|link| link.ring().is_some())
    }

    #[inline(always)]
    fn send_in_line(&mut self, to: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> bool {
        match self.links.get_mut(to).and_then(|link| link.ring()) {
            Some(ring) if len <= ring::INLINE => ring.push(len, fill).is_ok(),
            _ => false,
        }
    }

    #[inline]
    fn stores(&mut self, to: PeerId) -> Stores {
        self.links.get_mut(to).map_or(Stores::Cached, |link| link.stores())
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        let frames = self.receiver.poll(sink);
        self.countdown -= 1;
        if self.countdown == 0 { frames + self.tend(sink) } else { frames }
    }

    #[allow(unsafe_code)]
    unsafe fn expose(&mut self, _: PeerId, region: Region) -> Option<(Exposure, RemoteKey)> {
        if !std::mem::replace(&mut self.siblings_admitted, true) {
            single_copy::admit_siblings();
        }
        Some((Exposure(0), RemoteKey::from_slice(&region.address.to_ne_bytes())))
    }

    #[allow(unsafe_code)]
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

    fn check(&mut self, peer: PeerId) {
        self.receiver.skip_abandoned();
        if self.links.get(peer).is_none_or(|link| sysv::is_gone(link.lifeline)) {
            self.links.remove(peer);
            self.report(Event::Gone(peer));
        }
    }
}

#[cfg(test)]
mod tests {
    use rustmx_transport::Appetite;

    use super::*;

    #[derive(Default)]
    struct Heard(Vec<(PeerId, u8)>);

    impl Sink for Heard {
        fn identify(&mut self, name: PeerName) -> PeerId {
            PeerId(name.0 as u32)
        }

        fn frame(&mut self, from: PeerId, frame: &[u8]) -> Appetite {
            self.0.push((from, frame[0]));
            Appetite::More
        }

        fn read_finished(&mut self, _: ReadToken, _: Result<(), ReadFailed>) {
            unreachable!("nothing is read");
        }

        fn peer_failed(&mut self, _: PeerId, cause: String) {
            panic!("{cause}");
        }
    }

    #[test]
    fn a_sleeping_ring_is_heard_within_one_turn_of_each() {
        let (mut owner, mut heard) = (Shm::open(PeerName(99), "here").unwrap(), Heard::default());
        let mut senders: Vec<_> =
            (0..mailbox::RINGS as u64).map(|name| Shm::open(PeerName(name), "here").unwrap()).collect();
        let send = |sender: &mut Shm, byte| {
            sender
                .send_with(PeerId(0), 1, |frame| {
                    frame[0] = byte;
                    1
                })
                .unwrap()
        };
        for sender in &mut senders {
            sender.connect(PeerId(0), owner.name, &owner.address()).unwrap();
            (0..20).for_each(|byte| send(sender, byte));
        }
        while !senders.is_empty() {
            for (name, sender) in (0..).zip(&mut senders) {
                (0..3 * REVIEW_POLLS + name).for_each(|_| _ = owner.poll(&mut heard));
                heard.0.clear();
                send(sender, 77);
                (0..mailbox::RINGS).for_each(|_| _ = owner.poll(&mut heard));
                assert_eq!(heard.0, [(PeerId(name), 77)]);
            }
            senders.pop();
        }
    }

    #[test]
    fn the_segments_of_peers_that_have_ended_are_let_go() {
        let mut parent = Shm::open(PeerName(0), "here").unwrap();
        let segments = [1, 2, 3, 4, 5, 6].map(|child| {
            let shm = Shm::open(PeerName(child.into()), "here").unwrap();
            parent.connect(PeerId(child), shm.name, &shm.address()).unwrap();
            shm.receiver.segment()
        });
        assert_eq!(segments.map(sysv::is_gone), [true, true, true, true, true, false]);
    }
}
