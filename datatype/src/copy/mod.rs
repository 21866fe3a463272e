//! The compiled form of a layout, and the kernels that copy it.
//!
//! Each kernel's `copy(memory, skip, len, cursor)` moves the `len` packed bytes that follow its first `skip`, between
//! their offsets from `memory` and the cursor. All have one safety contract, called *the copy contract* below:
//! `len` is not zero, the range lies within the node, its bytes of memory are valid in the cursor's direction,
//! and the cursor has `len` bytes left that do not overlap them.

mod cursor;
mod lists;
mod moves;
mod node;
mod records;
#[cfg_attr(not(target_arch = "x86_64"), path = "elsewhere/mod.rs")]
mod x86_64;

pub(crate) use cursor::{Cursor, Packer, Unpacker};
pub(crate) use lists::{Gather, RunList};
pub(crate) use moves::LONGEST_UNIT;
pub(crate) use node::{Node, Sequence};
pub(crate) use records::Records;
pub(crate) use x86_64::{Avx512, Windows, pack_streaming, unpack_prefetching};

/// The bytes of memory that one vector instruction reaches.
pub(crate) const WINDOW: usize = 64;

/// Quotient and remainder. Most ranges start in the first item, and need no division.
#[inline(always)]
fn divide(bytes: usize, size: usize) -> (usize, usize) {
    if bytes < size { (0, bytes) } else { (bytes / size, bytes % size) }
}

/// The index of the item that holds packed byte `position`, and where that item starts.
#[inline(always)]
fn seek<T>(items: &[T], position: usize, end: impl Fn(&T) -> usize) -> (usize, usize) {
    match if position == 0 { 0 } else { items.partition_point(|item| end(item) <= position) } {
        0 => (0, 0),
        index => (index, end(&items[index - 1])),
    }
}
