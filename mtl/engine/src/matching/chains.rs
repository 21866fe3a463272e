//! First-in, first-out lists of slots, from which any slot can leave in O(1).

use super::Pattern;

pub const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct List {
    pub first: u32,
    pub last: u32,
}

impl Default for List {
    fn default() -> Self {
        Self { first: NONE, last: NONE }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Link {
    pub previous: u32,
    pub next: u32,
}

/// The neighbours of each slot, shared by any number of lists.
#[derive(Default)]
pub struct Links(Vec<Link>);

impl Links {
    #[inline(always)]
    pub fn of(&self, slot: u32) -> Link {
        self.0[slot as usize]
    }

    #[inline(always)]
    pub fn push(&mut self, list: &mut List, slot: u32) {
        *grown(&mut self.0, slot) = Link { previous: list.last, next: NONE };
        *self.0.get_mut(list.last as usize).map_or(&mut list.first, |last| &mut last.next) = slot;
        list.last = slot;
    }

    #[inline(always)]
    pub fn remove(&mut self, list: &mut List, slot: u32) {
        let Link { previous, next } = self.of(slot);
        *self.0.get_mut(previous as usize).map_or(&mut list.first, |link| &mut link.next) = next;
        *self.0.get_mut(next as usize).map_or(&mut list.last, |link| &mut link.previous) = previous;
    }
}

/// The slot's place in a table, which grows to have it.
#[inline(always)]
pub fn grown<T: Clone + Default>(table: &mut Vec<T>, slot: u32) -> &mut T {
    #[cold]
    fn grow<T: Clone + Default>(table: &mut Vec<T>, slot: u32) {
        table.resize(slot as usize + 1, T::default());
    }

    if table.len() <= slot as usize {
        grow(table, slot);
    }
    &mut table[slot as usize]
}

/// Slots by pattern, oldest first. It is a hash table whose buckets are lists through the slots themselves, so that
/// nothing is probed, allocated or left behind for an entry.
pub struct Chains {
    /// A power of two, and at least as many as the entries.
    buckets: Vec<List>,
    links: Links,
    patterns: Vec<Pattern>,
    len: usize,
}

impl Default for Chains {
    fn default() -> Self {
        Self { buckets: vec![List::default(); 16], links: Links::default(), patterns: Vec::new(), len: 0 }
    }
}

impl Chains {
    #[inline(always)]
    fn bucket(&self, pattern: Pattern) -> usize {
        pattern.spread() & (self.buckets.len() - 1)
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, slot: u32) {
        if self.len == self.buckets.len() {
            self.grow();
        }
        self.len += 1;
        *grown(&mut self.patterns, slot) = pattern;
        let bucket = self.bucket(pattern);
        self.links.push(&mut self.buckets[bucket], slot);
    }

    #[cold]
    fn grow(&mut self) {
        let wider = vec![List::default(); 4 * self.buckets.len()];
        for list in std::mem::replace(&mut self.buckets, wider) {
            let mut slot = list.first;
            while slot != NONE {
                let (next, bucket) = (self.links.of(slot).next, self.bucket(self.patterns[slot as usize]));
                self.links.push(&mut self.buckets[bucket], slot);
                slot = next;
            }
        }
    }

    #[inline(always)]
    pub fn first(&self, pattern: Pattern) -> Option<u32> {
        let mut slot = self.buckets[self.bucket(pattern)].first;
        while *self.patterns.get(slot as usize)? != pattern {
            slot = self.links.of(slot).next;
        }
        Some(slot)
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: u32) {
        self.len -= 1;
        let bucket = self.bucket(self.patterns[slot as usize]);
        self.links.remove(&mut self.buckets[bucket], slot);
    }
}
