//! Finds out how far away a peer's core is, by timing a cache line that it has just written.
//!
//! Between cores that share a cache, ordinary stores into a ring are fastest. Between those that do not, winning each
//! line back from the reader takes several times as long as sending it through memory. The system's own topology
//! cannot tell us: ranks may be unbound, and a virtual machine's cores move.

use std::time::{Duration, Instant};

use rustmx_memory::machine;
use rustmx_transport::{Pace, Stores};

/// A line comes from a shared cache in 20 to 70 ns, and from another die or socket in over 100, as from memory.
const FAR: Duration = Duration::from_nanos(85);
/// Far samples in a row that turn the choice round.
const CONVICTION: i8 = 8;
/// A near sample counts for this many. A busy memory often makes a near line look far, but little makes a far one look near.
const NEAR_WEIGHT: i8 = 4;

/// What both sides spend on a frame, beside its copies and its slot's journey.
const HANDLING: Duration = Duration::from_nanos(20);

/// The shortest and the longest first step of a growing frame.
const FIRST_STEPS: (u32, u32) = (2 << 10, 8 << 10);

pub struct Distance {
    /// Far samples less near ones, within `CONVICTION` of zero.
    votes: i8,
    /// A running mean of the samples.
    journey: Duration,
    pub pace: Pace,
}

impl Default for Distance {
    fn default() -> Self {
        let journey = FAR / 2;
        Self { votes: 0, journey, pace: pace(0, journey) }
    }
}

fn time<R>(work: impl FnOnce() -> R) -> (R, Duration) {
    // The first reading only brings the clock's own data into the cache.
    let [_, idle, before] = [(); 3].map(|()| Instant::now());
    (work(), before.elapsed().saturating_sub(before - idle))
}

fn pace(votes: i8, journey: Duration) -> Pace {
    let stores = if votes > 0 { Stores::Streaming } else { Stores::Cached };
    let frame_cost = machine().bytes_in(HANDLING + journey);
    // The first step ends about when word of its frame has reached the reader.
    let first_step = (frame_cost / 2).next_power_of_two().clamp(FIRST_STEPS.0, FIRST_STEPS.1);
    Pace { stores, frame_cost, gathers: false, first_step: Some(first_step) }
}

/// For the verbose log.
pub fn describe_steps() -> String {
    let [near, far] = [FAR / 2, 2 * FAR].map(|journey| pace(0, journey).first_step.unwrap_or(0) >> 10);
    format!("measured: a long message's first piece is about {near} KiB to a near core and {far} KiB to a far one")
}

impl Distance {
    /// `fetch` loads the line, and says whether the peer had written to it since the last load.
    pub fn sample(&mut self, fetch: impl FnOnce() -> bool) {
        if let (true, took) = time(fetch) {
            self.note(took);
        }
    }

    fn note(&mut self, took: Duration) {
        self.votes = (self.votes + if took >= FAR { 1 } else { -NEAR_WEIGHT }).clamp(1 - CONVICTION, CONVICTION);
        // A longer sample has met an interrupt.
        self.journey = (self.journey * 7 + took.min(4 * FAR)) / 8;
        self.pace = pace(self.votes, self.journey);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stray_samples_do_not_turn_the_choice_but_a_move_does() {
        let mut distance = Distance::default();
        let mut after = |samples: &[bool]| {
            samples.iter().for_each(|&far| distance.note(if far { 2 * FAR } else { FAR / 3 }));
            distance.pace
        };
        let mostly_near = after(&[false, true, true, true].repeat(100));
        let far = after(&[true; 100]);
        assert_eq!((mostly_near.stores, far.stores), (Stores::Cached, Stores::Streaming));
        assert_eq!(after(&[false]).stores, Stores::Streaming);
        assert_eq!(after(&[false]).stores, Stores::Cached);
        assert!(after(&[false; 100]).frame_cost < far.frame_cost / 2);
    }
}
