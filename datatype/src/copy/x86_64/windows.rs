//! The AVX-512 kernel: any pattern of bytes within 64 is one masked load, one permutation and one masked store.
//!
//! A masked-off byte is neither read nor written, and cannot fault, so gaps stay untouched.

use std::arch::x86_64::*;

use crate::copy::cursor::BATCH;
use crate::copy::{Cursor, WINDOW, divide, seek};
use crate::layout::{Run, step};

/// Proof that this processor, and the system under it, run the instructions used here.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt");
        found.then_some(Self(()))
    }
}

#[derive(Clone, Copy, Debug)]
struct Window {
    /// Which of the 64 bytes from `offset` belong to the layout. They are packed in rising order.
    mask: u64,
    offset: i32,
    /// The packed position at which this window ends.
    end: u32,
}

/// A table of windows, repeated `stride` apart.
#[derive(Debug)]
pub(crate) struct Windows {
    origin: isize,
    table: Box<[Window]>,
    stride: isize,
}

/// The lowest `count` bits, from 1 to 64.
#[inline(always)]
fn low_bits(count: usize) -> u64 {
    u64::MAX >> (WINDOW - count)
}

impl Windows {
    /// `None` if `runs` need more than `most` windows, or lie too far apart.
    pub fn new(_: Avx512, runs: impl Iterator<Item = Run>, stride: isize, most: usize) -> Option<Self> {
        let mut runs = runs.peekable();
        let origin = runs.peek().filter(|_| most > 0)?.offset;
        let (mut table, mut end) = (Vec::<Window>::with_capacity(1), 0u32);
        for Run { offset, mut len } in runs {
            let mut offset = i32::try_from(offset.wrapping_sub(origin)).ok()?;
            while len > 0 {
                // A run joins the last window if it starts there, above all that the window holds.
                let place = table.last().and_then(|last| {
                    let place = usize::try_from(offset.checked_sub(last.offset)?).ok()?;
                    (place < WINDOW && last.mask >> place == 0).then_some(place)
                });
                if place.is_none() {
                    (table.len() < most).then(|| table.push(Window { mask: 0, offset, end }))?;
                }
                let (last, place) = (table.last_mut()?, place.unwrap_or(0));
                let part = len.min(WINDOW - place);
                end = end.checked_add(part as u32)?;
                (last.mask, last.end) = (last.mask | low_bits(part) << place, end);
                (offset, len) = (offset.checked_add(part as i32)?, len - part);
            }
        }
        Some(Self { origin, table: table.into(), stride })
    }

    /// The same table with another distance between its passes.
    pub fn repeated(self, stride: isize) -> Self {
        Self { stride, ..self }
    }

    pub(in crate::copy) fn footprint(&self) -> usize {
        size_of_val(&*self.table)
    }

    /// # Safety
    /// The copy contract.
    #[inline(always)]
    pub(in crate::copy) unsafe fn copy<C: Cursor>(&self, memory: *mut u8, skip: usize, len: usize, cursor: &mut C) {
        let memory = memory.wrapping_offset(self.origin);
        // SAFETY: the contract passes on, and `new` saw the proof of AVX-512.
        unsafe {
            match *self.table {
                [only] => copy_one(only, self.stride, memory, skip, len, cursor),
                _ => copy_many(&self.table, self.stride, memory, skip, len, cursor),
            }
        }
    }
}

/// Copies the `len` bytes that `mask` picks.
#[inline]
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vbmi2,bmi2,popcnt")]
unsafe fn transfer<C: Cursor>(memory: *mut u8, mask: u64, packed: *mut u8, len: usize) {
    let dense = _bzhi_u64(u64::MAX, len as u32);
    // Compress and expand stay in registers, and merge into their own input: on Zen 4 the forms that store are
    // microcoded, and those that zero wait for their destination.
    // SAFETY: the caller vouches for the bytes that the two masks pick.
    unsafe {
        if C::PACKS {
            let bytes = _mm512_maskz_loadu_epi8(mask, memory.cast());
            _mm512_mask_storeu_epi8(packed.cast(), dense, _mm512_mask_compress_epi8(bytes, mask, bytes));
        } else {
            let bytes = _mm512_maskz_loadu_epi8(dense, packed.cast());
            _mm512_mask_storeu_epi8(memory.cast(), mask, _mm512_mask_expand_epi8(bytes, mask, bytes));
        }
    }
}

/// Copies `len` of the bytes that `mask` picks, after the first `skip`.
#[inline]
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vbmi2,bmi2,popcnt")]
unsafe fn transfer_part<C: Cursor>(memory: *mut u8, mask: u64, skip: usize, len: usize, cursor: &mut C) {
    // SAFETY: the deposit keeps just the bits of the caller's range.
    unsafe {
        transfer::<C>(memory, _pdep_u64(low_bits(len) << skip, mask), cursor.at(), len);
        cursor.advance(len);
    }
}

/// One window again and again, with its masks in registers.
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vbmi2,bmi2,popcnt")]
unsafe fn copy_one<C: Cursor>(
    only: Window,
    stride: isize,
    memory: *mut u8,
    skip: usize,
    mut len: usize,
    cursor: &mut C,
) {
    let size = only.end as usize;
    let (index, skip) = divide(skip, size);
    let mut memory = memory.wrapping_offset(step(index, stride));
    // SAFETY: the head, the batches and the tail divide the caller's range, and no batch exceeds `BATCH`.
    unsafe {
        if skip > 0 {
            let head = len.min(size - skip);
            transfer_part(memory, only.mask, skip, head, cursor);
            (memory, len) = (memory.wrapping_offset(stride), len - head);
        }
        while len >= size {
            let (packed, last, mut done) = (cursor.at(), len.min(BATCH) - size, 0);
            while done <= last {
                transfer::<C>(memory, only.mask, packed.add(done), size);
                (memory, done) = (memory.wrapping_offset(stride), done + size);
            }
            cursor.advance(done);
            len -= done;
        }
        if len > 0 {
            transfer_part(memory, only.mask, 0, len, cursor);
        }
    }
}

#[target_feature(enable = "avx512bw,avx512vbmi,avx512vbmi2,bmi2,popcnt")]
unsafe fn copy_many<C: Cursor>(
    table: &[Window],
    stride: isize,
    memory: *mut u8,
    skip: usize,
    mut len: usize,
    cursor: &mut C,
) {
    let (pass, skip) = divide(skip, table[table.len() - 1].end as usize);
    let (mut index, start) = seek(table, skip, |window| window.end as usize);
    let mut memory = memory.wrapping_offset(step(pass, stride));
    let mut next = || {
        if index == table.len() {
            (memory, index) = (memory.wrapping_offset(stride), 0);
        }
        let Window { mask, offset, .. } = table[index];
        index += 1;
        (memory.wrapping_offset(offset as isize), mask, mask.count_ones() as usize)
    };
    let mut skip = skip - start;
    while len > 0 {
        // SAFETY: each window is cut to the caller's range, or taken whole while the range and the batch have room
        // for any window.
        unsafe {
            if skip > 0 || len < WINDOW {
                let (memory, mask, size) = next();
                let part = len.min(size - skip);
                transfer_part(memory, mask, skip, part, cursor);
                (skip, len) = (0, len - part);
                continue;
            }
            let (packed, last, mut done) = (cursor.at(), len.min(BATCH) - WINDOW, 0);
            while done <= last {
                let (memory, mask, size) = next();
                transfer::<C>(memory, mask, packed.add(done), size);
                done += size;
            }
            cursor.advance(done);
            len -= done;
        }
    }
}
