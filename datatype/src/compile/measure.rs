//! The size and span of a description. This is the only arithmetic that checks for overflow; later passes rely on it.

use crate::layout::Entry;

/// Packed bytes, and the offsets `low..high` that enclose them. Every figure, and `high - low`, fits an `isize`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Measure {
    pub size: usize,
    pub low: isize,
    pub high: isize,
}

impl Measure {
    /// `None` on overflow. Entries of no bytes count for nothing, wherever they lie.
    pub fn of(entries: &[Entry]) -> Option<Self> {
        entries.iter().try_fold(Self::default(), |sum, entry| match entry {
            Entry::Blocks(blocks) if blocks.count == 0 => Some(sum),
            Entry::Repeat { count: 0, .. } => Some(sum),
            Entry::Blocks(blocks) => {
                let one = Self::new(blocks.len, blocks.offset, blocks.offset.checked_add_unsigned(blocks.len)?)?;
                sum.followed_by(one.repeated(blocks.count, blocks.stride)?)
            }
            Entry::Repeat { count, stride, body } => sum.followed_by(Self::of(body)?.repeated(*count, *stride)?),
        })
    }

    fn new(size: usize, low: isize, high: isize) -> Option<Self> {
        isize::try_from(size).ok()?;
        high.checked_sub(low)?;
        Some(Self { size, low, high })
    }

    fn repeated(self, count: usize, stride: isize) -> Option<Self> {
        if self.size == 0 {
            return Some(self);
        }
        let reach = isize::try_from(count - 1).ok()?.checked_mul(stride)?;
        let (low, high) = (self.low.checked_add(reach.min(0))?, self.high.checked_add(reach.max(0))?);
        Self::new(self.size.checked_mul(count)?, low, high)
    }

    fn followed_by(self, next: Self) -> Option<Self> {
        match (self.size, next.size) {
            (_, 0) => Some(self),
            (0, _) => Some(next),
            _ => Self::new(self.size + next.size, self.low.min(next.low), self.high.max(next.high)),
        }
    }
}
