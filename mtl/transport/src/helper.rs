//! A thread of our own inside somebody else's program.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};

/// It takes no signal, since the program's handlers expect to run on its own threads. Dropping it ends the thread.
pub struct Helper {
    thread: Option<JoinHandle<()>>,
    dismissed: Arc<AtomicBool>,
    starter: u32,
}

impl Helper {
    /// Runs `turn` again and again. A turn that parks is woken to be dismissed.
    pub fn spawn(name: &str, mut turn: impl FnMut() + Send + 'static) -> io::Result<Self> {
        let dismissed = Arc::new(AtomicBool::new(false));
        let (flag, usual) = (dismissed.clone(), SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?);
        let thread = Builder::new().name(name.into()).spawn(move || {
            while !flag.load(SeqCst) {
                turn();
            }
        });
        usual.thread_set_mask()?;
        Ok(Self { thread: Some(thread?), dismissed, starter: std::process::id() })
    }

    pub fn wake(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }

    /// Whether this is a forked child, which has no such thread.
    pub fn is_inherited(&self) -> bool {
        self.starter != std::process::id()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        if self.is_inherited() {
            return std::mem::forget(self.thread.take());
        }
        self.dismissed.store(true, SeqCst);
        self.wake();
        // Its panic has been reported already.
        self.thread.take().map(JoinHandle::join);
    }
}
