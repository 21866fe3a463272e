//! Ends requests once the engine's borrow and lock are over, since their callbacks call back in.
//!
//! Every call ends all that it has finished. But a callback may want a lock that the caller holds, as those of
//! coll/adapt do, so outside progress a request with one is put off.
#![allow(unsafe_code)]

use rustmx_engine::{Buffer, Completion, Outcome, Pattern};

use crate::buffer::MpiBuffer;
use crate::courier;
use crate::host::{Ending, Finished, Request, Status};
use crate::state::{Shim, with};

/// Like `with`, and then ends what has finished.
///
/// # Safety
/// As for `with`.
#[inline(always)]
pub unsafe fn run<R>(work: impl FnOnce(&mut Shim) -> R) -> R {
    // SAFETY: the caller's promise.
    unsafe {
        let (result, finished) = with(
            #[inline(always)]
            move |shim| (work(shim), shim.engine.has_completions()),
        );
        if finished {
            end_all(false);
        }
        result
    }
}

/// Returns zero only if nothing happened.
///
/// # Safety
/// As for `with`.
#[inline(always)]
pub unsafe fn progress() -> usize {
    // SAFETY: the caller's promise.
    unsafe {
        let (events, finished) = with(
            #[inline(always)]
            |shim| (shim.engine.progress(), shim.engine.has_completions() || !shim.deferred.is_empty()),
        );
        if finished { events + end_all(true) } else { events }
    }
}

/// # Safety
/// As for `with`.
#[inline(never)]
unsafe fn end_all(in_progress: bool) -> usize {
    let mut ended = 0;
    loop {
        // SAFETY: the caller's promise. The request has waited for this call, and nothing is borrowed during it.
        unsafe {
            let Some((Finished(request, ending, status), more, owes)) = with(
                #[inline(always)]
                move |shim| next(shim, in_progress),
            ) else {
                return ended;
            };
            // First, since the program may never call again once the request is complete.
            if owes {
                courier::summon();
            }
            if !((*request).end)(request, ending, status, in_progress) {
                put_off(request, ending, status.source, status.tag, status.len);
            }
            ended += 1;
            if !more {
                return ended;
            }
        }
    }
}

/// Takes the ending in pieces. Copied whole, it would be read back across several stores, which must first reach the
/// cache behind the frame just sent.
///
/// # Safety
/// As for `with`.
#[cold]
#[inline(never)]
unsafe fn put_off(request: *mut Request, ending: Ending, source: u32, tag: i32, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { with(|shim| shim.deferred.push_back(Finished(request, ending, Status { source, tag, len }))) }
}

/// The next request to end, whether there are more, and whether the engine owes anything.
#[inline(always)]
fn next(shim: &mut Shim, in_progress: bool) -> Option<(Finished, bool, bool)> {
    let deferred = if in_progress { shim.deferred.pop_front() } else { None };
    let finished = match deferred {
        Some(finished) => finished,
        None => describe(shim.engine.next_completion()?),
    };
    Some((finished, shim.engine.has_completions() || (in_progress && !shim.deferred.is_empty()), shim.engine.owes()))
}

/// Drops the buffer, which needs the lock, and which waits for a GPU to have all that was unpacked.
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
    Finished(buffer.request, ending, status)
}
