//! Our record of the card's tag list, and the QP through which we change it.
//!
//! Both sides count the messages that the card could not match. An entry that is appended with a count behind the card's
//! lies dormant, until a later change brings the card's own count.

use super::SharedQueues;
use crate::adapter::Adapter;
use crate::driver::mlx5::{Mlx5, Mlx5Sq};
use crate::driver::{Change, DoorbellUser, Driver, SendQueue, Sge, TagHeader};
use crate::{During, Error};
use hashbrown::HashMap;
use rustmx_memory::Lease;
use rustmx_transport::{PeerId, PeerTable, Region, TagToken};
use rustmx_verbs_sys::QueuePairSpec;
use rustmx_verbs_sys::abi::IBV_QPT_RC;
use std::collections::VecDeque;

/// The card hears our count at least this often, since it has only 16 bits to tell behind from ahead.
const REPORT_PERIOD: u16 = 1 << 12;
/// For the same reason, no more CQEs are taken while the client has this many messages to acknowledge.
const MOST_UNACKNOWLEDGED: u16 = 1 << 14;

pub struct Entry {
    /// `None` once the client has it back.
    pub receive: Option<TagToken>,
    pub source: PeerId,
    pub into: Region,
    pub lease: Lease,
    /// An older lease, from whose pages the card is copying the message.
    pub rescued_from: Option<Lease>,
    /// The card has neither removed it nor finished with it.
    pub is_on_card: bool,
    pub is_withdrawn: bool,
    pub message: Option<Match>,
    /// Those that the card has yet to confirm.
    changes: u8,
}

/// The message that an entry has taken.
pub struct Match {
    pub header: TagHeader,
    pub len: usize,
    /// How much of that the card has put in the buffer itself.
    pub landed: usize,
    pub declined: bool,
    /// The frame that follows a claim, once that has come.
    pub announcement: Option<Vec<u8>>,
}

/// What became of a packet that stands for the frame after it.
#[derive(Clone, Copy)]
pub enum Claim {
    Unexpected,
    Matched(u16),
}

pub struct TagList {
    commands: Mlx5Sq,
    /// Those under way, oldest first, each with its entry.
    changes: VecDeque<(Change, u16)>,
    /// The entries whose messages the card is copying, oldest first.
    rescues: VecDeque<u16>,
    pub entries: Vec<Option<Entry>>,
    /// The first is the one that the card will fill next. It must always know of one, so the last is never used.
    free: VecDeque<u16>,
    /// Unexpected messages that the client has been given, that it has acknowledged, and that the card has heard of.
    delivered: u16,
    acknowledged: u16,
    reported: u16,
    may_be_dormant: bool,
    is_syncing: bool,
    /// For each QP that only receives, the number of the one that sends to the same peer.
    pub receivers: HashMap<u32, u32>,
    /// The peers whose messages come this way, each with the claim whose frame is due.
    pub senders: PeerTable<Option<Claim>>,
    appends: u64,
    pub matches: u64,
    pub fetches: u64,
}

impl Entry {
    pub fn new(receive: TagToken, source: PeerId, into: Region, lease: Lease) -> Self {
        let (receive, rescued_from) = (Some(receive), None);
        Self {
            receive,
            source,
            into,
            lease,
            rescued_from,
            is_on_card: true,
            is_withdrawn: false,
            message: None,
            changes: 0,
        }
    }
}

impl TagList {
    pub fn open(adapter: &Adapter, queues: &SharedQueues) -> Result<Box<Self>, Error> {
        // Each entry has at most two changes or a removal and a rescue under way, and there is at most one sync.
        let most_changes = 2 * queues.tags + 1;
        let qp = <Mlx5>::queue_pair(IBV_QPT_RC, QueuePairSpec { sends: most_changes.max(128), ..queues.spec() })?;
        adapter.start_rc(&qp, &adapter.address, qp.number()).during("connect the queue pair of a tag list")?;
        let commands = Mlx5Sq::new(qp, DoorbellUser::Foreground)?;
        if u32::from(commands.cursors().limit) < most_changes {
            return Err(Error::unknown_layout("the send queue of a tag list"));
        }
        Ok(Box::new(Self {
            commands,
            changes: VecDeque::new(),
            rescues: VecDeque::new(),
            entries: (0..=queues.tags).map(|_| None).collect(),
            free: (0..=queues.tags as u16).collect(),
            delivered: 0,
            acknowledged: 0,
            reported: 0,
            may_be_dormant: false,
            is_syncing: false,
            receivers: HashMap::new(),
            senders: PeerTable::default(),
            appends: 0,
            matches: 0,
            fetches: 0,
        }))
    }

    pub fn qpn(&self) -> u32 {
        self.commands.queue_pair().number()
    }

    pub fn is_full(&self) -> bool {
        self.free.len() < 2
    }

    pub fn entry(&mut self, index: u16) -> Option<&mut Entry> {
        self.entries.get_mut(usize::from(index))?.as_mut()
    }

    pub fn append(&mut self, entry: Entry, tag: u64, mask: u64, into: Sge) {
        let index = self.free.pop_front().expect("the list has room");
        self.entries[usize::from(index)] = Some(entry);
        (self.reported, self.appends) = (self.acknowledged, self.appends + 1);
        self.change(Change::Append { next: self.free[0], tag, mask, into, count: self.reported }, index);
    }

    pub fn withdraw(&mut self, receive: TagToken) {
        let is_waiting = |entry: &Entry| entry.receive == Some(receive) && entry.message.is_none();
        let index = self.entries.iter().position(|entry| entry.as_ref().is_some_and(is_waiting));
        if let Some(index) = index.map(|index| index as u16)
            && self.entry(index).is_some_and(|entry| !std::mem::replace(&mut entry.is_withdrawn, true))
        {
            self.change(Change::Remove { entry: index }, index);
        }
    }

    fn change(&mut self, change: Change, index: u16) {
        self.entry(index).into_iter().for_each(|entry| entry.changes += 1);
        self.changes.push_back((change, index));
        self.commands.change_list(change);
    }

    /// Takes the card's word on the oldest change, and returns the entry that it was for.
    pub fn changed(&mut self, succeeded: bool, cards_count: u16) -> Option<u16> {
        let (change, index) = self.changes.pop_front()?;
        self.commands.complete(self.commands.cursors().tail);
        match change {
            Change::Append { count, .. } => self.may_be_dormant = count != cards_count,
            Change::Sync { count } => {
                self.may_be_dormant &= count != cards_count;
                self.is_syncing = false;
            }
            Change::Remove { .. } => self.entry(index)?.is_on_card &= !succeeded,
        }
        self.sync_if_due();
        self.entry(index)?.changes -= 1;
        Some(index)
    }

    /// Has the card read an entry's message from the pages that it wrote, into those of the `fresh` lease.
    pub fn rescue(&mut self, index: u16, len: usize, fresh: Lease) {
        let Some(entry) = self.entry(index) else { return };
        let stale = std::mem::replace(&mut entry.lease, fresh);
        entry.rescued_from = Some(stale);
        let from = Sge { address: entry.into.address as u64, len: len as u32, key: stale.keys.remote };
        self.rescues.push_back(index);
        // SAFETY: the receive is not given back while it is being rescued.
        let posted = unsafe { self.commands.read(None, from, Sge { key: fresh.keys.local, ..from }) };
        posted.expect("a queue that we write ourselves refuses nothing");
    }

    /// The oldest rescue is done. Returns its entry.
    pub fn rescued(&mut self) -> Option<u16> {
        self.commands.complete(self.commands.cursors().tail);
        self.rescues.pop_front()
    }

    /// Makes the card drop the rescues that are under way.
    pub fn stop(&mut self) {
        self.commands.stop();
    }

    /// Reuses an entry that nobody will name again.
    pub fn free_if_spent(&mut self, index: u16) {
        let is_spent = |entry: &mut Entry| entry.receive.is_none() && !entry.is_on_card && entry.changes == 0;
        if self.entries[usize::from(index)].take_if(is_spent).is_some() {
            self.free.push_back(index);
        }
    }

    /// The client has been given an unexpected message, or never will be.
    pub fn count_unexpected(&mut self) {
        self.delivered = self.delivered.wrapping_add(1);
    }

    pub fn awaits_client(&self) -> bool {
        self.delivered.wrapping_sub(self.acknowledged) >= MOST_UNACKNOWLEDGED
    }

    pub fn acknowledge(&mut self) {
        self.acknowledged = self.delivered;
        self.sync_if_due();
    }

    fn sync_if_due(&mut self) {
        let unreported = self.acknowledged.wrapping_sub(self.reported);
        if !self.is_syncing && unreported >= if self.may_be_dormant { 1 } else { REPORT_PERIOD } {
            (self.reported, self.is_syncing) = (self.acknowledged, true);
            self.change(Change::Sync { count: self.reported }, u16::MAX);
        }
    }

    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("offloaded_receives", self.appends);
        report("offloaded_matches", self.matches);
        report("offloaded_rendezvous", self.fetches);
    }
}
