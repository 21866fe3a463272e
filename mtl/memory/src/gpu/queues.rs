//! The streams, events and pinned chunks of each place. They are made on first use, since a program may choose its
//! device after it has started MPI.

use std::sync::{Arc, Mutex};

use memmap2::MmapMut;

use super::driver::{Direction, Event, Place, Result, Stream, vital};
use super::process::{driver, lock};

/// Over PCIe a copy this long takes about four times as long as asking for it and waiting do.
pub const CHUNK_BYTES: usize = 512 << 10;
/// Enough for eight long messages each way at once.
const MOST_CHUNKS: usize = 32;

pub type Chunk = MmapMut;

pub struct Queues {
    place: Place,
    generation: u64,
    /// One for each direction, so that a wait covers no copy of another. Each has an event for `drain`.
    streams: [(Stream, Event); 3],
    spare: Mutex<Spare>,
}

#[derive(Default)]
struct Spare {
    events: Vec<Event>,
    chunks: Vec<Chunk>,
    chunks_made: usize,
}

/// While it lives, the thread is in the place.
pub struct Entered(bool);

impl Drop for Entered {
    fn drop(&mut self) {
        if self.0 {
            driver().leave();
        }
    }
}

pub fn enter(place: Place) -> Result<Entered> {
    driver().enter(place).map(Entered)
}

impl Queues {
    pub fn of(place: Place) -> Arc<Self> {
        static ALL: Mutex<Vec<Arc<Queues>>> = Mutex::new(Vec::new());
        let (mut all, generation) = (lock(&ALL), driver().generation(place));
        all.retain(|queues| queues.place != place || queues.generation == generation);
        all.iter().find(|queues| queues.place == place).cloned().unwrap_or_else(|| {
            let _entered = vital(enter(place));
            let streams = [(); 3].map(|()| (vital(driver().new_stream(place)), vital(driver().new_event(place))));
            all.push(Arc::new(Self { place, generation, streams, spare: Mutex::default() }));
            all[all.len() - 1].clone()
        })
    }

    pub fn place(&self) -> Place {
        self.place
    }

    /// Tells these from the queues that the place had before a reset, or will have after one.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn enter(&self) -> Entered {
        vital(enter(self.place))
    }

    pub fn stream(&self, direction: Direction) -> Stream {
        self.streams[direction as usize].0
    }

    /// An event that follows all that has been asked in that direction. It goes back by `wait` or `has_happened`.
    pub fn mark(&self, direction: Direction, _: &Entered) -> Event {
        let event = lock(&self.spare).events.pop().unwrap_or_else(|| vital(driver().new_event(self.place)));
        vital(driver().record(event, self.stream(direction)));
        event
    }

    pub fn wait(&self, event: Event) {
        vital(driver().wait(event));
        lock(&self.spare).events.push(event);
    }

    pub fn has_happened(&self, event: Event) -> bool {
        vital(driver().has_happened(event)).then(|| lock(&self.spare).events.push(event)).is_some()
    }

    pub fn drain(&self, direction: Direction) {
        let (stream, spare) = self.streams[direction as usize];
        vital(driver().drain(stream, spare));
    }

    /// `None` while all are in use. One that cannot be pinned serves all the same, more slowly.
    pub fn take_chunk(&self) -> Option<Chunk> {
        let mut spare = lock(&self.spare);
        if spare.chunks.is_empty() && spare.chunks_made < MOST_CHUNKS {
            let (chunk, _entered) = (MmapMut::map_anon(CHUNK_BYTES).ok()?, self.enter());
            // SAFETY: every chunk comes back, and the queues are dropped only once their place has been reset.
            if let Err(error) = unsafe { driver().pin(self.place, chunk.as_ptr().expose_provenance(), CHUNK_BYTES) } {
                static SAID: std::sync::Once = std::sync::Once::new();
                SAID.call_once(|| tracing::warn!("cannot pin memory for a GPU, so its messages are slower: {error}"));
            }
            spare.chunks_made += 1;
            return Some(chunk);
        }
        spare.chunks.pop()
    }

    /// No copy may still need it.
    pub fn give_back(&self, chunk: Chunk) {
        lock(&self.spare).chunks.push(chunk);
    }
}
