//! Prints what the crates tell `tracing`, and panics, under the rank's name.

use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::Level;
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::prelude::*;

static WHO: Mutex<String> = Mutex::new(String::new());
static VERBOSE: AtomicBool = AtomicBool::new(false);

/// May be called again, when MPI is started again.
pub fn start(who: String, verbose: bool) {
    *WHO.lock().expect("no panic under this lock") = who;
    VERBOSE.store(verbose, Relaxed);
    let wanted = |level| level <= if VERBOSE.load(Relaxed) { Level::INFO } else { Level::WARN };
    let lines =
        tracing_subscriber::fmt::layer().without_time().with_target(false).with_level(false).with_writer(|| Line);
    let filter = dynamic_filter_fn(move |event, _| wanted(*event.level()));
    if tracing::subscriber::set_global_default(tracing_subscriber::registry().with(filter).with(lines)).is_ok() {
        std::panic::set_hook(Box::new(|panic| say(&format!("internal error, please report it: {panic}"))));
    }
}

/// One write, so that ranks' lines do not mix.
pub fn say(text: &str) {
    let who = WHO.lock().map(|who| who.clone()).unwrap_or_default();
    // Nothing is left to tell if standard error is closed.
    let _ = io::stderr().write_all(format!("rustmx: {who}: {}\n", text.trim_end()).as_bytes());
}

/// The formatter writes each event whole.
struct Line;

impl Write for Line {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        say(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
