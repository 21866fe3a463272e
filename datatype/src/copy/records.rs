//! Strided blocks and arrays of small structs, on any processor.

use super::Cursor;
use super::cursor::Units;
use super::moves::{self, Loops};
use crate::layout::{Run, step};

/// Records `stride` apart. A batch is copied one field at a time, so that each inner loop has a fixed move.
#[derive(Debug)]
pub(crate) struct Records {
    fields: Box<[(Run, &'static Loops)]>,
    size: usize,
    stride: isize,
}

impl Records {
    /// The fields together are no longer than [`LONGEST_UNIT`](super::LONGEST_UNIT).
    pub fn new(fields: &[Run], stride: isize) -> Self {
        let size = fields.iter().map(|field| field.len).sum();
        Self { fields: fields.iter().map(|field| (*field, Loops::for_len(field.len))).collect(), size, stride }
    }

    pub(super) fn footprint(&self) -> usize {
        size_of_val(&*self.fields)
    }
}

impl Units for Records {
    #[inline(always)]
    fn unit(&self) -> usize {
        self.size
    }

    #[inline(always)]
    unsafe fn whole<C: Cursor>(&self, memory: *mut u8, first: usize, count: usize, mut packed: *mut u8) {
        let record = memory.wrapping_offset(step(first, self.stride));
        if count == 1 {
            // Starting a loop for each field would cost three times as much.
            for (field, _) in &self.fields {
                let memory = record.wrapping_offset(field.offset);
                let (to, from) = if C::PACKS { (packed, memory) } else { (memory, packed) };
                // SAFETY: the caller vouches for the record on both sides, and no field is empty.
                unsafe { moves::any(to, from, field.len) };
                packed = packed.wrapping_add(field.len);
            }
            return;
        }
        for (field, loops) in &self.fields {
            let memory = record.wrapping_offset(field.offset);
            // SAFETY: the caller vouches for `count` records on both sides, and this is one field of each.
            unsafe {
                if C::PACKS {
                    (loops.strided)(packed, self.size as isize, memory, self.stride, field.len, count);
                } else {
                    (loops.strided)(memory, self.stride, packed, self.size as isize, field.len, count);
                }
            }
            packed = packed.wrapping_add(field.len);
        }
    }

    unsafe fn part<C: Cursor>(&self, memory: *mut u8, index: usize, skip: usize, len: usize, cursor: &mut C) {
        let record = memory.wrapping_offset(step(index, self.stride));
        let mut start = 0;
        for (field, _) in &self.fields {
            let (from, to) = (skip.max(start), (skip + len).min(start + field.len));
            if from < to {
                // SAFETY: this is the part of the caller's range that lies in one field.
                unsafe { cursor.run(record.wrapping_offset(field.offset).wrapping_add(from - start), to - from) };
            }
            start += field.len;
        }
    }
}
