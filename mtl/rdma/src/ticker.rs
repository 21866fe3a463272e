//! The thread that keeps a UD queue pair answering while its rank computes.

use crate::Error;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Short enough to mend a lost packet soon, and long enough to take under a thousandth of a core.
pub const TICK: Duration = Duration::from_millis(10);

/// Checks of a silent peer, about a second apart, for each probe: rare enough to cost a waiting job nothing.
pub const CHECKS_PER_PROBE: u8 = 5;

/// Ticks that are late by up to this much are made up, which covers a wait for a busy core. A longer gap
/// means that we were stopped, and a burst of ticks would spend the patience before any peer could answer.
const MOST_MADE_UP: Duration = Duration::from_millis(100);

/// The longest wait between repeats of a call, in ticks, and so the longest that a peer which resumes waits for one.
pub const LONGEST_WAIT: u8 = 50;

/// A panic aborts the process, so a poisoned lock is seen only by tests that have already failed.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Ticker {
    running: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    starter: u32,
}

impl Ticker {
    pub fn start(mut tick: impl FnMut() + Send + 'static) -> Result<Self, Error> {
        let (stop, stopped) = mpsc::channel();
        let run = move || {
            let mut due = Instant::now() + TICK;
            while stopped.recv_timeout(due.saturating_duration_since(Instant::now())) == Err(RecvTimeoutError::Timeout)
            {
                tick();
                due = next_due(due, Instant::now());
            }
        };
        let thread = without_signals(|| thread::Builder::new().name("rustmx-ud".into()).spawn(run))
            .map_err(|error| Error(format!("cannot start a thread: {error}; check `ulimit -u`")))?;
        Ok(Self { running: Some((stop, thread)), starter: std::process::id() })
    }

    pub fn stop(&mut self) {
        let running = self.running.take();
        if self.starter != std::process::id() {
            // A forked child has no such thread.
            std::mem::forget(running);
        } else if let Some((stop, thread)) = running {
            drop(stop);
            // Its panic has been reported already.
            let _ = thread.join();
        }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Counts from when the last tick was `due`, so that neither its work nor a late wake stretches the period.
fn next_due(due: Instant, now: Instant) -> Instant {
    due + TICK + now.saturating_duration_since(due + TICK + MOST_MADE_UP)
}

/// A new thread inherits the mask, so the program's signals go on reaching only its own threads.
#[allow(unsafe_code)]
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: zero is a valid signal set, and both sets outlive the calls.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_wakes_do_not_stretch_the_patience() {
        let start = Instant::now();
        let (mut due, mut now) = (start, start);
        for tick in 0..crate::patience::WORRY {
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
