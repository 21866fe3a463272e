//! What a piece does to the bytes that it names.

use crate::reduce::{Operator, Reduction};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Put,
    Get,
    Accumulate(Reduction),
    /// Accumulates, and gives back what was there.
    Fetch(Reduction),
    /// Its data is the new value, and then the one to compare with.
    CompareSwap,
    /// Only finds out whether they belong to the window.
    Check,
}

impl Action {
    /// The bytes that come from the origin, for `len` bytes at the target.
    pub fn data_len(self, len: usize) -> usize {
        match self {
            Self::Get | Self::Check | Self::Fetch(Reduction { operator: Operator::None, .. }) => 0,
            Self::CompareSwap => 2 * len,
            _ => len,
        }
    }

    /// Likewise, those that go back.
    pub fn result_len(self, len: usize) -> usize {
        if matches!(self, Self::Get | Self::Fetch(_) | Self::CompareSwap) { len } else { 0 }
    }

    pub(crate) fn is_atomic(self) -> bool {
        matches!(self, Self::Accumulate(_) | Self::Fetch(_) | Self::CompareSwap)
    }

    /// A piece holds whole elements of this length.
    pub(crate) fn element_len(self, len: usize) -> usize {
        match self {
            Self::Accumulate(reduction) | Self::Fetch(reduction) => reduction.element.len.into(),
            Self::CompareSwap => len,
            _ => 1,
        }
    }
}
