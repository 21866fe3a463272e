//! Messages that wait for a receive.

use super::chains::{Chains, List, NONE, Node, Nodes, SHALLOW};
use super::pattern::{Envelope, KINDS, Kind, Pattern};
use crate::slab::KEPT_ENTRIES;

/// One context's messages, in order of arrival.
pub struct UnexpectedQueue {
    arrivals: List,
    /// For each kind of pattern, the message up to which its index is complete.
    indexed_to: [u32; KINDS],
}

impl Default for UnexpectedQueue {
    fn default() -> Self {
        Self { arrivals: List::default(), indexed_to: [NONE; KINDS] }
    }
}

/// The messages of every context. A kind's index is built only when a receive of that kind needs it.
#[derive(Default)]
pub struct UnexpectedIndex {
    arrivals: Nodes<Arrival>,
    chains: [Chains<()>; KINDS],
}

#[derive(Clone, Copy, Default)]
struct Arrival {
    envelope: Envelope,
    /// A bit for each kind whose index has passed this message.
    indexed: u8,
}

impl UnexpectedIndex {
    #[inline(always)]
    pub fn trim(&mut self) {
        if self.arrivals.len() > KEPT_ENTRIES {
            *self = Self::default();
        }
    }
}

impl UnexpectedQueue {
    #[inline(always)]
    pub fn push(&mut self, index: &mut UnexpectedIndex, envelope: Envelope, message: u32) {
        index.arrivals.push(&mut self.arrivals, message, Arrival { envelope, indexed: 0 });
    }

    pub fn iter<'a>(&self, index: &'a UnexpectedIndex) -> impl Iterator<Item = u32> + use<'a> {
        let present = |message: u32| (message != NONE).then_some(message);
        std::iter::successors(present(self.arrivals.first), move |&message| present(index.arrivals.get(message)?.next))
    }

    pub fn is_empty(&self) -> bool {
        self.arrivals.first == NONE
    }

    #[inline(always)]
    pub fn take(&mut self, index: &mut UnexpectedIndex, pattern: Pattern) -> Option<u32> {
        // With a constant kind, each of these copies loses most of its branches.
        let message = match pattern.kind() {
            0 => self.search(index, pattern, 0),
            1 => self.search(index, pattern, 1),
            _ => self.find(index, pattern),
        }?;
        self.remove(index, message);
        Some(message)
    }

    #[inline(never)]
    pub fn find(&mut self, index: &mut UnexpectedIndex, pattern: Pattern) -> Option<u32> {
        self.search(index, pattern, pattern.kind())
    }

    #[inline(always)]
    fn search(&mut self, index: &mut UnexpectedIndex, pattern: Pattern, kind: Kind) -> Option<u32> {
        if self.is_empty() {
            return None;
        }
        // An index that is up to date is cheaper than any look at the list.
        if self.indexed_to[kind] != self.arrivals.last {
            let mut message = self.arrivals.first;
            for _ in 0..if self.indexed_to[kind] == NONE { SHALLOW } else { 1 } {
                let node = index.arrivals.get(message)?;
                if pattern.matches(node.item.envelope) {
                    return Some(message);
                }
                message = node.next;
            }
            index.arrivals.get(message)?;
            self.complete_index(index, kind);
        }
        Some(index.chains[kind].first(pattern)?.0)
    }

    #[inline(never)]
    fn complete_index(&mut self, index: &mut UnexpectedIndex, kind: Kind) {
        let mut message = index.arrivals.get(self.indexed_to[kind]).map_or(self.arrivals.first, |last| last.next);
        let chains = &mut index.chains[kind];
        while let Some(Node { item, next, .. }) = index.arrivals.get_mut(message) {
            item.indexed |= 1 << kind;
            if let Some(pattern) = item.envelope.pattern(kind) {
                chains.push(pattern, message, ());
            }
            message = *next;
        }
        self.indexed_to[kind] = self.arrivals.last;
    }

    #[inline(always)]
    pub fn remove(&mut self, index: &mut UnexpectedIndex, message: u32) {
        let &Node { item: Arrival { envelope, indexed }, previous, next } =
            index.arrivals.get(message).expect("a waiting message");
        if indexed != 0 {
            for kind in 0..KINDS {
                if indexed & 1 << kind == 0 {
                    continue;
                }
                if envelope.pattern(kind).is_some() {
                    index.chains[kind].remove(message);
                }
                if self.indexed_to[kind] == message {
                    self.indexed_to[kind] = previous;
                }
            }
        }
        index.arrivals.bridge(&mut self.arrivals, previous, next);
    }
}
