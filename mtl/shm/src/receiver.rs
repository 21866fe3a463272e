//! Takes frames out of this rank's mailboxes.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustmx_memory::copy_ahead_of;
use rustmx_transport::{PeerId, PeerName, PeerTable, PieceHeader, Polling, Sink, header_after};

use crate::lifeline::Lifeline;
use crate::mailbox::{Consumer, Marker, Own, RINGS, Remote, SLOTS};
use crate::slots::Kind;

/// Frames from one ring in one poll: a usual window of sends, yet no sender keeps the others waiting long.
const BATCH: usize = 64;
/// Bytes likewise, so that a rank that receives a stream also gets to send its own.
const BATCH_BYTES: usize = 128 << 10;
/// Of growing frames that continue each other, read in one poll: as much as a sender writes between two of its own.
const PLACED_BYTES: usize = 256 << 10;
/// Looks for the next step of a growing frame, which take about as long as a step. Then other senders get a turn.
const PATIENCE: u32 = 300;
/// Of a growing frame that its sink does not place, handed over as one frame.
const LONGEST_PART: usize = 16 << 10;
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
    /// Keeps what the consumer's pair borrows.
    _theirs: Option<Arc<Remote>>,
    peer: PeerId,
    name: PeerName,
    ring: (Which, u8),
    /// Where the consumer stood at the last review.
    reviewed: Option<u32>,
}

pub struct Receiver {
    /// By name, which is the order in which programs mostly receive from their neighbours.
    tenants: Vec<Tenant>,
    /// The tenant at which the next poll starts.
    next: usize,
    /// The tenants, from the first up to the second, whose frames a poll took before their turn. Polls start past them
    /// when it comes, or they would be out of step with the program in every round.
    emptied: Option<(usize, usize)>,
    /// The mailboxes of the peers that we send to, since their answers may lie there.
    theirs: PeerTable<Arc<Remote>>,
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
        Self {
            tenants: Vec::new(),
            next: 0,
            emptied: None,
            theirs: PeerTable::default(),
            inbox_frames: 0,
            next_sweep: Instant::now(),
            first,
            second,
            second_given,
        }
    }

    /// Looks at every inbox, and at every ring unless the sink has had enough. The next poll then goes on from there,
    /// so senders that take turns are each found at the first look.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> usize {
        let mut frames = 0;
        if self.first.inbox.has_news() {
            frames += self.serve_inbox(Which::First, sink);
        }
        if self.second_given.load(Relaxed) && self.second.as_ref().is_some_and(|second| second.inbox.has_news()) {
            frames += self.serve_inbox(Which::Second, sink);
        }
        if let [tenant] = &mut self.tenants[..] {
            return frames + tenant.visit(sink).0;
        }
        let (last, first) = self.tenants.split_at_mut(self.next);
        let (mut place, count) = (last.len(), last.len() + first.len());
        for tenants in [first, last] {
            for tenant in tenants {
                place += 1;
                let (found, polling) = tenant.visit(sink);
                frames += found;
                if polling == Polling::Stop {
                    if frames > found {
                        self.emptied = Some((self.next, (place - 1) % count));
                    }
                    self.next = if place >= count { place - count } else { place };
                    if let Some((_, end)) = self.emptied.take_if(|&mut (start, _)| start == self.next) {
                        self.next = end;
                    }
                    return frames;
                }
            }
        }
        frames
    }

    /// Stops prefetching for the tenants that have sent nothing since the last review, and clears dead senders' claims.
    pub fn review(&mut self) {
        for Tenant { consumer, reviewed, .. } in &mut self.tenants {
            if reviewed.replace(consumer.position()) == Some(consumer.position()) {
                consumer.expect_nothing();
            }
        }
        for &which in self.in_use() {
            self.mailbox(which).inbox.forget_dead(is_dead);
        }
    }

    /// We are about to send to `peer`, whose mailbox this is.
    pub fn meet(&mut self, peer: PeerId, theirs: Arc<Remote>) {
        self.theirs.insert(peer, theirs);
        self.pair_up(peer);
    }

    #[allow(unsafe_code)]
    fn pair_up(&mut self, peer: PeerId) {
        let Some(theirs) = self.theirs.get(peer).cloned() else { return };
        let Some(place) = self.tenants.iter().position(|tenant| tenant.peer == peer) else { return };
        theirs.pair.home.get_or_init(|| self.mailbox(self.tenants[place].ring.0).home());
        // SAFETY: the tenant keeps both.
        self.tenants[place].consumer.pair = Some(unsafe { theirs.lend_pair() });
        self.tenants[place]._theirs = Some(theirs);
    }

    /// `peer` has ended, and its last frames have been delivered.
    pub fn forget(&mut self, peer: PeerId) {
        self.theirs.remove(peer).inspect(|theirs| theirs.pair.take_back());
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
                let name = PeerName(frame.sender());
                let peer = sink.identify(name);
                if frame.kind == Kind::Marker {
                    batch.add(0, Polling::Continue);
                    return Some(((peer, name), Marker::decode(frame.bytes)));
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
    fn obey(&mut self, which: Which, (peer, name): (PeerId, PeerName), marker: Option<Marker>, sink: &mut impl Sink) {
        let ring = marker.map(|(Marker::Join(ring) | Marker::Leave(ring))| (which, ring));
        let tenant = self.tenants.iter().find(|tenant| Some(tenant.ring) == ring);
        match (marker, tenant.map(|tenant| tenant.peer)) {
            (Some(Marker::Join(ring)), None) => {
                let consumer = self.mailbox(which).consumer(ring);
                self.tenants.push(Tenant { consumer, _theirs: None, peer, name, ring: (which, ring), reviewed: None });
                self.tenants.sort_by_key(|tenant| tenant.name);
                self.pair_up(peer);
            }
            (Some(Marker::Leave(ring)), Some(tenant)) if tenant == peer => _ = self.reclaim((which, ring), sink),
            _ => sink.peer_failed(peer, "it wrote a malformed marker to shared memory".into()),
        }
    }

    /// Delivers what is left in a ring whose holder will write no more, and frees it.
    fn reclaim(&mut self, ring: (Which, u8), sink: &mut impl Sink) -> usize {
        (self.next, self.emptied) = (0, None);
        let mut tenant = self.tenants.extract_if(.., |tenant| tenant.ring == ring).next();
        let frames = tenant.as_mut().map_or(0, |tenant| exhaust(|| tenant.drain(0, sink).0));
        self.mailbox(ring.0).reclaim(ring.1, tenant.as_mut().map(|tenant| &mut tenant.consumer));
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
    #[inline(always)]
    fn visit(&mut self, sink: &mut impl Sink) -> (usize, Polling) {
        self.consumer.prefetch_expected();
        if self.consumer.has_frame() { self.drain(0, sink) } else { (0, Polling::Continue) }
    }

    /// Adds to the `frames` of this visit, and says whether the sink wants more.
    #[inline(never)]
    fn drain(&mut self, mut frames: usize, sink: &mut impl Sink) -> (usize, Polling) {
        let peer = self.peer;
        while let Some(polling) = self.consumer.pop_inline(
            #[inline(always)]
            |frame| sink.frame(peer, frame),
        ) {
            frames += 1;
            if polling == Polling::Stop || frames == BATCH {
                // An answer is often followed by a message, whose slot can travel while the caller is busy.
                self.consumer.prefetch_next();
                return (frames, polling);
            }
            self.consumer.prefetch(frames);
        }
        if self.consumer.has_frame() { self.drain_long(frames, sink) } else { (frames, Polling::Continue) }
    }

    /// Goes on with the frames whose bodies lie in the pool.
    #[inline(never)]
    fn drain_long(&mut self, earlier: usize, sink: &mut impl Sink) -> (usize, Polling) {
        let (peer, mut batch) = (self.peer, Batch::default());
        while let Some((len, polling)) = self.consumer.pop_pooled(
            #[inline(always)]
            |header, body| (body.len(), sink.frame_in_parts(peer, header, body)),
        ) {
            batch.add(len, polling);
            if !batch.is_open() {
                return (earlier + batch.frames, polling);
            }
            self.consumer.prefetch(batch.frames);
        }
        let frames = earlier + batch.frames;
        match self.consumer.growing() {
            // Whatever follows can wait for the next poll, and looking for it would delay a finished receive.
            Some(header) => {
                let (grown, polling) = self.drain_growing(header, sink);
                (frames + grown, polling)
            }
            None if batch.frames > 0 && frames < BATCH && self.consumer.has_frame() => self.drain(frames, sink),
            None => (frames, Polling::Continue),
        }
    }

    /// Copies what there is of a growing frame straight into its receive, or else hands it over in parts.
    #[inline(never)]
    fn drain_growing(&mut self, header: PieceHeader, sink: &mut impl Sink) -> (usize, Polling) {
        let (peer, position, consumer, mut done) = (self.peer, self.consumer.position(), &mut self.consumer, 0);
        let mut read = |room: &mut [u8], to_come: usize| {
            loop {
                let (rest, to_come) = (&mut room[done..], to_come.saturating_sub(done));
                let len = consumer.read_growing(rest.len(), PATIENCE, |offset, bytes| {
                    copy_ahead_of(to_come.saturating_sub(offset), bytes, &mut rest[offset..][..bytes.len()]);
                });
                done += len;
                let wants_more = len > 0 && done < room.len().min(PLACED_BYTES);
                if !wants_more || consumer.growing() != Some(header_after(header, done)) {
                    return done;
                }
            }
        };
        let placed = sink.place(peer, &header, 1, &mut read);
        if placed.is_none() {
            done = consumer.read_growing(BATCH_BYTES, 0, |offset, bytes| {
                for (part, offset) in bytes.chunks(LONGEST_PART).zip((offset..).step_by(LONGEST_PART)) {
                    sink.frame_in_parts(peer, &header_after(header, offset), part);
                }
            });
        }
        (usize::from(done > 0 || consumer.position() != position), placed.unwrap_or(Polling::Continue))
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
