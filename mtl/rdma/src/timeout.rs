//! The timers for a peer that owes an answer and gives none, where no card can say that it is gone.
//!
//! Silence is counted in ticks, not read from a clock, so time in which we ourselves were stopped is not held
//! against the peer.

use std::time::Duration;

/// Short enough to mend a lost packet soon, and long enough to take under a thousandth of a core.
pub const TICK: Duration = Duration::from_millis(10);

/// Checks of a silent peer, about a second apart, for each keepalive: rare enough to cost a waiting job nothing.
pub const CHECKS_PER_KEEPALIVE: u8 = 5;

/// The longest wait between repeats of a call, in ticks, and so the longest that a peer which resumes waits for one.
pub const LONGEST_WAIT: u8 = 50;

/// Ticks of silence that are worth a warning: 20 s, which no congested network or busy node explains.
pub const WARNING_TICKS: u32 = 2000;

/// How long a silent peer is waited for. `None` is for ever.
#[derive(Clone, Copy, Debug)]
pub struct PeerTimeout(pub Option<Duration>);

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Wait,
    Warn(String),
    GiveUp(String),
}

impl PeerTimeout {
    /// Counts one more tick of `silence`. Our own port being down is evidence, so that needs no timeout.
    pub fn tick(self, silence: &mut u32, port_is_down: impl FnOnce() -> bool) -> Verdict {
        *silence = silence.saturating_add(1);
        let waited = TICK * *silence;
        let unanswered = || format!("it does not answer for {} s", waited.as_secs_f64());
        if self.0.is_some_and(|timeout| waited >= timeout) {
            let remedy =
                "the process, its node or a link is down; if it was only stopped, raise mtl_rustmx_peer_timeout";
            Verdict::GiveUp(format!("{}; {remedy}", unanswered()))
        } else if silence.is_multiple_of(WARNING_TICKS) && port_is_down() {
            Verdict::GiveUp(unanswered())
        } else if *silence == WARNING_TICKS {
            let end = match self.0 {
                Some(timeout) => format!("It is given up after {} s", timeout.as_secs_f64()),
                None => "It is never given up".into(),
            };
            Verdict::Warn(format!("{}, and may be stopped or dead. {end} (mtl_rustmx_peer_timeout)", unanswered()))
        } else {
            Verdict::Wait
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdicts of an hour, up to the first to give up, with the second at which each came.
    fn verdicts(timeout: Option<u64>, port_goes_down_at: u32) -> Vec<(u32, Verdict)> {
        let (timeout, mut silence, mut all) = (PeerTimeout(timeout.map(Duration::from_secs)), 0, Vec::new());
        for tick in 1..=360_000 {
            match timeout.tick(&mut silence, || tick / 100 >= port_goes_down_at) {
                Verdict::Wait => {}
                Verdict::Warn(words) => all.push((tick / 100, Verdict::Warn(words))),
                last => return all.into_iter().chain([(tick / 100, last)]).collect(),
            }
        }
        all
    }

    #[test]
    fn silence_brings_one_warning_and_then_the_timeout() {
        let all = verdicts(Some(600), u32::MAX);
        let [(20, Verdict::Warn(warning)), (600, Verdict::GiveUp(cause))] = &all[..] else { panic!("{all:?}") };
        assert!(warning.contains("for 20 s") && warning.contains("after 600 s"), "{warning}");
        assert!(cause.contains("for 600 s") && cause.contains("mtl_rustmx_peer_timeout"), "{cause}");
        assert!(matches!(&verdicts(Some(3), u32::MAX)[..], [(3, Verdict::GiveUp(_))]));
        assert!(matches!(&verdicts(None, u32::MAX)[..], [(20, Verdict::Warn(words))] if words.contains("never")));
    }

    #[test]
    fn a_port_that_is_down_needs_no_timeout() {
        assert!(matches!(&verdicts(None, 0)[..], [(20, Verdict::GiveUp(_))]));
        assert!(matches!(&verdicts(None, 50)[..], [(20, Verdict::Warn(_)), (60, Verdict::GiveUp(_))]));
    }
}
