//! When the card works, and in what order.

use std::time::Duration;

use super::Card;
use crate::abi::IBV_QPS_ERR;
use crate::options::Stepping;

/// Often enough to reach most code in a short test, and seldom enough to cost a few microseconds a message.
const LAG_RATE: f64 = 0.02;
/// How often the card looks at what no doorbell announces.
const AUDIT_EVERY: Duration = Duration::from_millis(50);
/// The virtual time that a manual step takes.
const STEP: Duration = Duration::from_millis(1);
/// With `--step progress`, the card steps by itself after this long, for a program that waits elsewhere.
const STEP_UNPROMPTED: Duration = Duration::from_millis(200);

impl Card {
    pub fn watches_doorbells(&self) -> bool {
        self.options.step.is_none() && !self.paused && !self.contexts.is_empty()
    }

    pub(super) fn read_clock(&mut self) {
        if self.options.step != Some(Stepping::Manual) {
            self.now = self.started.elapsed();
        }
    }

    /// Now, or sometimes a little later.
    pub(super) fn lagged(&mut self) -> Duration {
        let rate = self.options.lag_rate.unwrap_or(if self.options.step.is_some() { 0.0 } else { LAG_RATE });
        if self.dice.f64() < rate { self.now + self.options.lag.mul_f64(self.dice.f64()) } else { self.now }
    }

    /// Does what the card does unasked. Returns whether there was anything.
    pub fn work(&mut self) -> bool {
        self.read_clock();
        if self.paused || self.options.step == Some(Stepping::Manual) {
            return false;
        }
        if self.now - self.last_audit > AUDIT_EVERY {
            self.audit();
        }
        if self.options.step.is_none() {
            return self.round();
        }
        let worked = self.now - self.last_step > STEP_UNPROMPTED && self.run_until_quiet();
        self.unprompted_steps += i64::from(worked);
        worked
    }

    /// Does all that can be done now, while the caller waits.
    pub fn step(&mut self) {
        self.read_clock();
        self.steps += 1;
        self.last_step = self.now;
        self.run_until_quiet();
        if self.options.step == Some(Stepping::Manual) {
            let end = self.now + STEP;
            while let Some(due) = self.next_due().filter(|due| *due < end) {
                self.now = self.now.max(due);
                self.run_until_quiet();
            }
            self.now = end;
            self.audit();
        }
    }

    /// Hears the doorbells only once, so that other processes cannot keep a step from ending.
    fn run_until_quiet(&mut self) -> bool {
        let mut worked = self.hear_doorbells();
        while self.serve_all() {
            worked = true;
        }
        worked
    }

    fn round(&mut self) -> bool {
        self.hear_doorbells() | self.serve_all()
    }

    fn serve_all(&mut self) -> bool {
        let mut turns: Vec<_> = self.active.iter().copied().collect();
        self.dice.shuffle(&mut turns);
        turns.into_iter().fold(false, |worked, id| worked | self.serve(id))
            | self.deliver_late_datagrams()
            | self.land_due_writes()
    }

    fn next_due(&self) -> Option<Duration> {
        let queues = self.active.iter().map(|id| &self.qps[id].send);
        let heads =
            queues.flat_map(|send| [send.requests.front().map(|r| r.due), send.completions.front().map(|c| c.0)]);
        let late =
            self.late_datagrams.iter().map(|(due, _)| *due).chain(self.late_writes.front().map(|write| write.due));
        heads.flatten().chain(late).min()
    }

    pub fn until_due(&self) -> Duration {
        self.next_due().map_or(Duration::MAX, |due| due.saturating_sub(self.now))
    }

    fn audit(&mut self) {
        self.last_audit = self.now;
        for id in self.qps.keys().copied().collect::<Vec<_>>() {
            self.audit_doorbell(id);
            if self.qps[&id].state == IBV_QPS_ERR { self.flush_receives(id) } else { self.read_receive_ring(id) }
        }
        for handle in self.srqs.keys().copied().collect::<Vec<_>>() {
            self.read_srq(handle);
        }
        let queues = self.contexts.values_mut().filter_map(|context| context.events.as_mut());
        queues.chain(self.channels.values_mut().map(|(_, queue)| queue)).for_each(super::events::Queue::flush);
    }
}
