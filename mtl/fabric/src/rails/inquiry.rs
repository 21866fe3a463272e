//! Settles which of the ranked pairs to one peer work, from rounds of echoes. It does no I/O and reads no clock.
//!
//! A pair is ruled out only by staying silent while the peer replies on another, so a peer that is stopped or slow
//! loses none. Each end asks for itself and so finds the same pairs. If one of them should miss a pair, frames still
//! arrive, since each way has its own lane, and reads still work, since a key names its interface.

use smallvec::SmallVec;

use crate::rails::pairing::{Pair, choose};
use crate::rails::ports::MOST_RAILS;

/// Rounds that a pair must miss while the peer replies on another. They take 0.3 s, which outlasts a burst of losses.
const MISSES: u8 = 8;
/// Until this round, only the pairs that would be chosen are tried: on RoCE, the kernel may take a second to find
/// that another has no route.
const WIDENING: u8 = 4;
/// Answered rounds for which reads wait to learn of more rails, and ticks of silence for which they do.
const READS_WAIT: (u8, u32) = (3, 100);
/// In ticks.
const LONGEST_WAIT: u32 = 50;

struct Trial {
    pair: Pair,
    /// It never changes once it is known, so a pair that has been settled stays so.
    works: Option<bool>,
    asked: bool,
    misses: u8,
}

pub struct Inquiry {
    trials: Vec<Trial>,
    rounds: u8,
    answered_rounds: u8,
    replied: bool,
    /// Ticks left of this round.
    wait: u32,
    /// Ticks since the last reply.
    pub silence: u32,
}

impl Inquiry {
    pub fn new(ranked: &[Pair]) -> Self {
        let trials = ranked.iter().map(|&pair| Trial { pair, works: None, asked: false, misses: 0 }).collect();
        Self { trials, rounds: 0, answered_rounds: 0, replied: false, wait: 0, silence: 0 }
    }

    pub fn learn(&mut self, works: impl Fn(Pair) -> Option<bool>) {
        self.trials.iter_mut().for_each(|trial| trial.works = trial.works.or_else(|| works(trial.pair)));
    }

    pub fn note_reply(&mut self) {
        (self.replied, self.silence) = (true, 0);
    }

    /// What will be chosen if no more are ruled out.
    pub fn hoped(&self) -> SmallVec<[Pair; MOST_RAILS]> {
        choose(self.trials.iter().filter(|trial| trial.works != Some(false)).map(|trial| trial.pair))
    }

    /// The first of those, as far as they are known to work.
    pub fn settled(&self) -> SmallVec<[Pair; MOST_RAILS]> {
        let works = |pair: &Pair| self.trials.iter().any(|trial| trial.pair == *pair && trial.works == Some(true));
        self.hoped().into_iter().take_while(works).collect()
    }

    pub fn is_over(&self) -> bool {
        self.settled().len() == self.hoped().len()
    }

    pub fn holds_reads(&self) -> bool {
        self.settled().is_empty() || (self.answered_rounds < READS_WAIT.0 && self.silence < READS_WAIT.1)
    }

    /// Lets up to `ticks` of this round pass, and returns how many did. The time after it is not held against the peer.
    pub fn pass(&mut self, ticks: u32) -> u32 {
        let ticks = ticks.min(self.wait);
        self.wait -= ticks;
        ticks
    }

    /// If it is time, ends a round and starts the next. `ask` says whether a request left, or `None` if there is no
    /// route. Returns the pairs that this has ruled out.
    pub fn next_round(&mut self, mut ask: impl FnMut(Pair) -> Option<bool>) -> Vec<Pair> {
        let mut ruled_out = Vec::new();
        if self.wait > 0 {
            return ruled_out;
        }
        let replied = std::mem::take(&mut self.replied);
        self.answered_rounds = self.answered_rounds.saturating_add(replied.into());
        for trial in &mut self.trials {
            trial.misses += u8::from(std::mem::take(&mut trial.asked) && replied && trial.works.is_none());
            if trial.misses == MISSES && trial.works.is_none() {
                trial.works = Some(false);
                ruled_out.push(trial.pair);
            }
        }
        if self.is_over() {
            return ruled_out;
        }
        let (hoped, settled, wide) = (self.hoped(), self.settled(), self.rounds >= WIDENING);
        // Its reply shows that the peer is listening.
        let witness = self.trials.iter().position(|trial| trial.works == Some(true));
        for (index, trial) in self.trials.iter_mut().enumerate() {
            let may_serve =
                hoped.contains(&trial.pair) || (wide && settled.iter().all(|&one| trial.pair.goes_with(one)));
            if witness == Some(index) || (trial.works.is_none() && may_serve) {
                match ask(trial.pair) {
                    None if trial.works.is_none() => {
                        trial.works = Some(false);
                        ruled_out.push(trial.pair);
                    }
                    left => trial.asked = left == Some(true),
                }
            }
        }
        let doublings = if replied { self.answered_rounds / 2 } else { self.rounds };
        self.wait = (1 << doublings.min(8)).min(LONGEST_WAIT);
        self.rounds = self.rounds.saturating_add(1);
        ruled_out
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rails::pairing::tests::two_by_two;

    /// Runs it for up to `ticks`, on a network that echoes where `works` says so. Returns the ticks that it took.
    fn run(inquiry: &mut Inquiry, ticks: u32, mut works: impl FnMut(Pair) -> bool) -> Option<u32> {
        (0..ticks).find(|_| {
            let mut echoed = Vec::new();
            inquiry.next_round(|pair| {
                echoed.extend(works(pair).then_some(pair));
                Some(true)
            });
            inquiry.learn(|pair| echoed.contains(&pair).then_some(true));
            echoed.iter().for_each(|_| inquiry.note_reply());
            inquiry.pass(1);
            inquiry.is_over()
        })
    }

    fn settled(inquiry: &Inquiry) -> Vec<(u8, u8)> {
        inquiry.settled().iter().map(|pair| (pair.ours, pair.theirs)).collect()
    }

    #[test]
    fn a_right_guess_takes_one_request_on_each_rail() {
        let (mut inquiry, mut requests) = (Inquiry::new(&two_by_two()), 0);
        let echo = |_| {
            requests += 1;
            true
        };
        assert_eq!(run(&mut inquiry, 9, echo), Some(0));
        assert_eq!((settled(&inquiry), requests), (vec![(0, 0), (1, 1)], 2));
    }

    #[test]
    fn swapped_cables_are_found_within_a_second() {
        let mut inquiry = Inquiry::new(&two_by_two());
        assert!(run(&mut inquiry, 100, |pair| pair.ours != pair.theirs).is_some());
        assert_eq!(settled(&inquiry), [(0, 1), (1, 0)]);
    }

    #[test]
    fn a_stopped_peer_loses_no_pair() {
        let mut inquiry = Inquiry::new(&two_by_two());
        assert_eq!(run(&mut inquiry, 60_000, |_| false), None);
        assert!(inquiry.holds_reads() && run(&mut inquiry, 51, |_| true).is_some());
        assert_eq!(settled(&inquiry), [(0, 0), (1, 1)]);
    }

    #[test]
    fn losses_do_not_rule_a_pair_out() {
        let (mut inquiry, mut losses) = (Inquiry::new(&two_by_two()), 1..MISSES);
        assert!(run(&mut inquiry, 100, |pair| (pair.ours, pair.theirs) != (0, 0) || losses.next().is_none()).is_some());
        assert_eq!(settled(&inquiry), [(0, 0), (1, 1)]);
    }

    #[test]
    fn the_lane_does_not_wait_for_its_helpers() {
        let mut inquiry = Inquiry::new(&two_by_two());
        let only_the_lane = |pair: Pair| (pair.ours, pair.theirs) == (0, 0);
        assert_eq!((run(&mut inquiry, 1, only_the_lane), settled(&inquiry)), (None, vec![(0, 0)]));
        assert!(inquiry.holds_reads());
        assert_eq!((run(&mut inquiry, 6, only_the_lane), inquiry.holds_reads()), (None, false));
    }
}
