//! The engine's counters one at a time, for MPI_T.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::sync::{LazyLock, Mutex, PoisonError};

use crate::state::{self, Shim};

/// In the order of `NAMES`: what the engines of ended sessions counted, so that no value ever falls.
static PAST: Mutex<Vec<u64>> = Mutex::new(Vec::new());
static NAMES: LazyLock<Vec<CString>> = LazyLock::new(|| {
    rustmx_engine::counter_names()
        .into_iter()
        .chain(rustmx_window::COUNTERS.map(String::from))
        .map(|name| CString::new(name).expect("no NUL in a name"))
        .collect()
});

#[repr(C)]
pub struct Counter {
    /// Null past the last.
    pub name: *const c_char,
    /// The highest level reached, rather than a sum.
    pub is_peak: bool,
}

#[unsafe(no_mangle)]
pub extern "C" fn rustmx_counter(index: usize) -> Counter {
    match NAMES.get(index) {
        Some(name) => Counter { name: name.as_ptr(), is_peak: is_peak(index) },
        None => Counter { name: std::ptr::null(), is_peak: false },
    }
}

/// Tools also read before the engine has started, and after it has stopped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_counter_value(index: usize, running: bool) -> u64 {
    // SAFETY: MPI_T's calls keep to the thread level too.
    total(index, &if running { unsafe { state::with(|shim| shim.engine.counters()) } } else { Vec::new() })
}

/// Keeps the counts of an engine that is about to end.
pub fn keep(shim: &Shim) {
    let present = shim.engine.counters();
    let totals = (0..NAMES.len()).map(|index| total(index, &present)).collect();
    *PAST.lock().unwrap_or_else(PoisonError::into_inner) = totals;
}

fn is_peak(index: usize) -> bool {
    NAMES[index].to_bytes().starts_with(b"peak_")
}

fn total(index: usize, present: &[(String, u64)]) -> u64 {
    let past = PAST.lock().unwrap_or_else(PoisonError::into_inner).get(index).copied().unwrap_or(0);
    let now = present.iter().find(|(name, _)| name.as_bytes() == NAMES[index].to_bytes()).map_or(0, |found| found.1);
    if is_peak(index) { past.max(now) } else { past + now }
}
