//! Staging under more pressure than two ranks can make: many messages at once, at any position, on a driver whose
//! copies are as late as can be.
#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::sync::Mutex;

use rustmx_memory::Stores;
use rustmx_memory::gpu::{self, Backend, Buffer, Direction, Driver, Error, Event, Place, ShapeBuilder, Stream};

const PLACE: Place = Place(NonZeroUsize::MIN);
const ROW: usize = 1000;
const ROWS: usize = 300;
const PITCH: usize = 1024;

struct Late {
    /// Each stream's copies, as target, source and length, and how many of them have been made.
    streams: Vec<(Vec<[usize; 3]>, usize)>,
    /// The stream and the count that each event waits for.
    events: Vec<(usize, usize)>,
    pinned: usize,
}

static LATE: Mutex<Late> = Mutex::new(Late { streams: Vec::new(), events: Vec::new(), pinned: 0 });

struct LateDriver;

impl Driver for LateDriver {
    fn locate(&self, _address: usize) -> Option<Place> {
        Some(PLACE)
    }

    fn new_stream(&self, _place: Place) -> Result<Stream, Error> {
        let streams = &mut LATE.lock().unwrap().streams;
        streams.push(Default::default());
        Ok(Stream(streams.len() - 1))
    }

    fn new_event(&self, _place: Place) -> Result<Event, Error> {
        let events = &mut LATE.lock().unwrap().events;
        events.push((0, 0));
        Ok(Event(events.len() - 1))
    }

    unsafe fn pin(&self, _place: Place, _address: usize, len: usize) -> Result<(), Error> {
        LATE.lock().unwrap().pinned += len;
        Ok(())
    }

    unsafe fn copy(&self, stream: Stream, _: Direction, to: usize, from: usize, len: usize) -> Result<(), Error> {
        LATE.lock().unwrap().streams[stream.0].0.push([to, from, len]);
        Ok(())
    }

    fn record(&self, event: Event, stream: Stream) -> Result<(), Error> {
        let mut late = LATE.lock().unwrap();
        late.events[event.0] = (stream.0, late.streams[stream.0].0.len());
        Ok(())
    }

    fn has_happened(&self, event: Event) -> Result<bool, Error> {
        let mut late = LATE.lock().unwrap();
        let (stream, until) = late.events[event.0];
        let (copies, made) = &mut late.streams[stream];
        for &[to, from, len] in copies.iter().take(until).skip(*made) {
            let (to, from) = (std::ptr::with_exposed_provenance_mut::<u8>(to), std::ptr::with_exposed_provenance(from));
            // SAFETY: the promise made to `copy`.
            unsafe { to.copy_from(from, len) };
        }
        *made = until.max(*made);
        Ok(true)
    }
}

/// Contiguous, in rows, or in rows that run backwards.
fn open(kind: usize, memory: &mut [u8]) -> Buffer {
    let mut shape = ShapeBuilder::default();
    shape.blocks(place(kind, 0) as isize, ROW, ROWS, if kind == 2 { -(PITCH as isize) } else { PITCH as isize });
    // SAFETY: the test drops each buffer before it looks at the memory.
    unsafe {
        Buffer::new(PLACE, memory.as_mut_ptr().expose_provenance(), ROW * ROWS, (kind > 0).then(|| shape.finish(0)))
    }
}

fn place(kind: usize, position: usize) -> usize {
    let (row, column) = (position / ROW, position % ROW);
    [position, row * PITCH + column, (ROWS - 1 - row) * PITCH + column][kind]
}

#[test]
fn many_messages_at_once_share_a_bounded_pool_and_keep_every_byte() {
    gpu::start(Backend::Other(Box::new(LateDriver)), gpu::Options::default());
    let mut dice = fastrand::Rng::with_seed(1);
    let mut sources = vec![vec![0; PITCH * ROWS]; 45];
    let mut targets = sources.clone();
    sources.iter_mut().for_each(|source| dice.fill(source));
    let pairs = sources.iter_mut().zip(&mut targets).enumerate();
    let mut moving: Vec<_> = pairs.map(|(n, (from, to))| (open(n % 3, from), open(n / 3 % 3, to), 0usize)).collect();
    while !moving.is_empty() {
        let which = dice.usize(..moving.len());
        let (from, to, position) = &mut moving[which];
        // As when a lead was dropped, or a read has failed.
        *position -= if dice.u8(..16) == 0 { dice.usize(..=*position) / 2 } else { 0 };
        let mut piece = vec![0; dice.usize(1..90_000).min(ROW * ROWS - *position)];
        from.pack(*position, &mut piece, Stores::Cached);
        to.unpack(*position, &piece);
        *position += piece.len();
        if *position == ROW * ROWS {
            moving.swap_remove(which);
        }
    }
    for (n, (source, target)) in sources.iter().zip(&targets).enumerate() {
        let mut expected = vec![0; PITCH * ROWS];
        (0..ROW * ROWS).for_each(|position| expected[place(n / 3 % 3, position)] = source[place(n % 3, position)]);
        assert!(*target == expected, "message {n}");
    }
    assert_eq!(LATE.lock().unwrap().pinned, 16 << 20);
    assert!(gpu::counters().any(|(name, bytes)| name == "gpu_unpinned_bytes" && bytes > 0));
}
