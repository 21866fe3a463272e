//! The thread that sends what the engine owes while the program is outside MPI, and that serves its windows under
//! `mtl_rustmx_progress_thread`. Most jobs never start it.
#![allow(unsafe_code)]

use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use rustmx_transport::Helper;

use crate::state;

/// A program that has made no call for this long is taken to be away.
const SHORTEST_NAP: Duration = Duration::from_millis(1);
/// A peer that computes for minutes then costs a thousandth of a core.
const LONGEST_NAP: Duration = Duration::from_millis(16);
/// For a thread that serves windows: short beside a step of computing, and a few percent of a core.
const SERVING_NAP: Duration = Duration::from_micros(100);
/// Turns without news before a nap: time for a running receiver to make room.
const PATIENCE: u32 = 64;

static THREAD: Mutex<Option<Helper>> = Mutex::new(None);

/// # Safety
/// This thread has not borrowed the shim.
#[cold]
pub unsafe fn summon() {
    // SAFETY: the caller's promise.
    unsafe { state::share_with_courier() };
    let mut thread = THREAD.lock().unwrap_or_else(PoisonError::into_inner);
    match &*thread {
        Some(thread) => thread.wake(),
        None => match Helper::spawn("rustmx-courier", turns()) {
            Ok(started) => *thread = Some(started),
            Err(error) => tracing::warn!("cannot start a thread, so answers may wait for the next MPI call: {error}"),
        },
    }
}

pub fn dismiss() {
    *THREAD.lock().unwrap_or_else(PoisonError::into_inner) = None;
}

fn turns() -> impl FnMut() {
    let (mut nap, mut turns_left) = (SHORTEST_NAP, 0);
    move || match state::deliver() {
        None => {
            thread::park();
            (nap, turns_left) = (SHORTEST_NAP, 0);
        }
        Some((1.., _)) => (nap, turns_left) = (SHORTEST_NAP, PATIENCE),
        Some(_) if turns_left > 0 => {
            turns_left -= 1;
            thread::yield_now();
        }
        Some((_, true)) => thread::sleep(SERVING_NAP),
        Some(_) => {
            thread::sleep(nap);
            nap = LONGEST_NAP.min(2 * nap);
        }
    }
}
