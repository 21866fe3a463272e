//! What the fabric keeps for each peer that it has dealt with. Others cost nothing.
//!
//! The guest is kept here too, since it takes frames while a transport is lending them.

use std::any::Any;
use std::collections::VecDeque;
use std::fmt;
use std::hash::BuildHasher;
use std::num::NonZeroU8;

use hashbrown::{DefaultHashBuilder, HashMap, HashSet, HashTable};
use rustmx_transport::{
    Lane, Pace, PeerId, PeerName, Polling, ReadFailed, ReadToken, SendError, Unreachable, WindowMemory,
};

use crate::backlog::{Backlog, Queue, Ticket};

/// Finds out about peers on first use, so that start-up does nothing for those never used.
pub trait Directory: Send {
    /// What the peer's transports' `address` returned.
    fn address(&mut self, name: PeerName) -> Result<Vec<u8>, Unreachable>;

    /// The peer as users know it: "rank 3 on node17".
    fn describe(&mut self, name: PeerName) -> String;
}

/// Like a [`Client`](crate::Client), but behind a pointer, and with queues of its own. It calls nothing of the program's,
/// so any thread may run it.
pub trait Guest: Any + Send {
    fn frame(&mut self, peers: &mut Peers, from: PeerId, frame: &[u8]) -> Result<Polling, &'static str>;

    fn access_finished(&mut self, token: ReadToken, result: Result<(), ReadFailed>);

    /// The peer has failed, or has said goodbye.
    fn peer_gone(&mut self, peer: PeerId);

    fn has_work(&self) -> bool;

    /// Whether an answer found no room in the last `work`.
    fn owes(&self) -> bool;

    /// Does what it can now, and returns how much that was.
    fn work(&mut self, wire: &mut dyn Wire) -> usize;

    /// The peers whose death would leave it waiting.
    fn awaited(&self) -> Vec<PeerId>;

    fn hang_report(&self, peers: &mut Peers) -> String;

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64));
}

/// The fabric as its guest sees it. Methods mean what those of the same name do in the fabric and its transports.
pub trait Wire {
    fn peers(&mut self) -> &mut Peers;

    /// False if that would take a connection, on a thread that may not look addresses up.
    fn may_use(&self, peer: PeerId) -> bool;

    fn lane(&mut self, to: PeerId) -> Option<Lane>;

    fn pace(&mut self, to: PeerId) -> Pace;

    fn send_with(&mut self, to: PeerId, len: usize, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> Result<(), SendError>;

    fn send_gathered(&mut self, to: PeerId, header: &[u8], payload: &[u8]) -> Result<(), SendError>;

    fn notify(&mut self, to: PeerId, frame: &[u8]);

    fn admit_neighbours(&mut self) -> Option<String>;

    fn window_memory(&mut self) -> Option<&mut dyn WindowMemory>;

    /// Whether the peer's lane is on the transport that has the window memory.
    fn is_on_card(&mut self, peer: PeerId) -> bool;

    /// Lets the window memory reach the peer, wherever its lane is, and says whether it could.
    fn connect_card(&mut self, peer: PeerId) -> bool;
}

/// It only ever gets worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Sound,
    /// Nothing more can be sent to it, but its last frames are still being taken in.
    Failing,
    /// Whole messages that it sent before are still good.
    Failed,
    /// It broke the protocol, so nothing more from it is believed.
    Garbled,
}

const NO_BACKLOG: u32 = u32::MAX;

struct Peer {
    name: PeerName,
    /// Its place in `Peers::backlogs`.
    backlog: u32,
    /// Its place in `Peers::lanes` plus one, from the first frame that we send.
    lane: Option<NonZeroU8>,
    health: Health,
}

const _: () = assert!(size_of::<Peer>() <= 16, "an idle peer has 128 bytes in all, and its transport needs most");

/// Everything about peers that may be used while a transport is lending a frame.
pub struct Peers {
    peers: Vec<Peer>,
    /// By the hash of the name, which only `peers` holds.
    ids: HashTable<PeerId>,
    hasher: DefaultHashBuilder,
    /// Few differ, so peers share them.
    lanes: Vec<Lane>,
    /// Only those that hold something, so that progress never visits an idle peer.
    pub(crate) backlogs: Vec<(PeerId, Backlog)>,
    /// An emptied backlog, kept so that the next needs no allocation.
    spare: Backlog,
    /// What the user has been told of each peer that has died or failed an operation.
    failures: HashMap<PeerId, String>,
    /// Those whose last frames have yet to be looked for, each with the sentence that says why.
    pub(crate) failing: VecDeque<(PeerId, String)>,
    /// There may be such a peer, or work for the guest. A poll tests only this.
    pub(crate) is_stirred: bool,
    pub(crate) guest: Option<Box<dyn Guest>>,
    pub(crate) any_garbled: bool,
    /// Those that have said goodbye.
    pub(crate) left: HashSet<PeerId>,
    pub(crate) directory: Box<dyn Directory>,
}

impl Peers {
    pub(crate) fn new(directory: Box<dyn Directory>) -> Self {
        let (peers, ids, hasher, lanes, backlogs, spare, failures, failing, is_stirred, guest, left) =
            Default::default();
        Self {
            peers,
            ids,
            hasher,
            lanes,
            backlogs,
            spare,
            failures,
            failing,
            is_stirred,
            guest,
            any_garbled: false,
            left,
            directory,
        }
    }

    /// The id to send to. Nothing is looked up or connected until the first send.
    pub fn identify(&mut self, name: PeerName) -> PeerId {
        self.find(name).unwrap_or_else(|| self.add(name))
    }

    pub fn find(&self, name: PeerName) -> Option<PeerId> {
        self.ids.find(self.hasher.hash_one(name), |&id| self.name(id) == name).copied()
    }

    #[cold]
    fn add(&mut self, name: PeerName) -> PeerId {
        let id = PeerId(self.peers.len() as u32);
        if self.peers.len() == self.peers.capacity() {
            // Doubling would leave each peer of a large job paying for an empty place too.
            self.peers.reserve_exact(self.peers.len() / 8 + 4);
        }
        self.peers.push(Peer { name, backlog: NO_BACKLOG, lane: None, health: Health::Sound });
        let hash = |id: &PeerId| self.hasher.hash_one(self.peers[id.index()].name);
        self.ids.insert_unique(hash(&id), id, hash);
        id
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = PeerId> + use<> {
        (0..self.peers.len() as u32).map(PeerId)
    }

    pub fn name(&self, peer: PeerId) -> PeerName {
        self.peers[peer.index()].name
    }

    /// The peer as users know it.
    pub fn describe(&mut self, peer: PeerId) -> String {
        self.directory.describe(self.peers[peer.index()].name)
    }

    /// `None` until it has been connected.
    pub fn lane(&self, peer: PeerId) -> Option<Lane> {
        self.peers[peer.index()].lane.map(|lane| self.lanes[usize::from(lane.get() - 1)])
    }

    pub(crate) fn set_lane(&mut self, peer: PeerId, lane: Lane) {
        let place = self.lanes.iter().position(|&known| known == lane).unwrap_or_else(|| {
            self.lanes.push(lane);
            self.lanes.len() - 1
        });
        self.peers[peer.index()].lane =
            NonZeroU8::new(u8::try_from(place + 1).expect("a few for each transport and MTU"));
    }

    pub fn health(&self, peer: PeerId) -> Health {
        self.peers[peer.index()].health
    }

    pub(crate) fn worsen(&mut self, peer: PeerId, health: Health) {
        self.peers[peer.index()].health = self.health(peer).max(health);
        self.any_garbled |= health == Health::Garbled;
    }

    /// Starts to give a peer up. `what` goes on from its name.
    #[cold]
    pub(crate) fn fail(&mut self, peer: PeerId, health: Health, what: fmt::Arguments) {
        if self.health(peer) == Health::Sound {
            let sentence = format!("{} {what}", self.describe(peer));
            self.failing.push_back((peer, sentence));
            self.is_stirred = true;
        }
        self.worsen(peer, health);
    }

    pub fn has_left(&self, peer: PeerId) -> bool {
        !self.left.is_empty() && self.left.contains(&peer)
    }

    /// Whether it is gone without a goodbye.
    pub fn has_died(&self, peer: PeerId) -> bool {
        self.health(peer) >= Health::Failed && !self.has_left(peer)
    }

    /// Whether it may still take something new.
    pub fn is_present(&self, peer: PeerId) -> bool {
        self.health(peer) == Health::Sound && !self.has_left(peer)
    }

    /// Tells the user, once for each peer.
    pub fn report_failure(&mut self, peer: PeerId, sentence: String) {
        if let Ok(sentence) = self.failures.try_insert(peer, sentence) {
            tracing::error!("{sentence}");
        }
    }

    /// What became of a peer, as a sentence for users that names it.
    pub fn failure(&self, peer: PeerId) -> Option<&str> {
        self.failures.get(&peer).map(String::as_str)
    }

    pub fn any_failure(&self) -> bool {
        !self.failures.is_empty()
    }

    /// Leaves a ticket for [`Client::resume`](crate::Client::resume).
    pub fn queue(&mut self, peer: PeerId, queue: Queue, ticket: Ticket) {
        self.join_backlog(peer).tickets[queue as usize].push_back(ticket);
    }

    /// Whether it is connected and sound, and nothing waits for it.
    pub(crate) fn is_clear(&self, peer: PeerId) -> bool {
        matches!(self.peers[peer.index()], Peer { backlog: NO_BACKLOG, lane: Some(_), health: Health::Sound, .. })
    }

    /// Whether an ordered frame must wait its turn.
    pub fn has_queue(&self, peer: PeerId) -> bool {
        self.backlog(peer).is_some_and(|backlog| !backlog.tickets[Queue::Ordered as usize].is_empty())
    }

    pub(crate) fn backlog(&self, peer: PeerId) -> Option<&Backlog> {
        self.backlogs.get(self.peers[peer.index()].backlog as usize).map(|(_, backlog)| backlog)
    }

    pub(crate) fn join_backlog(&mut self, peer: PeerId) -> &mut Backlog {
        let place = &mut self.peers[peer.index()].backlog;
        if *place == NO_BACKLOG {
            *place = self.backlogs.len() as u32;
            self.backlogs.push((peer, std::mem::take(&mut self.spare)));
        }
        &mut self.backlogs[*place as usize].1
    }

    /// The last backlog takes its place.
    pub(crate) fn drop_backlog(&mut self, place: usize) {
        let (peer, backlog) = self.backlogs.swap_remove(place);
        self.peers[peer.index()].backlog = NO_BACKLOG;
        if let Some((moved, _)) = self.backlogs.get(place) {
            self.peers[moved.index()].backlog = place as u32;
        }
        if backlog.is_empty() && !backlog.is_swollen() {
            self.spare = backlog;
        }
    }
}
