//! The tag list of an SRQ, and the work requests that change it.
//!
//! An entry that is appended while software has yet to count some unexpected message lies dormant, since it may be
//! that message's receive. All wake when a request brings the card's own count.

use super::Handle;
use super::memory::Span;
use super::rules::{Breach, breach, require};
use crate::abi::*;

pub const MAX_TAGS: u32 = 127;
pub const MAX_RENDEZVOUS_HEADER: u64 = 64;
/// Past half its range, a 16-bit count could be taken for one that is ahead.
const MAX_LAG: u16 = 1 << 15;
/// libmlx5's, which are in no installed header.
const WANTS_CQE: u8 = 0x80;
const HAS_COUNT: u8 = 0x40;

/// A CQE's `app_op`.
#[derive(Clone, Copy, PartialEq)]
pub enum Event {
    Consumed = 1,
    Expected = 2,
    Unexpected = 3,
    NoTag = 4,
    Append = 5,
    Remove = 6,
    Sync = 7,
    ConsumedWhole = 0xa,
    RendezvousIncomplete = 0xb,
}

/// What a CQE says of tag matching.
#[derive(Clone, Copy)]
pub struct Report {
    pub event: Event,
    pub entry: u16,
    /// The start of the CQE: a message's TMH, or the outcome of a change to the list.
    pub head: [u8; 16],
}

pub fn capabilities() -> ib_uverbs_tm_caps {
    ib_uverbs_tm_caps {
        max_rndv_hdr_size: MAX_RENDEZVOUS_HEADER as u32,
        max_num_tags: MAX_TAGS,
        flags: IBV_TM_CAP_RC,
        max_ops: 1 << 15,
        max_sge: 1,
        reserved: 0,
    }
}

#[derive(Clone, Copy)]
pub struct Change {
    pub event: Event,
    pub wants_cqe: bool,
    count: Option<u16>,
    /// The entry to remove, or the one that the next append will fill.
    index: u16,
    /// As raw bytes: the card only compares them.
    tag: u64,
    mask: u64,
    buffer: Option<Span>,
}

impl Change {
    /// `bytes` follow the control segment.
    pub fn parse(bytes: &[u8]) -> Result<Self, Breach> {
        let segment = mlx5_wqe_tm_seg::from_prefix(bytes);
        let (event, pointers) = match segment.opcode {
            0x00 => (Event::Sync, 0),
            0x10 => (Event::Append, 1),
            0x20 => (Event::Remove, 0),
            other => return Err(breach!(Malformed, "list operation {other:#x}")),
        };
        let len = size_of_val(&segment) + pointers * size_of::<mlx5_wqe_data_seg>();
        require!(bytes.len() == len, Malformed, "this list operation takes {len} bytes, not {}", bytes.len());
        require!(segment.flags & !(WANTS_CQE | HAS_COUNT) == 0, Malformed, "list flags {:#x}", segment.flags);
        let buffer = Some(Span::of_segment(&bytes[size_of_val(&segment)..]));
        let buffer = buffer.filter(|span| pointers > 0 && span.key != MLX5_INVALID_LKEY);
        require!(buffer.is_none_or(|span| span.len > 0), ZeroLength, "a pointer segment has length 0");
        Ok(Self {
            event,
            wants_cqe: segment.flags & WANTS_CQE != 0,
            count: (segment.flags & HAS_COUNT != 0).then_some(u16::from_be(segment.sw_cnt)),
            index: u16::from_be(segment.index),
            tag: segment.append_tag,
            mask: segment.append_mask,
            buffer,
        })
    }
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub index: u16,
    pub buffer: Option<Span>,
    tag: u64,
    mask: u64,
    awake: bool,
}

pub struct TagList {
    pub cq: Handle,
    pub user_index: u32,
    len: u16,
    /// The entry that the next append fills.
    next: u16,
    /// Oldest first.
    entries: Vec<Entry>,
    /// Those that have matched, and whose data has yet to land.
    filling: Vec<u16>,
    /// The unexpected messages, and how many of them software has not counted.
    count: u16,
    lag: u16,
}

impl TagList {
    pub fn new(cq: Handle, user_index: u32, tags: u32) -> Self {
        // As the kernel rounds it.
        let len = 2 << tags.ilog2();
        Self { cq, user_index, len, next: 0, entries: Vec::new(), filling: Vec::new(), count: 0, lag: 0 }
    }

    pub fn change(&mut self, change: Change) -> Result<Report, Breach> {
        let Change { event, index, tag, mask, buffer, .. } = change;
        require!(event == Event::Sync || index < self.len, TagList, "entry {index} is past the list's {}", self.len);
        let place = |index| self.entries.iter().position(|entry| entry.index == index);
        let (entry, succeeded) = match event {
            Event::Append => {
                let entry = self.next;
                let is_free = place(entry).is_none() && !self.filling.contains(&entry);
                require!(is_free && index != entry, TagList, "entry {entry} is still in use, or is linked to itself");
                self.entries.push(Entry { index: entry, buffer, tag, mask, awake: false });
                self.next = index;
                (entry, true)
            }
            // It fails if a message has come first.
            Event::Remove => (index, place(index).map(|place| self.entries.remove(place)).is_some()),
            _ => (0, true),
        };
        if let Some(count) = change.count {
            let (lag, ours) = (self.count.wrapping_sub(count), self.count);
            require!(lag <= self.lag, TagCount, "its count of {count} has gone back, or is ahead of the card's {ours}");
            self.lag = lag;
        }
        if self.lag == 0 {
            self.entries.iter_mut().for_each(|entry| entry.awake = true);
        }
        let mut head = [0; 16];
        head[0] = u8::from(succeeded) << 7;
        head[4..6].copy_from_slice(&self.count.to_be_bytes());
        Ok(Report { event, entry, head })
    }

    /// Takes the oldest entry that matches, which stays in use until `release`.
    pub fn take(&mut self, tag: u64) -> Option<Entry> {
        let place = self.entries.iter().position(|entry| entry.awake && (entry.tag ^ tag) & entry.mask == 0)?;
        self.filling.push(self.entries[place].index);
        Some(self.entries.remove(place))
    }

    pub fn release(&mut self, entry: u16) {
        self.filling.retain(|&other| other != entry);
    }

    pub fn count_unexpected(&mut self) -> Result<(), Breach> {
        (self.count, self.lag) = (self.count.wrapping_add(1), self.lag.saturating_add(1));
        require!(self.lag != MAX_LAG, TagCount, "software has left {MAX_LAG} unexpected messages uncounted");
        Ok(())
    }
}
