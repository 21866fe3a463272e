//! Receives that wait for a message.

use super::chains::{Chains, List, NONE, Node, Nodes, SHALLOW};
use super::pattern::{Envelope, KINDS, Kind, Pattern};

/// One context's receives. The indexed ones are all older than the recent ones.
#[derive(Default)]
pub struct PostedQueue {
    recent: List,
    indexed: [u32; KINDS],
}

/// The receives of every context.
#[derive(Default)]
pub struct PostedIndex {
    recent: Nodes<Pattern>,
    /// Their sequence numbers decide between receives of different kinds that match one message.
    chains: Chains<u64>,
    next_sequence: u64,
}

impl PostedQueue {
    #[inline(always)]
    pub fn push(&mut self, index: &mut PostedIndex, pattern: Pattern, receive: u32) {
        index.recent.push(&mut self.recent, receive, pattern);
    }

    #[inline(always)]
    pub fn take(&mut self, index: &mut PostedIndex, envelope: Envelope) -> Option<u32> {
        if self.indexed == [0; KINDS] {
            let receive = self.recent.first;
            let &Node { item: pattern, next, .. } = index.recent.get(receive)?;
            if pattern.matches(envelope) {
                index.recent.bridge(&mut self.recent, NONE, next);
                return Some(receive);
            }
            if next == NONE {
                return None;
            }
        }
        self.search(index, envelope.context, envelope.source, envelope.tag)
    }

    /// Takes the envelope in pieces, which then stay in registers on the short path.
    #[inline(never)]
    fn search(&mut self, index: &mut PostedIndex, context: u32, source: u32, tag: i32) -> Option<u32> {
        let envelope = Envelope { context, source, tag };
        loop {
            if self.indexed != [0; KINDS]
                && let Some(receive) = self.take_indexed(index, envelope)
            {
                return Some(receive);
            }
            let mut receive = self.recent.first;
            for _ in 0..SHALLOW {
                let &Node { item: pattern, previous, next } = index.recent.get(receive)?;
                if pattern.matches(envelope) {
                    index.recent.bridge(&mut self.recent, previous, next);
                    return Some(receive);
                }
                receive = next;
            }
            index.recent.get(receive)?;
            self.index_recent(index);
        }
    }

    #[inline(always)]
    fn take_indexed(&mut self, index: &mut PostedIndex, envelope: Envelope) -> Option<u32> {
        let mut oldest: Option<(Kind, u32, u64)> = None;
        for kind in 0..KINDS {
            if self.indexed[kind] > 0
                && let Some(pattern) = envelope.pattern(kind)
                && let Some((receive, sequence)) = index.chains.first(pattern)
                && oldest.is_none_or(|(_, _, other)| sequence < other)
            {
                oldest = Some((kind, receive, sequence));
            }
        }
        let (kind, receive, _) = oldest?;
        self.unindex(index, kind, receive);
        Some(receive)
    }

    pub fn remove(&mut self, index: &mut PostedIndex, pattern: Pattern, receive: u32) {
        let mut recent = self.recent.first;
        for _ in 0..SHALLOW {
            let Some(&Node { previous, next, .. }) = index.recent.get(recent) else { break };
            if recent == receive {
                return index.recent.bridge(&mut self.recent, previous, next);
            }
            recent = next;
        }
        if recent != NONE {
            self.index_recent(index);
        }
        self.unindex(index, pattern.kind(), receive);
    }

    #[inline(never)]
    fn index_recent(&mut self, index: &mut PostedIndex) {
        let mut receive = std::mem::take(&mut self.recent).first;
        while let Some(&Node { item: pattern, next, .. }) = index.recent.get(receive) {
            index.chains.push(pattern, receive, index.next_sequence);
            index.next_sequence += 1;
            self.indexed[pattern.kind()] += 1;
            receive = next;
        }
    }

    fn unindex(&mut self, index: &mut PostedIndex, kind: Kind, receive: u32) {
        index.chains.remove(receive);
        self.indexed[kind] -= 1;
    }
}
