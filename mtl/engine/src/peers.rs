//! What the engine keeps for each peer that it has dealt with. Others cost nothing.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use hashbrown::HashMap;
use rustmx_transport::{Directory, PeerId, PeerName, Route};

use crate::slab::Handle;
use crate::wire::Control;

pub struct Peer {
    pub name: PeerName,
    /// Its place in `Peers::routes`, from the first frame that we send.
    route: Option<u16>,
    /// What short sends may still spend before one must take the long path and poll.
    /// Zero while anything else stands in their way.
    pub allowance: u32,
    /// The longest payload that goes in a single frame now.
    pub short_limit: u32,
    pub backlog: Option<Box<Backlog>>,
    /// Where `More` frames go.
    pub arriving: Option<Arriving>,
    /// Counts `Data` frames, to tell a slow sender from a stalled one.
    pub fragments: u32,
    /// It told us to hold our payloads.
    pub holds_us: bool,
    /// We told it to hold its payloads.
    pub held: bool,
    pub health: Health,
    pub stats_row: u8,
}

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
    ids: HashMap<PeerName, PeerId>,
    /// Few differ, so peers share them.
    routes: Vec<Route>,
    /// Exactly those with a backlog, so that progress never visits an idle peer.
    pub backlogged: Vec<PeerId>,
    /// An emptied backlog, kept so that a reply needs no allocation.
    spare: Option<Box<Backlog>>,
    pub failures: HashMap<PeerId, String>,
    pub directory: Box<dyn Directory>,
}

impl Peers {
    pub fn new(directory: Box<dyn Directory>) -> Self {
        let (ids, failures) = (HashMap::new(), HashMap::new());
        Self { peers: Vec::new(), ids, routes: Vec::new(), backlogged: Vec::new(), spare: None, failures, directory }
    }

    #[inline]
    pub fn identify(&mut self, name: PeerName) -> PeerId {
        *self.ids.entry(name).or_insert_with(|| {
            self.peers.push(Peer {
                name,
                route: None,
                allowance: 0,
                short_limit: 0,
                backlog: None,
                arriving: None,
                fragments: 0,
                holds_us: false,
                held: false,
                health: Health::Sound,
                stats_row: 0,
            });
            PeerId(self.peers.len() as u32 - 1)
        })
    }

    #[inline]
    pub fn route(&self, peer: PeerId) -> Option<Route> {
        self[peer].route.map(|route| self.routes[usize::from(route)])
    }

    pub fn set_route(&mut self, peer: PeerId, route: Route) {
        if !self.routes.contains(&route) {
            self.routes.push(route);
        }
        self[peer].route = self.routes.iter().position(|&known| known == route).map(|place| place as u16);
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
