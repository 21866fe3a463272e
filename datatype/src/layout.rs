//! The description of a layout, as its author gives it.

/// The most [`Layout::repeat`] loops that may enclose one another. It bounds the stack that a copy uses.
pub const MAX_DEPTH: usize = 32;

/// Where the bytes of one element lie, in the order in which they are packed.
///
/// Offsets and strides are in bytes, and may be negative or zero. Blocks may overlap and may be empty.
/// Building checks nothing; [`Plan::compile`](crate::Plan::compile) does.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub(crate) entries: Vec<Entry>,
    pub(crate) depth: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Entry {
    Blocks(Blocks),
    Repeat { count: usize, stride: isize, body: Vec<Entry> },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Blocks {
    pub offset: isize,
    pub len: usize,
    pub count: usize,
    pub stride: isize,
}

/// Contiguous bytes of memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub offset: isize,
    pub len: usize,
}

/// How far the item at `index` lies from the first. Addresses wrap, so that a null base works.
#[inline(always)]
pub(crate) fn step(index: usize, stride: isize) -> isize {
    stride.wrapping_mul(index as isize)
}

impl Layout {
    /// A layout of no bytes.
    pub const fn new() -> Self {
        Self { entries: Vec::new(), depth: 0 }
    }

    /// Appends `count` blocks of `len` bytes: the first at `offset`, and each later one `stride` further on.
    pub fn blocks(&mut self, offset: isize, len: usize, count: usize, stride: isize) -> &mut Self {
        self.entries.push(Entry::Blocks(Blocks { offset, len, count, stride }));
        self
    }

    /// Appends `count` copies of `body`: the first at the body's own offsets, and each later one `stride` further on.
    pub fn repeat(&mut self, count: usize, stride: isize, body: Layout) -> &mut Self {
        self.depth = self.depth.max(body.depth + 1);
        // A tree past the limit never compiles. It is not kept, because dropping it could overflow the stack.
        if self.depth <= MAX_DEPTH {
            self.entries.push(Entry::Repeat { count, stride, body: body.entries });
        }
        self
    }
}
