//! Unpacks bytes that another core or a card has just written, and that are therefore in no near cache.

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

use super::LINE;
use crate::copy::{Cursor, Node};

/// How far ahead to fetch: about what memory delivers during one miss. A piece is too short for the processor's own
/// prefetcher to get up to speed.
const AHEAD: usize = 4096;

struct Prefetcher {
    at: *const u8,
    /// The first byte not yet asked for.
    fetched: *const u8,
    /// Lines past this may be in the writer's hands, and fetching them would slow it.
    end: *const u8,
}

impl Cursor for Prefetcher {
    const PACKS: bool = false;

    #[inline(always)]
    fn at(&mut self) -> *mut u8 {
        self.at.cast_mut()
    }

    #[inline(always)]
    unsafe fn advance(&mut self, len: usize) {
        self.at = self.at.wrapping_add(len);
        let goal = self.at.wrapping_add(AHEAD).min(self.end);
        let mut line = self.fetched.max(self.at);
        while line < goal {
            // SAFETY: every x86-64 has SSE, and a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(line.cast()) };
            line = line.wrapping_add(LINE);
        }
        self.fetched = line;
    }
}

/// # Safety
/// The copy contract.
#[inline(never)]
pub(crate) unsafe fn unpack_prefetching(node: &Node, memory: *mut u8, skip: usize, bytes: &[u8]) {
    let range = bytes.as_ptr_range();
    let mut cursor = Prefetcher { at: range.start, fetched: range.start, end: range.end };
    // SAFETY: the caller keeps the contract, and this cursor only reads.
    unsafe {
        cursor.advance(0);
        node.copy(memory, skip, bytes.len(), &mut cursor);
    }
}
