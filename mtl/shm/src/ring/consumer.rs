//! A ring's receiving end.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustmx_transport::{PieceHeader, header_after};

use super::{
    CLOSES, EXPECTED_BYTES, FIRST_LINE, GROWING_HEADER, GROWS, HEADER_SHIFT, INLINE, LINE, LONGEST_HEADER, PLACE, Ring,
    SHORTEST_TURN, Slot, UNFINISHED,
};
use crate::cell::{Area, prefetch_to_read};
use crate::pair::Pair;
use crate::pool::{Pool, Run};
use crate::slots::PREFETCHED_BYTES;

/// Slots that a consumer with a backlog fetches ahead. Further, it would take those that the producer is about to write.
const READ_AHEAD: u32 = 4;
/// A frame this long takes as long to copy as the next one's slot takes to come.
const SLOT_TIME_BYTES: usize = 2048;
/// Of a body, asked for at once, so that its lines travel together while its header is being matched.
const PREFETCHED_BODY: usize = 4096;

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
    /// What has been read of the next frame, if it is one that grows.
    read: usize,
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
            read: 0,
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

    /// Lends `reader` the next frame, if it lies in its slot.
    #[inline(always)]
    pub fn pop_inline<R>(&mut self, reader: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let slot = self.slot;
        let stamp = slot.stamp.load(Acquire); // Pairs with `Slot::publish`.
        let len = (stamp >> 32) as usize;
        if stamp as u32 != self.awaited || len > INLINE {
            return None;
        }
        self.expect_nothing();
        if len > FIRST_LINE {
            prefetch_to_read(&slot.second_touch);
            let line = (&raw const self.ring.slot(self.awaited).second_touch).addr();
            self.expected = line..line + 1;
        }
        // SAFETY: the stamp shows that the producer has left the slot, until we return its credit.
        let result = unsafe { slot.body.area().read(0..len, reader) };
        self.advance();
        Some(result)
    }

    /// Lends `reader` the next frame's header and body, if the body lies in the pool and does not grow. Either may be empty,
    /// and the body is if its slot points outside the pool.
    #[inline(always)]
    pub fn pop_pooled<R>(&mut self, reader: impl FnOnce(&[u8], &[u8]) -> R) -> Option<R> {
        let slot = self.slot;
        let stamp = slot.stamp.load(Acquire); // Pairs with `Slot::publish`.
        let published = (stamp >> 32) as usize;
        if stamp as u32 != self.awaited || published <= INLINE || published as u32 & GROWS != 0 {
            return None;
        }
        let (header_len, len) = (published >> HEADER_SHIFT & LONGEST_HEADER, published % (1 << HEADER_SHIFT));
        // SAFETY: the stamp has been acquired, and the frame is too long for its slot.
        let (data, start, closes) = unsafe { self.enter_run() };
        let end = data.address(start + len).addr();
        prefetch_lines(data.address(start), len.min(PREFETCHED_BODY));
        self.expected = end..end + len;
        if len >= EXPECTED_BYTES {
            self.note_long_body(len);
        }
        let body = if start + len <= data.len() as usize { start..start + len } else { 0..0 };
        // SAFETY: the stamp shows that the producer has left the slot and the body, and the run is freed only after its
        // last frame. Both ranges are within bounds.
        let result = unsafe {
            slot.body.area().read(PLACE..PLACE + header_len, |header| data.read(body, |body| reader(header, body)))
        };
        self.advance();
        if closes {
            self.close_run();
        }
        Some(result)
    }

    #[inline(always)]
    fn note_long_body(&mut self, len: usize) {
        self.expect_nothing();
        if len >= SLOT_TIME_BYTES {
            prefetch_to_read(self.ring.slot(self.awaited));
        }
        if len >= SHORTEST_TURN {
            self.pair.inspect(|pair| pair.begin_turn());
        }
    }

    /// If the next frame is a growing one, the header for what is left of it.
    #[inline(always)]
    pub fn growing(&self) -> Option<PieceHeader> {
        let stamp = self.slot.stamp.load(Acquire); // Pairs with `Slot::publish`.
        (stamp as u32 == self.awaited && (stamp >> 32) as u32 & GROWS != 0).then(|| {
            // SAFETY: the stamp shows that the producer has left the slot's body, until we return its credit.
            let header =
                unsafe { self.slot.body.area().read(GROWING_HEADER, |header| header.try_into().expect("as long")) };
            header_after(header, self.read)
        })
    }

    /// Lends `reader` up to `most` more bytes of that frame, in parts and each with its offset among them, and says how
    /// many. It looks `patience` times for bytes that have yet to be written.
    #[inline(always)]
    pub fn read_growing(&mut self, most: usize, patience: u32, mut reader: impl FnMut(usize, &[u8])) -> usize {
        if self.growing().is_none() {
            return 0;
        }
        // SAFETY: a growing frame lies in the pool.
        let (data, start, closes) = unsafe { self.enter_run() };
        self.expect_nothing();
        let (slot, start, first, mut looks) = (self.slot, start.min(data.len() as usize), self.read, 0);
        loop {
            let published = (slot.stamp.load(Acquire) >> 32) as u32; // Pairs with `Slot::publish`.
            let written = (published as usize % (1 << HEADER_SHIFT)).min(data.len() as usize - start);
            let (is_finished, end) = (published & UNFINISHED == 0, written.min(first + most));
            if self.read < end {
                prefetch_lines(data.address(start + self.read), (end - self.read).min(PREFETCHED_BYTES));
                if is_finished && end - first < most {
                    prefetch_to_read(self.ring.slot(self.awaited));
                }
                // SAFETY: the stamp shows that the producer has left these bytes, which lie inside the pool.
                unsafe { data.read(start + self.read..start + end, |bytes| reader(self.read - first, bytes)) };
                (self.read, looks) = (end, 0);
            }
            let done = self.read - first;
            if is_finished && self.read >= written {
                self.pass_growing();
                self.pair.inspect(|pair| pair.begin_turn());
                if closes {
                    self.close_run();
                }
                return done;
            }
            looks += 1;
            if done == most || looks > patience {
                return done;
            }
        }
    }

    /// Also for a frame whose producer has died before finishing it.
    pub fn pass_growing(&mut self) {
        self.read = 0;
        self.advance();
    }

    /// Finds the next frame's body: its pool's data, its start there, and whether it is the last in its run.
    ///
    /// # Safety
    /// Its stamp has been acquired.
    #[inline(always)]
    unsafe fn enter_run(&mut self) -> (Area<'a>, usize, bool) {
        // SAFETY: the stamp shows that the producer has left the slot's body, until we return its credit.
        let place =
            unsafe { self.slot.body.area().read(0..PLACE, |word| u64::from_ne_bytes(word.try_into().expect("8"))) };
        let (run, closes) = (Run((place >> 32) as u32 & !CLOSES), (place >> 32) as u32 & CLOSES != 0);
        if run != self.run {
            self.close_run();
            self.run = run;
        }
        let pool = self.pool_of(run);
        if closes {
            pool.expect_to_free(run);
        }
        (pool.data, place as u32 as usize, closes)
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

#[inline(always)]
fn prefetch_lines(mut line: *const u8, len: usize) {
    let end = line.wrapping_add(len);
    while line.wrapping_add(3 * LINE) < end {
        (0..4).for_each(|ahead| prefetch_to_read(line.wrapping_add(ahead * LINE)));
        line = line.wrapping_add(4 * LINE);
    }
    while line < end {
        prefetch_to_read(line);
        line = line.wrapping_add(LINE);
    }
}
