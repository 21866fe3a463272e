//! What the engine keeps for each peer that it has dealt with. Others cost nothing.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::num::NonZeroU8;
use std::ops::{Index, IndexMut};

use hashbrown::{DefaultHashBuilder, HashMap, HashSet, HashTable};
use rustmx_transport::{Directory, Lane, PeerId, PeerName};

use crate::slab::Handle;
use crate::wire::Control;

pub struct Peer {
    pub name: PeerName,
    /// Its place in `Peers::routes` plus one, from the first frame that we send.
    route: Option<NonZeroU8>,
    /// What short sends may still spend before one must take the long path and poll.
    /// Zero while anything else stands in their way.
    pub allowance: u32,
    /// The longest payload that goes in a single frame now.
    pub short_limit: u16,
    pub backlog: Option<Box<Backlog>>,
    /// Where `More` frames go.
    pub arriving: Option<Arriving>,
    /// Counts `Data` frames, to tell a slow sender from a stalled one.
    pub fragments: u16,
    /// It told us to hold our payloads.
    pub holds_us: bool,
    pub health: Health,
    pub stats_row: u8,
}

const _: () = assert!(size_of::<Peer>() <= 40, "an idle peer has 128 bytes in all, and its transport needs the rest");

/// It only ever gets worse.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Sound,
    /// Nothing more can be sent to it, but its last frames are still being taken in.
    Leaving,
    /// Whole messages that it sent before are still good.
    Failed,
    /// It broke the protocol, so nothing more from it is believed.
    Garbled,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arriving {
    Receive(Handle),
    /// A stale handle means that the message was dropped, and so are its pieces.
    Message(Handle),
}

/// What waits for room in the transport, most urgent first. Handles gone stale are skipped.
#[derive(Default)]
pub struct Backlog {
    pub controls: VecDeque<Control>,
    /// Sends whose envelope or eager pieces have yet to go, in MPI's order.
    pub sends: VecDeque<Handle>,
    /// Sends whose receiver has pulled.
    pub streams: VecDeque<Handle>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.controls.is_empty() && self.sends.is_empty() && self.streams.is_empty()
    }
}

pub struct Peers {
    peers: Vec<Peer>,
    /// By the hash of the name, which only `peers` holds.
    ids: HashTable<PeerId>,
    hasher: DefaultHashBuilder,
    /// Few differ, so peers share them.
    routes: Vec<Lane>,
    /// Exactly those with a backlog, so that progress never visits an idle peer.
    pub backlogged: Vec<PeerId>,
    /// An emptied backlog, kept so that a reply needs no allocation.
    spare: Option<Box<Backlog>>,
    /// What the user has been told of each peer that has failed an operation or died.
    pub failures: HashMap<PeerId, String>,
    /// Those that have said goodbye.
    pub left: HashSet<PeerId>,
    pub directory: Box<dyn Directory>,
}

impl Peers {
    pub fn new(directory: Box<dyn Directory>) -> Self {
        Self {
            peers: Vec::new(),
            ids: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
            routes: Vec::new(),
            backlogged: Vec::new(),
            spare: None,
            failures: HashMap::new(),
            left: HashSet::new(),
            directory,
        }
    }

    #[inline]
    pub fn identify(&mut self, name: PeerName) -> PeerId {
        self.find(name).unwrap_or_else(|| self.add(name))
    }

    #[inline]
    pub fn find(&self, name: PeerName) -> Option<PeerId> {
        self.ids.find(self.hasher.hash_one(name), |&id| self[id].name == name).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &Peer)> {
        (0..).map(PeerId).zip(&self.peers)
    }

    #[inline]
    pub fn has_left(&self, peer: PeerId) -> bool {
        !self.left.is_empty() && self.left.contains(&peer)
    }

    pub fn close_short_paths(&mut self) {
        self.peers.iter_mut().for_each(|peer| peer.allowance = 0);
    }

    /// Whether it is gone without a goodbye.
    pub fn has_died(&self, peer: PeerId) -> bool {
        self[peer].health >= Health::Failed && !self.has_left(peer)
    }

    #[cold]
    fn add(&mut self, name: PeerName) -> PeerId {
        let id = PeerId(self.peers.len() as u32);
        if self.peers.len() == self.peers.capacity() {
            // Doubling would leave each peer of a large job paying for an empty place too.
            self.peers.reserve_exact(self.peers.len() / 8 + 4);
        }
        self.peers.push(Peer {
            name,
            route: None,
            allowance: 0,
            short_limit: 0,
            backlog: None,
            arriving: None,
            fragments: 0,
            holds_us: false,
            health: Health::Sound,
            stats_row: 0,
        });
        let hash = |id: &PeerId| self.hasher.hash_one(self.peers[id.index()].name);
        self.ids.insert_unique(hash(&id), id, hash);
        id
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut Peer> {
        self.peers.get_mut(peer.index())
    }

    #[inline]
    pub fn route(&self, peer: PeerId) -> Option<Lane> {
        self[peer].route.map(|route| self.routes[usize::from(route.get() - 1)])
    }

    pub fn set_route(&mut self, peer: PeerId, route: Lane) {
        if !self.routes.contains(&route) {
            self.routes.push(route);
        }
        let place = self.routes.iter().position(|&known| known == route).expect("just added");
        self[peer].route = NonZeroU8::new(u8::try_from(place + 1).expect("a few routes for each transport and MTU"));
    }

    pub fn describe(&mut self, peer: PeerId) -> String {
        self.directory.describe(self.peers[peer.index()].name)
    }

    #[inline]
    pub fn any_backlog(&self) -> bool {
        !self.backlogged.is_empty()
    }

    /// The peer's backlog, for something to join it.
    pub fn backlog(&mut self, peer: PeerId) -> &mut Backlog {
        self.peers[peer.index()].backlog.get_or_insert_with(|| {
            self.backlogged.push(peer);
            self.spare.take().unwrap_or_default()
        })
    }

    pub fn recycle(&mut self, backlog: Box<Backlog>) {
        if backlog.sends.capacity() + backlog.controls.capacity() <= crate::slab::KEPT_ENTRIES {
            self.spare = Some(backlog);
        }
    }

    pub fn tell(&mut self, peer: PeerId, control: Control) {
        if self[peer].health == Health::Sound {
            self.backlog(peer).controls.push_back(control);
        }
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, peer: PeerId) -> &Peer {
        &self.peers[peer.index()]
    }
}

impl IndexMut<PeerId> for Peers {
    #[inline]
    fn index_mut(&mut self, peer: PeerId) -> &mut Peer {
        &mut self.peers[peer.index()]
    }
}
