//! Finds out how far away a peer's core is, by timing a cache line that it has just written.
//!
//! Between cores that share a cache, ordinary stores into a ring are fastest. Between those that do not, winning each
//! line back from the reader takes several times as long as sending it through memory. The system's own topology
//! cannot tell us: ranks may be unbound, and a virtual machine's cores move.

use std::time::{Duration, Instant};

use rustmx_transport::Stores;

/// A line comes from a shared cache in 20 to 70 ns, and from another die or socket in over 100, as from memory.
const FAR: Duration = Duration::from_nanos(85);
/// Far samples in a row that turn the choice round.
const CONVICTION: i8 = 8;
/// A near sample counts for this many. A busy memory often makes a near line look far, but little makes a far one look near.
const NEAR_WEIGHT: i8 = 4;

#[derive(Default)]
pub struct Distance {
    /// Far samples less near ones, within `CONVICTION` of zero.
    votes: i8,
}

impl Distance {
    pub fn stores(&self) -> Stores {
        if self.votes > 0 { Stores::Streaming } else { Stores::Cached }
    }

    /// `fetch` loads the line, and says whether the peer had written to it since the last load.
    pub fn sample(&mut self, fetch: impl FnOnce() -> bool) {
        // The first reading only brings the clock's own data into the cache.
        let [_, idle, before] = [(); 3].map(|()| Instant::now());
        let written = fetch();
        let took = before.elapsed().saturating_sub(before - idle);
        if written {
            self.vote(took >= FAR);
        }
    }

    fn vote(&mut self, far: bool) {
        self.votes = (self.votes + if far { 1 } else { -NEAR_WEIGHT }).clamp(1 - CONVICTION, CONVICTION);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stray_samples_do_not_turn_the_choice_but_a_move_does() {
        let mut distance = Distance::default();
        let mut after = |samples: &[bool]| {
            samples.iter().for_each(|&far| distance.vote(far));
            distance.stores()
        };
        assert_eq!(after(&[false, true, true, true].repeat(100)), Stores::Cached);
        assert_eq!(after(&[true; 100]), Stores::Streaming);
        assert_eq!(after(&[false]), Stores::Streaming);
        assert_eq!(after(&[false]), Stores::Cached);
    }
}
