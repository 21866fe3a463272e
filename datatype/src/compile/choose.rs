//! Picks a kernel for each shape of a simplified description.

use smallvec::SmallVec;

use super::simplify::FEW_RUNS;
use crate::copy::{Avx512, Gather, LONGEST_UNIT, Node, Records, RunList, Sequence, WINDOW, Windows};
use crate::layout::{Blocks, Entry, Run, step};

// Costs are rough cycles, from the criterion benchmark on Zen 4. Only their ratios matter.
/// A masked load, a permutation and a masked store.
const WINDOW_COST: usize = 4;
/// Choosing the moves for a run whose length is not known in advance, with some wrong guesses by the processor.
const DISPATCH_COST: usize = 8;

/// A body of more runs than this is long enough to pay for starting a kernel on each pass.
const MOST_FIELDS: usize = 48;

/// Plain moves, of up to 16 bytes each.
fn move_cost(len: usize) -> usize {
    len.div_ceil(16).max(if len.is_power_of_two() { 1 } else { 2 })
}

/// Holds what the processor offers.
pub(crate) struct Chooser(pub Option<Avx512>);

impl Chooser {
    /// Any number of copies of `body`, `stride` apart. A node needs no count, since no range reaches past its end.
    pub fn repeated(&self, body: &[Entry], stride: isize) -> Node {
        // An inner loop that the outer one continues makes a single loop with it.
        let continued = |count: usize, inner: isize| inner.checked_mul(count as isize) == Some(stride);
        match body {
            [] => return Node::Contiguous { offset: 0 },
            [Entry::Blocks(run @ Blocks { count: 1, .. })] if run.len as isize == stride => {
                return Node::Contiguous { offset: run.offset };
            }
            [Entry::Blocks(blocks)] if blocks.count > 1 && continued(blocks.count, blocks.stride) => {
                return self.strided(blocks);
            }
            [Entry::Repeat { count, stride, body }] if continued(*count, *stride) => {
                return self.repeated(body, *stride);
            }
            _ => {}
        }
        let size = body.iter().map(Entry::size).sum();
        if size > LONGEST_UNIT || body.iter().map(Entry::run_count).sum::<usize>() > MOST_FIELDS {
            return match self.once(body) {
                Node::Windows(windows) if body.iter().all(|entry| entry.as_run().is_some()) => {
                    Node::Windows(windows.repeated(stride))
                }
                body => Node::Loop { size, stride, body: Box::new(body) },
            };
        }
        let mut fields = SmallVec::<[Run; FEW_RUNS]>::new();
        body.iter().for_each(|entry| entry.each_run(0, &mut |run| fields.push(run)));
        self.records(&fields, stride)
    }

    fn strided(&self, blocks: &Blocks) -> Node {
        self.repeated(&[Entry::Blocks(Blocks { count: 1, stride: 0, ..*blocks })], blocks.stride)
    }

    fn records(&self, fields: &[Run], stride: isize) -> Node {
        // Small records share a window.
        let span = fields.iter().map(|field| (field.offset + field.len as isize).abs_diff(fields[0].offset)).max();
        let group = match span {
            Some(span) if span <= WINDOW && stride >= span.max(1) as isize => (WINDOW - span) / stride as usize + 1,
            _ => 1,
        };
        let runs = (0..group).flat_map(|index| {
            fields.iter().map(move |field| Run { offset: field.offset.wrapping_add(step(index, stride)), ..*field })
        });
        let cost = group * fields.iter().map(|field| move_cost(field.len)).sum::<usize>();
        self.windows(runs, step(group, stride), cost).unwrap_or_else(|| Node::Records(Records::new(fields, stride)))
    }

    /// Windows over `runs`, if the processor has them and they cost less than `rival`.
    fn windows(&self, runs: impl Iterator<Item = Run>, stride: isize, rival: usize) -> Option<Node> {
        Windows::new(self.0?, runs, stride, rival / WINDOW_COST).map(Node::Windows)
    }

    /// A single pass over `entries`.
    fn once(&self, entries: &[Entry]) -> Node {
        let mut parts = entries.chunk_by(|a, b| a.as_run().is_some() && b.as_run().is_some()).peekable();
        let node = |part: &[Entry]| match part {
            [Entry::Blocks(Blocks { offset, count: 1, .. })] => Node::Contiguous { offset: *offset },
            [Entry::Blocks(blocks)] => self.strided(blocks),
            [Entry::Repeat { stride, body, .. }] => self.repeated(body, *stride),
            _ => self.list(part.iter().filter_map(Entry::as_run)),
        };
        if parts.peek().is_some_and(|first| first.len() == entries.len()) {
            return node(entries);
        }
        Node::Sequence(Sequence::from_sizes(parts.map(|part| (part.iter().map(Entry::size).sum(), node(part)))))
    }

    /// Runs with no pattern.
    fn list(&self, runs: impl Iterator<Item = Run> + Clone) -> Node {
        // Cutting runs into equal units spares a branch on each length. It suits picks of which some were neighbours.
        let (mut unit, mut size, mut count) = (0, 0, 0);
        for run in runs.clone() {
            (unit, size, count) = (greatest_common_divisor(run.len, unit), size + run.len, count + 1);
        }
        let list_cost = count * DISPATCH_COST + size / 32;
        // A rival's cost is capped by the count, so that no table grows with the data.
        let cap = list_cost.min(count * 2 * DISPATCH_COST);
        let gather_cost = (size / unit).saturating_mul(move_cost(unit));
        let gather = unit <= LONGEST_UNIT && (gather_cost <= cap || size / unit == count);
        self.windows(runs.clone(), 0, if gather { gather_cost.min(cap) } else { cap })
            .or_else(|| gather.then(|| Gather::new(runs.clone(), unit))?.map(Node::Gather))
            .unwrap_or_else(|| Node::Runs(RunList::new(runs)))
    }
}

fn greatest_common_divisor(mut a: usize, mut b: usize) -> usize {
    while b != 0 && a != b {
        (a, b) = (b, a % b);
    }
    a
}
