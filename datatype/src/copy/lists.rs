//! Kernels that follow a table, on any processor.

use super::cursor::Units;
use super::moves::Loops;
use super::{Cursor, seek};
use crate::layout::Run;

/// Blocks of one length, anywhere within 2 GiB of `origin`.
#[derive(Debug)]
pub(crate) struct Gather {
    origin: isize,
    offsets: Box<[i32]>,
    unit: usize,
    loops: &'static Loops,
}

impl Gather {
    /// Cuts `runs` into blocks of `unit` bytes, which divides each. `None` if they lie too far apart.
    pub fn new(runs: impl Iterator<Item = Run> + Clone, unit: usize) -> Option<Self> {
        let origin = runs.clone().next()?.offset;
        let mut offsets = Vec::with_capacity(runs.size_hint().1.unwrap_or(0));
        for run in runs {
            let mut done = 0;
            while done < run.len {
                offsets.push(i32::try_from(run.offset + done as isize - origin).ok()?);
                done += unit;
            }
        }
        Some(Self { origin, offsets: offsets.into(), unit, loops: Loops::for_len(unit) })
    }

    pub(super) fn footprint(&self) -> usize {
        size_of_val(&*self.offsets)
    }
}

impl Units for Gather {
    #[inline(always)]
    fn unit(&self) -> usize {
        self.unit
    }

    #[inline(always)]
    unsafe fn whole<C: Cursor>(&self, memory: *mut u8, first: usize, count: usize, packed: *mut u8) {
        let copy = if C::PACKS { self.loops.gather } else { self.loops.scatter };
        // SAFETY: the caller vouches for these blocks on both sides.
        unsafe { copy(memory.wrapping_offset(self.origin), &self.offsets[first..first + count], packed, self.unit) }
    }

    unsafe fn part<C: Cursor>(&self, memory: *mut u8, index: usize, skip: usize, len: usize, cursor: &mut C) {
        let block = memory.wrapping_offset(self.origin + self.offsets[index] as isize);
        // SAFETY: the caller's range lies in this block.
        unsafe { cursor.run(block.wrapping_add(skip), len) }
    }
}

/// Parts of any sizes, each with the packed position at which it ends.
#[derive(Debug)]
pub(crate) struct Table<P>(pub(super) Box<[(usize, P)]>);

/// Runs of any lengths, by their offsets.
pub(crate) type RunList = Table<isize>;

impl<P> Table<P> {
    /// Takes each part with its packed size.
    pub fn from_sizes(parts: impl Iterator<Item = (usize, P)>) -> Self {
        let mut end = 0;
        let place = |(size, part)| {
            end += size;
            (end, part)
        };
        Self(parts.map(place).collect())
    }

    /// Gives `visit` each part that the range touches, with its share of the range.
    #[inline(always)]
    pub(super) fn each(&self, skip: usize, len: usize, mut visit: impl FnMut(&P, usize, usize)) {
        let (first, mut start) = seek(&self.0, skip, |(end, _)| *end);
        let (mut position, stop) = (skip, skip + len);
        for (end, part) in &self.0[first..] {
            visit(part, position - start, stop.min(*end) - position);
            if *end >= stop {
                break;
            }
            (start, position) = (*end, *end);
        }
    }
}

impl RunList {
    pub fn new(runs: impl Iterator<Item = Run>) -> Self {
        Self::from_sizes(runs.map(|run| (run.len, run.offset)))
    }

    #[inline(never)]
    pub(super) unsafe fn copy<C: Cursor>(&self, memory: *mut u8, skip: usize, len: usize, cursor: &mut C) {
        // SAFETY: each is the part of the caller's range that lies in one run.
        self.each(skip, len, |offset, skip, len| unsafe {
            cursor.run(memory.wrapping_offset(*offset).wrapping_add(skip), len);
        });
    }

    pub(super) fn footprint(&self) -> usize {
        size_of_val(&*self.0)
    }
}
