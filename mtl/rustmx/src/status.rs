//! What a message says of itself.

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
    pub(crate) fn of(status: rustmx_engine::Status) -> Self {
        Self { source: status.source, tag: status.tag as u32, len: status.len }
    }
}
