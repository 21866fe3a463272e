//! Prints what the crates tell `tracing`, and panics, under the rank's name.
//!
//! A warning is taken to strike many ranks alike, and is printed once: in the job if it comes during the start, and
//! otherwise on each node. Errors and verbose lines are always printed, and so is everything in a verbose job.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustmx_settings::log::{VERBOSE, listen};
use tracing::Level;

struct Log {
    who: String,
    /// Where the ranks of this node mark the warnings that they have printed.
    folder: Option<PathBuf>,
    /// The start's warnings, until the first rank's can be looked up.
    held: Option<Vec<String>>,
}

static LOG: Mutex<Log> = Mutex::new(Log { who: String::new(), folder: None, held: None });

fn log() -> MutexGuard<'static, Log> {
    LOG.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Holds warnings until [`release`]. May be called again, when MPI is started again.
pub fn start(who: String, verbose: bool, folder: Option<PathBuf>) {
    *log() = Log { who, folder, held: Some(Vec::new()) };
    VERBOSE.store(verbose, Relaxed);
    if listen(|level, text| if level == Level::WARN && !VERBOSE.load(Relaxed) { warn(text) } else { say(text) }) {
        std::panic::set_hook(Box::new(|panic| say(&format!("internal error, please report it: {panic}"))));
    }
}

/// Each ends in a newline.
pub fn held() -> String {
    log().held.iter().flatten().flat_map(|text| [text, "\n"]).collect()
}

/// Prints the held warnings, but for those that another rank has `said`.
pub fn release(said: &str) {
    let held = log().held.take().unwrap_or_default();
    held.iter().filter(|text| !said.contains(*text)).for_each(|text| warn(text));
}

fn warn(text: &str) {
    let mut log = log();
    if let Some(held) = &mut log.held {
        if !held.iter().any(|earlier| earlier == text) {
            held.push(text.into());
        }
        return;
    }
    // This hasher has fixed keys, so all ranks name the same file.
    let name = format!("rustmx-said-{:016x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(text));
    let mark = log.folder.as_ref().map(|folder| File::create_new(folder.join(name)));
    drop(log);
    // Any other failure repeats the warning, which is better than losing it.
    if !matches!(mark, Some(Err(error)) if error.kind() == ErrorKind::AlreadyExists) {
        say(text);
    }
}

/// One write, so that ranks' lines do not mix.
pub fn say(text: &str) {
    let who = log().who.clone();
    // Nothing is left to tell if standard error is closed.
    let _ = io::stderr().write_all(format!("rustmx: {who}: {}\n", text.trim_end()).as_bytes());
}
