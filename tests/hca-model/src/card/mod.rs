//! All devices, and the fabric between them.
//!
//! `commands`, `ioctl`, `query`, `create` and `states` stand for the kernel driver, and `devx` for the firmware. The
//! rest is the hardware: a work request passes through `doorbell`, `wqe`, `requester`, then `reliable` or `datagram`,
//! `receive` or `matching`, and `cq`.

mod atomic;
mod blueflame;
mod commands;
mod counters;
mod cq;
mod create;
mod datagram;
pub mod device;
mod devx;
mod doorbell;
mod events;
pub mod faults;
mod ioctl;
mod late;
mod locked;
mod matching;
mod memory;
mod paging;
mod qp;
pub mod query;
mod receive;
mod reliable;
mod requester;
pub mod rules;
mod schedule;
mod states;
mod tags;
mod wqe;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::host::{dma::Memory, uar::Uar, unmaps::Unmaps};
use crate::message::{WANTS_PROGRESS, WANTS_WATCH};
use crate::options::{Options, Stepping};
use counters::{Counter, Tally};
use device::Device;
use rules::breach;

/// Indexes the tallies, and is never reused.
pub type ContextId = usize;
/// A device and a QPN.
type QpId = (usize, u32);
type Handle = u32;

/// One `ibv_open_device`.
struct Context {
    device: usize,
    memory: Memory,
    uar: Uar,
    /// The doorbell registers in use, by their offset in `uar`.
    registers: BTreeMap<usize, doorbell::Register>,
    static_registers: u32,
    /// How many of those serve one QP each.
    dedicated_registers: u32,
    qps_created: u32,
    events: Option<events::Queue>,
    /// Nothing reaches it or leaves it.
    severed: bool,
    devx: bool,
}

/// The maps are ordered so that a seed gives the same run each time.
pub struct Card {
    pub options: Options,
    pub devices: Vec<Device>,
    /// A rule was broken.
    pub stopped: bool,
    reported: Vec<rules::Rule>,
    tallies: Vec<Tally>,

    contexts: BTreeMap<ContextId, Context>,
    unmaps: BTreeMap<i32, Unmaps>,
    next_handle: Handle,
    domains: BTreeMap<Handle, ContextId>,
    /// The protection domain of each address handle. Only RoCE's reach the kernel.
    address_handles: BTreeMap<Handle, Handle>,
    regions: BTreeMap<(usize, u32), memory::Region>,
    places: memory::Places,
    cqs: BTreeMap<Handle, cq::Cq>,
    srqs: BTreeMap<Handle, receive::Srq>,
    qps: BTreeMap<QpId, qp::Qp>,
    channels: BTreeMap<Handle, (ContextId, events::Queue)>,

    /// The QPs that have requests or completions in hand.
    active: BTreeSet<QpId>,
    late_datagrams: Vec<(Duration, datagram::Datagram)>,
    /// In the order in which they will reach memory.
    late_writes: VecDeque<late::Write>,
    started: Instant,
    now: Duration,
    last_audit: Duration,
    last_step: Duration,
    steps: i64,
    unprompted_steps: i64,
    paused: bool,
    /// Apart, so that the timing of a run does not change which packets its faults strike.
    fault_dice: fastrand::Rng,
    dice: fastrand::Rng,
    buffer: Vec<u8>,
    records: Vec<u8>,
}

impl Card {
    pub fn new(options: Options) -> Self {
        Self {
            devices: (0..).zip(&options.devices).map(|(index, spec)| Device::new(index, spec.clone())).collect(),
            stopped: false,
            reported: Vec::new(),
            tallies: Vec::new(),
            contexts: BTreeMap::new(),
            unmaps: BTreeMap::new(),
            next_handle: 0,
            domains: BTreeMap::new(),
            address_handles: BTreeMap::new(),
            regions: BTreeMap::new(),
            places: Default::default(),
            cqs: BTreeMap::new(),
            srqs: BTreeMap::new(),
            qps: BTreeMap::new(),
            channels: BTreeMap::new(),
            active: BTreeSet::new(),
            late_datagrams: Vec::new(),
            late_writes: VecDeque::new(),
            started: Instant::now(),
            now: Duration::ZERO,
            last_audit: Duration::ZERO,
            last_step: Duration::ZERO,
            steps: 0,
            unprompted_steps: 0,
            paused: false,
            fault_dice: fastrand::Rng::with_seed(options.seed),
            dice: fastrand::Rng::with_seed(!options.seed),
            buffer: vec![0; reliable::CHUNK],
            records: Vec::new(),
            options,
        }
    }

    /// Returns the context, what the card wants of the process, and the file of doorbell pages.
    pub fn open(&mut self, pid: i32, device: usize, uncached: bool) -> Result<(ContextId, i64, OwnedFd), Errno> {
        self.devices.get(device).ok_or(Errno::NOENT)?;
        let (uar, file) = Uar::new(uncached)?;
        let id = self.tallies.len();
        self.tallies.push(Tally::new(pid, device));
        let (memory, registers) = (Memory { pid }, BTreeMap::new());
        let context = Context {
            device,
            memory,
            uar,
            registers,
            static_registers: 0,
            dedicated_registers: 0,
            qps_created: 0,
            events: None,
            severed: false,
            devx: false,
        };
        self.contexts.insert(id, context);
        self.count(id, Counter::Contexts, 1);
        let wishes = match self.options.step {
            // This mode is for valgrind, which complains of userfaultfd.
            Some(Stepping::Progress) => WANTS_PROGRESS,
            _ if self.unmaps.contains_key(&pid) => 0,
            _ => WANTS_WATCH,
        };
        Ok((id, wishes, file))
    }

    /// The process closed the device, and should have destroyed everything first.
    pub fn close(&mut self, id: ContextId) {
        let ours = |domain: &Handle| self.domains[domain] == id;
        let left = [
            ("QPs", self.qps.values().filter(|qp| qp.context == id).count()),
            ("SRQs", self.srqs.values().filter(|srq| srq.context == id).count()),
            ("CQs", self.cqs.values().filter(|cq| cq.context == id).count()),
            ("memory regions", self.regions.values().filter(|region| ours(&region.domain)).count()),
            ("address handles", self.address_handles.values().filter(|domain| ours(domain)).count()),
            ("protection domains", self.domains.keys().filter(|domain| ours(domain)).count()),
        ];
        let left: Vec<_> =
            left.iter().filter(|(_, count)| *count > 0).map(|(kind, n)| format!("{kind}: {n}")).collect();
        if !left.is_empty() {
            self.report(id, "ibv_close_device", breach!(Leak, "still open are {}", left.join(", ")));
        }
        self.abandon(id);
    }

    /// Frees what a context holds, as the kernel does when a process ends.
    pub fn abandon(&mut self, id: ContextId) {
        let qps: Vec<_> = self.qps.iter().filter(|(_, qp)| qp.context == id).map(|(id, _)| *id).collect();
        for qp in qps {
            self.remove_qp(qp);
        }
        let regions = self.regions.iter().filter(|(_, region)| self.domains[&region.domain] == id);
        for key in regions.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.remove_region(key);
        }
        self.srqs.retain(|_, srq| srq.context != id);
        self.cqs.retain(|_, cq| cq.context != id);
        self.channels.retain(|_, (context, _)| *context != id);
        self.address_handles.retain(|_, domain| self.domains[domain] != id);
        self.domains.retain(|_, context| *context != id);
        if self.contexts.remove(&id).is_some() {
            self.count(id, Counter::Contexts, -1);
        }
        self.unmaps.retain(|pid, _| self.contexts.values().any(|context| context.memory.pid == *pid));
    }

    fn new_handle(&mut self) -> Handle {
        self.next_handle += 1;
        self.next_handle
    }

    fn context_mut(&mut self, id: ContextId) -> &mut Context {
        self.contexts.get_mut(&id).expect("a context outlives its objects")
    }

    fn qp_mut(&mut self, id: QpId) -> &mut qp::Qp {
        self.qps.get_mut(&id).expect("only a command removes a QP")
    }

    /// Counts a payload at both of its ports.
    fn count_traffic(&mut self, from: ContextId, to: ContextId, bytes: usize) {
        self.count(from, Counter::TxBytes, bytes as i64);
        self.count(to, Counter::RxBytes, bytes as i64);
    }
}
