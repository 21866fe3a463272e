//! The compiled form of a layout, and the kernels that copy it.
//!
//! Each kernel's `copy(memory, skip, len, cursor)` moves the `len` packed bytes that follow its first `skip`, between
//! their offsets from `memory` and the cursor. All have one safety contract, called *the copy contract* below:
//! `len` is not zero, the range lies within the node, its bytes of memory are valid in the cursor's direction,
//! and the cursor has `len` bytes left that do not overlap them.

mod cursor;
mod lists;
mod moves;
mod records;
#[cfg_attr(not(target_arch = "x86_64"), path = "elsewhere.rs")]
mod x86_64;

pub(crate) use cursor::{Cursor, LONGEST_UNIT, Packer, Unpacker};
pub(crate) use lists::{Gather, RunList, Sequence};
pub(crate) use records::Records;
pub(crate) use x86_64::{Avx512, Windows, pack_streaming, unpack_prefetching};

use crate::layout::step;
use cursor::Units;

/// The bytes of memory that one vector instruction reaches.
pub(crate) const WINDOW: usize = 64;

#[derive(Debug)]
pub(crate) enum Node {
    Contiguous {
        offset: isize,
    },
    Records(Records),
    Windows(Windows),
    Gather(Gather),
    Runs(RunList),
    Sequence(Sequence),
    /// Copies of a `body` of `size` packed bytes.
    Loop {
        size: usize,
        stride: isize,
        body: Box<Node>,
    },
}

impl Node {
    /// # Safety
    /// The copy contract.
    #[inline(always)]
    pub unsafe fn copy<C: Cursor>(&self, memory: *mut u8, skip: usize, len: usize, cursor: &mut C) {
        // SAFETY: the contract passes on unchanged.
        unsafe {
            match self {
                Node::Contiguous { offset } => cursor.run(memory.wrapping_offset(*offset).wrapping_add(skip), len),
                Node::Records(records) => records.copy(memory, skip, len, cursor),
                Node::Windows(windows) => windows.copy(memory, skip, len, cursor),
                Node::Gather(gather) => gather.copy(memory, skip, len, cursor),
                Node::Runs(runs) => runs.copy(memory, skip, len, cursor),
                Node::Sequence(sequence) => sequence.copy(memory, skip, len, cursor),
                Node::Loop { size, stride, body } => body.copy_repeated(*size, *stride, memory, skip, len, cursor),
            }
        }
    }

    #[inline(never)]
    unsafe fn copy_repeated<C: Cursor>(
        &self,
        size: usize,
        stride: isize,
        memory: *mut u8,
        skip: usize,
        mut len: usize,
        cursor: &mut C,
    ) {
        let (index, mut skip) = divide(skip, size);
        let mut memory = memory.wrapping_offset(step(index, stride));
        while len > 0 {
            let part = len.min(size - skip);
            // SAFETY: this is the part of the caller's range that lies in one pass.
            unsafe { self.copy(memory, skip, part, cursor) };
            (memory, skip, len) = (memory.wrapping_offset(stride), 0, len - part);
        }
    }

    /// The heap bytes that this node holds.
    pub fn footprint(&self) -> usize {
        match self {
            Node::Contiguous { .. } => 0,
            Node::Records(records) => records.footprint(),
            Node::Windows(windows) => windows.footprint(),
            Node::Gather(gather) => gather.footprint(),
            Node::Runs(runs) => runs.footprint(),
            Node::Sequence(sequence) => sequence.footprint(),
            Node::Loop { body, .. } => size_of::<Node>() + body.footprint(),
        }
    }
}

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
