//! Sends to one peer, through its inbox or a ring of our own.

use crate::mailbox::{Marker, Producer, Remote};
use crate::ring::{Full, Kind, Position};
use crate::single_copy::Process;

/// Frames through the inbox before a sender asks for a ring: more than start-up's collectives send to one peer.
const BUSY: u32 = 16;

pub struct Link {
    lease: Option<Lease>,
    inbox_frames: u32,
    pub process: Process,
    pub lifeline: i32,
    mailbox: Remote,
}

struct Lease {
    producer: Producer,
    ring: u8,
    /// Where the producer stood at the last review.
    reviewed: Option<Position>,
}

impl Link {
    pub fn new(mailbox: Remote, process: Process, lifeline: i32) -> Self {
        Self { lease: None, inbox_frames: 0, process, lifeline, mailbox }
    }

    #[inline(always)]
    pub fn ring(&mut self) -> Option<&mut Producer> {
        self.lease.as_mut().map(|lease| &mut lease.producer)
    }

    /// Sends through the inbox, and says whether later frames have a ring.
    pub fn push_to_inbox(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<bool, Full> {
        self.mailbox.push(Kind::Frame, len, fill)?;
        self.inbox_frames += 1;
        if self.inbox_frames == BUSY {
            self.inbox_frames = 0;
            self.lease = self.mailbox.join().map(|(ring, producer)| Lease { producer, ring, reviewed: None });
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
