//! Rewrites a description into a form that depends little on how its author spelt it.
//!
//! The result has no empty entry, no loop of one pass, and no two runs that could be one.

use super::patterns;
use crate::layout::{Blocks, Entry, Run, step};

/// An entry of at most this many runs is spelt out among its neighbours, since starting a kernel costs about as much
/// as copying so many. Open MPI gives an index list as entries of two or three.
pub(super) const FEW_RUNS: usize = 16;

/// `entries` must have passed [`Measure::of`](super::Measure::of).
pub(crate) fn simplify(entries: &[Entry]) -> Vec<Entry> {
    let mut list = List { entries: Vec::with_capacity(entries.len()), alone: entries.len() == 1 };
    for entry in entries {
        match entry {
            Entry::Blocks(blocks) => list.push_blocks(*blocks),
            Entry::Repeat { count: 0, .. } => {}
            Entry::Repeat { count, stride, body } => list.push_repeat(*count, *stride, simplify(body)),
        }
    }
    patterns::fold(list.entries)
}

struct List {
    entries: Vec<Entry>,
    /// An entry with no neighbours gains nothing from being spelt out.
    alone: bool,
}

impl List {
    fn push_blocks(&mut self, blocks: Blocks) {
        let Blocks { offset, len, count, stride } = blocks;
        if len == 0 || count == 0 {
        } else if count == 1 || stride == len as isize {
            self.push_run(Run { offset, len: len * count });
        } else {
            self.push(Entry::Blocks(blocks));
        }
    }

    fn push_repeat(&mut self, count: usize, stride: isize, body: Vec<Entry>) {
        match body[..] {
            [] => {}
            [Entry::Blocks(run @ Blocks { count: 1, .. })] => self.push_blocks(Blocks { count, stride, ..run }),
            _ if count == 1 => body.into_iter().for_each(|entry| self.push(entry)),
            _ => self.push(Entry::Repeat { count, stride, body }),
        }
    }

    fn push(&mut self, entry: Entry) {
        if !self.alone && entry.run_count() <= FEW_RUNS {
            entry.each_run(0, &mut |run| self.push_run(run));
        } else {
            self.entries.push(entry);
        }
    }

    #[inline]
    fn push_run(&mut self, Run { offset, len }: Run) {
        match self.entries.last_mut() {
            Some(Entry::Blocks(last)) if last.count == 1 && last.offset + last.len as isize == offset => {
                last.len += len
            }
            _ => self.entries.push(Entry::Blocks(Blocks { offset, len, count: 1, stride: 0 })),
        }
    }
}

/// These are for entries with no empty part, whose counts therefore cannot overflow.
impl Entry {
    pub(super) fn as_run(&self) -> Option<Run> {
        match *self {
            Entry::Blocks(Blocks { offset, len, count: 1, .. }) => Some(Run { offset, len }),
            _ => None,
        }
    }

    pub(super) fn size(&self) -> usize {
        match self {
            Entry::Blocks(blocks) => blocks.count * blocks.len,
            Entry::Repeat { count, body, .. } => count * body.iter().map(Entry::size).sum::<usize>(),
        }
    }

    pub(super) fn run_count(&self) -> usize {
        match self {
            Entry::Blocks(blocks) => blocks.count,
            Entry::Repeat { count, body, .. } => count * body.iter().map(Entry::run_count).sum::<usize>(),
        }
    }

    pub(super) fn each_run(&self, shift: isize, visit: &mut impl FnMut(Run)) {
        match self {
            Entry::Blocks(blocks) => (0..blocks.count).for_each(|index| {
                visit(Run { offset: blocks.offset + step(index, blocks.stride) + shift, len: blocks.len });
            }),
            Entry::Repeat { count, stride, body } => (0..*count).for_each(|index| {
                body.iter().for_each(|entry| entry.each_run(shift + step(index, *stride), visit));
            }),
        }
    }
}
