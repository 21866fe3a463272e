//! Whether [`memory_released`] hears of every page that leaves the process.

use crate::memory_released;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Says whether every release so far has been reported.
type Check = extern "C" fn() -> bool;

static CHECK: Mutex<Option<Check>> = Mutex::new(None);

fn check() -> MutexGuard<'static, Option<Check>> {
    CHECK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lets registrations be reused for as long as `hooks_work`, which is asked now and before each use. Returns its answer.
pub fn watch_memory_hooks(hooks_work: Check) -> bool {
    let mut check = check();
    *check = hooks_work().then_some(hooks_work);
    // Nobody vouches for the time before.
    memory_released(0, usize::MAX);
    check.is_some()
}

/// Promises that from now on [`memory_released`] hears of every change. Until then no registration is reused.
pub fn trust_memory_hooks() {
    extern "C" fn always() -> bool {
        true
    }
    watch_memory_hooks(always);
}

/// Asks afresh, since another library may replace the hooks at any time.
pub fn hooks_are_trusted() -> bool {
    let mut check = check();
    if check.take_if(|hooks_work| !hooks_work()).is_some() {
        memory_released(0, usize::MAX);
        tracing::warn!(
            "another library has replaced the memory hooks, so registrations are no longer kept and long messages are \
             slower. Turn that library's hooks off if you can"
        );
    }
    check.is_some()
}
