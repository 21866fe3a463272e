//! A ring that many senders share, any of which may stop or die at any instruction without holding up the others.
//!
//! A sender takes a slot by exchanging its stamp for a claim, which names the sender and the frame's length. From the
//! claim anybody can work out where the next frame goes, so nobody waits for the claimant to move `reserved` on.
//!
//! The reader passes over a claim that has frames behind it, and returns no credit for it until it is published or its
//! claimant has died. If the senders come round to it again first, the reader moves them past it.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::slots::{Full, Inbox, Kind, Popped, Position, Slot};

/// Set in a stamp that is a claim. The frame's length lies below it, and the claimant in the low half.
const CLAIMED: u64 = 1 << 61;
/// No stamp has this value.
const UNSEEN: u64 = u64::MAX;

fn is_claim(stamp: u64) -> bool {
    stamp & CLAIMED != 0
}

fn longest_frame<const SLOTS: usize>(ring: Inbox<SLOTS>) -> usize {
    ring.data.len() as usize / 4
}

/// Where the frame that is claimed at `start` ends.
fn claimed_end<const SLOTS: usize>(ring: Inbox<SLOTS>, start: Position, claim: u64) -> Position {
    ring.place(start, (((claim ^ CLAIMED) >> 32) as usize).min(longest_frame(ring))).end
}

fn reserved<const SLOTS: usize>(ring: Inbox<SLOTS>) -> Position {
    Position::from_bits(ring.head.reserved.0.load(Acquire))
}

/// Fails if another has moved it first. It leaves a slot that has credit only once that slot is claimed.
fn move_reserved<const SLOTS: usize>(ring: Inbox<SLOTS>, from: Position, to: Position) -> bool {
    ring.head.reserved.0.compare_exchange(from.bits(), to.bits(), AcqRel, Acquire).is_ok()
}

/// Sends a frame. The reader asks after `claimant` if the frame is long in coming.
#[inline]
pub fn push<const SLOTS: usize>(
    ring: Inbox<SLOTS>,
    (sender, claimant): (u64, u32),
    kind: Kind,
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> usize,
) -> Result<(), Full> {
    let claim = CLAIMED | (len as u64) << 32 | u64::from(claimant);
    loop {
        let head = reserved(ring);
        let (credit, slot) = (ring.credit(), ring.slot(head.slot));
        let stamp = slot.stamp.load(Acquire);
        // Otherwise the credit and the stamp may be of a later lap than the head.
        if reserved(ring) != head {
            continue;
        }
        // A slot that has credit keeps no claim from an earlier lap.
        if is_claim(stamp) && ring.fits(ring.place(head, 0), credit) {
            move_reserved(ring, head, claimed_end(ring, head, stamp));
            continue;
        }
        let place = ring.place(head, len);
        if !ring.fits(place, credit) {
            return Err(Full);
        }
        if slot.stamp.compare_exchange(stamp, claim, AcqRel, Relaxed).is_ok() {
            move_reserved(ring, head, place.end);
            slot.sender.store(sender, Relaxed);
            // SAFETY: the exchange made the place ours alone, and it fits the credit.
            unsafe { ring.publish(place, kind, len, fill) };
            return Ok(());
        }
    }
}

/// A claim that the reader has passed over.
#[derive(Clone, Copy)]
struct Passed {
    claim: u64,
    /// Of the latest lap that has come by it.
    start: Position,
    end: Position,
}

pub struct Reader<'a, const SLOTS: usize> {
    ring: Inbox<'a, SLOTS>,
    tail: Position,
    /// The tail's.
    slot: &'a Slot,
    /// There is nothing to do while the slot has this stamp.
    seen: u64,
    credit: Position,
    /// In order of position.
    passed: VecDeque<Passed>,
}

impl<'a, const SLOTS: usize> Reader<'a, SLOTS> {
    /// # Safety
    /// The ring is empty, and has no other reader.
    pub unsafe fn new(ring: Inbox<'a, SLOTS>) -> Self {
        let tail = ring.credit();
        Self { ring, tail, slot: ring.slot(tail.slot), seen: UNSEEN, credit: tail, passed: VecDeque::new() }
    }

    /// Whether `pop` has anything to do.
    pub fn has_news(&self) -> bool {
        self.slot.stamp.load(Relaxed) != self.seen
    }

    /// Gives `None` only if no frame is published. `is_dead` is asked only when claims leave the senders short of room.
    #[inline(always)]
    pub fn pop<R>(&mut self, is_dead: impl Fn(u32) -> bool, reader: impl FnOnce(Popped) -> R) -> Option<R> {
        self.seen = UNSEEN;
        let (slot, stamp, late) = loop {
            let stamp = self.slot.stamp.load(Acquire);
            // The stamp's writer published its earlier frames before it, so this finds them, and each sender keeps its order.
            if let Some((index, slot, stamp)) = self.find_late() {
                break (slot, stamp, Some(index));
            }
            if self.publishes_tail(stamp) {
                break (self.slot, stamp, None);
            }
            if !self.look_past(stamp, &is_dead) {
                return None;
            }
        };
        let mut next = Position { slot: self.tail.slot.wrapping_add(1), ..self.tail };
        // SAFETY: the stamp publishes the frame, and credit stops short of the tail and of every passed claim.
        let result = unsafe { self.ring.lend((slot, stamp), |end| next.data = end, reader) };
        match late {
            Some(index) => self.release(index),
            None => self.move_tail(next),
        }
        Some(result)
    }

    fn publishes_tail(&self, stamp: u64) -> bool {
        !is_claim(stamp) && stamp as u32 == self.tail.slot.wrapping_add(1)
    }

    /// If it has none, its slot is that of the first passed claim.
    fn tail_has_credit(&self) -> bool {
        self.ring.fits(self.ring.place(self.tail, 0), self.credit)
    }

    /// A passed claim that has been published since.
    #[inline(always)]
    fn find_late(&self) -> Option<(usize, &'a Slot, u64)> {
        self.passed.iter().enumerate().find_map(|(index, passed)| {
            let slot = self.ring.slot(passed.start.slot);
            let stamp = slot.stamp.load(Acquire);
            (stamp != passed.claim).then_some((index, slot, stamp))
        })
    }

    /// Deals with a tail that has no frame, and says whether one may lie beyond it.
    fn look_past(&mut self, stamp: u64, is_dead: &impl Fn(u32) -> bool) -> bool {
        if is_claim(stamp) && self.tail_has_credit() {
            let end = claimed_end(self.ring, self.tail, stamp);
            let in_the_way = !self.passed.is_empty() || ![self.tail, end].contains(&reserved(self.ring));
            if in_the_way {
                self.pass(stamp);
            }
            return in_the_way;
        }
        if self.passed.is_empty() {
            self.seen = stamp;
        } else if self.lacks_room() {
            self.forget_dead(is_dead);
            // One more than a full turn, so that every gap gets its chance if all are narrow.
            for _ in 0..=self.passed.len() {
                if !(self.lacks_room() && self.leap()) {
                    break;
                }
            }
        }
        false
    }

    fn pass(&mut self, claim: u64) {
        let (start, end) = (self.tail, claimed_end(self.ring, self.tail, claim));
        move_reserved(self.ring, start, end);
        self.passed.push_back(Passed { claim, start, end });
        self.move_tail(end);
    }

    fn lacks_room(&self) -> bool {
        !self.passed.is_empty() && !self.ring.fits(self.ring.place(self.tail, longest_frame(self.ring)), self.credit)
    }

    /// Moves the senders to just beyond the first passed claim, which frees all that lies between it and the next.
    /// Fails if a sender is quicker.
    #[cold]
    fn leap(&mut self) -> bool {
        let (ring, tail, first) = (self.ring, self.tail, self.passed[0]);
        if self.tail_has_credit() {
            // A claim of our own keeps out the senders that have already read `reserved`.
            let stamp = self.slot.stamp.load(Acquire);
            let taken = is_claim(stamp) || self.publishes_tail(stamp);
            if taken || self.slot.stamp.compare_exchange(stamp, CLAIMED, AcqRel, Relaxed).is_err() {
                return false;
            }
        }
        let lap_later = |Position { slot, data }| Position {
            slot: slot.wrapping_add(SLOTS as u32),
            data: data.wrapping_add(ring.data.len()),
        };
        let (start, end) = (lap_later(first.start), lap_later(first.end));
        let leapt = move_reserved(ring, tail, end);
        let unused = if leapt { start.slot.wrapping_sub(tail.slot) } else { 1 };
        (0..unused).for_each(|ahead| self.spend(tail.slot.wrapping_add(ahead)));
        if leapt {
            self.passed.pop_front();
            self.passed.push_back(Passed { start, end, ..first });
        }
        self.move_tail(if leapt { end } else { Position { slot: tail.slot.wrapping_add(1), ..tail } });
        leapt
    }

    /// Stamps a slot as if its frame had been read. An older stamp would pass for a new one once positions wrap.
    fn spend(&self, position: u32) {
        self.ring.slot(position).stamp.store(position.wrapping_add(1).into(), Release);
    }

    fn release(&mut self, index: usize) {
        let passed = self.passed.remove(index).expect("the index of a passed claim");
        self.spend(passed.start.slot);
        self.return_credit();
    }

    /// Frees the room of claims whose claimants have died.
    #[cold]
    pub fn forget_dead(&mut self, is_dead: impl Fn(u32) -> bool) {
        // It may have published between our look and its death, so we look again.
        let abandoned = |slot: &Slot, claim: u64| is_dead(claim as u32) && slot.stamp.load(Acquire) == claim;
        let stamp = self.slot.stamp.load(Acquire);
        if is_claim(stamp) && self.tail_has_credit() && abandoned(self.slot, stamp) {
            self.seen = UNSEEN;
            self.pass(stamp);
        }
        for index in (0..self.passed.len()).rev() {
            let Passed { claim, start, .. } = self.passed[index];
            if abandoned(self.ring.slot(start.slot), claim) {
                self.release(index);
            }
        }
    }

    #[inline(always)]
    fn move_tail(&mut self, tail: Position) {
        (self.tail, self.slot) = (tail, self.ring.slot(tail.slot));
        if !self.passed.is_empty()
            || tail.slot.wrapping_sub(self.credit.slot) >= (SLOTS as u32).div_ceil(4)
            || tail.data.wrapping_sub(self.credit.data) >= self.ring.credit_bytes()
        {
            self.return_credit();
        }
    }

    fn return_credit(&mut self) {
        let credit = self.passed.front().map_or(self.tail, |passed| passed.start);
        if std::mem::replace(&mut self.credit, credit) != credit {
            self.ring.set_credit(credit);
        }
    }
}
