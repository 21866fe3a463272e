//! The thread that keeps a UD QP answering while its rank computes.

use crate::{Error, TICK};
use rustmx_transport::Helper;
use std::time::{Duration, Instant};

/// Ticks that are late by up to this much are made up, which covers a wait for a busy core. A longer gap
/// means that we were stopped, and a burst of ticks would use up the timeout before any peer could answer.
const MOST_MADE_UP: Duration = Duration::from_millis(100);

/// Runs `tick` every [`TICK`].
pub fn start(mut tick: impl FnMut() + Send + 'static) -> Result<Helper, Error> {
    let mut due = Instant::now() + TICK;
    let turn = move || match due.checked_duration_since(Instant::now()) {
        Some(left) => std::thread::park_timeout(left),
        None => {
            tick();
            due = next_due(due, Instant::now());
        }
    };
    Helper::spawn("rustmx-ud", turn)
        .map_err(|error| Error(format!("cannot start a thread: {error}; check `ulimit -u`")))
}

/// Counts from when the last tick was `due`, so that neither its work nor a late wake stretches the period.
fn next_due(due: Instant, now: Instant) -> Instant {
    due + TICK + now.saturating_duration_since(due + TICK + MOST_MADE_UP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_wakes_do_not_stretch_the_timeout() {
        let start = Instant::now();
        let (mut due, mut now) = (start, start);
        for tick in 0..crate::timeout::WARNING_TICKS {
            let delay = Duration::from_millis(if tick % 20 == 0 { 80 } else { 3 });
            now = now.max(due) + delay;
            due = next_due(due, now);
        }
        assert_eq!(due - start, Duration::from_secs(20));
    }

    #[test]
    fn time_spent_stopped_is_not_made_up() {
        let due = Instant::now();
        let now = due + Duration::from_secs(60);
        assert_eq!(now - next_due(due, now), MOST_MADE_UP);
    }
}
