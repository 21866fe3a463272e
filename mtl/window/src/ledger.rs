//! What the links of all windows write to.

use std::collections::VecDeque;

use slab::Slab;

/// An access that the card has in hand.
#[derive(Clone, Copy)]
pub struct Errand {
    pub window: u32,
    pub rank: u32,
    pub serial: u64,
}

/// In the order of `Counter`.
pub const COUNTERS: [&str; 8] = [
    "window_puts",
    "window_gets",
    "window_accumulates",
    "window_bytes",
    "window_mapped_operations",
    "window_frames",
    "window_kernel_copies",
    "window_card_accesses",
];

#[derive(Clone, Copy)]
pub enum Counter {
    Puts,
    Gets,
    Accumulates,
    Bytes,
    Mapped,
    Frames,
    KernelCopies,
    CardAccesses,
}

#[derive(Default)]
pub struct Ledger {
    /// The tickets of operations that no longer need their buffers, each with whether all has gone well.
    pub released: VecDeque<(u64, bool)>,
    /// By token.
    pub errands: Slab<Errand>,
    pub counters: [u64; COUNTERS.len()],
    /// The window and rank of each link that has work to do.
    pub busy: Vec<(u32, u32)>,
}

impl Ledger {
    pub fn count(&mut self, counter: Counter) {
        self.counters[counter as usize] += 1;
    }
}
