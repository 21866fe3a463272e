//! Receives that wait for a message.

use std::collections::VecDeque;

use super::chains::{Chains, grown};
use super::pattern::KINDS;
use super::{Envelope, Pattern, SHALLOW};

/// One context's receives. The indexed ones are all older than the recent ones.
#[derive(Default)]
pub struct PostedQueue {
    recent: VecDeque<(Pattern, u32)>,
    indexed: [u32; KINDS],
}

/// The indexed receives of every context, each under its own pattern.
#[derive(Default)]
pub struct PostedIndex {
    chains: Chains,
    /// By slot: decides between receives of different kinds that match one message.
    sequence: Vec<u64>,
    next_sequence: u64,
}

impl PostedQueue {
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, receive: u32) {
        self.recent.push_back((pattern, receive));
    }

    #[inline(always)]
    pub fn take(&mut self, index: &mut PostedIndex, envelope: Envelope) -> Option<u32> {
        if self.indexed == [0; KINDS] {
            let &(pattern, receive) = self.recent.front()?;
            if pattern.matches(envelope) {
                self.recent.pop_front();
                return Some(receive);
            }
            if self.recent.len() == 1 {
                return None;
            }
        }
        self.search(index, envelope.context, envelope.source, envelope.tag)
    }

    /// Takes the envelope in pieces, which then stay in registers on the short path.
    #[inline(never)]
    fn search(&mut self, index: &mut PostedIndex, context: u32, source: u32, tag: i32) -> Option<u32> {
        let envelope = Envelope { context, source, tag };
        if self.indexed != [0; KINDS]
            && let Some(receive) = self.take_indexed(index, envelope)
        {
            return Some(receive);
        }
        if let Some(place) = self.recent.iter().take(SHALLOW).position(|(pattern, _)| pattern.matches(envelope)) {
            return self.recent.remove(place).map(|(_, receive)| receive);
        }
        if self.recent.len() <= SHALLOW {
            return None;
        }
        self.index_recent(index);
        self.take_indexed(index, envelope)
    }

    #[inline(always)]
    fn take_indexed(&mut self, index: &mut PostedIndex, envelope: Envelope) -> Option<u32> {
        let mut oldest: Option<(Pattern, u32)> = None;
        for kind in 0..KINDS {
            if self.indexed[kind] > 0
                && let Some(pattern) = envelope.pattern(kind)
                && let Some(receive) = index.chains.first(pattern)
                && oldest.is_none_or(|(_, other)| index.sequence[receive as usize] < index.sequence[other as usize])
            {
                oldest = Some((pattern, receive));
            }
        }
        let (pattern, receive) = oldest?;
        self.unindex(index, pattern, receive);
        Some(receive)
    }

    pub fn remove(&mut self, index: &mut PostedIndex, pattern: Pattern, receive: u32) {
        if self.recent.len() > SHALLOW {
            self.index_recent(index);
        }
        match self.recent.iter().position(|&(_, other)| other == receive) {
            Some(place) => drop(self.recent.remove(place)),
            None => self.unindex(index, pattern, receive),
        }
    }

    fn index_recent(&mut self, index: &mut PostedIndex) {
        for (pattern, receive) in self.recent.drain(..) {
            index.chains.push(pattern, receive);
            *grown(&mut index.sequence, receive) = index.next_sequence;
            index.next_sequence += 1;
            self.indexed[pattern.kind()] += 1;
        }
    }

    #[inline(always)]
    fn unindex(&mut self, index: &mut PostedIndex, pattern: Pattern, receive: u32) {
        index.chains.remove(receive);
        self.indexed[pattern.kind()] -= 1;
    }
}
