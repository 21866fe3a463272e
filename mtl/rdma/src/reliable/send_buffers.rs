//! The buffers that frames are copied into when they are too long to be inline, and that short accesses to
//! windows pass through.
//!
//! A slow peer keeps those of its frames for as long as it likes. Each QP has only a share, and when so many are slow
//! that no buffer comes back, more are registered until all have.

use crate::Error;
use crate::buffers::Buffers;
use rustmx_verbs_sys::Context;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// 1 MiB, several times what a 400 Gbit/s link holds in flight.
const FIRST: usize = 128;
/// Added at a time: enough for sixteen more slow peers.
const EXTRA: usize = 32;
/// The most that one QP holds, so that a peer that is stuck leaves buffers for the others.
const SHARE: usize = 32;
/// The same once only one such share is left: still enough to overlap a copy with a send.
const SCARCE_SHARE: usize = 2;
/// No buffer for this long, which is thousands of round trips, means that all are with slow peers.
const DROUGHT: Duration = Duration::from_millis(5);
/// How long a failure to register more is remembered.
const RETRY: Duration = Duration::from_secs(1);

pub struct SendBuffers {
    first: Buffers,
    extra: Vec<Buffers>,
    /// The one freed last is used next, since it is still in the cache.
    free: Vec<u32>,
    /// When to add more, unless one comes back first.
    grow_at: Option<Instant>,
    warned: bool,
    /// Extra buffers, since the start.
    pub made: u64,
}

impl SendBuffers {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self, Error> {
        let (first, free) = (Buffers::new(context, FIRST, len)?, (0..FIRST as u32).rev().collect());
        Ok(Self { first, extra: Vec::new(), free, grow_at: None, warned: false, made: 0 })
    }

    /// Whether a QP that has `held` buffers may take another now.
    pub fn offers(&mut self, held: usize, context: &Arc<Context>) -> bool {
        held < if self.free.len() > SHARE { SHARE } else { SCARCE_SHARE }
            && (!self.free.is_empty() || (held == 0 && self.grow(context)))
    }

    /// Returns a buffer's number, its memory and its slot there.
    pub fn take(&mut self) -> Option<(u32, &mut Buffers, usize)> {
        let buffer = self.free.pop()?;
        Some(match (buffer as usize).checked_sub(FIRST) {
            None => (buffer, &mut self.first, buffer as usize),
            Some(extra) => (buffer, &mut self.extra[extra / EXTRA], extra % EXTRA),
        })
    }

    /// The start of a buffer that has been taken, and that the card has left.
    pub fn bytes(&self, buffer: u32, len: usize) -> &[u8] {
        match (buffer as usize).checked_sub(FIRST) {
            None => self.first.bytes(buffer as usize, len),
            Some(extra) => self.extra[extra / EXTRA].bytes(extra % EXTRA, len),
        }
    }

    pub fn give_back(&mut self, buffer: u32) {
        self.free.push(buffer);
        self.grow_at = None;
        if !self.extra.is_empty() && self.free.len() == FIRST + self.extra.len() * EXTRA {
            self.extra.clear();
            self.free.retain(|&buffer| buffer < FIRST as u32);
        }
    }

    #[cold]
    fn grow(&mut self, context: &Arc<Context>) -> bool {
        let now = Instant::now();
        if now < *self.grow_at.get_or_insert(now + DROUGHT) {
            return false;
        }
        match Buffers::new(context, EXTRA, self.first.slot_len()) {
            Ok(buffers) => {
                let start = FIRST + self.extra.len() * EXTRA;
                self.free.extend((start..start + EXTRA).map(|buffer| buffer as u32));
                self.extra.push(buffers);
                self.made += EXTRA as u64;
                self.grow_at = None;
            }
            Err(error) => {
                self.grow_at = Some(now + RETRY);
                if !std::mem::replace(&mut self.warned, true) {
                    tracing::warn!("{error}. Until then, slow peers delay the messages to others");
                }
            }
        }
        !self.free.is_empty()
    }
}
