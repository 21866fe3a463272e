//! The words through which the ranks of a node take turns at one rank's window.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

/// In the lock's word, beside the count of those who share it.
const EXCLUSIVE: u32 = 1 << 31;
/// How long a newcomer leaves a free lock to those who were waiting. No longer, since they may wait for the newcomer.
const COURTESY: Duration = Duration::from_micros(200);
/// An accumulate of one piece ends within so many, unless its process has lost the core.
const SPINS: u32 = 2000;

/// All zero at first.
#[repr(C, align(128))]
pub struct Control {
    /// Held for each piece of an accumulate, by whichever process carries it out, and while attachments are read.
    guard: AtomicBool,
    /// Counts changes to a dynamic window's list of attachments, and says where in its process that lies.
    pub version: AtomicU64,
    pub attachments: [AtomicUsize; 2],
    /// Some of the window has been on a GPU, where the kernel cannot reach it for a neighbour.
    pub has_gpu_memory: AtomicBool,
    /// MPI's lock.
    lock: AtomicU32,
    waiters: AtomicU32,
}

pub struct Guard<'a>(&'a AtomicBool);

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

/// One who wants MPI's lock.
pub struct Claimant {
    pub exclusive: bool,
    waits_since: Option<Instant>,
}

impl Claimant {
    pub fn new(exclusive: bool) -> Self {
        Self { exclusive, waits_since: None }
    }
}

impl Control {
    #[inline]
    pub fn guard(&self) -> Guard<'_> {
        while self.guard.swap(true, Acquire) {
            if !(0..SPINS).inspect(|_| std::hint::spin_loop()).any(|_| !self.guard.load(Relaxed)) {
                std::thread::yield_now();
            }
        }
        Guard(&self.guard)
    }

    /// After `false`, the claimant must try again or give up.
    pub fn try_lock(&self, claimant: &mut Claimant) -> bool {
        let others = self.waiters.load(Relaxed) - u32::from(claimant.waits_since.is_some());
        let may_try = others == 0 || claimant.waits_since.is_some_and(|since| since.elapsed() >= COURTESY);
        let take = |word| match claimant.exclusive {
            true => (word == 0).then_some(EXCLUSIVE),
            false => (word < EXCLUSIVE).then_some(word + 1),
        };
        let taken = may_try && self.lock.fetch_update(Acquire, Relaxed, take).is_ok();
        if taken {
            self.give_up(claimant);
        } else if claimant.waits_since.is_none() {
            claimant.waits_since = Some(Instant::now());
            self.waiters.fetch_add(1, Relaxed);
        }
        taken
    }

    pub fn give_up(&self, claimant: &mut Claimant) {
        if claimant.waits_since.take().is_some() {
            self.waiters.fetch_sub(1, Relaxed);
        }
    }

    pub fn unlock(&self, exclusive: bool) {
        self.lock.fetch_sub(if exclusive { EXCLUSIVE } else { 1 }, Release);
    }
}

/// Settles who carries out each frame from one origin to one target: the count of frames taken, above a busy bit.
#[repr(C, align(64))]
pub struct Turn(AtomicU64);

impl Turn {
    /// Runs `work` unless the origin has taken this frame back.
    #[inline]
    pub fn serve<R>(&self, frame: u64, work: impl FnOnce() -> R) -> Option<R> {
        self.0.compare_exchange(frame << 1, frame << 1 | 1, Acquire, Relaxed).ok()?;
        let result = work();
        self.0.store((frame + 1) << 1, Release);
        Some(result)
    }

    /// `None` while the target is at work on one.
    pub fn taken(&self) -> Option<u64> {
        Some(self.0.load(Acquire)).filter(|word| word & 1 == 0).map(|word| word >> 1)
    }

    /// Takes back the frames from `taken` up to `sent`, unless the target has moved on.
    pub fn take_back(&self, taken: u64, sent: u64) -> bool {
        self.0.compare_exchange(taken << 1, sent << 1, Acquire, Relaxed).is_ok()
    }
}
