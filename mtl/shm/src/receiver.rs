//! Takes frames out of this rank's mailboxes.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustmx_transport::{PeerId, PeerName, Polling, Sink};

use crate::lifeline::Lifeline;
use crate::mailbox::{Consumer, Marker, Own, RINGS, SLOTS};
use crate::ring::{Kind, Position};

/// Frames from one ring in one poll: a usual window of sends, yet no sender keeps the others waiting long.
const BATCH: usize = 64;
/// Bytes likewise, so that a rank that receives a stream also gets to send its own.
const BATCH_BYTES: usize = 128 << 10;
/// Frames through the inboxes between looks at the clock. Their senders may be waiting for a dead sender's ring.
const SWEEP_FRAMES: usize = 64;
/// Between sweeps for such rings, whose system calls then cost under 0.1%.
pub const SWEEP_PERIOD: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Which {
    First,
    Second,
}

struct Tenant {
    consumer: Consumer,
    peer: PeerId,
    ring: (Which, u8),
    /// Where the consumer stood at the last review.
    reviewed: Option<Position>,
}

pub struct Receiver {
    /// A poll prefetches their next frames.
    awake: Vec<Tenant>,
    /// A poll only reads their next stamps.
    quiet: Vec<Tenant>,
    inbox_frames: usize,
    next_sweep: Instant,
    first: Own,
    second: Option<Own>,
    /// Until some peer has been given the second mailbox, we leave it alone, and it takes no memory.
    second_given: Arc<AtomicBool>,
}

fn is_dead(lifeline: u32) -> bool {
    Lifeline::from_bits(lifeline).is_gone()
}

impl Receiver {
    pub fn new(first: Own, second: Option<Own>, second_given: Arc<AtomicBool>) -> Self {
        let [awake, quiet] = [(); 2].map(|()| Vec::with_capacity(2 * RINGS));
        Self { awake, quiet, inbox_frames: 0, next_sweep: Instant::now(), first, second, second_given }
    }

    /// Looks at every inbox and ring.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> usize {
        let mut frames = 0;
        if self.first.inbox.has_news() {
            frames += self.serve_inbox(Which::First, sink);
        }
        if self.second_given.load(Relaxed) && self.second.as_ref().is_some_and(|second| second.inbox.has_news()) {
            frames += self.serve_inbox(Which::Second, sink);
        }
        if !self.quiet.is_empty() && self.quiet.iter().any(|tenant| tenant.consumer.has_frame()) {
            self.wake();
        }
        for tenant in &mut self.awake {
            tenant.consumer.prefetch_expected();
            if tenant.consumer.has_frame() {
                frames += tenant.drain(sink);
            }
        }
        frames
    }

    #[cold]
    fn wake(&mut self) {
        self.awake.extend(self.quiet.extract_if(.., |tenant| tenant.consumer.has_frame()));
    }

    /// Stops prefetching for the tenants that have sent nothing since the last review, and clears dead senders' claims.
    pub fn review(&mut self) {
        self.quiet.extend(self.awake.extract_if(.., |tenant| {
            let position = Some(tenant.consumer.position());
            std::mem::replace(&mut tenant.reviewed, position) == position
        }));
        for &which in self.in_use() {
            self.mailbox(which).inbox.forget_dead(is_dead);
        }
    }

    fn in_use(&self) -> &'static [Which] {
        let both = self.second.is_some() && self.second_given.load(Relaxed);
        if both { &[Which::First, Which::Second] } else { &[Which::First] }
    }

    fn mailbox(&mut self, which: Which) -> &mut Own {
        self.second.as_mut().filter(|_| which == Which::Second).unwrap_or(&mut self.first)
    }

    #[inline(never)]
    fn serve_inbox(&mut self, which: Which, sink: &mut impl Sink) -> usize {
        let frames = self.drain_inbox(which, sink);
        self.inbox_frames += frames;
        if self.inbox_frames >= SWEEP_FRAMES {
            self.inbox_frames = 0;
            if Instant::now() >= self.next_sweep {
                return frames + self.sweep(sink);
            }
        }
        frames
    }

    #[inline(never)]
    fn drain_inbox(&mut self, which: Which, sink: &mut impl Sink) -> usize {
        let mut batch = Batch::default();
        while batch.is_open() {
            let popped = self.mailbox(which).inbox.pop(is_dead, |frame| {
                let peer = sink.identify(PeerName(frame.sender()));
                if frame.kind == Kind::Marker {
                    batch.add(0, Polling::Continue);
                    return Some((peer, Marker::decode(frame.bytes)));
                }
                batch.add(frame.bytes.len(), sink.frame(peer, frame.bytes));
                None
            });
            match popped {
                None => break,
                Some(None) => {}
                Some(Some((peer, marker))) => self.obey(which, peer, marker, sink),
            }
        }
        batch.frames
    }

    #[cold]
    fn obey(&mut self, which: Which, peer: PeerId, marker: Option<Marker>, sink: &mut impl Sink) {
        let ring = marker.map(|(Marker::Join(ring) | Marker::Leave(ring))| (which, ring));
        let tenant = self.awake.iter().chain(&self.quiet).find(|tenant| Some(tenant.ring) == ring);
        match (marker, tenant.map(|tenant| tenant.peer)) {
            (Some(Marker::Join(ring)), None) => {
                let consumer = self.mailbox(which).consumer(ring);
                self.awake.push(Tenant { consumer, peer, ring: (which, ring), reviewed: None });
            }
            (Some(Marker::Leave(ring)), Some(tenant)) if tenant == peer => _ = self.reclaim((which, ring), sink),
            _ => sink.peer_failed(peer, "it wrote a malformed marker to shared memory".into()),
        }
    }

    /// Delivers what is left in a ring whose holder will write no more, and frees it.
    fn reclaim(&mut self, ring: (Which, u8), sink: &mut impl Sink) -> usize {
        let mut tenant = [&mut self.awake, &mut self.quiet]
            .into_iter()
            .find_map(|tenants| tenants.extract_if(.., |tenant| tenant.ring == ring).next());
        let frames = tenant.as_mut().map_or(0, |tenant| exhaust(|| tenant.drain(sink)));
        self.mailbox(ring.0).reclaim(ring.1, tenant.map(|tenant| tenant.consumer));
        frames
    }

    /// Takes back the rings of senders that have ended, after delivering their frames.
    #[cold]
    fn sweep(&mut self, sink: &mut impl Sink) -> usize {
        self.next_sweep = Instant::now() + SWEEP_PERIOD;
        let mut frames = 0;
        for &which in self.in_use() {
            for ring in 0..RINGS as u8 {
                let Some(dead) = self.mailbox(which).holder(ring).filter(|holder| holder.is_gone()) else { continue };
                // Its markers may still be in the inbox, and a `Leave` frees the ring for another.
                frames += exhaust(|| self.drain_inbox(which, sink));
                if self.mailbox(which).holder(ring) == Some(dead) {
                    frames += self.reclaim((which, ring), sink);
                }
            }
        }
        frames
    }

    /// Delivers every frame of every sender that has ended.
    #[cold]
    pub fn hear_last_words(&mut self, sink: &mut impl Sink) -> usize {
        let frames: usize = self.in_use().iter().map(|&which| exhaust(|| self.drain_inbox(which, sink))).sum();
        frames + self.sweep(sink)
    }
}

/// Takes at least the frames that a ring holds now, and ends even if its senders do not.
fn exhaust(mut drain: impl FnMut() -> usize) -> usize {
    let mut frames = 0;
    // What it holds now comes out before anything that is reserved later, but for claims that are published late.
    while frames < 2 * SLOTS {
        match drain() {
            0 => break,
            more => frames += more,
        }
    }
    frames
}

impl Tenant {
    #[inline(never)]
    fn drain(&mut self, sink: &mut impl Sink) -> usize {
        let peer = self.peer;
        let mut frames = 0;
        while let Some(polling) = self.consumer.pop_inline(
            #[inline(always)]
            |frame| sink.frame(peer, frame),
        ) {
            frames += 1;
            if polling == Polling::Stop || frames == BATCH {
                // An answer is often followed by a message, whose slot can travel while the caller is busy.
                self.consumer.prefetch_next();
                return frames;
            }
            self.consumer.prefetch(frames);
        }
        if self.consumer.has_frame() { frames + self.drain_long(sink) } else { frames }
    }

    #[inline(never)]
    fn drain_long(&mut self, sink: &mut impl Sink) -> usize {
        let peer = self.peer;
        let mut batch = Batch::default();
        while self.consumer.pop(|frame| batch.add(frame.bytes.len(), sink.frame(peer, frame.bytes))).is_some()
            && batch.is_open()
        {
            self.consumer.prefetch(batch.frames);
        }
        batch.frames
    }
}

#[derive(Default)]
struct Batch {
    frames: usize,
    /// Each frame counts for its share of `BATCH_BYTES` at least, so one sum keeps both limits.
    weight: usize,
}

impl Batch {
    fn add(&mut self, len: usize, polling: Polling) {
        self.frames += 1;
        self.weight += if polling == Polling::Stop { BATCH_BYTES } else { len.max(BATCH_BYTES / BATCH) };
    }

    fn is_open(&self) -> bool {
        self.weight < BATCH_BYTES
    }
}
