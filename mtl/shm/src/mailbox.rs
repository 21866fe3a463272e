//! The memory that a rank receives through: an inbox that any sender may use, and a few rings lent to busy ones.
//!
//! A sender moves to a ring behind a `Join` marker in the inbox, and back behind a `Leave`, so its frames keep their order.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::cell::{AtomicU64, Bytes};
use crate::inbox;
use crate::lifeline::Lifeline;
use crate::ring::{self, Full, Kind, Padded, Slots};
use crate::sysv::Segment;

/// Enough for a window of short messages while the receiver is posting its own.
pub const SLOTS: usize = 512;
/// Eight of the longest frames, so that neither side of a long copy waits for the other.
const DATA: usize = 128 << 10;
/// The first ring's. By the time its lines come round again they have left the reader's own cache, and the sender need
/// not win them back: that doubles the speed of a rank whose traffic comes from one peer.
const FIRST_DATA: usize = 1 << 20;
/// As many as fit beside the inbox in 2 MiB: one for each face of a three-dimensional halo.
pub const RINGS: usize = 6;

/// A piece of 16 KiB and its header. Longer pieces gain nothing.
pub const FRAME_LIMIT: usize = DATA / 8 + 64;

type Ring = ring::Ring<'static, SLOTS>;
// These borrow from a `Mailbox`, and each struct that holds one holds its mailbox too.
pub type Producer = ring::Producer<'static, SLOTS>;
pub type Consumer = ring::Consumer<'static, SLOTS>;
pub type Inbox = inbox::Reader<'static, SLOTS>;

#[repr(C)]
struct Layout {
    /// Tells this segment from a stranger's that has the same id in another IPC namespace.
    cookie: Padded,
    /// For each ring, `FREE`, or `TAKEN` and the lifeline of the sender that has it.
    holders: [AtomicU64; RINGS],
    inbox: Slots<SLOTS>,
    rings: [Slots<SLOTS>; RINGS],
    inbox_data: Bytes<DATA>,
    first_data: Bytes<FIRST_DATA>,
    other_data: [Bytes<DATA>; RINGS - 1],
}

impl Layout {
    fn inbox(&'static self) -> Ring {
        Ring { head: &self.inbox, data: self.inbox_data.area() }
    }

    fn ring(&'static self, ring: u8) -> Ring {
        let ring = usize::from(ring);
        let data = ring.checked_sub(1).map_or(self.first_data.area(), |other| self.other_data[other].area());
        Ring { head: &self.rings[ring], data }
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

    pub fn holder(&self, ring: u8) -> Option<Lifeline> {
        let holder = self.mailbox.layout.holders[usize::from(ring)].load(Relaxed);
        (holder != FREE).then(|| Lifeline::from_bits(holder as u32))
    }

    /// Frees a drained ring for another sender. It has no consumer if its holder ended before its `Join`.
    pub fn reclaim(&mut self, ring: u8, consumer: Option<Consumer>) {
        if let Some(mut consumer) = consumer {
            consumer.return_credit();
        }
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
    mailbox: Mailbox,
    identity: Identity,
}

impl Remote {
    /// `None` if `memory` is somebody else's.
    pub fn new(memory: Memory, cookie: u64, identity: Identity) -> Option<Self> {
        let mailbox = Mailbox::new(memory);
        (mailbox.layout.cookie.0.load(Relaxed) == cookie).then_some(Self { mailbox, identity })
    }

    #[inline]
    pub fn push(&self, kind: Kind, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), Full> {
        let Identity { name, lifeline } = self.identity;
        // SAFETY: no `Producer` is ever made of an inbox.
        unsafe { inbox::push(self.mailbox.layout.inbox(), (name, lifeline.bits()), kind, len, fill) }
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
    pub fn join(&self) -> Option<(u8, Producer)> {
        let layout = self.mailbox.layout;
        let ring = self.take_ring()?;
        if self.mark(Marker::Join(ring)).is_err() {
            layout.holders[usize::from(ring)].store(FREE, Release);
            return None;
        }
        // SAFETY: we are the ring's one holder, and it was freed only after all credit was returned.
        Some((ring, unsafe { Producer::new(layout.ring(ring)) }))
    }
}
