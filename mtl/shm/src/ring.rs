//! A lock-free queue of frames with one consumer and one producer. `inbox` puts many producers on the same memory.
//!
//! Each frame has a slot of one cache line, whose stamp publishes it, so a short frame costs one line's journey.
//! A longer frame's bytes lie in the data area. Positions count for ever and wrap at 2^32.
//! Zeroed memory is an empty ring.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::cell::{Area, AtomicU64, Bytes, prefetch_to_read};

const LINE: u32 = 64;
/// The longest frame that fits in its slot.
pub const INLINE: usize = rustmx_transport::TINY_FRAME;
/// Slots that a producer wins back from the consumer's cache at a time: about as many misses as a core can have under way.
const RECLAIMED: u32 = 32;
/// Slots that a consumer with a backlog fetches ahead. Further, it would take those that the producer is about to write.
const READ_AHEAD: u32 = 4;
/// Of a long frame, asked for at once, so that its lines travel together while its header is being matched.
const PREFETCHED_BYTES: usize = 1024;
/// After a frame shorter than this, a waiting consumer fetches the lines of another like it along with the slot.
const EXPECTED_BYTES: usize = 512;
/// A core that copies a frame prefetches about this far past its end, and so would take the lines of the next from
/// the core that is about to write them.
const SPACING: u32 = 1024;
/// A shorter frame's copy starts no such prefetch, and a longer one hides it.
const SPACED: std::ops::Range<usize> = 1024..9 << 10;
/// A frame this long takes as long to copy as the next one's slot takes to come.
const SLOT_TIME_BYTES: usize = 4096;
/// Data read between returns of credit, at most.
const CREDIT_BYTES: u32 = 64 << 10;
/// Set in a published length: the frame is the transport's own.
const MARKER: u32 = 1 << 31;
/// Set in a published length: the slot holds the frame's extent in the data area.
const OUTSIDE: u32 = 1 << 30;

/// Alone in a pair of lines, since processors fetch them in pairs.
#[repr(C, align(128))]
pub struct Padded(pub AtomicU64);

#[repr(C, align(64))]
pub struct Slot {
    /// Its position plus one in the low half, and the frame's length and flags in the high; or, in an inbox, a claim.
    pub stamp: AtomicU64,
    /// Read only in an inbox.
    pub sender: AtomicU64,
    pub body: Bytes<INLINE>,
}

/// All of a ring but its data. `SLOTS` is a power of two.
#[repr(C)]
pub struct Slots<const SLOTS: usize> {
    /// What the consumer has left behind, published in batches.
    pub credit: Padded,
    /// What producers have reserved, in an inbox.
    pub reserved: Padded,
    pub slots: [Slot; SLOTS],
}

#[derive(Clone, Copy)]
pub struct Ring<'a, const SLOTS: usize> {
    pub head: &'a Slots<SLOTS>,
    /// Its length is a power of two, and at least four times the longest frame's.
    pub data: Area<'a>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub slot: u32,
    pub data: u32,
}

impl Position {
    pub fn from_bits(bits: u64) -> Self {
        Self { slot: bits as u32, data: (bits >> 32) as u32 }
    }

    pub fn bits(self) -> u64 {
        u64::from(self.data) << 32 | u64::from(self.slot)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Frame,
    Marker,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Full;

/// Room for one frame.
#[derive(Clone, Copy)]
pub struct Place {
    slot: u32,
    inline: bool,
    data_start: u32,
    pub end: Position,
}

impl<'a, const SLOTS: usize> Ring<'a, SLOTS> {
    #[inline(always)]
    pub fn slot(&self, position: u32) -> &'a Slot {
        // Shuffled, or the processor would prefetch for the consumer the very slots that the producer is about to write.
        // With an even and an odd factor, this visits every slot once in each lap.
        &self.head.slots[position.wrapping_mul(position.wrapping_mul(74).wrapping_add(201)) as usize % SLOTS]
    }

    fn offset(&self, position: u32) -> usize {
        (position & (self.data.len() - 1)) as usize
    }

    #[inline(always)]
    pub fn place(&self, head: Position, len: usize, spacing: u32) -> Place {
        let slot = head.slot.wrapping_add(1);
        if len <= INLINE {
            return Place { slot: head.slot, inline: true, data_start: head.data, end: Position { slot, ..head } };
        }
        assert!(len <= self.data.len() as usize / 4, "a frame of {len} bytes is past the lane's limit");
        let room = (len as u32).next_multiple_of(LINE) + if SPACED.contains(&len) { spacing } else { 0 };
        let to_wrap = self.data.len() - self.offset(head.data) as u32;
        let data = head.data.wrapping_add(room + if room > to_wrap { to_wrap } else { 0 });
        // A frame ends on a line, so that the usual payload, a multiple of 64 behind a header, is whole lines.
        Place {
            slot: head.slot,
            inline: false,
            data_start: data.wrapping_sub(len as u32),
            end: Position { slot, data },
        }
    }

    pub fn fits(&self, place: Place, credit: Position) -> bool {
        place.slot.wrapping_sub(credit.slot) < SLOTS as u32
            && (place.inline || place.end.data.wrapping_sub(credit.data) <= self.data.len())
    }

    pub fn credit(&self) -> Position {
        Position::from_bits(self.head.credit.0.load(Acquire)) // Pairs with `set_credit`.
    }

    /// # Safety
    /// `place` was made for `len`, is the caller's alone, and fits the credit.
    #[inline(always)]
    pub unsafe fn publish(&self, place: Place, kind: Kind, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) {
        let slot = self.slot(place.slot);
        let mut flags = if kind == Kind::Marker { MARKER } else { 0 };
        // SAFETY: the credit shows that the consumer has left the slot and the data, and `place` keeps both in bounds.
        let written = unsafe {
            if len <= INLINE {
                slot.body.area().write(0..len, fill)
            } else {
                let start = self.offset(place.data_start);
                let written = self.data.write(start..start + len, fill);
                let extent = u64::from(place.end.data) << 32 | u64::from(place.data_start);
                slot.body.area().write(0..8, |body| body.copy_from_slice(&extent.to_ne_bytes()));
                flags |= OUTSIDE;
                written
            }
        };
        let stamp = u64::from(written as u32 | flags) << 32 | u64::from(place.end.slot);
        slot.stamp.store(stamp, Release); // Pairs with `Consumer::pop`.
    }

    /// Lends a published frame to `reader`. If it lies in the data area, `outside` first hears its length and its end.
    ///
    /// # Safety
    /// `stamp` publishes the frame and was acquired from `slot`, whose credit has not been returned since.
    #[inline(always)]
    pub unsafe fn lend<R>(
        &self,
        (slot, stamp): (&Slot, u64),
        outside: impl FnOnce(usize, u32),
        reader: impl FnOnce(Popped) -> R,
    ) -> R {
        let flagged = (stamp >> 32) as u32;
        let kind = if flagged & MARKER == 0 { Kind::Frame } else { Kind::Marker };
        let len = (flagged & !(MARKER | OUTSIDE)) as usize;
        let (area, range) = if flagged & !MARKER <= INLINE as u32 {
            (slot.body.area(), 0..len)
        } else {
            // SAFETY: the stamp shows that the producer has left the slot, until we return its credit.
            let extent = unsafe { slot.body.area().read(0..8, |body| u64::from_ne_bytes(body.try_into().expect("8"))) };
            let start = self.offset(extent as u32);
            for line in (0..len.min(PREFETCHED_BYTES)).step_by(64) {
                prefetch_to_read(self.data.address(start + line));
            }
            if len >= SLOT_TIME_BYTES {
                prefetch_to_read(self.slot(stamp as u32));
            }
            outside(len, (extent >> 32) as u32);
            (self.data, start..if len <= self.data.len() as usize - start { start + len } else { start })
        };
        // SAFETY: as above, for the data too; and the range was checked against its area.
        unsafe { area.read(range, |bytes| reader(Popped { kind, bytes, slot })) }
    }

    /// Data read between returns of credit. Whatever is not returned leaves room for any frame.
    pub fn credit_bytes(&self) -> u32 {
        CREDIT_BYTES.min(self.data.len() / 8)
    }

    pub fn set_credit(&self, credit: Position) {
        self.head.credit.0.store(credit.bits(), Release); // Pairs with `credit`.
    }
}

/// The only sender into a ring. It needs no atomic read-modify-write.
pub struct Producer<'a, const SLOTS: usize> {
    ring: Ring<'a, SLOTS>,
    head: Position,
    credit: Position,
    spacing: u32,
}

impl<'a, const SLOTS: usize> Producer<'a, SLOTS> {
    /// # Safety
    /// Nobody else sends into the ring while this lives, and its consumer has returned all credit.
    pub unsafe fn new(ring: Ring<'a, SLOTS>) -> Self {
        let credit = ring.credit();
        Self { ring, head: credit, credit, spacing: 0 }
    }

    pub fn position(&self) -> Position {
        self.head
    }

    /// Leaves room between frames of middling length, or not.
    pub fn space_frames(&mut self, spaced: bool) {
        self.spacing = if spaced { SPACING } else { 0 };
    }

    /// Loads the credit, and says whether the consumer has returned more.
    pub fn refresh_credit(&mut self) -> bool {
        let credit = self.ring.credit();
        std::mem::replace(&mut self.credit, credit) != credit
    }

    #[inline(always)]
    pub fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), Full> {
        let place = self.ring.place(self.head, len, self.spacing);
        if !self.ring.fits(place, self.credit) {
            self.refresh_credit();
            if !self.ring.fits(place, self.credit) {
                return Err(Full);
            }
        }
        self.head = place.end;
        // SAFETY: we are the only producer, and the place fits the credit.
        unsafe { self.ring.publish(place, Kind::Frame, len, fill) };
        if place.slot.is_multiple_of(RECLAIMED) {
            self.reclaim_slots();
        }
        Ok(())
    }

    /// A store that must win its line back holds up all stores behind it, so one miss for each frame would set the
    /// rate. Stores in a row miss together. A prefetch will not do: it leaves alone a line that we still share.
    #[inline(always)]
    fn reclaim_slots(&self) {
        // The consumer is watching the next slot, and would only take it again.
        let (ring, first) = (self.ring, self.head.slot.wrapping_add(1));
        for ahead in 0..RECLAIMED.min(SLOTS as u32) {
            ring.slot(first.wrapping_add(ahead)).sender.store(0, Relaxed);
        }
    }
}

/// A frame, lent until the consumer moves on.
pub struct Popped<'a> {
    pub kind: Kind,
    /// Empty if the slot pointed outside the ring.
    pub bytes: &'a [u8],
    slot: &'a Slot,
}

impl Popped<'_> {
    pub fn sender(&self) -> u64 {
        self.slot.sender.load(Relaxed)
    }
}

pub struct Consumer<'a, const SLOTS: usize> {
    ring: Ring<'a, SLOTS>,
    tail: Position,
    /// The tail's.
    slot: &'a Slot,
    /// Each return of credit takes a line from the producer, so it waits until the tail reaches this slot.
    credit_due: u32,
    returned_data: u32,
    /// Data bytes that the next frame is likely to have.
    expected: u32,
}

impl<'a, const SLOTS: usize> Consumer<'a, SLOTS> {
    pub const BATCH: u32 = (SLOTS as u32).div_ceil(4);

    /// # Safety
    /// Nobody else consumes from the ring while this lives, and the last who did returned all credit.
    pub unsafe fn new(ring: Ring<'a, SLOTS>) -> Self {
        let tail = ring.credit();
        Self {
            ring,
            tail,
            slot: ring.slot(tail.slot),
            credit_due: tail.slot.wrapping_add(Self::BATCH),
            returned_data: tail.data,
            expected: 0,
        }
    }

    pub fn position(&self) -> Position {
        self.tail
    }

    #[inline(always)]
    pub fn prefetch_expected(&self) {
        let mut line = 0;
        while line < self.expected {
            prefetch_to_read(self.ring.data.address(self.ring.offset(self.tail.data.wrapping_add(line))));
            line += LINE;
        }
    }

    pub fn has_frame(&self) -> bool {
        self.slot.stamp.load(Relaxed) as u32 == self.tail.slot.wrapping_add(1)
    }

    #[inline(always)]
    pub fn prefetch_next(&self) {
        prefetch_to_read(self.slot);
    }

    /// Fetches slots ahead of need, once `taken` frames in a row show that there is a backlog.
    #[inline(always)]
    pub fn prefetch(&self, taken: usize) {
        let fetch = |ahead| prefetch_to_read(self.ring.slot(self.tail.slot.wrapping_add(ahead)));
        match taken {
            0 | 1 => {}
            2 => (1..=READ_AHEAD).for_each(fetch),
            _ => fetch(READ_AHEAD),
        }
    }

    /// Like `pop`, but only for a frame that lies in its slot.
    #[inline(always)]
    pub fn pop_inline<R>(&mut self, reader: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let slot = self.slot;
        let stamp = slot.stamp.load(Acquire); // Pairs with `Ring::publish`.
        let len = (stamp >> 32) as usize;
        if stamp as u32 != self.tail.slot.wrapping_add(1) || len > INLINE {
            return None;
        }
        self.expected = 0;
        // SAFETY: the stamp shows that the producer has left the slot, until we return its credit.
        let result = unsafe { slot.body.area().read(0..len, reader) };
        self.advance();
        Some(result)
    }

    #[inline(always)]
    pub fn pop<R>(&mut self, reader: impl FnOnce(Popped) -> R) -> Option<R> {
        let slot = self.slot;
        let stamp = slot.stamp.load(Acquire); // Pairs with `Ring::publish`.
        if stamp as u32 != self.tail.slot.wrapping_add(1) {
            return None;
        }
        self.expected = 0;
        let outside = |len, end: u32| {
            self.tail.data = end;
            self.expected = if len < EXPECTED_BYTES { len as u32 } else { 0 };
            if end.wrapping_sub(self.returned_data) >= self.ring.credit_bytes() {
                self.credit_due = stamp as u32;
            }
        };
        // SAFETY: the stamp publishes the tail, which lies past all credit.
        let result = unsafe { self.ring.lend((slot, stamp), outside, reader) };
        self.advance();
        Some(result)
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.tail.slot = self.tail.slot.wrapping_add(1);
        self.slot = self.ring.slot(self.tail.slot);
        if self.tail.slot == self.credit_due {
            self.return_credit();
        }
    }

    pub fn return_credit(&mut self) {
        (self.credit_due, self.returned_data) = (self.tail.slot.wrapping_add(Self::BATCH), self.tail.data);
        self.ring.set_credit(self.tail);
    }
}
