//! The process's driver, its settings and its counters.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::cuda::Cuda;
use super::driver::{Driver, Place};

/// Which driver serves an MPI job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    #[default]
    /// NVIDIA's own where Open MPI has chosen CUDA, and otherwise Open MPI's accelerator framework.
    Auto,
    Accelerator,
    None,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub choice: Choice,
    /// Cards may reach GPU memory.
    pub direct: bool,
    /// Bytes of peers' memory that stay mapped. At zero, nothing is shared with peers.
    pub ipc_limit: usize,
}

pub enum Backend {
    Cuda(&'static Cuda),
    /// One that only stages.
    Other(Box<dyn Driver>),
}

static BACKEND: OnceLock<Backend> = OnceLock::new();
static OPTIONS: Mutex<Options> = Mutex::new(Options { choice: Choice::Auto, direct: false, ipc_limit: 0 });

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A later start keeps the first backend.
pub fn start(backend: Backend, options: Options) {
    BACKEND.get_or_init(|| backend);
    *lock(&OPTIONS) = options;
    COUNTS.iter().for_each(|count| count.store(0, Relaxed));
}

pub fn driver() -> &'static dyn Driver {
    match BACKEND.get().expect("there is a place, so there is a driver") {
        Backend::Cuda(cuda) => cuda,
        Backend::Other(driver) => driver.as_ref(),
    }
}

/// NVIDIA's driver, if that is the backend.
pub fn cuda() -> Option<&'static Cuda> {
    if let Some(Backend::Cuda(cuda)) = BACKEND.get() { Some(cuda) } else { None }
}

pub fn options() -> Options {
    *lock(&OPTIONS)
}

/// Asks the driver once. `None` for memory that the processor may use.
pub fn locate(address: usize) -> Option<Place> {
    BACKEND.get().and_then(|_| driver().locate(address))
}

#[derive(Clone, Copy)]
pub enum Counter {
    Copies,
    StagedBytes,
    UnpinnedBytes,
    IpcBytes,
    IpcOpens,
    DirectBytes,
}

pub const COUNTERS: [&str; 6] =
    ["gpu_copies", "gpu_staged_bytes", "gpu_unpinned_bytes", "gpu_ipc_bytes", "gpu_ipc_opens", "gpu_direct_bytes"];

static COUNTS: [AtomicU64; COUNTERS.len()] = [const { AtomicU64::new(0) }; COUNTERS.len()];

pub fn count(counter: Counter, amount: usize) {
    COUNTS[counter as usize].fetch_add(amount as u64, Relaxed);
}

/// Each counts from the last [`start`].
pub fn counters() -> impl Iterator<Item = (&'static str, u64)> {
    COUNTERS.into_iter().zip(COUNTS.iter().map(|count| count.load(Relaxed)))
}
