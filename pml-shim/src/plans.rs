//! A bounded cache of compiled datatypes.
//!
//! A type holds only a ticket, which is never issued twice, and the cache holds no pointer to the type. So freeing a
//! type needs no callback, a reused handle starts without a ticket, and the plans of dead types simply age out.

use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustmx_datatype::{Layout, MAX_DEPTH, Plan};

use crate::host::{Entry, EntryKind};

/// More types than a halo exchange on a refined mesh keeps, at a few hundred bytes each.
const MOST_PLANS: usize = 4096;
/// Index lists make the large plans. One plan may be larger, if it is the only one.
const MOST_BYTES: usize = 64 << 20;
/// Compiling costs about what a walk of the description spends on this many bytes, and as much again for each entry.
const COMPILE_COST: usize = 16 << 10;
const COMPILE_COST_PER_ENTRY: usize = 256;
/// What each walk costs beside its bytes, in the same measure.
const CALL_COST: usize = 4 << 10;

// A type's note is a ticket, or this, or else what walks have spent on the type so far.
const UNPLANNABLE: u64 = TICKET - 1;
const TICKET: u64 = 1 << 63;

/// Outlives the cache, as predefined types do when MPI is started again.
static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);

struct Cached {
    ticket: u64,
    plan: Rc<Plan>,
    /// Used since the hand last passed.
    recent: bool,
}

#[derive(Default)]
pub struct Plans {
    places: Vec<Option<Cached>>,
    hand: usize,
    bytes: usize,
}

impl Plans {
    /// The type's plan for a message of `len` bytes, or `None` if its description should be walked.
    #[inline]
    pub fn get(
        &mut self,
        note: &mut u64,
        mut entries: impl ExactSizeIterator<Item = Entry>,
        extent: isize,
        size: usize,
        len: usize,
    ) -> Option<Rc<Plan>> {
        if *note & TICKET != 0
            && let Some(Some(cached)) = self.places.get_mut(*note as usize % MOST_PLANS)
            && cached.ticket == *note
        {
            cached.recent = true;
            return Some(cached.plan.clone());
        }
        if *note == UNPLANNABLE {
            return None;
        }
        // A type may never come again, so it gets a plan only once walking it would have cost as much.
        let spent = if *note & TICKET == 0 { *note } else { 0 }.saturating_add(len.saturating_add(CALL_COST) as u64);
        if spent < (COMPILE_COST + entries.len() * COMPILE_COST_PER_ENTRY) as u64 {
            *note = spent;
            return None;
        }
        self.compile(note, &mut entries, extent, size)
    }

    #[cold]
    fn compile(
        &mut self,
        note: &mut u64,
        entries: &mut impl Iterator<Item = Entry>,
        extent: isize,
        size: usize,
    ) -> Option<Rc<Plan>> {
        let plan = layout(entries, 0).and_then(|layout| Plan::compile(&layout, extent).ok());
        let plan = plan.filter(|plan| plan.size() == size).map(Rc::new);
        *note = plan.clone().map_or(UNPLANNABLE, |plan| self.insert(plan));
        plan
    }

    fn insert(&mut self, plan: Rc<Plan>) -> u64 {
        self.bytes += plan.footprint();
        while self.bytes > MOST_BYTES.max(plan.footprint()) {
            self.vacate();
        }
        let place = if self.places.len() < MOST_PLANS {
            self.places.push(None);
            self.places.len() - 1
        } else {
            self.vacate()
        };
        let ticket = TICKET + NEXT_SERIAL.fetch_add(1, Relaxed) * MOST_PLANS as u64 + place as u64;
        self.places[place] = Some(Cached { ticket, plan, recent: false });
        ticket
    }

    /// Empties the next place that has not been used lately.
    fn vacate(&mut self) -> usize {
        loop {
            self.hand = (self.hand + 1) % self.places.len();
            let place = &mut self.places[self.hand];
            if !place.as_mut().is_some_and(|cached| std::mem::take(&mut cached.recent)) {
                self.bytes -= place.take().map_or(0, |cached| cached.plan.footprint());
                return self.hand;
            }
        }
    }
}

/// Reads up to the end of the current loop.
fn layout(entries: &mut impl Iterator<Item = Entry>, depth: usize) -> Option<Layout> {
    if depth > MAX_DEPTH {
        return None;
    }
    let mut whole = Layout::new();
    while let Some(entry) = entries.next().filter(|entry| entry.kind != EntryKind::EndLoop) {
        if entry.kind == EntryKind::Loop {
            whole.repeat(entry.count, entry.stride, layout(entries, depth + 1)?);
        } else {
            whole.blocks(entry.offset, entry.len, entry.count, entry.stride);
        }
    }
    Some(whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: usize = 1 << 30;

    fn column(plans: &mut Plans, note: &mut u64, rows: usize, len: usize) -> Option<Rc<Plan>> {
        let entry = Entry { kind: EntryKind::Blocks, offset: 0, len: 8, count: rows, stride: 24 };
        plans.get(note, [entry].into_iter(), 24 * rows as isize, 8 * rows, len)
    }

    #[test]
    fn a_short_message_compiles_only_when_its_type_keeps_coming() {
        let (mut plans, mut note) = (Plans::default(), 0);
        assert!((0..4).all(|_| column(&mut plans, &mut note, 4, 32).is_none()));
        let fifth = column(&mut plans, &mut note, 4, 32).unwrap();
        assert!(Rc::ptr_eq(&fifth, &column(&mut plans, &mut note, 4, 32).unwrap()));
    }

    #[test]
    fn a_type_that_was_pushed_out_never_gets_another_types_plan() {
        let mut plans = Plans::default();
        let mut notes = vec![0; 3 * MOST_PLANS];
        for _ in 0..2 {
            for (rows, note) in (2..).zip(&mut notes) {
                assert_eq!(column(&mut plans, note, rows, LONG).unwrap().size(), 8 * rows);
            }
        }
        assert_eq!(plans.places.len(), MOST_PLANS);
    }

    #[test]
    fn a_type_in_use_stays_while_others_come_and_go() {
        let (mut plans, mut note) = (Plans::default(), 0);
        let first = column(&mut plans, &mut note, 4, LONG).unwrap();
        for _ in 0..3 * MOST_PLANS {
            column(&mut plans, &mut 0, 5, LONG);
            assert!(Rc::ptr_eq(&first, &column(&mut plans, &mut note, 4, LONG).unwrap()));
        }
    }

    #[test]
    fn a_nest_past_the_limit_gets_no_plan() {
        let open = Entry { kind: EntryKind::Loop, offset: 0, len: 0, count: 1, stride: 0 };
        let mut entries = vec![open; 100_000];
        entries.push(Entry { kind: EntryKind::Blocks, len: 8, ..open });
        let mut note = 0;
        assert!(Plans::default().get(&mut note, entries.into_iter(), 8, 8, LONG).is_none());
        assert_eq!(note, UNPLANNABLE);
    }
}
