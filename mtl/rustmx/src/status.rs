//! What a message says of itself.

use crate::element::{self, Element};

/// What a message says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender's rank.
    pub source: u32,
    /// The sender's tag.
    pub tag: u32,
    /// Its length in bytes, as sent.
    pub len: usize,
}

impl Status {
    /// Its length in elements, unless that is no whole number.
    pub fn count<T: Element>(&self) -> Option<usize> {
        self.len.is_multiple_of(element::size::<T>()).then(|| self.len / element::size::<T>())
    }

    pub(crate) fn of(status: rustmx_engine::Status) -> Self {
        Self { source: status.source, tag: status.tag as u32, len: status.len }
    }
}
