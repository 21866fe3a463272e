//! The links, lanes and buffers of one RC or DC transport.

use super::chores::EVENT_PERIOD;
use super::packet::{self, Header, PacketKind};
use super::reads::Reads;
use super::send_buffers::SendBuffers;
use super::{CHORE_PERIOD, Queue, Wiring};
use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::{Driver, Fault, Position, REFILL_BATCH, SendQueue, Signal, copy_of};
use crate::lookup::Lookup;
use crate::registration::open_cache;
use crate::{During, Error};
use rustmx_memory::Cache;
use rustmx_transport::{PeerId, PeerTable, SendError};

use rustmx_verbs_sys::{CompletionQueue, Context, QueuePairSpec, SharedReceiveQueue};
use std::collections::VecDeque;
use std::fmt::Display;
use std::io;
use std::sync::Arc;
use zerocopy::IntoBytes;

/// Two packets on most networks: long enough to hide the cost of a request, and short enough to overlap copies.
pub const PIECE: usize = 8 << 10;
/// A piece with the engine's header.
pub const FRAME_LIMIT: usize = PIECE + 64;
/// A frame with our header, in whole cache lines.
const SLOT_LEN: usize = FRAME_LIMIT + 64;
/// 16 MiB, of which a quarter is registered at first.
const RECEIVE_SLOTS: u32 = 2048;
/// Frames that a peer may send before we return credits. Four peers can flood us before any meets an empty queue.
pub const WINDOW: u16 = 128;
/// The most places that one post takes, with the confirmation that may go before it.
const PLACES_PER_POST: i32 = 5;
/// The most that a lane holds once half of all places are taken, so that slow peers leave some for the others.
const SCARCE_PLACES_PER_LANE: Position = 16;

/// Room that a list of peers keeps once a burst has passed: more than a stencil has neighbours.
pub const KEPT_PEERS: usize = 64;

pub const NO_LANE: u32 = u32::MAX;
/// Owns a lane that no link has.
pub const NOBODY: PeerId = PeerId(u32::MAX);
const NO_SENDER: (u64, PeerId) = (u64::MAX, NOBODY);

/// What has happened since a peer was last heard.
#[derive(Default)]
pub struct Silence {
    /// Since the last probe.
    pub checks: u8,
    /// Sends that found no credit.
    stalls: u8,
}

/// All that an idle peer costs, but for its entry among the senders.
pub struct Link<T> {
    /// The lane that it may post on, or [`NO_LANE`].
    pub lane: u32,
    pub credits: u16,
    /// Frames received for which no credit has been returned.
    pub owed: u16,
    /// It has asked the wiring for a lane.
    pub waiting: bool,
    /// That has been so for a worrying time.
    pub overdue: bool,
    pub failed: bool,
    /// It needs no [`PacketKind::Hello`], or has been sent ours.
    pub greeted: bool,
    /// It is in [`Station::probes`].
    pub probing: bool,
    /// A packet has come from it.
    pub heard: bool,
    pub silence: Silence,
    /// The longest read that both cards take, which is zero if either takes none.
    pub read_limit: u32,
    pub token: u64,
    pub target: T,
}

impl<T> Link<T> {
    /// The header of the next packet, which takes along the credits that are owed.
    #[inline(always)]
    pub fn header(&mut self, kind: PacketKind, adapter: &Adapter) -> Header {
        Header::new(kind, std::mem::take(&mut self.owed), adapter.address.token.get())
    }
}

/// What a request holds until it completes.
#[derive(Clone, Copy)]
pub enum Work {
    Buffer(u32),
    Read(usize),
}

pub struct Lane<W: Wiring> {
    pub queue: Queue<W>,
    pub turn: W::Turn,
    /// All that is outstanding is for this peer.
    pub owner: PeerId,
    /// Just past the last frame. Credits that follow it need not arrive.
    pub frames_end: Position,
    /// A request has failed, so the card flushes the rest.
    pub broken: bool,
    /// Its queue pair may take from the shared receive queue.
    pub receives: bool,
    pub buffers: u16,
    pub held: VecDeque<(Position, Work)>,
}

impl<W: Wiring> Lane<W> {
    pub fn hold(&mut self, position: Position, work: Work) {
        self.buffers += u16::from(matches!(work, Work::Buffer(_)));
        self.held.push_back((position, work));
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.queue.cursors().outstanding() == 0
    }

    /// Whether its oldest request is a read.
    pub fn is_reading(&self) -> bool {
        matches!(self.held.front(), Some(&(position, Work::Read(_))) if position == self.queue.cursors().tail)
    }

    pub fn stop(&mut self) {
        self.broken = true;
        self.receives &= self.queue.stop();
    }
}

/// The queues that all of a transport's queue pairs complete on and receive through.
#[derive(Clone)]
pub struct Receiving {
    completions: Arc<CompletionQueue>,
    shared: Arc<SharedReceiveQueue>,
    depth: u32,
    /// Entries of the completion queue that are left for sends.
    places: i32,
}

impl Receiving {
    pub fn open<D: Driver>(
        adapter: &Adapter,
        entries: u32,
        create: fn(&Arc<Context>, u32) -> io::Result<Arc<CompletionQueue>>,
    ) -> Result<(Self, D::SharedInbox), Error> {
        // Providers add one to each size, and round up to a power of two.
        let entries = (entries - 1).min(adapter.limits.completions);
        let slots = (RECEIVE_SLOTS - 1).min(adapter.limits.shared_receives).min((1 << (entries + 1).ilog2()) / 2 - 1);
        let completions = create(&adapter.context, entries).during("create a completion queue")?;
        let shared = SharedReceiveQueue::new(&adapter.context, slots).during("create a shared receive queue")?;
        let inbox = D::shared_inbox(&completions, &shared, slots as usize, SLOT_LEN)?;
        let places = entries as i32 - (slots + 1).next_power_of_two() as i32 - REFILL_BATCH as i32;
        Ok((Self { completions, shared, depth: adapter.limits.queue_depth.min(WINDOW.into()), places }, inbox))
    }

    pub fn spec(&self) -> QueuePairSpec<'_> {
        let Self { completions, shared, depth, .. } = self;
        QueuePairSpec { completions, shared: Some(shared), sends: *depth, receives: 0, inline: 0 }
    }
}

pub struct Station<W: Wiring> {
    pub adapter: Adapter,
    pub links: PeerTable<Link<W::Target>>,
    pub lanes: Vec<Lane<W>>,
    /// Of `links`, by [`Wiring::sender`].
    senders: Lookup,
    /// Saves a look-up. It is never a peer that has failed.
    pub(super) last_sender: (u64, PeerId),
    /// Any request may fail and so complete, which must not overrun the completion queue. This is what is left of
    /// the first half of its room. In the second half every send asks for a completion, so that room comes back.
    pub(super) spare_places: i32,
    reserve_places: i32,
    pub(super) send_buffers: SendBuffers,
    pub(super) cache: Cache,
    pub(super) reads: Reads,
    /// Polls until the next round of chores.
    pub(super) countdown: u32,
    pub(super) rounds: u32,
    /// Rounds until the next look at the device's events.
    pub(super) event_countdown: u32,
    /// Peers that are owed half a window.
    pub(super) creditors: VecDeque<PeerId>,
    /// Peers that have just been given the shared lane that they waited for.
    pub(super) served: Vec<PeerId>,
    /// Peers that are due a probe.
    pub(super) probes: VecDeque<PeerId>,
    pub(super) unreported: Vec<(PeerId, String)>,
    /// Peers that a packet has come from.
    pub(super) heard: usize,
    /// The device has died.
    pub(super) dead: bool,
    pub(super) credit_stalls: u64,
    pub(super) dropped_packets: u64,
}

impl<W: Wiring> Station<W> {
    pub fn new(adapter: Adapter, receiving: &Receiving) -> Result<Self, Error> {
        Ok(Self {
            links: PeerTable::default(),
            lanes: Vec::new(),
            senders: Lookup::default(),
            last_sender: NO_SENDER,
            spare_places: receiving.places / 2,
            reserve_places: receiving.places / 2,
            send_buffers: SendBuffers::new(&adapter.context, SLOT_LEN)?,
            cache: open_cache(&adapter),
            reads: Reads::default(),
            countdown: CHORE_PERIOD,
            rounds: 0,
            event_countdown: EVENT_PERIOD,
            creditors: VecDeque::new(),
            served: Vec::new(),
            probes: VecDeque::new(),
            unreported: Vec::new(),
            heard: 0,
            dead: false,
            credit_stalls: 0,
            dropped_packets: 0,
            adapter,
        })
    }

    /// The link to `peer`, which is made if there is none.
    pub fn link(&mut self, wiring: &mut W, peer: PeerId, address: &Address) -> Result<&mut Link<W::Target>, Error> {
        let token = address.token.get();
        if self.links.get(peer).is_none() {
            if self.dead {
                return Err(Error(Fault::Device.to_string()));
            }
            let local = &self.adapter.address;
            // A request's length has 31 bits.
            let longest = local.max_message.get().min(address.max_message.get()).min(1 << 30);
            let link = Link {
                lane: NO_LANE,
                credits: WINDOW,
                owed: 0,
                waiting: false,
                overdue: false,
                failed: false,
                greeted: !W::NAMES_SENDER,
                probing: false,
                heard: false,
                silence: Silence::default(),
                read_limit: if local.reads.min(address.reads) == 0 { 0 } else { longest },
                token,
                target: wiring.target(&self.adapter, address)?,
            };
            return Ok(self.links.insert(peer, link));
        }
        let link = self.links.get_mut(peer).filter(|link| link.token == token);
        link.ok_or_else(|| Error("it has closed its transport and opened another".into()))
    }

    /// The peer whose packets bear this [`Header::sender`].
    #[inline]
    pub fn sender(&self, sender: u64) -> Option<PeerId> {
        self.senders.find(Some(sender), |peer| self.links.get(PeerId(peer)).map(W::sender)).map(PeerId)
    }

    pub fn add_sender(&mut self, peer: PeerId) {
        self.senders.insert(peer.0, |peer| self.links.get(PeerId(peer)).map(W::sender));
    }

    pub fn add_lane(&mut self, queue: Queue<W>, owner: PeerId, receives: bool) -> u32 {
        self.lanes.push(Lane {
            queue,
            turn: W::Turn::default(),
            owner,
            frames_end: 0,
            broken: false,
            receives,
            buffers: 0,
            held: VecDeque::new(),
        });
        self.lanes.len() as u32 - 1
    }

    /// Another completion queue has brought room, or taken it away.
    pub fn add_places(&mut self, places: i32) {
        self.spare_places += places;
    }

    /// `peer` has been given the shared lane that it asked for.
    pub fn lane_given(&mut self, peer: PeerId) {
        if !self.creditors.is_empty() || self.reads.are_waiting() {
            self.served.push(peer);
            self.hurry();
        }
    }

    /// Has the next poll do the chores.
    #[inline]
    pub fn hurry(&mut self) {
        self.countdown = self.countdown.min(1);
    }

    /// The lane on which `peer` may post one request now.
    pub(super) fn lane_for(&mut self, wiring: &mut W, peer: PeerId) -> Result<usize, SendError> {
        for first_try in [true, false] {
            let link = self.links.get(peer).filter(|link| !link.failed).ok_or(SendError::PeerFailed)?;
            let index = link.lane as usize;
            if let Some(lane) = self.lanes.get(index) {
                if !lane.queue.has_room() || !self.has_places() {
                    break;
                } else if self.has_its_places(lane) {
                    self.confirm(index);
                    break;
                } else if wiring.admit(&mut self.lanes[index].turn) {
                    return Ok(index);
                }
            }
            if first_try {
                wiring.find_lane(self, peer);
            }
        }
        Err(SendError::Full)
    }

    /// The same for a packet, which the peer must be able to tell as ours.
    pub(super) fn lane_for_packet(&mut self, wiring: &mut W, peer: PeerId) -> Result<usize, SendError> {
        let lane = self.lane_for(wiring, peer)?;
        if self.links.get_mut(peer).is_some_and(|link| !std::mem::replace(&mut link.greeted, true)) {
            let address = self.adapter.address;
            self.send_control(wiring, lane, PacketKind::Hello, address.as_bytes());
            if !self.lanes[lane].queue.has_room() || !self.has_places() {
                return Err(SendError::Full);
            }
        }
        Ok(lane)
    }

    /// The same for a frame, which also needs a credit and, if it is `copied`, a buffer.
    pub(super) fn lane_for_frame(&mut self, wiring: &mut W, peer: PeerId, copied: bool) -> Result<usize, SendError> {
        let link = self.links.get_mut(peer).filter(|link| !link.failed).ok_or(SendError::PeerFailed)?;
        if link.credits == 0 {
            self.credit_stalls += u64::from(link.silence.stalls == 0);
            link.silence.stalls = link.silence.stalls.saturating_add(1);
            return Err(SendError::Full);
        }
        let held = self.lanes.get(link.lane as usize).map_or(0, |lane| lane.buffers);
        if copied && !self.send_buffers.offers(held.into(), &self.adapter.context) {
            return Err(SendError::Full);
        }
        self.lane_for_packet(wiring, peer)
    }

    fn has_places(&self) -> bool {
        self.spare_places + self.reserve_places >= PLACES_PER_POST
    }

    /// Whether the lane holds its share of scarce places. In the last quarter that is one request.
    #[inline]
    fn has_its_places(&self, lane: &Lane<W>) -> bool {
        let share = || if self.spare_places > -self.reserve_places / 2 { SCARCE_PLACES_PER_LANE } else { 1 };
        self.spare_places <= 0 && lane.queue.cursors().outstanding() >= share()
    }

    /// Follows each post on `lane` but a short one.
    #[inline]
    pub(super) fn account(&mut self, wiring: &mut W, lane: usize, posted: Result<(), Fault>) {
        let run = self.spare_places > 0;
        self.spare_places -= i32::from(self.lanes[lane].queue.book(run));
        if let Err(fault) = posted {
            self.fail(wiring, self.lanes[lane].owner, &fault);
        }
    }

    /// Has all that is posted on `lane` complete without another post.
    pub fn confirm(&mut self, lane: usize) {
        if self.has_places() && !self.lanes[lane].broken {
            let Lane { queue, turn, .. } = &mut self.lanes[lane];
            queue.confirm(W::path(turn));
            self.spare_places -= i32::from(queue.book(false));
        }
    }

    /// A lane that falls silent keeps its places. Before busy ones go short, each in turn gives them back.
    #[inline]
    pub(super) fn reclaim_places(&mut self) {
        if self.spare_places < self.reserve_places / 4 && !self.lanes.is_empty() {
            let lane = self.rounds as usize % self.lanes.len();
            self.spare_places += i32::from(self.lanes[lane].queue.unbook());
            self.confirm(lane);
        }
    }

    /// The lane is idle, and its queue pair has been through the reset state.
    pub fn restart(&mut self, lane: usize) {
        let lane = &mut self.lanes[lane];
        self.spare_places += i32::from(lane.queue.unbook());
        lane.queue.restart();
        (lane.broken, lane.frames_end) = (false, 0);
    }

    /// Sends a packet that needs no credit to the owner of `lane`, which has room.
    pub(super) fn send_control(&mut self, wiring: &mut W, lane: usize, kind: PacketKind, body: &[u8]) {
        let Lane { queue, turn, owner, .. } = &mut self.lanes[lane];
        let Some(link) = self.links.get_mut(*owner) else { return };
        let header = link.header(kind, &self.adapter);
        let fill = copy_of(body);
        let len = packet::header_len::<W>() + body.len();
        let posted = queue.send_inline(W::path(turn), len, Signal::Always, |packet| header.write::<W>(packet, fill));
        self.account(wiring, lane, posted);
    }

    /// Only the first cause for a peer is reported.
    #[cold]
    pub fn fail(&mut self, wiring: &mut W, peer: PeerId, cause: &dyn Display) {
        match self.links.get_mut(peer) {
            Some(link) if link.failed => return,
            Some(link) => (link.failed, link.lane) = (true, NO_LANE),
            None => {}
        }
        self.last_sender = NO_SENDER;
        wiring.abandon(self, peer);
        self.unreported.push((peer, self.adapter.cause(&cause.to_string())));
        self.hurry();
    }

    #[cold]
    pub fn fail_all(&mut self, wiring: &mut W, cause: &dyn Display) {
        let peers: Vec<_> = self.links.iter_mut().map(|(peer, _)| peer).collect();
        peers.into_iter().for_each(|peer| self.fail(wiring, peer, cause));
    }

    pub(super) fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("credit_stalls", self.credit_stalls);
        report("dropped_packets", self.dropped_packets);
        report("extra_send_buffers", self.send_buffers.made);
        report("bytes_read", self.reads.bytes);
        self.cache.counters(report);
    }
}
