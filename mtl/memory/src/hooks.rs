//! Whether [`memory_released`] hears of every page that leaves the process.

use crate::released::memory_released;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Somebody's promise to report releases, and the way to ask whether it still holds.
#[derive(Clone, Copy, Debug)]
pub struct Hooks(extern "C" fn() -> bool);

impl Hooks {
    /// # Safety
    /// Whenever `work` says yes, every page that has left the process since its last call has been reported to
    /// [`memory_released`]. Otherwise a card would read and write pages that the program no longer has.
    #[allow(unsafe_code)]
    pub unsafe fn new(work: extern "C" fn() -> bool) -> Self {
        Self(work)
    }
}

static HOOKS: Mutex<Option<Hooks>> = Mutex::new(None);

fn trusted() -> MutexGuard<'static, Option<Hooks>> {
    HOOKS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lets registrations be reused for as long as the hooks work, which is asked now and before each use. Returns the answer.
pub fn watch_memory_hooks(hooks: Hooks) -> bool {
    let mut trusted = trusted();
    *trusted = hooks.0().then_some(hooks);
    // Nobody vouches for the time before.
    memory_released(0, usize::MAX);
    trusted.is_some()
}

/// Asks afresh, since another library may replace the hooks at any time.
pub fn hooks_are_trusted() -> bool {
    let mut trusted = trusted();
    if trusted.take_if(|hooks| !hooks.0()).is_some() {
        memory_released(0, usize::MAX);
        tracing::warn!(
            "another library has replaced the memory hooks, so registrations are no longer kept and long messages are \
             slower. Turn that library's hooks off if you can"
        );
    }
    trusted.is_some()
}
