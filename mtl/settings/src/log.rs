//! Passes on what the crates tell `tracing`, as far as the setting `verbose` allows.

use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

pub static VERBOSE: AtomicBool = AtomicBool::new(false);

struct Listener(fn(Level, &str));

impl<S: Subscriber> Layer<S> for Listener {
    fn on_event(&self, event: &Event, _: Context<S>) {
        event.record(&mut |_: &Field, text: &dyn Debug| self.0(*event.metadata().level(), &format!("{text:?}")));
    }
}

/// Says whether this is the process's first listener, and so the one that hears.
pub fn listen(listener: fn(Level, &str)) -> bool {
    let wanted = |level| level <= if VERBOSE.load(Relaxed) { Level::INFO } else { Level::WARN };
    let filter = dynamic_filter_fn(move |event, _| wanted(*event.level()));
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(filter).with(Listener(listener)))
        .is_ok()
}
