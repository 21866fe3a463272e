//! The buffers of a receive queue, which may start with only some of its slots in use.

use super::Sge;
use crate::Error;
use crate::buffers::Buffers;
use rustmx_verbs_sys::Context;
use std::ops::Range;
use std::sync::Arc;

/// 4 MiB of the longest frames. With the rest, that fits the 8 MiB of locked memory that Linux allows by default.
pub const FIRST_SHARED_SLOTS: usize = 512;

pub struct Slots {
    first: Buffers,
    rest: Option<Buffers>,
    capacity: usize,
}

impl Slots {
    pub fn new(context: &Arc<Context>, count: usize, capacity: usize, len: usize) -> Result<Self, Error> {
        Ok(Self { first: Buffers::new(context, count.min(capacity), len)?, rest: None, capacity })
    }

    /// How many had buffers from the start.
    pub fn first_count(&self) -> usize {
        self.first.count()
    }

    /// Gives the other slots their buffers, and returns those slots.
    pub fn fill(&mut self, context: &Arc<Context>) -> Result<Range<usize>, Error> {
        let (slots, len) = (self.first.count()..self.capacity, self.first.slot_len());
        if self.rest.is_some() || slots.is_empty() {
            return Ok(0..0);
        }
        // They only save time, so they must leave as much locked memory again for what cannot do without.
        let _headroom = Buffers::new(context, slots.len(), len)?;
        self.rest = Some(Buffers::new(context, slots.len(), len)?);
        Ok(slots)
    }

    #[inline(always)]
    pub fn bytes(&self, slot: usize, len: usize) -> &[u8] {
        // Apart from the other case, this one test also serves as the bounds check.
        if slot < self.first.count() {
            return self.first.bytes(slot, len);
        }
        let (buffers, slot) = self.find(slot);
        buffers.bytes(slot, len)
    }

    /// The whole of a slot's buffer.
    #[inline]
    pub fn sge(&self, slot: usize) -> Sge {
        let (buffers, slot) = self.find(slot);
        buffers.sge(slot, buffers.slot_len())
    }

    #[inline]
    fn find(&self, slot: usize) -> (&Buffers, usize) {
        match slot.checked_sub(self.first.count()) {
            None => (&self.first, slot),
            Some(slot) => (self.rest.as_ref().expect("a slot in use has a buffer"), slot),
        }
    }
}
