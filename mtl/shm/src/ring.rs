//! A lock-free queue of frames with one producer and one consumer. Zeroed memory is an empty ring.
//!
//! Each frame has a slot of two cache lines, whose stamp publishes it. The shortest frames use only the first line, and
//! a long frame's bytes lie in the pool. Positions count for ever and wrap at 2^32.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::cell::{Area, AtomicU64, Bytes, prefetch_to_read};
use crate::pair::Pair;
use crate::pool::{Pool, Run};
use crate::slots::{Full, PREFETCHED_BYTES, shuffle};

const LINE: usize = 64;
/// The longest frame that fits in its slot, and in the slot's first line.
pub const INLINE: usize = 112;
const FIRST_LINE: usize = 52;
/// Slots that a producer wins back from the consumer's cache at a time: about as many misses as a core can have under way.
const RECLAIMED: u32 = 32;
/// Slots that a consumer with a backlog fetches ahead. Further, it would take those that the producer is about to write.
const READ_AHEAD: u32 = 4;
/// After a frame shorter than this, a waiting consumer fetches the lines of another like it along with the slot.
const EXPECTED_BYTES: usize = 512;
/// A core that copies a frame prefetches about this far past its end, and so would take the lines of the next from
/// the core that is about to write them.
const SPACING: u32 = 1024;
/// A shorter frame's copy starts no such prefetch, and a longer one hides it.
const SPACED: Range<usize> = 1024..9 << 10;
/// A frame this long takes as long to copy as the next one's slot takes to come.
const SLOT_TIME_BYTES: usize = 2048;
/// Set in a published length: the slot holds the frame's place in the pool.
const OUTSIDE: u32 = 1 << 31;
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

/// The only sender into a ring. It needs an atomic read-modify-write only to take a run of the pool.
pub struct Producer<'a> {
    ring: Ring<'a>,
    head: u32,
    /// The first position that has no credit.
    limit: u32,
    /// Who we are to the pool, and the most units that we take at a time.
    tenancy: (u8, u32),
    pair: &'a Pair<'a>,
    run: Run,
    /// That of the run's pool.
    data: Area<'a>,
    /// We have read the run, just before taking it.
    is_warm: bool,
    /// What is left of the run.
    room: Range<u32>,
    spacing: u32,
    /// All that has gone through the pool.
    pub pooled_bytes: u32,
}

impl<'a> Producer<'a> {
    /// # Safety
    /// Nobody else sends into the ring while this lives, and its consumer has returned all credit.
    pub unsafe fn new(ring: Ring<'a>, pair: &'a Pair<'a>, holder: u8, longest_run: u32) -> Self {
        let (head, tenancy) = (ring.credit(), (holder, longest_run));
        let (run, data) = (Run::default(), ring.pool.data);
        Self {
            ring,
            head,
            limit: head,
            tenancy,
            pair,
            run,
            data,
            is_warm: false,
            room: 0..0,
            spacing: 0,
            pooled_bytes: 0,
        }
    }

    pub fn position(&self) -> u32 {
        self.head
    }

    /// Whether the next long frames are likely to go to lines that we have just read.
    pub fn writes_warm(&self) -> bool {
        (self.is_warm && !self.room.is_empty()) || self.pair.has_warm_run()
    }

    /// Leaves room between frames of middling length, or not.
    pub fn space_frames(&mut self, spaced: bool) {
        self.spacing = if spaced { SPACING } else { 0 };
    }

    /// Loads the credit, and says whether the consumer has returned more.
    pub fn refresh_credit(&mut self) -> bool {
        let limit = self.ring.credit().wrapping_add(self.ring.mask + 1);
        std::mem::replace(&mut self.limit, limit) != limit
    }

    #[inline(always)]
    pub fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), Full> {
        if self.head == self.limit && !self.refresh_credit() {
            return Err(Full);
        }
        let (slot, next) = (self.ring.slot(self.head), self.head.wrapping_add(1));
        // SAFETY: we are the only producer, the credit shows that the consumer has left the slot, and `place` gives
        // bytes of a run that we hold.
        let published = unsafe {
            if len <= INLINE {
                slot.body.area().write(0..len, fill) as u32
            } else {
                let start = self.place(len)?;
                let written = self.data.write(start..start + len, fill);
                let place = u64::from(self.run.0 | if self.room.is_empty() { CLOSES } else { 0 }) << 32 | start as u64;
                slot.body.area().write(0..8, |body| body.copy_from_slice(&place.to_ne_bytes()));
                written as u32 | OUTSIDE
            }
        };
        self.head = next;
        slot.stamp.store(u64::from(published) << 32 | u64::from(next), Release); // Pairs with `Consumer::pop`.
        if next.is_multiple_of(RECLAIMED) {
            self.reclaim_slots(len > FIRST_LINE && len <= INLINE);
        }
        Ok(())
    }

    /// A frame ends on a line, so that the usual payload, a multiple of 64 behind a header, is whole lines.
    #[inline(always)]
    fn place(&mut self, len: usize) -> Result<usize, Full> {
        if len > self.room.len() {
            self.take_run(len)?;
        }
        let end = self.room.start + len.next_multiple_of(LINE) as u32;
        self.room.start = end + if SPACED.contains(&len) { self.spacing } else { 0 };
        // The next frame is likely to be as long, and the sooner that a run is closed, the sooner it can carry answers.
        if self.room.len() < len {
            self.room = 0..0;
        }
        self.pooled_bytes = self.pooled_bytes.wrapping_add(len as u32);
        Ok(end as usize - len)
    }

    #[inline(never)]
    fn take_run(&mut self, len: usize) -> Result<(), Full> {
        assert!(len <= self.ring.pool.unit as usize, "a frame of {len} bytes is past the lane's limit");
        let (holder, most) = self.tenancy;
        let warm = self.pair.take_warm_run(holder, most);
        let (run, pool) = warm.or_else(|| Some((self.ring.pool.take(holder, most)?, self.ring.pool))).ok_or(Full)?;
        (self.run, self.data, self.room, self.is_warm) = (run, pool.data, pool.bytes(run), warm.is_some());
        Ok(())
    }

    /// A store that must win its line back holds up all stores behind it, so one miss for each frame would set the
    /// rate. Stores in a row miss together. A prefetch will not do: it leaves alone a line that we still share.
    #[inline(always)]
    fn reclaim_slots(&self, both_lines: bool) {
        // The consumer is watching the next slot, and would only take it again.
        let (ring, first) = (self.ring, self.head.wrapping_add(1));
        for slot in (0..RECLAIMED).map(|ahead| ring.slot(first.wrapping_add(ahead))) {
            slot.first_touch.store(0, Relaxed);
            if both_lines {
                slot.second_touch.store(0, Relaxed);
            }
        }
    }
}

pub struct Consumer<'a> {
    ring: Ring<'a>,
    /// The stamp that publishes the next frame: its position plus one.
    awaited: u32,
    slot: &'a Slot,
    /// Each return of credit takes a line from the producer, so it waits until this stamp is awaited.
    credit_due: u32,
    /// That of the last long frame, which the producer may still be filling.
    run: Run,
    /// Present if we send to the producer too. Otherwise it has nothing to answer in.
    pub pair: Option<&'a Pair<'a>>,
    /// The addresses, beyond the slot's first line, that the next frame is likely to have.
    expected: Range<usize>,
}

impl<'a> Consumer<'a> {
    /// # Safety
    /// Nobody else consumes from the ring while this lives, and the last who did returned all credit.
    pub unsafe fn new(ring: Ring<'a>) -> Self {
        let (tail, run) = (ring.credit(), Run::default());
        let awaited = tail.wrapping_add(1);
        Self {
            ring,
            awaited,
            slot: ring.slot(tail),
            credit_due: awaited.wrapping_add(1),
            run,
            pair: None,
            expected: 0..0,
        }
    }

    pub fn position(&self) -> u32 {
        self.awaited.wrapping_sub(1)
    }

    #[inline(always)]
    pub fn prefetch_expected(&self) {
        let mut line = self.expected.start;
        while line < self.expected.end {
            prefetch_to_read(std::ptr::without_provenance::<u8>(line));
            line += LINE;
        }
    }

    pub fn expect_nothing(&mut self) {
        self.expected.end = 0;
    }

    pub fn has_frame(&self) -> bool {
        self.slot.stamp.load(Relaxed) as u32 == self.awaited
    }

    #[inline(always)]
    pub fn prefetch_next(&self) {
        prefetch_to_read(self.slot);
    }

    /// Fetches slots ahead of need, once `taken` frames in a row show that there is a backlog.
    #[inline(always)]
    pub fn prefetch(&self, taken: usize) {
        let fetch = |ahead| {
            let slot = self.ring.slot(self.position().wrapping_add(ahead));
            prefetch_to_read(slot);
            if self.expected.end == self.expected.start + 1 {
                prefetch_to_read(&slot.second_touch);
            }
        };
        match taken {
            0 | 1 => {}
            2 => (1..=READ_AHEAD).for_each(fetch),
            _ => fetch(READ_AHEAD),
        }
    }

    /// Like `pop`, but only for a frame that lies in its slot's first line.
    #[inline(always)]
    pub fn pop_tiny<R>(&mut self, reader: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let slot = self.slot;
        let stamp = slot.stamp.load(Acquire); // Pairs with `Producer::push`.
        let len = (stamp >> 32) as usize;
        if stamp as u32 != self.awaited || len > FIRST_LINE {
            return None;
        }
        self.expect_nothing();
        // SAFETY: the stamp shows that the producer has left the slot, until we return its credit.
        let result = unsafe { slot.body.area().read(0..len, reader) };
        self.advance();
        Some(result)
    }

    /// Lends the next frame to `reader`. It is empty if its slot points outside the pool.
    #[inline(always)]
    pub fn pop<R>(&mut self, reader: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let slot = self.slot;
        let stamp = slot.stamp.load(Acquire); // Pairs with `Producer::push`.
        if stamp as u32 != self.awaited {
            return None;
        }
        let (len, next, mut closes) = ((stamp >> 32) as usize, self.ring.slot(self.awaited), false);
        let (area, range) = if len <= INLINE {
            prefetch_to_read(&slot.second_touch);
            let line = (&raw const next.second_touch).addr();
            self.expected = line..line + usize::from(len > FIRST_LINE);
            (slot.body.area(), 0..len)
        } else {
            // SAFETY: the stamp shows that the producer has left the slot, until we return its credit.
            let place = unsafe { slot.body.area().read(0..8, |body| u64::from_ne_bytes(body.try_into().expect("8"))) };
            let (start, len) = (place as u32 as usize, len & !(OUTSIDE as usize));
            let run = Run((place >> 32) as u32 & !CLOSES);
            closes = (place >> 32) as u32 & CLOSES != 0;
            let data = self.pool_of(run).data;
            (0..len.min(PREFETCHED_BYTES)).step_by(LINE).for_each(|line| prefetch_to_read(data.address(start + line)));
            if len >= SLOT_TIME_BYTES {
                prefetch_to_read(next);
            }
            let end = data.address(start + len).addr();
            self.expected = end..end + if len < EXPECTED_BYTES { len } else { 0 };
            if run != self.run {
                self.close_run();
                self.run = run;
            }
            (data, if start + len <= data.len() as usize { start..start + len } else { 0..0 })
        };
        // SAFETY: as above, and the run is freed only after its last frame. The range has been checked.
        let result = unsafe { area.read(range, reader) };
        self.advance();
        if closes {
            self.close_run();
        }
        Some(result)
    }

    fn pool_of(&self, run: Run) -> &Pool<'a> {
        self.pair.filter(|_| run.is_senders()).map_or(&self.ring.pool, |pair| &pair.theirs)
    }

    /// Frees the last long frame's run, in which no more will come.
    #[inline(never)]
    pub fn close_run(&mut self) {
        let run = std::mem::take(&mut self.run);
        if run != Run::default() {
            self.pool_of(run).free(run);
            self.pair.inspect(|pair| pair.remember(run));
            // The producer times this line's journey, to learn how far away we are.
            self.return_credit();
        }
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.slot = self.ring.slot(self.awaited);
        self.awaited = self.awaited.wrapping_add(1);
        if self.awaited == self.credit_due {
            self.return_credit();
        }
    }

    pub fn return_credit(&mut self) {
        self.credit_due = self.awaited.wrapping_add(self.ring.mask / 4 + 1);
        self.ring.credit.store(self.position().into(), Release); // Pairs with `Ring::credit`.
    }
}
