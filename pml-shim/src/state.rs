//! The process's one engine, and the rule that completions fire only after its borrow and lock have ended.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use rustmx::internal::Router;
use rustmx_engine::{Buffer, Completion, Engine, Outcome, Pattern};
use spin::mutex::SpinMutex;
use spin::relax::Yield;

use crate::buffer::MpiBuffer;
use crate::host::{Ending, Host, Request, Status};
use crate::plans::Plans;

pub struct Shim {
    pub engine: Engine<Router, MpiBuffer>,
    pub plans: Plans,
    pub shortcut_allowed: bool,
}

struct Global(UnsafeCell<Option<Shim>>);

// SAFETY: it is reached under `LOCK`, or else MPI's thread level promises one caller at a time.
unsafe impl Sync for Global {}

static SHIM: Global = Global(UnsafeCell::new(None));
/// Unlocks with a plain store. A lock that sleeps needs an atomic swap, which would wait for the frame just written.
static LOCK: SpinMutex<(), Yield> = SpinMutex::new(());
static THREADED: AtomicBool = AtomicBool::new(false);
static HOST: AtomicPtr<Host> = AtomicPtr::new(std::ptr::null_mut());

pub fn start(shim: Shim, host: &'static Host, threaded: bool) {
    HOST.store(std::ptr::from_ref(host).cast_mut(), Relaxed);
    THREADED.store(threaded, Relaxed);
    let _guard = LOCK.lock();
    // SAFETY: we hold the lock, and no call that borrows the shim reaches this one.
    unsafe { *SHIM.0.get() = Some(shim) };
}

pub fn stop() -> Option<Shim> {
    let _guard = LOCK.lock();
    // SAFETY: as in `start`.
    unsafe { (*SHIM.0.get()).take() }
}

#[inline]
pub fn host() -> &'static Host {
    // SAFETY: `start` stored a static reference before any operation could begin.
    unsafe { &*HOST.load(Relaxed) }
}

/// Lends the shim to `work`, which must not reach `Host::complete`.
#[inline(always)]
pub fn with<R>(work: impl FnOnce(&mut Shim) -> R) -> R {
    if THREADED.load(Relaxed) {
        // Wrapped anew, so that only this branch lays out the captures in memory.
        #[allow(clippy::redundant_closure)]
        return with_lock(
            #[inline(always)]
            move |shim| work(shim),
        );
    }
    // SAFETY: MPI's thread level promises one caller at a time.
    unsafe { lend(work) }
}

/// Has a copy of `work` to itself, so that a job without threads spends nothing on them.
#[inline(never)]
fn with_lock<R>(work: impl FnOnce(&mut Shim) -> R) -> R {
    let _guard = LOCK.lock();
    // SAFETY: we hold the lock.
    unsafe { lend(work) }
}

/// # Safety
/// No other thread is in here.
#[inline(always)]
unsafe fn lend<R>(work: impl FnOnce(&mut Shim) -> R) -> R {
    // SAFETY: the caller's promise, and `work` does not call back.
    work(unsafe { &mut *SHIM.0.get() }.as_mut().expect("Open MPI calls between init and finalize"))
}

/// Like `with`, and then completes whatever has finished.
#[inline(always)]
pub fn run<R>(work: impl FnOnce(&mut Shim) -> R) -> R {
    let (result, finished) = with(
        #[inline(always)]
        move |shim| (work(shim), shim.engine.has_completions()),
    );
    if finished {
        complete_all();
    }
    result
}

/// Like `with`, for work that starts `request`: completes it if it has finished, and leaves the others to `run`.
/// Their callbacks might want a lock that our caller holds, as those of coll/adapt do.
#[inline(always)]
pub fn begin(request: *mut Request, work: impl FnOnce(&mut Shim)) {
    let any_finished = with(
        #[inline(always)]
        move |shim| {
            work(shim);
            shim.engine.has_completions()
        },
    );
    if any_finished {
        complete_only(request);
    }
}

/// Another thread may have come between, and then it or the next progress call does this.
#[inline(never)]
fn complete_only(request: *mut Request) {
    if let Some(finished) = with(|shim| shim.engine.newest_completion(|buffer| buffer.request == request).map(describe))
    {
        complete(finished);
    }
}

#[inline(never)]
fn complete_all() {
    let next = |shim: &mut Shim| Some((describe(shim.engine.next_completion()?), shim.engine.has_completions()));
    while let Some((finished, more)) = with(next) {
        complete(finished);
        if !more {
            break;
        }
    }
}

type Finished = (*mut Request, Ending, Status);

#[inline(always)]
fn complete((request, ending, status): Finished) {
    // SAFETY: the request has waited for this one call. Nothing is borrowed, so it may call back in.
    unsafe { (host().complete)(request, ending, status) };
}

/// Drops the buffer, which needs the lock.
#[inline(always)]
fn describe(Completion { buffer, outcome }: Completion<MpiBuffer>) -> Finished {
    let nothing = Status { source: Pattern::ANY_SOURCE, tag: Pattern::ANY_TAG, len: 0 };
    let (ending, status) = match outcome {
        Outcome::Received(status) => {
            let ending = if status.len > buffer.size() { Ending::Truncated } else { Ending::Received };
            (ending, Status { source: status.source, tag: status.tag, len: status.len.min(buffer.size()) })
        }
        Outcome::Sent => (Ending::Sent, nothing),
        Outcome::Cancelled => (Ending::Cancelled, nothing),
        Outcome::Failed(_) => (Ending::Failed, nothing),
    };
    (buffer.request, ending, status)
}
