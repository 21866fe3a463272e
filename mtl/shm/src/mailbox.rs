//! The segment that a rank receives through: an inbox that any sender may use, and a few rings lent to busy ones.
//!
//! A sender moves to a ring behind a `Join` marker in the inbox, and back behind a `Leave`, so its frames keep their order.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::cell::Bytes;
use crate::ring::{self, Full, Kind, Padded, Slots};
use crate::sysv::Segment;

/// Enough for a window of short messages while the receiver is posting its own.
const SLOTS: usize = 512;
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

#[repr(C)]
struct Layout {
    /// Tells this segment from a stranger's that has the same id in another IPC namespace.
    cookie: Padded,
    /// A bit for each ring that a sender has taken.
    lent: Padded,
    inbox: Slots<SLOTS>,
    rings: [Slots<SLOTS>; RINGS],
    inbox_data: Bytes<DATA>,
    first_data: Bytes<FIRST_DATA>,
    other_data: [Bytes<DATA>; RINGS - 1],
}

impl Layout {
    #[inline]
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

const ALL_LENT: u64 = (1 << RINGS) - 1;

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

/// A sender's name, and the id of its lifeline.
pub type Identity = (u64, u32);

struct Mailbox(Segment);

impl Mailbox {
    #[inline]
    fn layout(&self) -> &'static Layout {
        // SAFETY: the segment is as long as the layout and aligned to a page, any bytes are a valid layout, and all of
        // it is atomics or cells. The lifetime is false, but the borrowers are kept beside the mailbox and die with it.
        unsafe { self.0.start().cast().as_ref() }
    }
}

/// The owner's side.
pub struct Own(Mailbox);

impl Own {
    /// Also gives the inbox's one consumer.
    pub fn create(cookie: u64) -> io::Result<(Self, Consumer)> {
        let mailbox = Mailbox(Segment::create(SEGMENT_LEN)?);
        let layout = mailbox.layout();
        layout.cookie.0.store(cookie, Relaxed);
        // SAFETY: the ring is new, and only this call makes a consumer of the inbox.
        Ok((Self(mailbox), unsafe { Consumer::new(layout.inbox()) }))
    }

    pub fn id(&self) -> i32 {
        self.0.0.id()
    }

    /// For a ring that a `Join` names, and that has no consumer yet.
    pub fn consumer(&mut self, ring: u8) -> Consumer {
        // SAFETY: `Receiver` keeps one consumer for each ring, and `reclaim` returned the last one's credit.
        unsafe { Consumer::new(self.0.layout().ring(ring)) }
    }

    /// Frees a drained ring for another sender.
    pub fn reclaim(&mut self, ring: u8, mut consumer: Consumer) {
        consumer.return_credit();
        self.0.layout().lent.0.fetch_and(!(1 << ring), Release); // Pairs with `Remote::join`.
    }
}

/// A sender's side.
pub struct Remote {
    mailbox: Mailbox,
    identity: Identity,
}

impl Remote {
    pub fn attach(id: i32, cookie: u64, identity: Identity) -> io::Result<Self> {
        let mailbox = Mailbox(Segment::attach(id, SEGMENT_LEN)?);
        if mailbox.layout().cookie.0.load(Relaxed) != cookie {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Self { mailbox, identity })
    }

    #[inline]
    pub fn push(&self, kind: Kind, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), Full> {
        // SAFETY: no `Producer` is ever made of an inbox.
        unsafe { self.mailbox.layout().inbox().push_shared(self.identity, kind, len, fill) }
    }

    pub fn mark(&self, marker: Marker) -> Result<(), Full> {
        let bytes = marker.encode();
        self.push(Kind::Marker, bytes.len(), |frame| {
            frame.copy_from_slice(&bytes);
            bytes.len()
        })
    }

    pub fn has_free_ring(&self) -> bool {
        self.mailbox.layout().lent.0.load(Relaxed) != ALL_LENT
    }

    /// Takes a free ring, if there is one and the inbox has room to say so.
    pub fn join(&self) -> Option<(u8, Producer)> {
        let layout = self.mailbox.layout();
        let take_lowest = |lent: u64| (lent < ALL_LENT).then(|| lent | (lent + 1));
        let ring = layout.lent.0.fetch_update(Acquire, Relaxed, take_lowest).ok()?.trailing_ones() as u8;
        if self.mark(Marker::Join(ring)).is_err() {
            layout.lent.0.fetch_and(!(1 << ring), Release);
            return None;
        }
        // SAFETY: its bit makes the ring ours alone, and was cleared only after all credit was returned.
        Some((ring, unsafe { Producer::new(layout.ring(ring)) }))
    }
}
