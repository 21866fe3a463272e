//! Packs with stores that bypass the caches.
//!
//! An ordinary store to a line that another core has read must first win the line back, which takes several times as
//! long as any kernel. A streaming store of a whole line need not. So kernels fill a small stage, and whole lines
//! leave it while the next batch is gathered.

use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
use std::mem::MaybeUninit;
use std::ptr::copy_nonoverlapping;

use super::LINE;
use crate::copy::cursor::BATCH;
use crate::copy::{Cursor, LONGEST_UNIT, Node, Packer, WINDOW, moves};

/// The stage is emptied once it holds this much. Any full batch does.
const FULL: usize = BATCH - LONGEST_UNIT;

/// Aligned to its size, because a store that straddles two pages waits for every streaming store before it.
#[repr(align(2048))]
struct Stage(MaybeUninit<[u8; 2048]>);

const _: () = assert!(FULL + BATCH + WINDOW <= size_of::<Stage>());

struct Streamer {
    stage: *mut u8,
    /// Bytes in the stage: fewer than `FULL` between batches.
    filled: usize,
    /// Where the stage's first byte belongs: always the start of a line.
    out: *mut u8,
}

impl Streamer {
    /// Sends the whole lines among `len` bytes at `from`, and counts the rest, which the caller then stages.
    #[inline(always)]
    unsafe fn send(&mut self, from: *const u8, len: usize) {
        let whole = len - len % LINE;
        for line in (0..whole).step_by(LINE) {
            for word in (0..LINE).step_by(size_of::<__m128i>()) {
                // SAFETY: the caller vouches for `len` bytes on both sides, and `out` is aligned.
                unsafe {
                    _mm_stream_si128(self.out.add(line + word).cast(), _mm_loadu_si128(from.add(line + word).cast()))
                };
            }
        }
        (self.out, self.filled) = (self.out.wrapping_add(whole), len - whole);
    }

    /// The stage holds at least a line.
    #[inline(never)]
    unsafe fn drain(&mut self) {
        let filled = self.filled;
        // SAFETY: staged bytes all belong in the output, and the stage has a spare line past them.
        unsafe {
            self.send(self.stage, filled);
            copy_nonoverlapping(self.stage.add(filled - self.filled), self.stage, LINE);
        }
    }

    /// Streams a run of more than a batch straight from memory.
    #[inline(never)]
    unsafe fn long_run(&mut self, memory: *const u8, len: usize) {
        let top_up = self.filled.wrapping_neg() % LINE;
        // SAFETY: the three steps divide the run: up to the end of a line, whole lines, and the rest.
        unsafe {
            copy_nonoverlapping(memory, self.at(), top_up);
            self.send(self.stage, self.filled + top_up);
            self.send(memory.add(top_up), len - top_up);
            copy_nonoverlapping(memory.add(len - self.filled), self.stage, self.filled);
        }
    }
}

impl Cursor for Streamer {
    const PACKS: bool = true;

    #[inline(always)]
    fn at(&mut self) -> *mut u8 {
        self.stage.wrapping_add(self.filled)
    }

    #[inline(always)]
    unsafe fn advance(&mut self, len: usize) {
        self.filled += len;
        if self.filled >= FULL {
            // SAFETY: `FULL` is more than a line.
            unsafe { self.drain() };
        }
    }

    #[inline(always)]
    unsafe fn run(&mut self, memory: *mut u8, len: usize) {
        // SAFETY: the caller vouches for the run, and the stage always has room for a batch.
        unsafe {
            if len > BATCH {
                self.long_run(memory, len);
            } else {
                moves::any(self.at(), memory, len);
                self.advance(len);
            }
        }
    }
}

/// # Safety
/// The copy contract, and `out` is longer than a line.
#[inline(never)]
pub(crate) unsafe fn pack_streaming(node: &Node, memory: *mut u8, skip: usize, out: &mut [u8]) {
    let (head, lines) = out.split_at_mut(out.as_ptr().addr().wrapping_neg() % LINE);
    let mut stage = Stage(MaybeUninit::uninit());
    let mut cursor = Streamer { stage: stage.0.as_mut_ptr().cast(), filled: 0, out: lines.as_mut_ptr() };
    // SAFETY: the lines and the head divide the caller's range. The fence orders the streaming stores before any
    // later store or access, such as the one that tells another core to read.
    unsafe {
        node.copy(memory, skip + head.len(), lines.len(), &mut cursor);
        if cursor.filled >= LINE {
            cursor.drain();
        }
        // The two partial lines take ordinary stores. They come last, since a miss holds up every store behind it.
        copy_nonoverlapping(cursor.stage, cursor.out, cursor.filled);
        if !head.is_empty() {
            node.copy(memory, skip, head.len(), &mut Packer::new(head.as_mut_ptr()));
        }
        _mm_sfence();
    }
}
