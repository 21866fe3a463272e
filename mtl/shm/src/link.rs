//! Sends to one peer, through its inbox or a ring of our own.

use std::sync::Arc;

use rustmx_memory::{SHORTEST_STREAMED, copy_with, machine};
use rustmx_transport::{Pace, PieceHeader, Stores};

use crate::distance::Distance;
use crate::lifeline::Lifeline;
use crate::mailbox::{Marker, Producer, Remote};
use crate::single_copy::Process;
use crate::slots::{Full, Kind};

/// Frames through the inbox before a sender asks for a ring: more than start-up's collectives send to one peer.
const BUSY: u32 = 16;

/// Bytes between samples of the distance, which then cost under 1% of the fastest stream.
const SAMPLE_BYTES: u32 = 256 << 10;

/// A longer body's own copy wins its lines back as well as any.
const LONGEST_RECLAIMED: usize = 3 << 10;

pub struct Link {
    lease: Option<Lease>,
    inbox_frames: u32,
    distance: Distance,
    pub process: Process,
    pub lifeline: Lifeline,
    pub mailbox: Arc<Remote>,
}

struct Lease {
    producer: Producer,
    /// The producer's pooled bytes at the last sample of the distance.
    sampled: u32,
    ring: u8,
    /// Where the producer stood at the last review.
    reviewed: Option<u32>,
}

impl Link {
    pub fn new(mailbox: Arc<Remote>, process: Process, lifeline: Lifeline) -> Self {
        Self { lease: None, inbox_frames: 0, distance: Distance::default(), process, lifeline, mailbox }
    }

    pub fn has_ring(&self) -> bool {
        self.lease.is_some()
    }

    pub fn ring(&mut self) -> Option<&mut Producer> {
        self.lease.as_mut().map(|lease| &mut lease.producer)
    }

    #[inline]
    pub fn pace(&self) -> Pace {
        match &self.lease {
            None => Pace { first_step: None, ..self.distance.pace },
            Some(lease) if lease.producer.writes_warm() => Pace { stores: Stores::Cached, ..self.distance.pace },
            Some(_) => self.distance.pace,
        }
    }

    /// Called after a long frame, while its reader has work.
    #[inline(always)]
    pub fn keep_pace(&mut self) {
        if self
            .lease
            .as_ref()
            .is_some_and(|lease| lease.producer.pooled_bytes.wrapping_sub(lease.sampled) >= SAMPLE_BYTES)
        {
            self.sample_distance();
        }
    }

    #[cold]
    fn sample_distance(&mut self) {
        let Some(Lease { producer, sampled, .. }) = &mut self.lease else { return };
        *sampled = producer.pooled_bytes;
        self.distance.sample(|| producer.refresh_credit());
        producer.reclaim_bodies_below(match self.distance.pace.stores {
            Stores::Cached => 0,
            Stores::Streaming if machine().streams_far => SHORTEST_STREAMED,
            Stores::Streaming => LONGEST_RECLAIMED,
        });
    }

    /// Sends as much as one growing frame holds. `None` without a ring.
    #[inline]
    pub fn push_pieces(
        &mut self,
        header: PieceHeader,
        payload: &[u8],
        first_step: usize,
    ) -> Option<Result<usize, Full>> {
        let (producer, stores) = (&mut self.lease.as_mut()?.producer, self.distance.pace.stores);
        // The fewer lines a long message passes through, the more of the cache is left for the message.
        let share = (!machine().streams_far).then(|| (machine().private_cache / 2) as u32);
        let sent = producer.push_growing(header, payload.len(), first_step, share, |offset, room, is_warm| {
            copy_with(if is_warm { Stores::Cached } else { stores }, &payload[offset..][..room.len()], room);
        });
        self.keep_pace();
        Some(sent)
    }

    /// Sends through the inbox, and says whether later frames have a ring.
    pub fn push_to_inbox(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<bool, Full> {
        self.mailbox.push(Kind::Frame, len, fill)?;
        self.inbox_frames += 1;
        if self.inbox_frames == BUSY {
            self.inbox_frames = 0;
            self.lease =
                self.mailbox.join().map(|(ring, producer)| Lease { producer, sampled: 0, ring, reviewed: None });
        }
        Ok(self.lease.is_some())
    }

    /// Gives back a ring unused since the last review if the peer has no other to lend. Says whether we keep it.
    pub fn review(&mut self) -> bool {
        let Some(lease) = &mut self.lease else { return false };
        let position = Some(lease.producer.position());
        if std::mem::replace(&mut lease.reviewed, position) == position && !self.mailbox.has_free_ring() {
            self.leave();
        }
        self.lease.is_some()
    }

    fn leave(&mut self) {
        self.lease.take_if(|lease| self.mailbox.mark(Marker::Leave(lease.ring)).is_ok());
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.leave();
    }
}
