//! The memory of an inbox. Zeroed memory is an empty one.
//!
//! Each frame has a slot of one cache line, whose stamp publishes it. A longer frame's bytes lie in the data area.
//! Positions count for ever and wrap at 2^32.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::cell::{Area, AtomicU64, Bytes, prefetch_to_read};

const LINE: u32 = 64;
/// The longest frame that fits in its slot.
pub const INLINE: usize = 48;
/// Of a long frame, asked for at once, so that its lines travel together while its header is being matched.
pub const PREFETCHED_BYTES: usize = 1024;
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
    /// Its position plus one in the low half, and the frame's length and flags in the high; or a claim.
    pub stamp: AtomicU64,
    pub sender: AtomicU64,
    pub body: Bytes<INLINE>,
}

/// All of an inbox but its data. `SLOTS` is a power of two.
#[repr(C)]
pub struct Slots<const SLOTS: usize> {
    /// What the consumer has left behind, published in batches.
    pub credit: Padded,
    /// What producers have reserved.
    pub reserved: Padded,
    pub slots: [Slot; SLOTS],
}

#[derive(Clone, Copy)]
pub struct Inbox<'a, const SLOTS: usize> {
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

/// In order, the processor would prefetch for the reader the very slots that a sender is about to write. With an even
/// and an odd factor, this visits each of a power of two of slots once in a lap.
#[inline(always)]
pub fn shuffle(position: u32) -> u32 {
    position.wrapping_mul(position.wrapping_mul(74).wrapping_add(201))
}

/// Room for one frame.
#[derive(Clone, Copy)]
pub struct Place {
    slot: u32,
    inline: bool,
    data_start: u32,
    pub end: Position,
}

impl<'a, const SLOTS: usize> Inbox<'a, SLOTS> {
    #[inline(always)]
    pub fn slot(&self, position: u32) -> &'a Slot {
        &self.head.slots[shuffle(position) as usize % SLOTS]
    }

    fn offset(&self, position: u32) -> usize {
        (position & (self.data.len() - 1)) as usize
    }

    #[inline(always)]
    pub fn place(&self, head: Position, len: usize) -> Place {
        let slot = head.slot.wrapping_add(1);
        if len <= INLINE {
            return Place { slot: head.slot, inline: true, data_start: head.data, end: Position { slot, ..head } };
        }
        assert!(len <= self.data.len() as usize / 4, "a frame of {len} bytes is past the lane's limit");
        let room = (len as u32).next_multiple_of(LINE);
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
        slot.stamp.store(stamp, Release); // Pairs with `Reader::pop`.
    }

    /// Lends a published frame to `reader`. If it lies in the data area, `outside` first hears its end.
    ///
    /// # Safety
    /// `stamp` publishes the frame and was acquired from `slot`, whose credit has not been returned since.
    #[inline(always)]
    pub unsafe fn lend<R>(
        &self,
        (slot, stamp): (&Slot, u64),
        outside: impl FnOnce(u32),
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
            outside((extent >> 32) as u32);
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

/// A frame, lent until the consumer moves on.
pub struct Popped<'a> {
    pub kind: Kind,
    /// Empty if the slot pointed outside the inbox.
    pub bytes: &'a [u8],
    slot: &'a Slot,
}

impl Popped<'_> {
    pub fn sender(&self) -> u64 {
        self.slot.sender.load(Relaxed)
    }
}
