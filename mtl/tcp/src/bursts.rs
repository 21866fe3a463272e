//! Decides which frames wait for others, so that a burst costs two system calls instead of one for each frame.
//!
//! The first frame of a burst goes at once, and its followers at the next poll. A program that sends a few frames and
//! then computes would leave those to the attendant, so after that has happened twice its bursts are left alone.

use std::time::{Duration, Instant};

/// A frame that comes this soon after another, with no poll between, follows it. A write takes much of that.
const GAP: Duration = Duration::from_micros(50);
/// What a late burst adds to the score, from which each punctual one takes 1. One alone may have met an interrupt.
const LATENESS: u8 = 4;
/// Bursts that are left alone before gathering is tried again.
const SHY_BURSTS: u16 = 256;
/// So many writes take as long as the attendant's nap, so the rest of such a burst gains even if it is late.
const LONG_BURST: u32 = 256;

#[derive(Default)]
pub struct Bursts {
    last: Option<(u32, Instant)>,
    followers: u32,
    lateness: u8,
    shy: u16,
}

impl Bursts {
    /// Whether a frame that comes after so many `polls` should wait for others.
    pub fn gathers(&mut self, polls: u32, now: Instant) -> bool {
        if self.last.replace((polls, now)).is_some_and(|last| last.0 == polls && now - last.1 < GAP) {
            self.followers = self.followers.saturating_add(1);
        } else if std::mem::take(&mut self.followers) > 0 {
            self.shy = self.shy.saturating_sub(1);
        }
        self.followers >= if self.shy > 0 { LONG_BURST } else { 1 }
    }

    /// Gathered frames have gone.
    pub fn note(&mut self, late: bool) {
        self.lateness = if late { self.lateness + LATENESS } else { self.lateness.saturating_sub(1) };
        if self.lateness > LATENESS {
            (self.lateness, self.shy) = (LATENESS, SHY_BURSTS);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_followers_wait_and_not_in_a_program_that_leaves_them() {
        let (mut bursts, now, mut polls) = (Bursts::default(), Instant::now(), 0);
        let mut burst = |bursts: &mut Bursts| {
            polls += 1;
            [(); 3].map(|()| bursts.gathers(polls, now))
        };
        assert_eq!(burst(&mut bursts), [false, true, true]);
        assert!(!bursts.gathers(1, now + GAP));
        bursts.note(true);
        assert_eq!(burst(&mut bursts), [false, true, true]);
        bursts.note(true);
        assert!((1..SHY_BURSTS).all(|_| burst(&mut bursts) == [false; 3]));
        assert_eq!(burst(&mut bursts), [false, true, true]);
    }
}
