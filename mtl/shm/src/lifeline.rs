//! Evidence of death: a kernel object that one process alone holds, and that its peers can look for by a number.
//!
//! It outlives every thread of that process, so once it is gone nothing more will be written. A stopped process keeps it.

use crate::{socket, sysv};

/// Set in the bits of a socket's number. A segment's id is never negative, and so never has it.
const SOCKET: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifeline {
    /// Seen throughout an IPC namespace.
    Segment(i32),
    /// Seen throughout a network namespace.
    Socket(socket::Number),
}

impl Lifeline {
    pub fn from_bits(bits: u32) -> Self {
        if bits & SOCKET == 0 { Self::Segment(bits as i32) } else { Self::Socket(socket::Number::new(bits)) }
    }

    #[inline]
    pub fn bits(self) -> u32 {
        match self {
            Self::Segment(id) => id as u32,
            Self::Socket(number) => SOCKET | number.get(),
        }
    }

    pub fn is_gone(self) -> bool {
        match self {
            Self::Segment(id) => sysv::is_gone(id),
            Self::Socket(number) => socket::is_gone(number),
        }
    }
}
