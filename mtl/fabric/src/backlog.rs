//! What waits for room in a peer's lane.

use std::collections::VecDeque;

use smallvec::SmallVec;

/// A frame with no payload, such as an answer. One of this length needs no allocation.
pub type Notice = SmallVec<[u8; 40]>;

/// A client's own name for something that it has left to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// Nothing may overtake these.
    Ordered,
    /// Long transfers, which take turns with polls.
    Bulk,
}

/// Most urgent first, so that an answer never waits behind a flood, nor an envelope behind a long message.
#[derive(Default)]
pub struct Backlog {
    pub notices: VecDeque<Notice>,
    /// By `Queue`.
    pub tickets: [VecDeque<Ticket>; 2],
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.notices.is_empty() && self.tickets.iter().all(VecDeque::is_empty)
    }

    /// Whether a flood has made it too large to keep for the next peer.
    pub fn is_swollen(&self) -> bool {
        self.notices.capacity() + self.tickets.iter().map(VecDeque::capacity).sum::<usize>() > 1 << 16
    }
}
