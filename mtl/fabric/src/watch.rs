//! Looks up from polling now and then, and tells how long nothing has happened.

use std::ops::Range;
use std::time::{Duration, Instant};

/// Polls between looks at the clock, which then costs too little to measure.
const POLLS_PER_LOOK: u32 = 256;
const POLLS_PER_PUNCTUAL_LOOK: u32 = 8;
/// Between checks on the peers that operations wait for.
const ROUND: Duration = Duration::from_secs(1);
/// A longer gap between looks means that the process was computing, not waiting.
const LONGEST_GAP: Duration = Duration::from_millis(250);

pub struct Look {
    /// Time spent polling since anything happened, at the last look and at this one.
    pub idle: Range<Duration>,
    /// It is time to check on the peers that operations wait for.
    pub starts_round: bool,
}

impl Look {
    /// Whether the process has waited in vain for much of a round.
    pub fn is_stuck(&self) -> bool {
        self.idle.end >= ROUND / 2
    }
}

pub struct Watch {
    period: u32,
    countdown: u32,
    /// Nonzero if anything has happened since the last look.
    events: usize,
    last_look: Instant,
    last_round: Instant,
    idle: Duration,
}

impl Watch {
    pub fn new(punctual: bool) -> Self {
        let (now, period) = (Instant::now(), if punctual { POLLS_PER_PUNCTUAL_LOOK } else { POLLS_PER_LOOK });
        Self { period, countdown: 1, events: 0, last_look: now, last_round: now, idle: Duration::ZERO }
    }

    #[inline(always)]
    pub fn is_due(&mut self, events: usize) -> bool {
        self.events |= events;
        self.countdown -= 1;
        self.countdown == 0
    }

    /// Differs after each poll, and comes round again only after several.
    pub fn polls(&self) -> u32 {
        self.countdown
    }

    pub fn look(&mut self) -> Look {
        self.countdown = self.period;
        let (before, now) = (self.idle, Instant::now());
        let gap = (now - std::mem::replace(&mut self.last_look, now)).min(LONGEST_GAP);
        self.idle = if std::mem::take(&mut self.events) == 0 { before + gap } else { Duration::ZERO };
        let starts_round = now - self.last_round >= ROUND;
        if starts_round {
            self.last_round = now;
        }
        Look { idle: before..self.idle, starts_round }
    }
}
