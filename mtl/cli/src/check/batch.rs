//! The messages that `check` sends over each lane.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::output::size;

/// Where the classes end: inline, one packet or piece, eager, and copied even without the registration cache.
const BOUNDS: [usize; 4] = [256, 8 << 10, 64 << 10, (1 << 20) - 1];
/// No frame's headers are longer, so a frame fills up within this distance of a power of two.
const HEADERS: usize = 64;
/// More than any queue or ring holds, so each wraps and fills.
const BURST: usize = 5000;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Class {
    Sizes { least: usize, most: usize },
    Burst,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
    Expected,
    Unexpected,
    Synchronous,
    /// One sender computes, so that shm's receiver uses single copy.
    Stalled,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Batch {
    pub class: Class,
    pub way: Way,
    pub seed: u64,
}

impl Batch {
    pub fn all(longest: usize) -> Vec<Self> {
        let ends: Vec<_> = BOUNDS.into_iter().filter(|&bound| bound < longest).chain([longest]).collect();
        let starts = [0].into_iter().chain(ends.iter().map(|end| end + 1));
        let mut plans = Vec::new();
        for (least, &most) in starts.zip(&ends) {
            let stalled = (least > BOUNDS[2]).then_some(Way::Stalled);
            let ways = [Way::Expected, Way::Unexpected, Way::Synchronous].into_iter().chain(stalled);
            plans.extend(ways.map(|way| (Class::Sizes { least, most }, way)));
        }
        plans.push((Class::Burst, Way::Unexpected));
        (1..).zip(plans).map(|(seed, (class, way))| Self { class, way, seed }).collect()
    }
}

impl Class {
    pub fn sizes(self) -> Vec<usize> {
        let Self::Sizes { least, most } = self else { return vec![8; BURST] };
        let mut sizes: BTreeSet<_> = (0..=BOUNDS[0]).chain([least, most]).collect();
        for power in (9..usize::BITS - 1).map(|shift| 1 << shift) {
            match power {
                _ if power <= BOUNDS[1] => sizes.extend((power - HEADERS..=power + HEADERS).step_by(4)),
                _ if power <= BOUNDS[2] => sizes.extend([power - 1, power, power + 1]),
                // Ends in the middle of a page, a piece and a word.
                _ => sizes.extend([power + 4099]),
            }
        }
        sizes.range(least..=most).copied().collect()
    }
}

impl fmt::Display for Batch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let way = match self.way {
            Way::Expected => "with receives posted first",
            Way::Unexpected => "sent before their receives",
            Way::Synchronous => "sent synchronously",
            Way::Stalled => "from a sender that computes",
        };
        match self.class {
            Class::Sizes { least, most } => {
                write!(formatter, "messages of {} to {}, {way}", size(least as u64), size(most as u64))
            }
            Class::Burst => write!(formatter, "{BURST} messages of 8 B, {way}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(longest: usize) -> BTreeSet<usize> {
        let batches = Batch::all(longest).into_iter().filter(|batch| batch.way == Way::Expected);
        batches.flat_map(|batch| batch.class.sizes()).collect()
    }

    #[test]
    fn each_threshold_is_met_from_both_sides() {
        let sizes = sizes(4 << 20);
        for threshold in [0, 32, 64, 8 << 10, 32 << 10, 64 << 10, (1 << 20) - 1] {
            assert!(sizes.contains(&threshold) && sizes.contains(&(threshold + 1)), "{threshold}");
        }
    }

    #[test]
    fn the_longest_message_is_the_one_asked_for() {
        for longest in [0, 256, 257, 5000, 1 << 20, 1 << 30] {
            assert_eq!(sizes(longest).last(), Some(&longest));
        }
    }
}
