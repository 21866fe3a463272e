//! Which bytes belong to a window.

use std::ops::Range;

use crate::shape::Segment;

/// An attached region's address and length. A window keeps them in order, and they may overlap.
pub type Attachment = [usize; 2];

#[derive(Clone, Copy)]
pub enum Bounds<'a> {
    Size(usize),
    Attached(&'a [Attachment]),
}

impl Bounds<'_> {
    #[inline]
    pub fn hold(self, segments: &[Segment]) -> bool {
        segments.iter().all(|segment| {
            segment.hull().is_some_and(|hull| match self {
                Self::Size(size) => hull.end <= size,
                Self::Attached(regions) => {
                    is_in_one(regions, &hull) || segment.blocks().all(|at| is_attached(regions, at..at + segment.len()))
                }
            })
        })
    }
}

fn is_in_one(regions: &[Attachment], bytes: &Range<usize>) -> bool {
    let before = &regions[..regions.partition_point(|&[start, _]| start <= bytes.start)];
    before.last().is_some_and(|&[start, len]| bytes.end - start <= len)
}

fn is_attached(regions: &[Attachment], bytes: Range<usize>) -> bool {
    let extend =
        |reached: usize, &[start, len]: &Attachment| if start <= reached { reached.max(start + len) } else { reached };
    is_in_one(regions, &bytes) || regions.iter().fold(bytes.start, extend) >= bytes.end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regions_that_touch_or_overlap_count_as_one() {
        let regions = [[100, 50], [110, 5], [150, 10], [200, 10]];
        let holds = |offset, len| Bounds::Attached(&regions).hold(&[Segment::run(offset, len)]);
        assert!(holds(100, 60) && holds(120, 10) && holds(209, 1));
        assert!(!holds(99, 2) && !holds(155, 6) && !holds(150, 60) && !holds(210, 1) && !holds(-1, 1));
        assert!(Bounds::Size(8).hold(&[Segment::run(0, 8)]) && !Bounds::Size(8).hold(&[Segment::run(1, 8)]));
    }
}
