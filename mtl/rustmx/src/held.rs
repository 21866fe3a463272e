//! A user's vector while the engine holds it.
#![allow(unsafe_code)]

use rustmx_engine::Buffer;
use rustmx_transport::Stores;

pub struct Held {
    /// Its operation's place in the endpoint.
    pub slot: usize,
    pub bytes: Vec<u8>,
}

// SAFETY: a vector's heap block does not move with it, and nothing resizes this one while the engine owns it.
unsafe impl Buffer for Held {
    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn as_slice(&self) -> Option<&[u8]> {
        Some(&self.bytes)
    }

    fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.bytes)
    }

    fn pack(&mut self, position: usize, out: &mut [u8], stores: Stores) -> usize {
        self.bytes.pack(position, out, stores)
    }

    fn unpack(&mut self, position: usize, bytes: &[u8]) {
        self.bytes.unpack(position, bytes);
    }
}
