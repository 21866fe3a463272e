//! Reliable, ordered frames over datagrams, without I/O or a clock.
//!
//! Packets are numbered, and each acknowledges those that came the other way. A receiver keeps packets
//! that come early and tells which, so only the missing ones are sent again. A timer covers the rest.

use super::channel::{Channel, KEPT_CHANNELS, Peer};
use super::flights::Flights;
use super::packet::HEADER_LEN;
use super::wire::Wire;
use crate::address::Address;
use crate::lookup::Lookup;
use crate::timeout::PeerTimeout;
use hashbrown::HashMap;
use rustmx_transport::{MIN_FRAME_LIMIT, PeerId, PeerName, PeerTable, Sink};
use std::collections::VecDeque;

/// Ticks between sweeps for quiet channels: a fraction of the time in which one goes quiet.
const SWEEP_PERIOD: u16 = 64;

/// A channel's number, until the next sweep.
pub type Index = u32;

/// The reliability that UD lacks, for all peers. Each busy peer has a [`Channel`]; `sending` and `receiving` move
/// its packets, `peers` gives and takes channels, and [`tick`](Self::tick) runs the timers.
pub struct Protocol<W: Wire> {
    pub wire: W,
    pub(super) local: Address,
    pub(super) timeout: PeerTimeout,
    pub(super) channels: Vec<Channel<W::Av>>,
    pub(super) peers: PeerTable<Peer>,
    /// Of `peers`.
    pub(super) by_token: Lookup,
    /// The channels whose peer has no id yet, by token.
    pub(super) strangers: HashMap<u64, (Index, PeerName)>,
    /// Of the last packet to arrive. It is never that of a peer that has failed.
    pub(super) last_key: (u64, Index),
    pub(super) flights: Flights,
    /// Channels that have packets in flight or owe an acknowledgement, and some that did at the last tick.
    pub(super) active: Vec<Index>,
    pub(super) now: u16,
    /// Frames that arrived while the engine was away, and the failures that followed them.
    pub(super) events: VecDeque<(Index, Event)>,
    pub(super) kept_bytes: usize,
    pub(super) early_bytes: usize,
    pub(super) refused: Vec<Index>,
    pub(super) retransmissions: u64,
    pub(super) dropped_packets: u64,
}

pub enum Event {
    /// Only that there is such a peer.
    Met,
    Frame(Box<[u8]>),
    Silent(String),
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
    pub(super) const NO_KEY: (u64, Index) = (0, Index::MAX);

    pub fn new(wire: W, local: Address, timeout: PeerTimeout) -> Self {
        Self {
            wire,
            local,
            timeout,
            channels: Vec::with_capacity(KEPT_CHANNELS),
            peers: PeerTable::default(),
            by_token: Lookup::default(),
            strangers: HashMap::new(),
            last_key: Self::NO_KEY,
            flights: Flights::default(),
            active: Vec::with_capacity(KEPT_CHANNELS),
            now: 0,
            events: VecDeque::new(),
            kept_bytes: 0,
            early_bytes: 0,
            refused: Vec::new(),
            retransmissions: 0,
            dropped_packets: 0,
        }
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// Hands over at most `most` of the frames and failures that were kept, and returns how many.
    #[inline(never)]
    pub fn tell(&mut self, sink: &mut impl Sink, most: usize) -> usize {
        let count = self.events.len().min(most);
        for _ in 0..count {
            let Some((index, event)) = self.events.pop_front() else { break };
            if let Event::Frame(frame) = &event {
                self.kept_bytes -= frame.len() + KEEPING_COST;
            }
            match (self.peer_of(index, sink), event) {
                (Some(peer), Event::Frame(frame)) => _ = sink.frame(peer, &frame),
                (Some(peer), Event::Silent(cause)) => sink.peer_silent(peer, cause),
                (Some(peer), Event::Failed(cause)) => sink.peer_failed(peer, cause),
                (None, _) | (_, Event::Met) => {}
            }
        }
        if self.events.is_empty() {
            self.events.shrink_to(most);
            self.invite_refused();
        }
        count
    }

    #[cold]
    pub(super) fn fail(&mut self, index: Index, cause: &str) {
        let channel = &mut self.channels[index as usize];
        if std::mem::replace(&mut channel.state.failed, true) {
            return;
        }
        (channel.owes_ack, channel.ready, self.last_key) = (false, false, Self::NO_KEY);
        let early = channel.stash.take().into_iter().flat_map(|stash| stash.early).flatten();
        self.early_bytes -= early.map(|(_, body)| body.len() + KEEPING_COST).sum::<usize>();
        channel.retire(&self.flights, &mut self.wire, channel.in_flight);
        self.events.push_back((index, Event::Failed(self.wire.cause(cause))));
    }

    pub fn fail_all(&mut self, cause: &str) {
        let sound = self.peers.iter_mut().filter(|(_, state)| matches!(state, Peer::Resting(rest) if !rest.failed));
        for peer in sound.map(|(peer, _)| peer).collect::<Vec<_>>() {
            self.wake(peer);
        }
        (0..self.channels.len() as Index).for_each(|index| self.fail(index, cause));
    }

    /// Runs the timers.
    pub fn tick(&mut self) {
        self.now = self.now.wrapping_add(1);
        let mut active = std::mem::take(&mut self.active);
        active.retain(|&index| {
            if self.channels[index as usize].awaits_ack() {
                self.run_timer(index);
            }
            if self.channels[index as usize].owes_ack {
                self.acknowledge(index, 0);
            }
            let channel = &mut self.channels[index as usize];
            channel.active = channel.awaits_ack() || channel.owes_ack;
            channel.ready &= channel.active;
            (channel.active_at, channel.state.silent_checks) = (self.now, 0);
            channel.active
        });
        self.active = active;
        if self.now.is_multiple_of(SWEEP_PERIOD) {
            self.sweep();
        }
    }

    /// Sends and asks for acknowledgements without waiting for the timers. Says whether all has been acknowledged.
    pub fn flush(&mut self) -> bool {
        (0..self.active.len()).filter(|&at| !self.flush_channel(self.active[at])).count() == 0
    }

    /// The same for one peer. One that rests or has failed has nothing in flight.
    pub fn flush_peer(&mut self, peer: PeerId) -> bool {
        let Some(&Peer::Awake { channel, .. }) = self.peers.get(peer) else { return true };
        self.flush_channel(channel)
    }

    fn flush_channel(&mut self, index: Index) -> bool {
        if self.channels[index as usize].owes_ack {
            self.acknowledge(index, 0);
        }
        self.hurry(index);
        !self.channels[index as usize].awaits_ack()
    }

    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("retransmissions", self.retransmissions);
        report("dropped_packets", self.dropped_packets);
    }
}
