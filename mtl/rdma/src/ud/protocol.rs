//! Reliable, ordered frames over datagrams, without I/O or a clock.
//!
//! Packets are numbered, and each acknowledges those that came the other way. A receiver keeps packets
//! that come early and tells which, so only the missing ones are sent again. A timer covers the rest.

use super::channel::Channel;
use super::packet::{HEADER_LEN, pair_key};
use crate::Error;
use crate::address::Address;
use hashbrown::HashMap;
use rustmx_transport::{MIN_FRAME_LIMIT, PeerId, PeerName, PeerTable, Sink};
use std::collections::VecDeque;

/// Carries datagrams, or loses, repeats and reorders them.
pub trait Wire {
    type Path;

    /// How many buffers there are. Their numbers start at zero.
    const BUFFERS: u16;

    fn path(&mut self, to: &Address) -> Result<Self::Path, Error>;

    /// Words a failure for users.
    fn cause(&self, what: &str) -> String;

    /// Whether a datagram that is sent now will leave.
    fn has_room(&self) -> bool;

    fn spare_buffers(&self) -> usize;

    /// Needs a spare buffer.
    fn take_buffer(&mut self) -> u16;

    fn buffer(&mut self, buffer: u16, len: usize) -> &mut [u8];

    /// The packet in it has arrived. If it was `resent`, a copy may still be waiting to leave.
    fn free_buffer(&mut self, buffer: u16, resent: bool);

    fn send(&mut self, to: &Self::Path, buffer: u16, len: usize, resent: bool);

    /// Sends a short datagram that has no buffer. A `last` one must leave before the wire closes.
    fn send_bare(&mut self, to: &Self::Path, packet: &[u8], last: bool);
}

/// What we know of the unacknowledged packet in a buffer.
#[derive(Clone, Copy, Default)]
pub struct Flight {
    pub len: u16,
    /// The buffer of the channel's next packet.
    pub next: u16,
    /// If it was resent, the first sequence number to leave after that copy.
    pub resent_before: Option<u32>,
}

/// A channel's number.
pub type Index = u32;

pub struct Protocol<W: Wire> {
    pub wire: W,
    pub(super) local: Address,
    pub(super) channels: Vec<Channel<W::Path>>,
    pub(super) by_peer: PeerTable<Index>,
    /// By the key of the packets that arrive.
    pub(super) by_key: HashMap<u64, Index>,
    pub(super) last_key: Option<(u64, Index)>,
    /// By buffer.
    pub(super) flights: Vec<Flight>,
    /// Channels that have packets in flight or owe an acknowledgement, and some that did at the last tick.
    pub(super) active: Vec<Index>,
    pub(super) now: u16,
    /// Frames that arrived while the engine was away, and the failures that followed them.
    pub(super) news: VecDeque<(Index, News)>,
    pub(super) kept_bytes: usize,
    pub(super) early_bytes: usize,
    pub(super) refused: Vec<Index>,
    pub(super) retransmissions: u64,
    pub(super) dropped_packets: u64,
}

pub enum News {
    Frame(Box<[u8]>),
    Failed(String),
}

/// What keeping a frame costs beside its bytes.
pub const KEEPING_COST: usize = 64;

/// The longest frame for packets of `mtu` bytes. Only the smallest MTU needs fragments: the engine cuts
/// long messages to fit, and so saves the copy that reassembly takes.
pub fn frame_limit(mtu: u16) -> usize {
    (usize::from(mtu) - HEADER_LEN).max(MIN_FRAME_LIMIT)
}

impl<W: Wire> Protocol<W> {
    pub fn new(wire: W, local: Address) -> Self {
        Self {
            wire,
            local,
            channels: Vec::new(),
            by_peer: PeerTable::default(),
            by_key: HashMap::new(),
            last_key: None,
            flights: vec![Flight::default(); W::BUFFERS.into()],
            active: Vec::new(),
            now: 0,
            news: VecDeque::new(),
            kept_bytes: 0,
            early_bytes: 0,
            refused: Vec::new(),
            retransmissions: 0,
            dropped_packets: 0,
        }
    }

    /// Returns the longest frame.
    pub fn connect(&mut self, peer: PeerId, address: &Address) -> Result<usize, Error> {
        let index = self.channel_to(address)?;
        if self.by_peer.get(peer).is_some_and(|&known| known != index) {
            return Err(Error(REOPENED.into()));
        }
        self.by_peer.insert(peer, index);
        let channel = &mut self.channels[index as usize];
        channel.peer = Some(peer);
        Ok(frame_limit(channel.mtu))
    }

    pub(super) fn channel_to(&mut self, address: &Address) -> Result<Index, Error> {
        let key = pair_key(address, &self.local);
        if let Some(&index) = self.by_key.get(&key) {
            return Ok(index);
        }
        self.channels.push(Channel::new(self.wire.path(address)?, &self.local, address));
        let index = self.channels.len() as Index - 1;
        self.by_key.insert(key, index);
        Ok(index)
    }

    /// The engine's id for the channel's peer, unless that peer has an older channel, which then fails.
    #[cold]
    pub(super) fn introduce(&mut self, index: Index, identify: impl FnOnce(PeerName) -> PeerId) -> Option<PeerId> {
        let peer = identify(self.channels[index as usize].name);
        if let Some(&older) = self.by_peer.get(peer) {
            self.fail(older, REOPENED);
            self.channels[index as usize].failed = true;
            return None;
        }
        self.by_peer.insert(peer, index);
        self.channels[index as usize].peer = Some(peer);
        Some(peer)
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    /// Hands over at most `most` of the frames and failures that were kept, and returns how many.
    #[inline(never)]
    pub fn tell(&mut self, sink: &mut impl Sink, most: usize) -> usize {
        let count = self.news.len().min(most);
        for _ in 0..count {
            let Some((index, news)) = self.news.pop_front() else { break };
            if let News::Frame(frame) = &news {
                self.kept_bytes -= frame.len() + KEEPING_COST;
            }
            let known = self.channels[index as usize].peer;
            match (known.or_else(|| self.introduce(index, |name| sink.identify(name))), news) {
                (Some(peer), News::Frame(frame)) => _ = sink.frame(peer, &frame),
                (Some(peer), News::Failed(cause)) => sink.peer_failed(peer, cause),
                (None, _) => {}
            }
        }
        if self.news.is_empty() {
            self.news.shrink_to(most);
            self.invite_refused();
        }
        count
    }

    #[cold]
    pub(super) fn fail(&mut self, index: Index, cause: &str) {
        let channel = &mut self.channels[index as usize];
        if std::mem::replace(&mut channel.failed, true) {
            return;
        }
        channel.owes_ack = false;
        let early = channel.stash.take().into_iter().flat_map(|stash| stash.early).flatten();
        self.early_bytes -= early.map(|(_, body)| body.len() + KEEPING_COST).sum::<usize>();
        let in_flight = channel.in_flight;
        self.retire(index, in_flight);
        self.news.push_back((index, News::Failed(self.wire.cause(cause))));
    }

    pub fn fail_all(&mut self, cause: &str) {
        (0..self.channels.len() as Index).for_each(|index| self.fail(index, cause));
    }

    /// Runs the timers.
    pub fn tick(&mut self) {
        self.now = self.now.wrapping_add(1);
        let mut active = std::mem::take(&mut self.active);
        active.retain(|&index| {
            if self.channels[index as usize].in_flight > 0 {
                self.run_timer(index);
            }
            if self.channels[index as usize].owes_ack {
                self.acknowledge(index, 0);
            }
            let channel = &mut self.channels[index as usize];
            channel.active = channel.in_flight > 0 || channel.owes_ack;
            channel.active
        });
        self.active = active;
    }

    /// Sends and asks for acknowledgements without waiting for the timers. Says whether all has been acknowledged.
    pub fn flush(&mut self) -> bool {
        let mut settled = true;
        for at in 0..self.active.len() {
            let index = self.active[at];
            if self.channels[index as usize].owes_ack {
                self.acknowledge(index, 0);
            }
            if self.channels[index as usize].in_flight > 0 {
                self.hurry(index);
                settled = false;
            }
        }
        settled
    }

    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("retransmissions", self.retransmissions);
        report("dropped_packets", self.dropped_packets);
    }
}

const REOPENED: &str = "it has closed its transport and opened another";
