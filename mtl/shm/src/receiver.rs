//! Takes frames out of this rank's mailbox.

use std::io;

use rustmx_transport::{Appetite, PeerId, PeerName, Sink};

use crate::mailbox::{Consumer, Marker, Own, RINGS};
use crate::ring::{Kind, Position};
use crate::sysv;

/// Frames from one ring in one poll: a usual window of sends, yet no sender keeps the others waiting long.
const BATCH: usize = 64;
/// Bytes likewise, so that a rank that receives a stream also gets to send its own.
const BATCH_BYTES: usize = 128 << 10;

struct Tenant {
    consumer: Consumer,
    peer: PeerId,
    ring: u8,
    /// Where the consumer stood at the last review.
    reviewed: Option<Position>,
}

pub struct Receiver {
    inbox: Consumer,
    /// Those that are awake come first, and every poll looks at them. The others take turns, so that idle peers cost
    /// a poll no more than one does.
    tenants: Vec<Tenant>,
    awake: usize,
    turn: usize,
    mailbox: Own,
}

impl Receiver {
    pub fn new(cookie: u64) -> io::Result<Self> {
        let (mailbox, inbox) = Own::create(cookie)?;
        Ok(Self { inbox, tenants: Vec::with_capacity(RINGS), awake: 0, turn: 0, mailbox })
    }

    pub fn segment(&self) -> i32 {
        self.mailbox.id()
    }

    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> usize {
        let mut frames = 0;
        self.inbox.prefetch_expected();
        if self.inbox.has_frame() {
            frames += self.drain_inbox(sink);
        }
        if self.awake < self.tenants.len() {
            self.turn = if self.turn > self.awake { self.turn - 1 } else { self.tenants.len() - 1 };
            if self.tenants.get(self.turn).is_some_and(|tenant| tenant.consumer.has_frame()) {
                self.tenants.swap(self.turn, self.awake);
                self.awake += 1;
            }
        }
        for tenant in &mut self.tenants[..self.awake] {
            tenant.consumer.prefetch_expected();
            if tenant.consumer.has_frame() {
                frames += tenant.drain(sink);
            }
        }
        frames
    }

    /// Lets the tenants that have sent nothing since the last review sleep.
    pub fn review(&mut self) {
        for place in (0..self.awake).rev() {
            let tenant = &mut self.tenants[place];
            let position = Some(tenant.consumer.position());
            if std::mem::replace(&mut tenant.reviewed, position) == position {
                self.awake -= 1;
                self.tenants.swap(place, self.awake);
            }
        }
    }

    #[inline(never)]
    fn drain_inbox(&mut self, sink: &mut impl Sink) -> usize {
        let mut batch = Batch::default();
        while batch.is_open() {
            let popped = self.inbox.pop(|frame| {
                let peer = sink.identify(PeerName(frame.sender()));
                if frame.kind == Kind::Marker {
                    batch.add(0, Appetite::More);
                    return Some((peer, Marker::decode(frame.bytes)));
                }
                batch.add(frame.bytes.len(), sink.frame(peer, frame.bytes));
                None
            });
            match popped {
                None => break,
                Some(None) => {}
                Some(Some((peer, marker))) => self.obey(peer, marker, sink),
            }
        }
        batch.frames
    }

    #[cold]
    fn obey(&mut self, peer: PeerId, marker: Option<Marker>, sink: &mut impl Sink) {
        let ring = marker.map(|(Marker::Join(ring) | Marker::Leave(ring))| ring);
        match (marker, self.tenants.iter().position(|tenant| Some(tenant.ring) == ring)) {
            (Some(Marker::Join(ring)), None) => {
                self.tenants.insert(0, Tenant { consumer: self.mailbox.consumer(ring), peer, ring, reviewed: None });
                self.awake += 1;
            }
            (Some(Marker::Leave(ring)), Some(place)) if self.tenants[place].peer == peer => {
                let mut tenant = self.tenants.remove(place);
                self.awake -= usize::from(place < self.awake);
                while tenant.drain(sink) > 0 {}
                self.mailbox.reclaim(ring, tenant.consumer);
            }
            _ => sink.peer_failed(peer, "it wrote a malformed marker to shared memory".into()),
        }
    }

    /// A sender killed in the middle of a frame would block the inbox for all the others.
    pub fn skip_abandoned(&mut self) {
        self.inbox.skip_abandoned(|lifeline| sysv::is_gone(lifeline as i32));
    }
}

impl Tenant {
    #[inline(never)]
    fn drain(&mut self, sink: &mut impl Sink) -> usize {
        let peer = self.peer;
        let mut frames = 0;
        while let Some(appetite) = self.consumer.pop_inline(
            #[inline(always)]
            |frame| sink.frame(peer, frame),
        ) {
            frames += 1;
            if appetite == Appetite::Sated || frames == BATCH {
                break;
            }
            self.consumer.prefetch(frames);
        }
        if frames == 0 { self.drain_long(sink) } else { frames }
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
    #[inline(always)]
    fn add(&mut self, len: usize, appetite: Appetite) {
        self.frames += 1;
        self.weight += if appetite == Appetite::Sated { BATCH_BYTES } else { len.max(BATCH_BYTES / BATCH) };
    }

    #[inline(always)]
    fn is_open(&self) -> bool {
        self.weight < BATCH_BYTES
    }
}
