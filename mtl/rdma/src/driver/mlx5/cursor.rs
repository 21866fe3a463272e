//! Walks the entries of a CQ, lap after lap, and tells the card how far it has got.

use crate::driver::REFILL_BATCH;
use rustmx_verbs_sys::abi::{MLX5_CQE_INVALID, MLX5_CQE_OWNER_MASK, mlx5_cqe64};

/// QP numbers, and the count of CQEs taken, have 24 bits.
pub const LOW_24: u32 = 0xff_ffff;

/// An entry on one lap.
#[derive(Clone, Copy)]
pub struct CqeSlot {
    /// Of a 128-byte entry, the second half.
    pub entry: *const mlx5_cqe64,
    /// The owner bit that the card writes on this lap.
    owner: u8,
}

impl CqeSlot {
    pub fn is_written(&self, last_byte: u8) -> bool {
        (last_byte ^ self.owner) & MLX5_CQE_OWNER_MASK == 0
    }

    /// Both tests in one comparison.
    pub fn is_written_with(&self, last_byte: u8, opcode: u8) -> bool {
        (last_byte ^ self.owner) & (0xf0 | MLX5_CQE_OWNER_MASK) == opcode << 4
    }

    /// # Safety
    /// Its CQ must be alive.
    pub unsafe fn last_byte(&self) -> u8 {
        // SAFETY: the entry lies in the queue. The card writes this byte last.
        unsafe { (&raw const (*self.entry).op_own).read_volatile() }
    }
}

pub struct Cursor {
    next: CqeSlot,
    first: *const mlx5_cqe64,
    end: *const mlx5_cqe64,
    stride: usize,
    /// Entries taken in earlier batches, and still to take in this one.
    taken: u32,
    left: usize,
    record: *mut u32,
}

impl Cursor {
    /// # Safety
    /// `entries` must be `count` unused ones of `stride` bytes, in whole batches. They and `record` must
    /// outlive the cursor and its slots.
    pub unsafe fn new(entries: *mut u8, count: usize, stride: usize, record: *mut u32) -> Self {
        let first = entries.wrapping_add(stride - size_of::<mlx5_cqe64>()).cast::<mlx5_cqe64>();
        for index in 0..count {
            // With the owner bit of the second lap, a fresh entry is told from a written one by that bit alone.
            // SAFETY: the caller's promise.
            unsafe { (*first.byte_add(index * stride)).op_own = MLX5_CQE_INVALID << 4 | MLX5_CQE_OWNER_MASK };
        }
        let end = first.wrapping_byte_add(count * stride);
        Self { next: CqeSlot { entry: first, owner: 0 }, first, end, stride, taken: 0, left: REFILL_BATCH, record }
    }

    pub fn next(&self) -> CqeSlot {
        self.next
    }

    pub fn last_byte(&self) -> u8 {
        // SAFETY: the CQ outlives the cursor.
        unsafe { self.next.last_byte() }
    }

    /// Takes an entry, and returns whether that was the last of a batch.
    ///
    /// # Safety
    /// If so, [`end_batch`](Self::end_batch) must follow before any other call.
    #[must_use]
    pub unsafe fn step(&mut self) -> bool {
        self.next.entry = self.next.entry.wrapping_byte_add(self.stride);
        self.left -= 1;
        self.left == 0
    }

    /// Gives the batch back to the card. The queue's end is also that of a batch, so only this looks for it.
    ///
    /// # Safety
    /// [`step`](Self::step) must just have returned true.
    pub unsafe fn end_batch(&mut self) {
        (self.taken, self.left) = (self.taken.wrapping_add(REFILL_BATCH as u32), REFILL_BATCH);
        if self.next.entry == self.end {
            self.next = CqeSlot { entry: self.first, owner: self.next.owner ^ MLX5_CQE_OWNER_MASK };
        }
        // SAFETY: the record outlives the cursor.
        unsafe { self.record.write_volatile((self.taken & LOW_24).to_be()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COUNT: u64 = 64;

    /// Plays the card for six laps from CQE `start`, which begins an even lap.
    fn walk_from(start: u64, stride: usize) {
        let (mut memory, mut record) = (vec![0_u64; COUNT as usize * stride / 8], 0_u32);
        let (entries, record) = (memory.as_mut_ptr().cast::<u8>(), &raw mut record);
        // SAFETY: both outlive the cursor.
        let mut cursor = unsafe { Cursor::new(entries, COUNT as usize, stride, record) };
        cursor.taken = start as u32;
        for number in start..start + 6 * COUNT {
            assert!(!cursor.next.is_written(cursor.last_byte()), "{number:#x} is taken before it is written");
            // SAFETY: the last byte of an entry.
            unsafe { entries.add((number % COUNT + 1) as usize * stride - 1).write((number / COUNT % 2) as u8) };
            assert!(cursor.next.is_written(cursor.last_byte()), "{number:#x} is missed");
            // SAFETY: the batch is ended below.
            let ends_batch = unsafe { cursor.step() };
            assert_eq!(ends_batch, (number + 1).is_multiple_of(REFILL_BATCH as u64));
            if ends_batch {
                // SAFETY: the step has asked for it.
                unsafe { cursor.end_batch() };
                // SAFETY: it is a live local.
                let published = u32::from_be(unsafe { record.read() });
                assert_eq!(u64::from(published), (number + 1) % (1 << 24));
            }
        }
    }

    #[test]
    fn owner_bits_and_the_consumer_index_hold_across_each_wrap() {
        for start in [0, (1 << 24) - 2 * COUNT, (1 << 32) - 2 * COUNT] {
            walk_from(start, 64);
            walk_from(start, 128);
        }
    }
}
