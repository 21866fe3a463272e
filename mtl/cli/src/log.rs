//! Passes on what the crates tell `tracing`.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::{Level, Metadata};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

static VERBOSE: AtomicBool = AtomicBool::new(false);

pub fn start(listener: fn(Level, &str)) {
    let lines = tracing_subscriber::fmt::layer().without_time().with_target(false).with_level(false);
    let wanted = |level| level <= if VERBOSE.load(Relaxed) { Level::INFO } else { Level::WARN };
    let filter = dynamic_filter_fn(move |event, _| wanted(*event.level()));
    tracing_subscriber::registry().with(filter).with(lines.with_writer(Line(Level::INFO, listener))).init();
}

pub fn follow(settings: &rustmx_settings::Settings) {
    VERBOSE.store(settings.verbose, Relaxed);
}

/// The formatter writes each event whole.
struct Line(Level, fn(Level, &str));

impl MakeWriter<'_> for Line {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(self.0, self.1)
    }

    fn make_writer_for(&self, event: &Metadata) -> Self {
        Self(*event.level(), self.1)
    }
}

impl Write for Line {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1(self.0, String::from_utf8_lossy(bytes).trim_end());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
