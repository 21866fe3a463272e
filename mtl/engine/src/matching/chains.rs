//! First-in, first-out lists of slots, from which any slot can leave in O(1).

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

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
    #[inline]
    pub fn of(&self, slot: u32) -> Link {
        self.0[slot as usize]
    }

    #[inline]
    pub fn push(&mut self, list: &mut List, slot: u32) {
        *grown(&mut self.0, slot) = Link { previous: list.last, next: NONE };
        *self.0.get_mut(list.last as usize).map_or(&mut list.first, |last| &mut last.next) = slot;
        list.last = slot;
    }

    #[inline]
    pub fn remove(&mut self, list: &mut List, slot: u32) {
        let Link { previous, next } = self.of(slot);
        *self.0.get_mut(previous as usize).map_or(&mut list.first, |link| &mut link.next) = next;
        *self.0.get_mut(next as usize).map_or(&mut list.last, |link| &mut link.previous) = previous;
    }
}

/// The slot's place in a table, which grows to have it.
#[inline]
pub fn grown<T: Clone + Default>(table: &mut Vec<T>, slot: u32) -> &mut T {
    if table.len() <= slot as usize {
        table.resize(slot as usize + 1, T::default());
    }
    &mut table[slot as usize]
}

/// A list for each pattern.
#[derive(Default)]
pub struct Chains {
    lists: HashMap<Pattern, List>,
    links: Links,
}

impl Chains {
    #[inline]
    pub fn push(&mut self, pattern: Pattern, slot: u32) {
        self.links.push(self.lists.entry(pattern).or_default(), slot);
    }

    #[inline]
    pub fn first(&self, pattern: Pattern) -> Option<u32> {
        self.lists.get(&pattern).map(|list| list.first)
    }

    #[inline]
    pub fn remove(&mut self, pattern: Pattern, slot: u32) {
        let Entry::Occupied(mut list) = self.lists.entry(pattern) else { unreachable!("the slot was pushed") };
        self.links.remove(list.get_mut(), slot);
        if list.get().first == NONE {
            list.remove();
        }
    }
}
