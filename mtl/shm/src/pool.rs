//! The memory for the long frames of all of a mailbox's rings.
//!
//! Senders take it in runs of units, one after another round the pool, and the receiver frees each run that it has read.
//! So any busy sender can fill all of it, and a line has left the reader's own cache by the time it is written again,
//! which doubles the speed of a copy that must fetch the lines it writes. One that need not does better in few lines.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::cell::{Area, AtomicU64, prefetch_to_write};

/// Units whose holders lie in one word, and so the longest run.
pub const UNITS_PER_WORD: u32 = 8;
/// The holder of units that the pool's owner has taken, to answer in. No other has this top bit.
pub const OWNER: u8 = 0x80;
const EACH_BYTE: u64 = u64::MAX / 0xff;

#[derive(Clone, Copy)]
pub struct Pool<'a> {
    /// A byte for each unit: zero if it is free, and else its holder. The exchange that takes a run also names its
    /// holder, so the receiver can take it back whenever that sender dies.
    pub holders: &'a [AtomicU64],
    /// The unit after the last run taken. Only a hint.
    pub next: &'a AtomicU64,
    pub data: Area<'a>,
    /// In bytes, and whole cache lines.
    pub unit: u32,
}

/// Neighbouring units whose holders lie in one word. The default is none.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Run(pub u32);

impl Run {
    /// It lies in the pool of the frame's sender, not in the receiver's.
    const SENDERS: u32 = 1 << 16;

    pub fn is_senders(self) -> bool {
        self.0 & Self::SENDERS != 0
    }

    /// The same run, as frames in the opposite direction name it.
    pub fn reversed(self) -> Self {
        Self(self.0 ^ Self::SENDERS)
    }

    pub fn each_unit(self) -> Range<usize> {
        self.first() as usize..(self.first() + self.units()) as usize
    }

    fn first(self) -> u32 {
        self.0 >> 8 & 0xff
    }

    pub fn units(self) -> u32 {
        self.0 & 0xff
    }

    fn mask(self) -> u64 {
        let bytes = u64::MAX.unbounded_shr(64 - 8 * self.units().min(UNITS_PER_WORD));
        bytes << (8 * (self.first() % UNITS_PER_WORD))
    }
}

impl Pool<'_> {
    /// Takes up to `most` units for `holder`, which is not zero.
    pub fn take(&self, holder: u8, most: u32) -> Option<Run> {
        let units = self.holders.len() as u32 * UNITS_PER_WORD;
        let next = (self.next.load(Relaxed) as u32).min(units);
        let run = (next..units).chain(0..next).find_map(|first| self.take_at(first, holder, most))?;
        self.next.store((run.first() + run.units()).into(), Relaxed);
        Some(run)
    }

    /// Like `take`, but keeps to the front of the pool, and takes nothing while `holder` has `share` units there.
    pub fn take_near_front(&self, holder: u8, most: u32, share: u32) -> Option<Run> {
        let units = if self.units_of(holder) < share { self.holders.len() as u32 * UNITS_PER_WORD } else { 0 };
        let mut firsts = (0..units).step_by(most as usize).chain(0..units);
        firsts.find_map(|first| self.take_at(first, holder, most))
    }

    /// Takes up to `most` units in the place of `run`. It may reach past that, or runs would only ever get shorter.
    pub fn take_again(&self, run: Run, holder: u8, most: u32) -> Option<Run> {
        let (first, place) = (run.first(), run.first() % UNITS_PER_WORD);
        let earlier = (place + most).saturating_sub(UNITS_PER_WORD).min(place);
        let is_free = |word: &AtomicU64| word.load(Relaxed) & Run((first - earlier) << 8 | (earlier + 1)).mask() == 0;
        let first = if is_free(self.word(first)?) { first - earlier } else { first };
        self.take_at(first, holder, most).map(|taken| Run(taken.0 | run.0 & Run::SENDERS))
    }

    fn take_at(&self, first: u32, holder: u8, most: u32) -> Option<Run> {
        let (word, place) = (self.word(first)?, first % UNITS_PER_WORD);
        let seen = word.load(Relaxed);
        let free = ((seen >> (8 * place)).trailing_zeros() / 8).min(UNITS_PER_WORD - place).min(most);
        let run = (free > 0).then_some(Run(first << 8 | free))?;
        let ours = run.mask() & (EACH_BYTE * u64::from(holder));
        word.compare_exchange(seen, seen | ours, Acquire, Relaxed).ok().map(|_| run) // Pairs with `free`.
    }

    fn word(&self, unit: u32) -> Option<&AtomicU64> {
        self.holders.get((unit / UNITS_PER_WORD) as usize)
    }

    pub fn units_of(&self, holder: u8) -> u32 {
        const LOW_BITS: u64 = EACH_BYTE * 0x7f;
        // Sets the top bit of each byte that differs.
        let others = |word: u64| ((word & LOW_BITS) + LOW_BITS) | word;
        let theirs = |word: &AtomicU64| !(others(word.load(Relaxed) ^ (EACH_BYTE * u64::from(holder))) | LOW_BITS);
        self.holders.iter().map(|word| theirs(word).count_ones()).sum()
    }

    /// Where a run lies in the data.
    pub fn bytes(&self, run: Run) -> Range<u32> {
        run.first() * self.unit..(run.first() + run.units()) * self.unit
    }

    /// Starts to fetch what `take` will change, so that it travels during a copy.
    pub fn expect_to_take(&self) {
        [self.next, &self.holders[self.holders.len() - 1]].into_iter().for_each(|word| prefetch_to_write(word));
    }

    /// The same for `free`.
    pub fn expect_to_free(&self, run: Run) {
        self.word(run.first()).into_iter().for_each(|word| prefetch_to_write(word));
    }

    pub fn free(&self, run: Run) {
        if let Some(word) = self.word(run.first()) {
            word.fetch_and(!run.mask(), Release);
        }
    }

    /// Frees those of a holder's units that `picks`. Nobody will write or read them any more.
    pub fn free_all(&self, holder: u8, picks: impl Fn(usize) -> bool) {
        for (first, word) in (0..).step_by(UNITS_PER_WORD as usize).zip(self.holders) {
            let holders = word.load(Relaxed).to_le_bytes();
            let kept = std::array::from_fn(|at| if holders[at] == holder && picks(first + at) { 0 } else { 0xff });
            word.fetch_and(u64::from_le_bytes(kept), Release);
        }
    }
}
