//! GPU memory of ours while the engine holds it.
#![allow(unsafe_code)]

use rustmx_engine::Buffer;
use rustmx_memory::{Stores, gpu};

/// `None` is empty.
pub type Allocated = Option<gpu::Owned>;

pub struct Held {
    pub request: u64,
    // Dropped first, which waits for its copies.
    message: gpu::Buffer,
    memory: Allocated,
}

impl Held {
    pub fn new(request: u64, memory: Allocated, place: gpu::Place) -> Self {
        let range = memory.as_ref().map_or(0..0, gpu::Owned::range);
        // SAFETY: we own the memory for longer.
        Self { request, message: unsafe { gpu::Buffer::new(place, range.start, range.len(), None) }, memory }
    }

    pub fn finish(self) -> Allocated {
        drop(self.message);
        self.memory
    }
}

// SAFETY: it lends no slice.
unsafe impl Buffer for Held {
    fn size(&self) -> usize {
        self.message.size()
    }

    fn as_slice(&self) -> Option<&[u8]> {
        None
    }

    fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        None
    }

    fn pack(&mut self, position: usize, out: &mut [u8], stores: Stores) -> usize {
        self.message.pack(position, out, stores);
        out.len()
    }

    fn unpack(&mut self, position: usize, bytes: &[u8]) {
        self.message.unpack(position, bytes);
    }

    fn rewinds(&self) -> bool {
        true
    }

    fn gpu(&mut self) -> Option<&mut gpu::Buffer> {
        Some(&mut self.message)
    }
}
