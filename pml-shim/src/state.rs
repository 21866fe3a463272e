//! The process's one engine, and who may use it when.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustmx_engine::Engine;
use rustmx_fabric::Transports;
use spin::mutex::SpinMutex;
use spin::relax::Yield;

use crate::buffer::MpiBuffer;
use crate::host::Finished;
use crate::plans::Plans;

pub struct Shim {
    pub engine: Engine<Transports, MpiBuffer>,
    pub plans: Plans,
    /// Completions that only progress may announce.
    pub deferred: VecDeque<Finished>,
    /// The setting of that name.
    pub progress_thread: bool,
}

/// Who shares the engine with the thread that is calling.
#[derive(Default)]
struct Sharing {
    /// Other threads of the program, under `MPI_THREAD_MULTIPLE`.
    threads: bool,
    courier: bool,
    /// The courier is the windows' progress thread too, and so stays though nothing is owed.
    serves_windows: bool,
    /// The program has called since the courier last came.
    called: bool,
}

struct Global(UnsafeCell<Option<Shim>>);

// SAFETY: it is reached under `LOCK` while it is shared, and otherwise MPI's thread level promises one caller at a time.
unsafe impl Sync for Global {}

static SHIM: Global = Global(UnsafeCell::new(None));
/// Unlocks with a plain store. A lock that sleeps needs an atomic swap, which would wait for the frame just written.
static LOCK: SpinMutex<Sharing, Yield> =
    SpinMutex::new(Sharing { threads: false, courier: false, serves_windows: false, called: false });
/// Whether calls take `LOCK`. Without threads, only the program's own calls change it.
static SHARED: AtomicBool = AtomicBool::new(false);

/// # Safety
/// No call is using the shim.
pub unsafe fn start(shim: Shim, threads: bool) {
    let mut sharing = LOCK.lock();
    *sharing = Sharing { threads, ..Sharing::default() };
    SHARED.store(threads, Relaxed);
    // SAFETY: the caller's promise, and the courier waits for the lock.
    unsafe { *SHIM.0.get() = Some(shim) };
}

/// # Safety
/// No call is using the shim.
pub unsafe fn stop() -> Option<Shim> {
    let mut sharing = LOCK.lock();
    sharing.courier = false;
    // SAFETY: as in `start`.
    let mut shim = unsafe { (*SHIM.0.get()).take() }?;
    shim.engine.catch_up();
    Some(shim)
}

/// # Safety
/// No call is using the shim.
pub unsafe fn share_with_threads() {
    LOCK.lock().threads = true;
    SHARED.store(true, Relaxed);
}

/// Lets the courier in until the engine owes nothing.
///
/// # Safety
/// This thread has not borrowed the shim.
pub unsafe fn share_with_courier() {
    let mut sharing = LOCK.lock();
    (sharing.courier, sharing.called) = (true, true);
    SHARED.store(true, Relaxed);
}

/// Takes effect once the courier is summoned.
///
/// # Safety
/// This thread has not borrowed the shim.
pub unsafe fn serve_windows(serves: bool) {
    LOCK.lock().serves_windows = serves;
}

/// Lends the shim to `work`.
///
/// # Safety
/// The caller is inside an MPI call that keeps to the job's thread level, and `work` does not reach this again.
#[inline(always)]
pub unsafe fn with<R>(work: impl FnOnce(&mut Shim) -> R) -> R {
    if SHARED.load(Relaxed) {
        // Wrapped anew, so that only this branch lays out the captures in memory.
        #[allow(clippy::redundant_closure)]
        return with_lock(
            #[inline(always)]
            move |shim| work(shim),
        );
    }
    // SAFETY: the caller's promise, and nobody shares the shim.
    work(unsafe { borrow() })
}

/// Has a copy of `work` to itself, so that a job without threads spends nothing on them.
#[inline(never)]
fn with_lock<R>(work: impl FnOnce(&mut Shim) -> R) -> R {
    let mut sharing = LOCK.lock();
    // SAFETY: we hold the lock, and so does everybody else who comes.
    let shim = unsafe { borrow() };
    if sharing.courier {
        relieve_courier(&mut sharing, shim);
    }
    work(shim)
}

#[cold]
fn relieve_courier(sharing: &mut Sharing, shim: &mut Shim) {
    shim.engine.catch_up();
    (sharing.courier, sharing.called) = (sharing.serves_windows || shim.engine.owes(), true);
    SHARED.store(sharing.threads || sharing.courier, Relaxed);
}

/// The courier's turn: `None` if it is not wanted, and otherwise how much it did and whether it serves windows. It leaves
/// a busy program alone.
pub fn deliver() -> Option<(usize, bool)> {
    let mut sharing = LOCK.lock();
    // SAFETY: while the courier is let in, every call takes the lock that we hold.
    let engine = &mut sharing.courier.then(|| unsafe { borrow() })?.engine;
    let is_wanted = sharing.serves_windows || engine.owes();
    let events = is_wanted.then(|| if std::mem::take(&mut sharing.called) { 0 } else { engine.progress_unattended() });
    events.map(|events| (events, sharing.serves_windows))
}

/// # Safety
/// Nobody else uses the shim while the borrow lasts.
unsafe fn borrow<'a>() -> &'a mut Shim {
    // SAFETY: the caller's promise.
    unsafe { &mut *SHIM.0.get() }.as_mut().expect("Open MPI calls between init and finalize")
}
