//! Judges a peer that owes an answer and gives none.

use std::time::{Duration, Instant};

/// No congested network or busy node explains so long a silence.
const WORRYING: Duration = Duration::from_secs(20);
/// A longer time between judgements means that we were stopped or computing, which is not held against the peer.
const LONGEST_STEP: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Silence {
    watched: Duration,
    last: Option<Instant>,
    warned: bool,
}

pub enum Verdict {
    Wait,
    Warn(String),
    GiveUp(String),
}

impl Silence {
    /// `unanswered` is the time since the peer's last answer, if it owes one.
    pub fn judge(&mut self, unanswered: Option<Duration>, timeout: Option<Duration>) -> Verdict {
        let Some(unanswered) = unanswered else {
            *self = Self::default();
            return Verdict::Wait;
        };
        let step = self.last.replace(Instant::now()).map_or(Duration::ZERO, |last| last.elapsed().min(LONGEST_STEP));
        self.watched = (self.watched + step).min(unanswered);
        let fact = format!("it does not answer for {} s", self.watched.as_secs());
        match timeout {
            Some(timeout) if self.watched >= timeout => Verdict::GiveUp(format!(
                "{fact}; the process, its node or a link is down; if it was only stopped, raise mtl_rustmx_peer_timeout"
            )),
            _ if self.watched < WORRYING || std::mem::replace(&mut self.warned, true) => Verdict::Wait,
            _ => {
                let end =
                    timeout.map_or("never given up".into(), |time| format!("given up after {} s", time.as_secs()));
                Verdict::Warn(format!("{fact}, and may be stopped or dead. It is {end} (mtl_rustmx_peer_timeout)"))
            }
        }
    }
}
