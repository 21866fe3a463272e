//! The links, QPs and buffers of one RC or DC transport.

use super::link::{Link, NO_QP, WINDOW};
use super::qp::{NOBODY, Qp};
use super::queues::{SLOT_LEN, SharedQueues};
use super::send_buffers::SendBuffers;
use super::tag_list::TagList;
use super::transfer_queue::Transfers;
use super::{ReliableService, Sq};
use crate::Error;
use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::Fault;
use crate::lookup::Lookup;
use crate::registration::Registrations;
use rustmx_transport::{PeerId, PeerTable};
use rustmx_verbs_sys::MemoryRegion;
use slab::Slab;
use std::collections::VecDeque;

/// Polls between rounds of housekeeping when none is urgent: a few microseconds in a rank that spins.
pub const HOUSEKEEPING_PERIOD: u32 = 128;
/// Rounds between looks at the device's events, each a system call: about a million polls.
pub const EVENT_PERIOD: u32 = 8192;
/// Waiting peers that one round tries again, so that its cost does not grow with their number.
pub const RETRY_BATCH: usize = 16;
/// Room that a list of peers keeps once a burst has passed: more than a stencil has neighbours.
pub const KEPT_PEERS: usize = 64;

pub const NO_SENDER: (u64, PeerId) = (u64::MAX, NOBODY);

/// All of an RC or DC transport but its CQ: a [`Link`] for each peer, the [`Qp`]s that they post on, and what waits.
///
/// The files beside this one each add one job to it: `posting`, `completions`, `reads`, `windows`, `transfers`,
/// `tag_offload`, `tag_arrivals`, `keepalive`, `failure` and `housekeeping`, which runs now and then from a poll and retries whatever had to wait.
pub struct Iface<S: ReliableService> {
    /// What only RC or only DC keeps.
    pub service: S,
    pub adapter: Adapter,
    pub links: PeerTable<Link<S::Target>>,
    pub qps: Vec<Qp<S>>,
    /// Present if the driver matches tags. Like the QPs, it is dropped before the registrations.
    pub(super) tags: Option<Box<TagList>>,
    /// Of `links`, by [`ReliableService::sender`].
    senders: Lookup,
    /// Saves a look-up. It is never a peer that has failed.
    pub(super) last_sender: (u64, PeerId),
    /// Any WQE may fail and so complete, which must not overrun the CQ. This is what is left of
    /// the first half of its room. In the second half every send asks for a CQE, so that room comes back.
    pub spare_cqes: i32,
    pub(super) reserve_cqes: i32,
    pub(super) send_buffers: SendBuffers,
    pub(super) registrations: Registrations,
    pub(super) windows: Slab<MemoryRegion>,
    pub(super) transfers: Transfers,
    /// Polls until the next round of housekeeping.
    pub(super) countdown: u32,
    pub(super) rounds: u32,
    /// Rounds until the next look at the device's events.
    pub(super) event_countdown: u32,
    /// Peers that are owed half a window.
    pub(super) grants_due: VecDeque<PeerId>,
    /// Peers that have just been given the shared QP that they waited for.
    pub(super) served: Vec<PeerId>,
    /// Peers that are due a keepalive.
    pub(super) keepalives: VecDeque<PeerId>,
    pub(super) unreported: Vec<(PeerId, String)>,
    /// Peers that a packet has come from.
    pub(super) heard: usize,
    /// The device has died.
    pub(super) dead: bool,
    pub(super) credit_stalls: u64,
    pub(super) dropped_packets: u64,
}

impl<S: ReliableService> Iface<S> {
    pub fn new(service: S, adapter: Adapter, queues: &SharedQueues) -> Result<Self, Error> {
        Ok(Self {
            service,
            links: PeerTable::default(),
            qps: Vec::new(),
            senders: Lookup::default(),
            last_sender: NO_SENDER,
            spare_cqes: queues.cqes / 2,
            reserve_cqes: queues.cqes / 2,
            send_buffers: SendBuffers::new(&adapter.context, SLOT_LEN)?,
            registrations: Registrations::open(&adapter)?,
            windows: Slab::new(),
            transfers: Transfers::default(),
            tags: (queues.tags > 0).then(|| TagList::open(&adapter, queues)).transpose()?,
            countdown: HOUSEKEEPING_PERIOD,
            rounds: 0,
            event_countdown: EVENT_PERIOD,
            grants_due: VecDeque::new(),
            served: Vec::new(),
            keepalives: VecDeque::new(),
            unreported: Vec::new(),
            heard: 0,
            dead: false,
            credit_stalls: 0,
            dropped_packets: 0,
            adapter,
        })
    }

    /// The link to `peer`, which is made if there is none.
    pub fn link(&mut self, peer: PeerId, address: &Address) -> Result<&mut Link<S::Target>, Error> {
        let token = address.token.get();
        if self.links.get(peer).is_none() {
            if self.dead {
                return Err(Error(Fault::Device.to_string()));
            }
            let local = &self.adapter.address;
            // A WQE's length has 31 bits.
            let longest = local.max_message.get().min(address.max_message.get()).min(1 << 30);
            let read_limit = if local.reads.min(address.reads) == 0 { 0 } else { longest };
            let (greeted, target) = (!S::NAMES_SENDER, self.service.target(&self.adapter, address)?);
            let link = Link { qp: NO_QP, credits: WINDOW, greeted, read_limit, token, target, ..Link::default() };
            return Ok(self.links.insert(peer, link));
        }
        let link = self.links.get_mut(peer).filter(|link| link.token == token);
        link.ok_or_else(|| Error("it has closed its transport and opened another".into()))
    }

    /// The peer whose packets bear this `Header::sender`.
    pub fn sender(&self, sender: u64) -> Option<PeerId> {
        let find = || self.senders.find(Some(sender), |peer| sender_of::<S>(&self.links, peer)).map(PeerId);
        if sender == self.last_sender.0 { Some(self.last_sender.1) } else { find() }
    }

    pub fn add_sender(&mut self, peer: PeerId) {
        self.senders.insert(peer.0, |peer| sender_of::<S>(&self.links, peer));
    }

    pub fn add_qp(&mut self, sq: Sq<S>, owner: PeerId, receives: bool) {
        let (receiver, state, held) = Default::default();
        self.qps.push(Qp { sq, receiver, state, owner, frames_end: 0, broken: false, receives, buffers: 0, held });
    }

    /// `peer` has been given the shared QP that it asked for.
    pub fn qp_given(&mut self, peer: PeerId) {
        if !self.grants_due.is_empty() || !self.transfers.order.is_empty() {
            self.served.push(peer);
            self.schedule_housekeeping();
        }
    }

    /// Has the next poll do the housekeeping.
    pub fn schedule_housekeeping(&mut self) {
        self.countdown = self.countdown.min(1);
    }

    pub(super) fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("credit_stalls", self.credit_stalls);
        report("dropped_packets", self.dropped_packets);
        report("extra_send_buffers", self.send_buffers.made);
        report("bytes_read", self.transfers.bytes_read);
        report("bytes_written", self.transfers.bytes_written);
        report("card_atomics", self.transfers.atomics);
        self.registrations.counters(report);
        self.tags.iter().for_each(|tags| tags.counters(report));
    }
}

fn sender_of<S: ReliableService>(links: &PeerTable<Link<S::Target>>, peer: u32) -> Option<u64> {
    links.get(PeerId(peer)).map(|link| S::sender(link.token, &link.target))
}
