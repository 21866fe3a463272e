//! A ring's sending end.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use rustmx_transport::{FillParts, PieceHeader, joined};

use super::{
    CLOSES, EXPECTED_BYTES, FIRST_LINE, GROWING_HEADER, GROWS, HEADER_SHIFT, INLINE, LINE, LONGEST_HEADER, OUTSIDE,
    PLACE, Ring, SHORTEST_TURN, UNFINISHED,
};
use crate::cell::{Area, prefetch_to_write};
use crate::pair::Pair;
use crate::pool::{Run, UNITS_PER_WORD};
use crate::slots::Full;

/// Slots that a producer wins back from the consumer's cache at a time: about as many misses as a core can have under way.
const RECLAIMED: u32 = 32;
/// The same for bodies. Less would not outweigh the wait for the first of its lines.
const RECLAIMED_BYTES: u32 = 16 << 10;
/// A core that copies a frame prefetches about this far past its end, and so would take the lines of the next from
/// the core that is about to write them.
const SPACING: u32 = 1024;
/// A shorter frame's copy starts no such prefetch, and a longer one hides it.
const SPACED: Range<usize> = 1024..9 << 10;
/// A growing frame's steps double up to this. A longer one saves the writer nothing, and keeps the reader waiting.
const LONGEST_STEP: usize = 16 << 10;

/// In units: the run being read, the one being written, and one that has been left but not yet freed.
const LEAST_SHARE: u32 = 3 * UNITS_PER_WORD;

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
    /// The room's lines up to here are in our cache.
    reclaimed: u32,
    /// Bodies shorter than this have their lines won back ahead of time.
    reclaims_below: usize,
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
            reclaimed: 0,
            reclaims_below: 0,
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

    /// Bodies shorter than `len` will have their lines won back ahead of time, since the consumer is far away.
    pub fn reclaim_bodies_below(&mut self, len: usize) {
        self.reclaims_below = len;
    }

    /// Loads the credit, and says whether the consumer has returned more.
    pub fn refresh_credit(&mut self) -> bool {
        let limit = self.ring.credit().wrapping_add(self.ring.mask + 1);
        std::mem::replace(&mut self.limit, limit) != limit
    }

    #[inline(always)]
    pub fn push<H>(&mut self, body_len: usize, fill: impl FillParts) -> Result<(), Full> {
        const { assert!(size_of::<H>() <= LONGEST_HEADER) };
        let header_len = size_of::<H>();
        let len = header_len + body_len;
        if self.head == self.limit && !self.refresh_credit() {
            return Err(Full);
        }
        let (slot, next) = (self.ring.slot(self.head), self.head.wrapping_add(1));
        // SAFETY: we are the only producer, the credit shows that the consumer has left the slot, and `place` gives
        // bytes of a run that we hold.
        let published = unsafe {
            if len <= INLINE {
                slot.body.area().write(0..len, joined::<H>(fill)) as u32
            } else {
                let start = self.place(body_len)?;
                let written = slot.body.area().write(0..PLACE + header_len, |inline| {
                    let (front, header) = inline.split_at_mut(PLACE);
                    let written = self.data.write(start..start + body_len, |body| fill(header, body));
                    front.copy_from_slice(&self.place_word(start));
                    written
                });
                written as u32 | (header_len as u32) << HEADER_SHIFT | OUTSIDE
            }
        };
        self.head = next;
        slot.publish(next, published);
        if next.is_multiple_of(RECLAIMED) {
            self.reclaim_slots(len > FIRST_LINE && len <= INLINE);
        }
        if len > INLINE
            && body_len < self.reclaims_below
            && self.reclaimed < self.room.end.min(self.room.start + RECLAIMED_BYTES)
        {
            self.reclaim_room();
        }
        Ok(())
    }

    /// Makes sure that a frame that fits its slot, and then one that grows to `len` bytes, can be pushed.
    #[inline]
    pub fn make_room(&mut self, len: usize) -> bool {
        let has_slots = |producer: &Self| producer.limit.wrapping_sub(producer.head) >= 2;
        if !(has_slots(self) || (self.refresh_credit() && has_slots(self))) {
            return false;
        }
        let is_unused = !self.room.is_empty() && self.room.start == self.ring.pool.bytes(self.run).start;
        // A run in which nothing has been sent cannot be left, since the consumer would never hear of it.
        if self.room.len() < len && !is_unused && len <= (self.tenancy.1 * self.ring.pool.unit) as usize {
            _ = self.take_run(len, None);
        }
        self.room.len() >= len
    }

    /// Pushes a growing frame with as many of `len` bytes as its run has room for, and says how many. `fill` gets each
    /// step's offset and room, and whether its lines are warm. With a `share`, it goes round in about so many bytes of the pool.
    #[inline]
    pub fn push_growing(
        &mut self,
        header: PieceHeader,
        len: usize,
        first_step: usize,
        share: Option<u32>,
        mut fill: impl FnMut(usize, &mut [u8], bool),
    ) -> Result<usize, Full> {
        if self.head == self.limit && !self.refresh_credit() {
            return Err(Full);
        }
        if self.room.len() < len.min(self.ring.pool.unit as usize / 2) {
            self.take_run(len, share)?;
        }
        let (start, is_whole, len) = (self.room.start as usize, len <= self.room.len(), len.min(self.room.len()));
        self.room.start += len.next_multiple_of(LINE) as u32;
        self.note_body(len, is_whole);
        let (slot, next) = (self.ring.slot(self.head), self.head.wrapping_add(1));
        // SAFETY: we are the only producer, and the credit shows that the consumer has left the slot.
        unsafe {
            slot.body.area().write(0..GROWING_HEADER.end, |inline| {
                inline[..PLACE].copy_from_slice(&self.place_word(start));
                inline[GROWING_HEADER].copy_from_slice(&header);
            });
        }
        self.head = next;
        let (mut done, mut step) = (0, first_step);
        while done < len {
            // A reader that is worth a short first step can find the receive meanwhile.
            if done > 0 || step <= LONGEST_STEP / 2 {
                slot.publish(next, done as u32 | OUTSIDE | GROWS | UNFINISHED);
            }
            let end = if len - done < step + step / 2 { len } else { done + step };
            // SAFETY: the bytes are of a run that we hold, and the consumer reads none past the published length.
            unsafe { self.data.write(start + done..start + end, |room| fill(done, room, self.is_warm)) };
            (done, step) = (end, (2 * step).min(LONGEST_STEP));
        }
        slot.publish(next, len as u32 | OUTSIDE | GROWS);
        if next.is_multiple_of(RECLAIMED) {
            self.reclaim_slots(false);
        }
        Ok(len)
    }

    /// A body ends on a line, so that the usual payload is whole lines even if it has a header before it.
    #[inline(always)]
    fn place(&mut self, len: usize) -> Result<usize, Full> {
        if len > self.room.len() {
            assert!(len <= self.ring.pool.unit as usize, "a frame of {len} bytes is past the lane's limit");
            self.take_run(len, None)?;
        }
        let end = self.room.start + len.next_multiple_of(LINE) as u32;
        self.room.start = end
            + if SPACED.contains(&len) && (self.is_warm || self.reclaims_below == 0 || len < self.reclaims_below) {
                SPACING
            } else {
                0
            };
        self.note_body(len, true);
        Ok(end as usize - len)
    }

    /// Closes the run if the next body, likely to be as long, would not fit. A body that ends our turn in a conversation
    /// closes it too, so that the answer comes in these very lines.
    #[inline(always)]
    fn note_body(&mut self, len: usize, may_end_turn: bool) {
        let ends_turn = may_end_turn && len >= SHORTEST_TURN && self.pair.end_turn();
        if ends_turn || self.room.len() < len.min(self.ring.pool.unit as usize) {
            self.room = 0..0;
            if !ends_turn && !self.pair.has_warm_run() {
                self.ring.pool.expect_to_take();
            }
        }
        self.pooled_bytes = self.pooled_bytes.wrapping_add(len as u32);
    }

    /// What tells the consumer of the body just placed at `start`.
    #[inline(always)]
    fn place_word(&self, start: usize) -> [u8; PLACE] {
        (u64::from(self.run.0 | if self.room.is_empty() { CLOSES } else { 0 }) << 32 | start as u64).to_ne_bytes()
    }

    #[inline(never)]
    fn take_run(&mut self, len: usize, share: Option<u32>) -> Result<(), Full> {
        let (holder, mut most) = self.tenancy;
        if len >= SHORTEST_TURN && self.pair.is_our_turn() {
            most = len.div_ceil(self.ring.pool.unit as usize).min(most as usize) as u32;
        }
        let take = || match share {
            Some(bytes) => self.ring.pool.take_near_front(holder, most, (bytes / self.ring.pool.unit).max(LEAST_SHARE)),
            None => self.ring.pool.take(holder, most),
        };
        let warm = self.pair.take_warm_run(holder, most);
        let (run, pool) = warm.or_else(|| Some((take()?, self.ring.pool))).ok_or(Full)?;
        (self.run, self.data, self.room, self.is_warm) = (run, pool.data, pool.bytes(run), warm.is_some());
        self.reclaimed = if self.is_warm { self.room.end } else { self.room.start };
        Ok(())
    }

    /// Starts to win back the lines that a frame of this length would take, which a waiting consumer keeps fetching. The
    /// stores then find them on their way. It must be all of them or none, or the consumer has time to take some again.
    #[inline(always)]
    pub fn expect_to_push(&self, len: usize) {
        let slot = self.ring.slot(self.head);
        if len > EXPECTED_BYTES + LINE {
            return;
        } else if len > INLINE {
            let start = self.room.start as usize;
            (0..(len - size_of::<PieceHeader>()).div_ceil(LINE))
                .for_each(|line| prefetch_to_write(self.data.address(start + line * LINE)));
        } else if len > FIRST_LINE {
            prefetch_to_write(&slot.second_touch);
        }
        prefetch_to_write(slot);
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

    /// The same for the lines of short bodies, which a far core has read. Filling memory mostly need not fetch it at all.
    #[inline(never)]
    fn reclaim_room(&mut self) {
        let start = self.reclaimed.max(self.room.start).min(self.room.end);
        self.reclaimed = (start + RECLAIMED_BYTES).min(self.room.end);
        // SAFETY: the bytes are of a run that we hold, and no frame lies there yet.
        unsafe { self.data.write(start as usize..self.reclaimed as usize, |room| room.fill(0)) };
    }
}
