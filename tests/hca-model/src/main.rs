//! A strict software ConnectX-5. This program is the card and its kernel driver: it runs a command, answers the
//! uverbs commands of every process in it, and reaches their rings and buffers from outside, as DMA does.
//! See `docs/contributing/hca-model.md`.

mod abi;
mod callgrind;
mod card;
mod message;
mod options;
mod host {
    pub mod dma;
    pub mod job;
    pub mod server;
    pub mod sysfs;
    pub mod uar;
    pub mod unmaps;
}

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

use card::Card;
use host::{job::Job, server::Server};
use options::Options;

/// A rule was broken. Shells, `timeout` and test harnesses give this status no meaning.
const VIOLATION: u8 = 86;
/// The model itself failed, as `env` and `timeout` use the status.
const FAILURE: u8 = 125;
/// Linux reserves this many fixed minor numbers for uverbs.
const MAX_DEVICES: usize = 32;

type Outcome = Result<u8, Box<dyn Error>>;

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let outcome = match words.split_first() {
        Some((first, line)) if first == "ctl" => control(&line.join(" ")),
        Some((first, files)) if first == "instructions" => callgrind::report(files),
        _ => run(Options::parse()),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("hca-model: {error}");
        FAILURE
    }))
}

fn control(line: &str) -> Outcome {
    let folder = std::env::var_os(message::FOLDER_VARIABLE).ok_or("ctl works only inside a run")?;
    let mut text = vec![0; host::server::MAX_ANSWER];
    let answer =
        message::call(message::connect(Path::new(&folder))?, message::CONTROL, line.as_bytes(), None, &mut text)?;
    let text = String::from_utf8_lossy(&text[..answer.text_len]);
    if answer.status < 0 {
        return Err(text.into());
    }
    print!("{text}");
    Ok(0)
}

fn run(options: Options) -> Outcome {
    if options.devices.len() > MAX_DEVICES {
        return Err(format!("at most {MAX_DEVICES} devices are possible").into());
    }
    let write_counters = |path: &Path, text: &str| {
        std::fs::write(path, text).map_err(|error| format!("cannot write {}: {error}", path.display()))
    };
    let counters = options.counters.clone();
    if let Some(path) = &counters {
        write_counters(path, "")?;
    }
    let folder = tempfile::Builder::new().prefix("hca-model.").tempdir()?;
    let mut card = Card::new(options);
    host::sysfs::write(&folder.path().join("sys"), &card.devices)?;
    let mut server = Server::listen(folder.path())?;
    let mut job = Job::start(&card.options.command, folder.path())?;
    let status = server.serve(&mut card, &mut job)?;
    if let Some(path) = &counters {
        write_counters(path, &card.counter_table())?;
    }
    Ok(if card.stopped { VIOLATION } else { status })
}
