//! Portable loops over blocks of one length. Each block is one or two moves of a size known to the compiler, which
//! become SSE2 or NEON registers. The two may overlap each other, but never leave the block.

use std::ptr::copy_nonoverlapping;

/// The longest block or record that is copied in batches. Longer runs go to `memcpy`, whose call is cheap by then.
pub(crate) const LONGEST_UNIT: usize = 256;

/// The loops for one class of block lengths.
#[derive(Debug)]
pub(super) struct Loops {
    pub strided: unsafe fn(to: *mut u8, to_step: isize, from: *const u8, from_step: isize, len: usize, count: usize),
    pub gather: unsafe fn(memory: *mut u8, offsets: &[i32], packed: *mut u8, len: usize),
    pub scatter: unsafe fn(memory: *mut u8, offsets: &[i32], packed: *mut u8, len: usize),
}

impl Loops {
    pub fn for_len(len: usize) -> &'static Loops {
        match len {
            1 => Self::of::<1, 0>(),
            2 => Self::of::<2, 0>(),
            3 => Self::of::<2, 1>(),
            4 => Self::of::<4, 0>(),
            5..8 => Self::of::<4, 4>(),
            8 => Self::of::<8, 0>(),
            9..=12 => Self::of::<8, 4>(),
            13..16 => Self::of::<8, 8>(),
            16 => Self::of::<16, 0>(),
            17..=24 => Self::of::<16, 8>(),
            25..=32 => Self::of::<16, 16>(),
            33..=48 => Self::of::<32, 16>(),
            49..=64 => Self::of::<32, 32>(),
            65..=96 => Self::of::<64, 32>(),
            97..=128 => Self::of::<64, 64>(),
            129..=160 => Self::of::<128, 32>(),
            161..=192 => Self::of::<128, 64>(),
            193..=LONGEST_UNIT => Self::of::<128, 128>(),
            _ => unreachable!("no loop copies blocks of {len} bytes"),
        }
    }

    fn of<const HEAD: usize, const TAIL: usize>() -> &'static Loops {
        &Loops {
            strided: strided::<HEAD, TAIL>,
            gather: indexed::<HEAD, TAIL, true>,
            scatter: indexed::<HEAD, TAIL, false>,
        }
    }
}

/// Copies the first `HEAD` and the last `TAIL` of `len` bytes.
#[inline(always)]
unsafe fn ends<const HEAD: usize, const TAIL: usize>(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller vouches for `len` bytes, and picks a class whose moves are no longer.
    unsafe {
        copy_nonoverlapping(from, to, HEAD);
        copy_nonoverlapping(from.add(len - TAIL), to.add(len - TAIL), TAIL);
    }
}

/// Copies any number of bytes but zero, with no call where they are few.
#[inline(always)]
pub(super) unsafe fn any(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller vouches for `len` bytes, and no arm's moves are longer.
    unsafe {
        match len {
            65.. => copy_nonoverlapping(from, to, len),
            33.. => ends::<32, 32>(to, from, len),
            17.. => ends::<16, 16>(to, from, len),
            8.. => ends::<8, 8>(to, from, len),
            4.. => ends::<4, 4>(to, from, len),
            2.. => ends::<2, 2>(to, from, len),
            _ => ends::<1, 0>(to, from, len),
        }
    }
}

/// Blocks per pass of a loop: enough that its counting hides behind the stores.
const UNROLL: usize = 4;

unsafe fn strided<const HEAD: usize, const TAIL: usize>(
    mut to: *mut u8,
    to_step: isize,
    mut from: *const u8,
    from_step: isize,
    len: usize,
    count: usize,
) {
    let mut next = || {
        // SAFETY: the caller vouches for `count` blocks on each side.
        unsafe { ends::<HEAD, TAIL>(to, from, len) };
        (to, from) = (to.wrapping_offset(to_step), from.wrapping_offset(from_step));
    };
    (0..count / UNROLL).for_each(|_| (0..UNROLL).for_each(|_| next()));
    (0..count % UNROLL).for_each(|_| next());
}

unsafe fn indexed<const HEAD: usize, const TAIL: usize, const PACKS: bool>(
    memory: *mut u8,
    offsets: &[i32],
    mut packed: *mut u8,
    len: usize,
) {
    let len = if TAIL == 0 { HEAD } else { len };
    let mut next = |offset: &i32| {
        let block = memory.wrapping_offset(*offset as isize);
        let (to, from) = if PACKS { (packed, block) } else { (block, packed) };
        // SAFETY: the caller vouches for a block at each offset, and for as many packed blocks.
        unsafe { ends::<HEAD, TAIL>(to, from, len) };
        packed = packed.wrapping_add(len);
    };
    let (groups, rest) = offsets.as_chunks::<UNROLL>();
    groups.iter().for_each(|group| group.iter().for_each(&mut next));
    rest.iter().for_each(next);
}
