//! Buffers that check how the engine uses them.

use std::sync::mpsc::Sender;

use rustmx_engine::{Buffer, Completion, Outcome, Status};
use rustmx_transport::Stores;

/// What a receive buffer holds before anything arrives.
pub const BLANK: u8 = 0xa5;
const ELEMENT: usize = 8;

#[derive(Debug)]
pub struct TestBuffer {
    pub label: usize,
    pub bytes: Vec<u8>,
    /// Present if it acts as Open MPI's convertor does: in order only, and packing whole elements.
    cursor: Option<usize>,
    /// Present if it ends its receive on the spot where it can, as the shim's buffers do.
    pub on_the_spot: Option<Sender<Completion<TestBuffer>>>,
}

impl TestBuffer {
    pub fn new(label: usize, bytes: Vec<u8>, contiguous: bool) -> Self {
        Self { label, bytes, cursor: (!contiguous).then_some(0), on_the_spot: None }
    }

    pub fn blank(label: usize, len: usize, contiguous: bool) -> Self {
        Self::new(label, vec![BLANK; len], contiguous)
    }

    /// Panics unless it holds as much of `message` as fits, and nothing else.
    pub fn assert_holds(&self, message: &[u8]) {
        let (front, rest) = self.bytes.split_at(message.len().min(self.bytes.len()));
        assert!(front == &message[..front.len()], "wrong bytes in a message of {}", message.len());
        assert!(rest.iter().all(|&byte| byte == BLANK), "bytes written past a message of {}", message.len());
    }

    fn advance(&mut self, position: usize, len: usize) {
        if let Some(cursor) = &mut self.cursor {
            assert_eq!(std::mem::replace(cursor, position + len), position, "a convertor cannot seek");
        }
    }
}

// SAFETY: the vector is never resized.
#[allow(unsafe_code)]
unsafe impl Buffer for TestBuffer {
    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn as_slice(&self) -> Option<&[u8]> {
        self.cursor.is_none().then_some(&self.bytes)
    }

    fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        self.cursor.is_none().then_some(&mut self.bytes)
    }

    fn pack(&mut self, position: usize, out: &mut [u8], stores: Stores) -> usize {
        let splits = self.cursor.is_some() && position + out.len() < self.bytes.len();
        let len = if splits { out.len() / ELEMENT * ELEMENT } else { out.len() };
        self.advance(position, len);
        rustmx_memory::copy_with(stores, &self.bytes[position..][..len], &mut out[..len]);
        len
    }

    fn unpack(&mut self, position: usize, bytes: &[u8]) {
        self.advance(position, bytes.len());
        self.bytes[position..][..bytes.len()].copy_from_slice(bytes);
    }

    fn received(&mut self, status: Status) -> bool {
        self.on_the_spot.take().is_some_and(|ended| {
            let buffer = std::mem::replace(self, Self::new(0, Vec::new(), true));
            ended.send(Completion { buffer, outcome: Outcome::Received(status) }).is_ok()
        })
    }
}

/// Each byte depends on the seed and its place, so shifted or stale data shows.
pub fn pattern_bytes(len: usize, seed: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}
