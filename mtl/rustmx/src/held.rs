//! A user's vector while the engine holds it.
#![allow(unsafe_code)]

use rustmx_engine::Buffer;

pub struct Held {
    /// Its operation's place in the endpoint.
    pub slot: usize,
    pub bytes: Vec<u8>,
}

// SAFETY: a vector's heap block does not move with it, and nothing resizes this one while the engine owns it.
unsafe impl Buffer for Held {
    fn as_slice(&self) -> Option<&[u8]> {
        Some(&self.bytes)
    }

    fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.bytes)
    }
}
