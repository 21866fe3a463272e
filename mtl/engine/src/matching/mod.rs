//! Pairs messages with receives in MPI's order. Both are known here only by their slot numbers.
//!
//! Each queue is searched from its head, and gets an index only when that search runs long. An entry is indexed
//! at most once for each kind of pattern, so every operation costs O(1), amortised, at any depth.

mod chains;
mod pattern;
mod posted;
mod unexpected;

pub use pattern::{Envelope, MAX_CONTEXT, Pattern, is_collective};

use posted::{PostedIndex, PostedQueue};
use unexpected::{UnexpectedIndex, UnexpectedQueue};

#[derive(Default)]
struct Context {
    posted: PostedQueue,
    unexpected: UnexpectedQueue,
    closed: bool,
}

#[derive(Default)]
pub struct Matcher {
    contexts: Contexts,
    posted: PostedIndex,
    unexpected: UnexpectedIndex,
}

/// By id. Open MPI hands out the lowest free one, so the table stays dense.
#[derive(Default)]
struct Contexts(Vec<Option<Box<Context>>>);

impl Contexts {
    fn existing(&mut self, id: u32) -> Option<&mut Context> {
        self.0.get_mut(id as usize)?.as_deref_mut()
    }

    #[inline(always)]
    fn get(&mut self, id: u32) -> &mut Context {
        if self.existing(id).is_none() {
            self.create(id);
        }
        self.existing(id).expect("just created")
    }

    #[cold]
    fn create(&mut self, id: u32) {
        assert!(id <= MAX_CONTEXT, "context {id} is past the limit of {MAX_CONTEXT}");
        self.0.resize_with(self.0.len().max(id as usize + 1), || None);
        self.0[id as usize] = Some(Box::default());
    }
}

impl Matcher {
    pub fn open(&mut self, context: u32) {
        self.contexts.get(context).closed = false;
    }

    /// Returns the messages that were waiting.
    pub fn close(&mut self, context: u32) -> Vec<u32> {
        let waiting: Vec<_> = self.messages(context).collect();
        for &message in &waiting {
            self.remove_message(context, message);
        }
        self.contexts.get(context).closed = true;
        waiting
    }

    /// Queues a receive that no waiting message matches.
    #[inline(always)]
    pub fn add_receive(&mut self, pattern: Pattern, receive: u32) {
        self.contexts.get(pattern.context).posted.push(&mut self.posted, pattern, receive);
    }

    /// Removes the oldest message that matches.
    #[inline(always)]
    pub fn take_message(&mut self, pattern: Pattern) -> Option<u32> {
        self.contexts.existing(pattern.context)?.unexpected.take(&mut self.unexpected, pattern)
    }

    /// A function that queues a receive, if no message at all waits in the context.
    #[inline(always)]
    pub fn poster(&mut self, pattern: Pattern) -> Option<impl FnOnce(u32)> {
        let context = self.contexts.existing(pattern.context).filter(|context| context.unexpected.is_empty())?;
        let index = &mut self.posted;
        Some(
            #[inline(always)]
            move |receive| context.posted.push(index, pattern, receive),
        )
    }

    /// Removes the oldest receive that matches.
    #[inline(always)]
    pub fn take_receive(&mut self, envelope: Envelope) -> Option<u32> {
        self.contexts.existing(envelope.context)?.posted.take(&mut self.posted, envelope)
    }

    pub fn remove_receive(&mut self, pattern: Pattern, receive: u32) {
        self.contexts.get(pattern.context).posted.remove(&mut self.posted, pattern, receive);
    }

    /// Queues a message that no waiting receive matches, unless its context is closed.
    #[inline(always)]
    pub fn add_message(&mut self, envelope: Envelope, message: u32) -> bool {
        let context = self.contexts.get(envelope.context);
        if !context.closed {
            context.unexpected.push(&mut self.unexpected, envelope, message);
        }
        !context.closed
    }

    /// The oldest message that matches.
    pub fn find_message(&mut self, pattern: Pattern) -> Option<u32> {
        self.contexts.get(pattern.context).unexpected.find(&mut self.unexpected, pattern)
    }

    pub fn remove_message(&mut self, context: u32, message: u32) {
        self.contexts.get(context).unexpected.remove(&mut self.unexpected, message);
    }

    /// The waiting messages, oldest first.
    fn messages(&mut self, context: u32) -> impl Iterator<Item = u32> {
        self.contexts.get(context).unexpected.iter(&self.unexpected)
    }

    /// Frees what a flood made grow. No message may be waiting.
    pub fn trim_messages(&mut self) {
        self.unexpected.trim();
    }
}
