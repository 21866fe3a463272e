//! One device's registrations, by address and by age. Each operation takes logarithmic time, amortised.

use hashlink::LinkedHashSet;
use slab::Slab;
use std::collections::BTreeMap;
use std::ops::Range;

/// A card caches the translations of only so many regions.
const MOST_IDLE_ENTRIES: usize = 256;
/// Bounds the memory that stays pinned though no message uses it.
const MOST_IDLE_BYTES: usize = 2 << 30;

struct Entry<R> {
    pages: Range<usize>,
    registration: R,
    users: usize,
}

#[derive_where::derive_where(Default)]
pub struct Table<R> {
    entries: Slab<Entry<R>>,
    /// The entries that may be reused, by their first address. None lies inside another, so their ends rise too, and
    /// the last that starts at or before an address reaches furthest past it.
    reusable: BTreeMap<usize, usize>,
    /// The entries without users, oldest first. All are reusable.
    idle: LinkedHashSet<usize>,
    idle_bytes: usize,
}

impl<R> Table<R> {
    pub fn registration(&self, index: usize) -> &R {
        &self.entries[index].registration
    }

    pub fn is_in_use(&self) -> bool {
        self.entries.len() > self.idle.len()
    }

    pub fn pages_in_use(&self) -> impl Iterator<Item = Range<usize>> {
        self.entries.iter().filter(|(_, entry)| entry.users > 0).map(|(_, entry)| entry.pages.clone())
    }

    /// Adds a user to an entry that covers `pages`.
    pub fn reuse(&mut self, pages: &Range<usize>) -> Option<usize> {
        let (_, &index) = self.reusable.range(..=pages.start).next_back()?;
        let entry = Some(&mut self.entries[index]).filter(|entry| pages.end <= entry.pages.end)?;
        entry.users += 1;
        if self.idle.remove(&index) {
            self.idle_bytes -= entry.pages.len();
        }
        Some(index)
    }

    /// Adds an entry with one user, for pages that [`Self::reuse`] did not find.
    pub fn insert(&mut self, pages: Range<usize>, registration: R, reusable: bool) -> usize {
        let Range { start, end } = pages;
        let index = self.entries.insert(Entry { pages, registration, users: 1 });
        if reusable {
            while let Some((_, &inner)) = self.reusable.range(start..).next()
                && self.entries[inner].pages.end <= end
            {
                self.retire(inner);
            }
            self.reusable.insert(start, index);
        }
        index
    }

    pub fn release(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        entry.users -= 1;
        if entry.users > 0 {
            return;
        }
        if self.reusable.get(&entry.pages.start) != Some(&index) {
            self.entries.remove(index);
            return;
        }
        self.idle_bytes += entry.pages.len();
        self.idle.insert(index);
        while self.idle.len() > MOST_IDLE_ENTRIES || self.idle_bytes > MOST_IDLE_BYTES {
            self.drop_oldest();
        }
    }

    /// The entry gets no new users, and goes with its last.
    pub fn retire(&mut self, index: usize) {
        let pages = self.entries[index].pages.clone();
        if self.reusable.get(&pages.start) == Some(&index) {
            self.reusable.remove(&pages.start);
        }
        if self.idle.remove(&index) {
            self.idle_bytes -= pages.len();
            self.entries.remove(index);
        }
    }

    /// Retires every entry that touches `gone`.
    pub fn forget(&mut self, gone: &Range<usize>) {
        while let Some((_, &index)) = self.reusable.range(..gone.end).next_back()
            && gone.start < self.entries[index].pages.end
        {
            self.retire(index);
        }
    }

    /// Says whether there was an idle entry.
    pub fn drop_oldest(&mut self) -> bool {
        self.idle.front().copied().map(|oldest| self.retire(oldest)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::rc::Rc;

    /// What a search of every registration that is still pinned would know.
    struct Known {
        pages: Range<usize>,
        pin: Rc<()>,
        stale: bool,
    }

    #[test]
    fn a_lease_is_never_stale_and_a_good_registration_is_never_missed() {
        for seed in 0..100 {
            let mut dice = fastrand::Rng::with_seed(seed);
            let (mut table, mut known, mut leases) = (Table::default(), Vec::<Known>::new(), Vec::new());
            for _ in 0..500 {
                let start = dice.usize(..60);
                let pages = start..start + dice.usize(1..12);
                let serves = |old: &Known| !old.stale && old.pages.start <= pages.start && pages.end <= old.pages.end;
                match dice.u8(..8) {
                    0..4 => match table.reuse(&pages) {
                        Some(index) => {
                            assert!(
                                known.iter().any(|old| Rc::ptr_eq(&old.pin, table.registration(index)) && serves(old))
                            );
                            leases.push(index);
                        }
                        None => {
                            assert!(!known.iter().any(serves), "seed {seed}");
                            let (pin, reusable) = (Rc::new(()), dice.u8(..8) > 0);
                            leases.push(table.insert(pages.clone(), pin.clone(), reusable));
                            let inner = |old: &&mut Known| pages.start <= old.pages.start && old.pages.end <= pages.end;
                            known.iter_mut().filter(inner).for_each(|old| old.stale |= reusable);
                            known.push(Known { pages, pin, stale: !reusable });
                        }
                    },
                    4..7 if !leases.is_empty() => table.release(leases.swap_remove(dice.usize(..leases.len()))),
                    _ => {
                        table.forget(&pages);
                        known
                            .iter_mut()
                            .for_each(|old| old.stale |= old.pages.start < pages.end && pages.start < old.pages.end);
                    }
                }
                for old in &known {
                    let leased = leases.iter().any(|&index| Rc::ptr_eq(&old.pin, table.registration(index)));
                    assert_eq!(Rc::strong_count(&old.pin) > 1, leased || !old.stale, "seed {seed}");
                }
                known.retain(|old| Rc::strong_count(&old.pin) > 1);
            }
        }
    }

    #[test]
    fn idle_entries_are_bounded_in_number_and_in_bytes() {
        for (len, kept) in [(1, MOST_IDLE_ENTRIES), (MOST_IDLE_BYTES / 4, 4)] {
            let (mut table, pin) = (Table::default(), Rc::new(()));
            let span = |number: usize| number * len..(number + 1) * len;
            let leases: Vec<_> = (0..1000).map(|number| table.insert(span(number), pin.clone(), true)).collect();
            leases.into_iter().for_each(|index| table.release(index));
            assert_eq!(Rc::strong_count(&pin) - 1, kept);
            assert!(table.reuse(&span(999 - kept)).is_none() && table.reuse(&span(1000 - kept)).is_some());
        }
    }

    /// A scan for each of these operations would take hours.
    #[test]
    fn hundreds_of_thousands_may_be_in_use_apart_overlapping_or_nested() {
        const COUNT: usize = 200_000;
        let shapes: [fn(usize) -> Range<usize>; 3] =
            [|n| 2 * n..2 * n + 1, |n| n..n + COUNT, |n| COUNT - n..COUNT + n + 1];
        for shape in shapes {
            let mut table = Table::default();
            for number in 0..COUNT {
                assert_eq!(table.reuse(&shape(number)), None);
                assert_eq!(table.insert(shape(number), (), true), number);
                table.forget(&(3 * COUNT..4 * COUNT));
            }
            for number in 0..COUNT {
                table.forget(&shape(number));
                table.release(number);
            }
            assert!(table.entries.is_empty());
        }
    }
}
