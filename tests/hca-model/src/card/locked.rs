//! The limit on locked memory, which regions share with the rings and doorbell records of all queues.

use std::collections::BTreeSet;
use std::ops::Range;

use rustix::io::Errno;

use super::counters::Counter;
use super::{Card, ContextId};

/// What the kernel pins for a queue.
pub struct Footprint {
    pub context: ContextId,
    pub rings: Range<u64>,
    pub record: u64,
}

pub fn pages_of(range: &Range<u64>) -> Range<u64> {
    let page = rustix::param::page_size() as u64;
    range.start / page * page..range.end.next_multiple_of(page)
}

impl Card {
    /// Refuses a new region of `bytes`, or a new queue, that would take the process of `context` past its limit.
    pub(super) fn check_locked(&self, context: ContextId, bytes: u64, queue: Option<Footprint>) -> Result<(), Errno> {
        let Some(limit) = self.options.memlock else { return Ok(()) };
        let pid_of = |context: ContextId| self.contexts[&context].memory.pid;
        let queues = (self.cqs.values().map(|cq| cq.footprint()))
            .chain(self.srqs.values().map(|srq| srq.footprint()))
            .chain(self.qps.values().map(|qp| qp.footprint()))
            .chain(queue);
        let mut locked = bytes + self.sum(Counter::RegisteredBytes, Some(pid_of(context)), None) as u64;
        // The records of one context that share a page pin it once. A DC target has neither ring nor record.
        let mut record_pages = BTreeSet::new();
        for queue in queues.filter(|queue| pid_of(queue.context) == pid_of(context) && !queue.rings.is_empty()) {
            let (rings, record) = (pages_of(&queue.rings), pages_of(&(queue.record..queue.record + 1)));
            locked += rings.end - rings.start;
            if record_pages.insert((queue.context, record.start)) {
                locked += record.end - record.start;
            }
        }
        if locked > limit { Err(Errno::NOMEM) } else { Ok(()) }
    }
}
