//! The tree of kernels that a layout compiles to.

use super::cursor::Units;
use super::lists::Table;
use super::{Cursor, Gather, Records, RunList, Windows, divide};
use crate::layout::step;

/// Parts that need different kernels.
pub(crate) type Sequence = Table<Node>;

/// One part of a compiled layout. A leaf is a kernel; a sequence or a loop hands each child its share of a range.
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

impl Sequence {
    #[inline(never)]
    pub(super) unsafe fn copy<C: Cursor>(&self, memory: *mut u8, skip: usize, len: usize, cursor: &mut C) {
        // SAFETY: each is the part of the caller's range that lies in one node.
        self.each(skip, len, |node, skip, len| unsafe { node.copy(memory, skip, len, cursor) });
    }

    pub(super) fn footprint(&self) -> usize {
        size_of_val(&*self.0) + self.0.iter().map(|(_, node)| node.footprint()).sum::<usize>()
    }
}
