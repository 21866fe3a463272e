//! A lock-free queue of frames with one producer and one consumer. Zeroed memory is an empty ring.
//!
//! Each frame has a slot of two cache lines, whose stamp publishes it. The shortest frames use only the first line, and
//! a long frame's body lies in the pool. Its header stays in the slot, so that the reader can act on it while the body's
//! lines travel. Positions count for ever and wrap at 2^32.
//!
//! A **growing** frame is read while it is being written, and may fill a whole run of the pool. Its stamp is stored again
//! after each step of the copy, with the length so far. The reader starts after one short step, and then takes all that
//! there is at each look. So the two copies overlap, at far less cost than a frame for each step.
#![allow(unsafe_code)]

mod consumer;
mod producer;

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustmx_transport::PieceHeader;

pub use consumer::Consumer;
pub use producer::Producer;

use crate::cell::{AtomicU64, Bytes};
use crate::pool::Pool;
use crate::slots::shuffle;

const LINE: usize = 64;
/// The longest frame that fits in its slot, and in the slot's first line.
pub const INLINE: usize = 112;
const FIRST_LINE: usize = 52;
/// After a frame shorter than this, a waiting consumer fetches the lines of another like it along with the slot.
const EXPECTED_BYTES: usize = 512;
/// Set in a published length: the slot holds the frame's place in the pool.
const OUTSIDE: u32 = 1 << 31;
/// Set beside that: the frame is one that grows.
const GROWS: u32 = 1 << 30;
/// In such a slot, the place is this long, and the header follows it.
const PLACE: usize = size_of::<u64>();
/// The header's length lies in the published one, from this bit up.
const HEADER_SHIFT: u32 = 24;
const LONGEST_HEADER: usize = 63;
/// Set in a growing frame's published length: more is coming. Such a frame's header has a fixed length.
const UNFINISHED: u32 = 1 << HEADER_SHIFT;
const GROWING_HEADER: Range<usize> = PLACE..PLACE + size_of::<PieceHeader>();
/// A body this long counts as a turn in a conversation. For a shorter one, warm lines would not repay a run of its own.
const SHORTEST_TURN: usize = 8 << 10;
/// Set beside a frame's run: it is the last there.
const CLOSES: u32 = 1 << 31;

#[repr(C, align(128))]
pub struct Slot {
    /// Its position plus one in the low half, and the frame's length in the high.
    pub stamp: AtomicU64,
    /// Stored to only so that the producer's core owns the first line.
    pub first_touch: AtomicU32,
    pub body: Bytes<INLINE>,
    pub second_touch: AtomicU32,
}

impl Slot {
    #[inline(always)]
    fn publish(&self, next: u32, published: u32) {
        self.stamp.store(u64::from(published) << 32 | u64::from(next), Release); // Pairs with the consumer's loads.
    }
}

#[derive(Clone, Copy)]
pub struct Ring<'a> {
    /// The position that the consumer has reached, published in batches.
    credit: &'a AtomicU64,
    /// Not a slice, whose length would cost the short path a check.
    slots: *const Slot,
    mask: u32,
    pool: Pool<'a>,
    borrow: PhantomData<&'a [Slot]>,
}

// SAFETY: it is made of shared references to atomics and cells.
unsafe impl Send for Ring<'_> {}

impl<'a> Ring<'a> {
    pub fn new(credit: &'a AtomicU64, slots: &'a [Slot], pool: Pool<'a>) -> Self {
        assert!(slots.len().is_power_of_two());
        Self { credit, slots: slots.as_ptr(), mask: slots.len() as u32 - 1, pool, borrow: PhantomData }
    }

    #[inline(always)]
    fn slot(&self, position: u32) -> &'a Slot {
        // SAFETY: the mask keeps within the slice that `new` was lent.
        unsafe { &*self.slots.add((shuffle(position) & self.mask) as usize) }
    }

    fn credit(&self) -> u32 {
        self.credit.load(Acquire) as u32 // Pairs with `Consumer::return_credit`.
    }
}
