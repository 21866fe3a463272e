//! Messages that wait for a receive.

use super::chains::{Chains, Links, List, NONE, grown};
use super::pattern::{KINDS, Kind};
use super::{Envelope, Pattern, SHALLOW};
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
    nodes: Vec<Node>,
    arrivals: Links,
    chains: [Chains; KINDS],
}

#[derive(Clone, Copy)]
struct Node {
    envelope: Envelope,
    /// A bit for each kind whose index has passed this message.
    indexed: u8,
}

impl Default for Node {
    fn default() -> Self {
        Self { envelope: Envelope { context: 0, source: 0, tag: 0 }, indexed: 0 }
    }
}

impl UnexpectedIndex {
    #[inline(always)]
    pub fn trim(&mut self) {
        if self.nodes.len() > KEPT_ENTRIES {
            *self = Self::default();
        }
    }

    #[inline(always)]
    fn matches(&self, message: u32, pattern: Pattern) -> bool {
        pattern.matches(self.nodes[message as usize].envelope)
    }
}

impl UnexpectedQueue {
    #[inline(always)]
    pub fn push(&mut self, index: &mut UnexpectedIndex, envelope: Envelope, message: u32) {
        *grown(&mut index.nodes, message) = Node { envelope, indexed: 0 };
        index.arrivals.push(&mut self.arrivals, message);
    }

    pub fn iter<'a>(&self, index: &'a UnexpectedIndex) -> impl Iterator<Item = u32> + use<'a> {
        let present = |message: u32| (message != NONE).then_some(message);
        std::iter::successors(present(self.arrivals.first), move |&message| present(index.arrivals.of(message).next))
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.arrivals.first == NONE
    }

    /// Takes the pattern in pieces, which then stay in registers on the short path.
    #[inline(never)]
    pub fn take(&mut self, index: &mut UnexpectedIndex, context: u32, source: u32, tag: i32) -> Option<u32> {
        let pattern = Pattern { context, source, tag };
        // With a constant kind, each of these copies loses most of its branches.
        let message = match pattern.kind() {
            0 => self.search(index, pattern, 0),
            1 => self.search(index, pattern, 1),
            kind => self.search(index, pattern, kind),
        }?;
        self.remove(index, message);
        Some(message)
    }

    pub fn find(&mut self, index: &mut UnexpectedIndex, pattern: Pattern) -> Option<u32> {
        if self.is_empty() { None } else { self.search(index, pattern, pattern.kind()) }
    }

    #[inline(always)]
    fn search(&mut self, index: &mut UnexpectedIndex, pattern: Pattern, kind: Kind) -> Option<u32> {
        // Once there is an index, only the head is cheaper than asking it.
        let reach = if self.indexed_to[kind] == NONE { SHALLOW } else { 1 };
        let mut message = self.arrivals.first;
        for _ in 0..reach {
            if index.matches(message, pattern) {
                return Some(message);
            }
            message = index.arrivals.of(message).next;
            if message == NONE {
                return None;
            }
        }
        self.complete_index(index, kind);
        index.chains[kind].first(pattern)
    }

    #[inline(always)]
    fn complete_index(&mut self, index: &mut UnexpectedIndex, kind: Kind) {
        while self.indexed_to[kind] != self.arrivals.last {
            let message = match self.indexed_to[kind] {
                NONE => self.arrivals.first,
                last => index.arrivals.of(last).next,
            };
            let node = &mut index.nodes[message as usize];
            node.indexed |= 1 << kind;
            if let Some(pattern) = node.envelope.pattern(kind) {
                index.chains[kind].push(pattern, message);
            }
            self.indexed_to[kind] = message;
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, index: &mut UnexpectedIndex, message: u32) {
        let Node { envelope, mut indexed } = index.nodes[message as usize];
        while indexed != 0 {
            let kind = indexed.trailing_zeros() as usize;
            indexed &= indexed - 1;
            if envelope.pattern(kind).is_some() {
                index.chains[kind].remove(message);
            }
            if self.indexed_to[kind] == message {
                self.indexed_to[kind] = index.arrivals.of(message).previous;
            }
        }
        index.arrivals.remove(&mut self.arrivals, message);
    }
}
