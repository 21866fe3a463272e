//! A user's memory while the engine holds it.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use rustmx_engine::Buffer;

pub struct Held {
    /// Its operation's place in the endpoint.
    pub slot: usize,
    pub memory: Memory,
}

pub enum Memory {
    Owned(Vec<u8>),
    Lent(Loan),
}

/// A borrow whose lifetime a scope enforces.
pub struct Loan {
    bytes: NonNull<[u8]>,
    is_writable: bool,
}

// SAFETY: it stands for a reference to bytes.
unsafe impl Send for Loan {}

impl Loan {
    /// # Safety
    /// The bytes stay borrowed until this is dropped: exclusively, if they are writable.
    pub unsafe fn new(bytes: NonNull<[u8]>, is_writable: bool) -> Self {
        Self { bytes, is_writable }
    }
}

impl Memory {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(bytes) => bytes,
            // SAFETY: the promise made to `Loan::new`.
            Self::Lent(loan) => unsafe { loan.bytes.as_ref() },
        }
    }

    /// Ends a loan, which leaves an empty vector.
    pub fn into_vec(self) -> Vec<u8> {
        match self {
            Self::Owned(bytes) => bytes,
            Self::Lent(_) => Vec::new(),
        }
    }
}

// SAFETY: neither a vector's heap block nor borrowed memory moves with this, and nothing resizes either meanwhile.
unsafe impl Buffer for Held {
    fn as_slice(&self) -> Option<&[u8]> {
        Some(self.memory.bytes())
    }

    fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        match &mut self.memory {
            Memory::Owned(bytes) => Some(bytes),
            // SAFETY: the promise made to `Loan::new`.
            Memory::Lent(Loan { bytes, is_writable: true }) => Some(unsafe { bytes.as_mut() }),
            Memory::Lent(_) => None,
        }
    }
}
