//! First-in, first-out lists of slots, from which any slot can leave in O(1).

use super::Pattern;

/// Comparing this many entries costs about as much as indexing one and finding it again.
pub const SHALLOW: usize = 8;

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
pub struct Node<T> {
    pub item: T,
    pub previous: u32,
    pub next: u32,
}

/// An item for each slot, and its neighbours. Any number of lists share them.
#[derive(Default)]
pub struct Nodes<T>(Vec<Node<T>>);

impl<T: Copy + Default> Nodes<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// `None` at the end of a list.
    pub fn get(&self, slot: u32) -> Option<&Node<T>> {
        self.0.get(slot as usize)
    }

    pub fn get_mut(&mut self, slot: u32) -> Option<&mut Node<T>> {
        self.0.get_mut(slot as usize)
    }

    #[inline(always)]
    pub fn push(&mut self, list: &mut List, slot: u32, item: T) {
        let previous = std::mem::replace(&mut list.last, slot);
        *(match self.get_mut(slot) {
            Some(node) => node,
            None => self.grow(slot),
        }) = Node { item, previous, next: NONE };
        match self.get_mut(previous) {
            Some(last) => last.next = slot,
            None => list.first = slot,
        }
    }

    #[cold]
    fn grow(&mut self, slot: u32) -> &mut Node<T> {
        self.0.resize(slot as usize + 1, Node::default());
        &mut self.0[slot as usize]
    }

    /// Takes out the slot that lies between these two.
    #[inline(always)]
    pub fn bridge(&mut self, list: &mut List, previous: u32, next: u32) {
        match self.get_mut(previous) {
            Some(node) => node.next = next,
            None => list.first = next,
        }
        match self.get_mut(next) {
            Some(node) => node.previous = previous,
            None => list.last = previous,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Entry<T> {
    pattern: Pattern,
    hash: u32,
    value: T,
}

/// Slots by pattern, oldest first, each with a value. It is a hash table whose buckets are lists through the slots
/// themselves, so that nothing is probed, allocated or left behind for an entry.
pub struct Chains<T> {
    /// A power of two, and at least twice as many as the entries.
    buckets: Vec<List>,
    nodes: Nodes<Entry<T>>,
    len: usize,
}

impl<T: Default> Default for Chains<T> {
    fn default() -> Self {
        Self { buckets: vec![List::default(); 32], nodes: Nodes::default(), len: 0 }
    }
}

impl<T: Copy + Default> Chains<T> {
    fn bucket(&self, hash: u32) -> usize {
        hash as usize & (self.buckets.len() - 1)
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, slot: u32, value: T) {
        if 2 * self.len == self.buckets.len() {
            self.grow();
        }
        self.len += 1;
        let hash = pattern.spread();
        let bucket = self.bucket(hash);
        self.nodes.push(&mut self.buckets[bucket], slot, Entry { pattern, hash, value });
    }

    #[cold]
    fn grow(&mut self) {
        let wider = vec![List::default(); 4 * self.buckets.len()];
        for list in std::mem::replace(&mut self.buckets, wider) {
            let mut slot = list.first;
            while let Some(&Node { item, next, .. }) = self.nodes.get(slot) {
                let bucket = self.bucket(item.hash);
                self.nodes.push(&mut self.buckets[bucket], slot, item);
                slot = next;
            }
        }
    }

    #[inline(always)]
    pub fn first(&self, pattern: Pattern) -> Option<(u32, T)> {
        let mut slot = self.buckets[self.bucket(pattern.spread())].first;
        loop {
            let node = self.nodes.get(slot)?;
            if node.item.pattern == pattern {
                return Some((slot, node.item.value));
            }
            slot = node.next;
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: u32) {
        self.len -= 1;
        let &Node { item, previous, next } = self.nodes.get(slot).expect("an indexed slot");
        let bucket = self.bucket(item.hash);
        self.nodes.bridge(&mut self.buckets[bucket], previous, next);
    }
}
