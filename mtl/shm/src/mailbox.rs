//! The memory that a rank receives through: an inbox that any sender may use, and rings lent to busy ones.
//!
//! A sender moves to a ring behind a `Join` marker in the inbox, and back behind a `Leave`, so its frames keep their order.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::cell::{AtomicU64, Bytes};
use crate::inbox;
use crate::lifeline::Lifeline;
use crate::pair::{self, Home, MOST_ANSWERING};
use crate::pool::{Pool, UNITS_PER_WORD};
use crate::ring::{self, Ring};
use crate::slots::{self, Full, Kind, Padded, Slots};
use crate::sysv::Segment;

/// In the inbox and the first rings: enough for a flood of short messages to go on while the receiver posts its own.
pub const SLOTS: usize = 512;
/// In the other rings: two usual windows of messages.
const FEWER_SLOTS: usize = 128;
const FIRST_RINGS: usize = 2;
/// One for each neighbour in a three-dimensional stencil, and two for the collectives.
pub const RINGS: usize = 28;

/// A piece of 16 KiB and its header. Longer pieces gain nothing. It is also the pool's unit.
pub const FRAME_LIMIT: usize = (16 << 10) + 64;
/// Eight of the longest frames, so that neither side of a long copy waits for the other.
const INBOX_DATA: usize = 128 << 10;
/// All that 2 MiB leave room for. The copy is fastest from twice a core's private cache up.
const POOL_UNITS: usize = 80;

/// Each run costs a cache miss, but an idle sender keeps its last. Senders take the first ring that is free, so these
/// are long while senders are few.
const fn longest_run(ring: usize) -> u32 {
    match ring {
        0 => UNITS_PER_WORD,
        1 => 4,
        2..6 => 2,
        _ => 1,
    }
}

const _: () = {
    let (mut kept, mut ring) = (MOST_ANSWERING as usize, 0);
    while ring < RINGS {
        (kept, ring) = (kept + longest_run(ring) as usize, ring + 1);
    }
    assert!(kept + 4 < POOL_UNITS, "idle senders must leave the busy ones room");
};

// These borrow from a `Mailbox`, and each struct that holds one holds its mailbox too.
pub type Producer = ring::Producer<'static>;
pub type Consumer = ring::Consumer<'static>;
pub type Pair = pair::Pair<'static>;
pub type Inbox = inbox::Reader<'static, SLOTS>;

#[repr(C, align(128))]
struct Apart<T>(T);

#[repr(C)]
struct Layout {
    /// Tells this segment from a stranger's that has the same id in another IPC namespace.
    cookie: Padded,
    next_unit: AtomicU64,
    unit_holders: [AtomicU64; POOL_UNITS / UNITS_PER_WORD as usize],
    /// Only the owner uses these.
    unit_readers: Apart<[AtomicU64; POOL_UNITS]>,
    credits: [Padded; RINGS],
    /// For each ring, `FREE`, or `TAKEN` and the lifeline of the sender that has it.
    holders: [AtomicU64; RINGS],
    inbox: Slots<SLOTS>,
    first_rings: [[ring::Slot; SLOTS]; FIRST_RINGS],
    other_rings: [[ring::Slot; FEWER_SLOTS]; RINGS - FIRST_RINGS],
    inbox_data: Bytes<INBOX_DATA>,
    pool: Bytes<{ POOL_UNITS * FRAME_LIMIT }>,
}

impl Layout {
    fn inbox(&'static self) -> slots::Inbox<'static, SLOTS> {
        slots::Inbox { head: &self.inbox, data: self.inbox_data.area() }
    }

    fn pool(&'static self) -> Pool<'static> {
        Pool { holders: &self.unit_holders, next: &self.next_unit, data: self.pool.area(), unit: FRAME_LIMIT as u32 }
    }

    fn ring(&'static self, ring: u8) -> Ring<'static> {
        let ring = usize::from(ring);
        let slots: &[_] = match self.first_rings.get(ring) {
            Some(slots) => slots,
            None => &self.other_rings[ring - FIRST_RINGS],
        };
        Ring::new(&self.credits[ring].0, slots, self.pool())
    }
}

pub const SEGMENT_LEN: usize = size_of::<Layout>();
const _: () = assert!(SEGMENT_LEN <= (2 << 20) - (16 << 10), "with its lifeline, a rank has 2 MiB at most");

const FREE: u64 = 0;
const TAKEN: u64 = 1 << 32;

#[derive(Clone, Copy)]
pub enum Marker {
    Join(u8),
    Leave(u8),
}

impl Marker {
    fn encode(self) -> [u8; 2] {
        match self {
            Self::Join(ring) => [0, ring],
            Self::Leave(ring) => [1, ring],
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        match *bytes {
            [0, ring] if usize::from(ring) < RINGS => Some(Self::Join(ring)),
            [1, ring] if usize::from(ring) < RINGS => Some(Self::Leave(ring)),
            _ => None,
        }
    }
}

/// `SEGMENT_LEN` bytes that other processes can map.
pub enum Memory {
    SystemV(Segment),
    Memfd(memmap2::MmapRaw),
}

struct Mailbox {
    /// The lifetime is false, but the borrowers are kept beside the mailbox and die with it.
    layout: &'static Layout,
    _memory: Memory,
}

impl Mailbox {
    fn new(memory: Memory) -> Self {
        let (start, len) = match &memory {
            Memory::SystemV(segment) => (segment.start.as_ptr(), segment.len),
            Memory::Memfd(mapping) => (mapping.as_mut_ptr(), mapping.len()),
        };
        assert_eq!(len, SEGMENT_LEN);
        // SAFETY: the memory is as long as the layout and aligned to a page, any bytes are a valid layout, and all of
        // it is atomics or cells.
        Self { layout: unsafe { &*start.cast() }, _memory: memory }
    }
}

/// The owner's side.
pub struct Own {
    pub inbox: Inbox,
    mailbox: Mailbox,
}

impl Own {
    /// `memory` is new.
    pub fn new(memory: Memory, cookie: u64) -> Self {
        let mailbox = Mailbox::new(memory);
        mailbox.layout.cookie.0.store(cookie, Relaxed);
        // SAFETY: the ring is new, and only this call makes a reader of the inbox.
        Self { inbox: unsafe { Inbox::new(mailbox.layout.inbox()) }, mailbox }
    }

    /// For a ring that a `Join` names, and that has no consumer yet.
    pub fn consumer(&mut self, ring: u8) -> Consumer {
        // SAFETY: `Receiver` keeps one consumer for each ring, and `reclaim` returned the last one's credit.
        unsafe { Consumer::new(self.mailbox.layout.ring(ring)) }
    }

    pub fn home(&self) -> Home<'static> {
        Home { pool: self.mailbox.layout.pool(), readers: &self.mailbox.layout.unit_readers.0 }
    }

    pub fn holder(&self, ring: u8) -> Option<Lifeline> {
        let holder = self.mailbox.layout.holders[usize::from(ring)].load(Relaxed);
        (holder != FREE).then(|| Lifeline::from_bits(holder as u32))
    }

    /// Frees a drained ring for another sender. It has no consumer if its holder ended before its `Join`.
    pub fn reclaim(&mut self, ring: u8, consumer: Option<&mut Consumer>) {
        if let Some(consumer) = consumer {
            if consumer.growing().is_some() {
                consumer.pass_growing();
            }
            consumer.close_run();
            consumer.return_credit();
        }
        self.mailbox.layout.pool().free_all(ring + 1, |_| true);
        self.mailbox.layout.holders[usize::from(ring)].store(FREE, Release); // Pairs with `Remote::take_ring`.
    }
}

/// A sender, as it signs what it writes in a mailbox.
#[derive(Clone, Copy)]
pub struct Identity {
    pub name: u64,
    /// One that the mailbox's owner can see.
    pub lifeline: Lifeline,
}

/// A sender's side.
pub struct Remote {
    pub pair: Pair,
    mailbox: Mailbox,
    identity: Identity,
}

impl Remote {
    /// `None` if `memory` is somebody else's.
    pub fn new(memory: Memory, cookie: u64, identity: Identity) -> Option<Arc<Self>> {
        let mailbox = Mailbox::new(memory);
        let pair = Pair::new(cookie, mailbox.layout.pool());
        (mailbox.layout.cookie.0.load(Relaxed) == cookie).then(|| Arc::new(Self { pair, mailbox, identity }))
    }

    /// # Safety
    /// Whoever keeps the reference keeps a count of `self` beside it.
    pub unsafe fn lend_pair(self: &Arc<Self>) -> &'static Pair {
        // SAFETY: the caller's promise.
        unsafe { &*std::ptr::from_ref(&self.pair) }
    }

    #[inline]
    pub fn push(&self, kind: Kind, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), Full> {
        let Identity { name, lifeline } = self.identity;
        inbox::push(self.mailbox.layout.inbox(), (name, lifeline.bits()), kind, len, fill)
    }

    pub fn mark(&self, marker: Marker) -> Result<(), Full> {
        let bytes = marker.encode();
        self.push(Kind::Marker, bytes.len(), |frame| {
            frame.copy_from_slice(&bytes);
            bytes.len()
        })
    }

    pub fn has_free_ring(&self) -> bool {
        self.mailbox.layout.holders.iter().any(|holder| holder.load(Relaxed) == FREE)
    }

    /// One exchange takes the ring and names us, so the owner can take it back whenever we die.
    pub fn take_ring(&self) -> Option<u8> {
        let us = TAKEN | u64::from(self.identity.lifeline.bits());
        let take =
            |holder: &AtomicU64| holder.fetch_update(Acquire, Relaxed, |holder| (holder == FREE).then_some(us)).is_ok();
        self.mailbox.layout.holders.iter().position(take).map(|ring| ring as u8)
    }

    /// Takes a free ring, if there is one and the inbox has room to say so.
    pub fn join(self: &Arc<Self>) -> Option<(u8, Producer)> {
        let layout = self.mailbox.layout;
        let ring = self.take_ring()?;
        if self.mark(Marker::Join(ring)).is_err() {
            layout.holders[usize::from(ring)].store(FREE, Release);
            return None;
        }
        // SAFETY: we are the ring's one holder, and it was freed only after all credit was returned. Its
        // link keeps the producer beside us.
        Some((ring, unsafe { Producer::new(layout.ring(ring), self.lend_pair(), ring + 1, longest_run(ring.into())) }))
    }
}
