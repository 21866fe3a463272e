use crate::MAX_DEPTH;

/// Why a layout did not compile, or why a checked copy was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Loops nest more than [`MAX_DEPTH`] deep.
    #[error("the layout nests more than {MAX_DEPTH} loops; describe it with fewer levels")]
    TooDeep,
    /// The layout's packed size, one of its offsets or its span does not fit an `isize`.
    #[error("the layout's size or span exceeds the address space; check its counts, strides and offsets")]
    Overflow,
    /// The elements that a range touches do not all lie in the buffer. Nothing was copied.
    #[error("the range touches elements outside the buffer; check the buffer's length, the origin and the position")]
    OutOfBounds,
}
