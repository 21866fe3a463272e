//! Finds the strides and repeats that an index list spells out, in time proportional to its length.

use crate::layout::{Blocks, Entry};

/// The fewest runs that a pattern must cover to be cut out of a longer list. Below this, the two extra kernel starts
/// cost more than the table look-ups that they save.
const WORTH_A_CUT: usize = 64;

pub(super) fn fold(mut entries: Vec<Entry>) -> Vec<Entry> {
    fold_strides(&mut entries);
    // Where each record's last field joins the next one's first, the two ends of the list differ from the rest.
    if let Some(found) = find_repeat(&entries, 0).or_else(|| find_repeat(&entries, 1)) {
        let Repetition { start, period, count, stride } = found;
        let body = fold(entries[start..start + period].to_vec());
        entries.splice(start..start + period * count, [Entry::Repeat { count, stride, body }]);
    }
    entries
}

/// Replaces evenly spaced runs of one length by a single entry.
fn fold_strides(entries: &mut Vec<Entry>) {
    let (mut kept, mut next) = (0, 0);
    while next < entries.len() {
        match leading_stride(&entries[next..]) {
            Some(blocks) if blocks.count >= WORTH_A_CUT.min(entries.len()) => {
                entries[kept] = Entry::Blocks(blocks);
                (kept, next) = (kept + 1, next + blocks.count);
            }
            short => {
                // The last run of a short stretch may be the first of a long one.
                for _ in 0..short.map_or(1, |blocks| blocks.count - 1) {
                    if kept != next {
                        entries.swap(kept, next);
                    }
                    (kept, next) = (kept + 1, next + 1);
                }
            }
        }
    }
    entries.truncate(kept);
}

/// The two or more evenly spaced runs with which `entries` begins.
fn leading_stride(entries: &[Entry]) -> Option<Blocks> {
    let first = entries[0].as_run()?;
    let distance = |pair: &[Entry]| {
        let (this, next) = (pair[0].as_run()?, pair[1].as_run()?);
        (this.len == next.len).then_some(next.offset - this.offset)
    };
    let stride = distance(entries.get(..2)?)?;
    let count = 2 + entries[1..].windows(2).take_while(|pair| distance(pair) == Some(stride)).count();
    Some(Blocks { offset: first.offset, len: first.len, count, stride })
}

/// From `start`, `period` entries occur `count` times, `stride` bytes apart.
struct Repetition {
    start: usize,
    period: usize,
    count: usize,
    stride: isize,
}

/// The shortest pattern that repeats all through `entries`, but for `trim` of them at each end.
fn find_repeat(entries: &[Entry], trim: usize) -> Option<Repetition> {
    let list = entries.get(trim..entries.len().checked_sub(trim)?)?;
    if list.len() < 4 || list.iter().map(Entry::run_count).sum::<usize>() < WORTH_A_CUT {
        return None;
    }
    if !list.iter().all(|entry| matches!(entry, Entry::Blocks(_))) {
        return None;
    }
    let blocks = |index: usize| match &list[index] {
        Entry::Blocks(blocks) => blocks,
        Entry::Repeat { .. } => unreachable!("the list has no loop"),
    };
    // A link is two neighbours and the distance between them, so equal links mean equal shapes and equal spacing.
    let shape = |blocks: &Blocks| (blocks.len, blocks.count, blocks.stride);
    let gap = |index: usize| blocks(index + 1).offset - blocks(index).offset;
    let same_link = |a: usize, b: usize| {
        gap(a) == gap(b) && shape(blocks(a)) == shape(blocks(b)) && shape(blocks(a + 1)) == shape(blocks(b + 1))
    };
    let period = shortest_period(list.len() - 1, same_link);
    let count = list.len() / period;
    (count >= 2).then(|| Repetition { start: trim, period, count, stride: blocks(period).offset - blocks(0).offset })
}

/// The least `p` for which item `i` always equals item `i + p`, from the failure function of Knuth, Morris and Pratt.
fn shortest_period(len: usize, same: impl Fn(usize, usize) -> bool) -> usize {
    let mut borders = vec![0; len];
    for index in 1..len {
        let mut border = borders[index - 1];
        while border > 0 && !same(index, border) {
            border = borders[border - 1];
        }
        borders[index] = border + usize::from(same(index, border));
    }
    len - borders[len - 1]
}
