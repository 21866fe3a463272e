//! Registered memory of our own, cut into equal slots.

use crate::driver::Sge;
use crate::{During, Error};
use rustmx_memory::{page_size, with_room};
use rustmx_verbs_sys::abi::IBV_ACCESS_LOCAL_WRITE;
use rustmx_verbs_sys::{Context, MemoryRegion};
use std::alloc::{Layout, alloc_zeroed, dealloc, handle_alloc_error};
use std::sync::Arc;

/// Whole pages, since a forked child may be denied every page that is registered.
struct Pages {
    start: *mut u8,
    layout: Layout,
    context: Arc<Context>,
}

// SAFETY: it owns the memory.
unsafe impl Send for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        if !self.context.is_inherited() {
            // SAFETY: allocated with this layout.
            unsafe { dealloc(self.start, self.layout) }
        }
    }
}

pub struct Buffers {
    // Dropped before the pages.
    pub region: MemoryRegion,
    pages: Pages,
    count: usize,
    slot_len: usize,
}

impl Buffers {
    pub fn new(context: &Arc<Context>, count: usize, slot_len: usize) -> Result<Self, Error> {
        Self::with_access(context, count, slot_len, IBV_ACCESS_LOCAL_WRITE)
    }

    pub fn with_access(context: &Arc<Context>, count: usize, slot_len: usize, access: u32) -> Result<Self, Error> {
        let layout = Layout::from_size_align((count * slot_len).max(1), page_size()).expect("a few MiB").pad_to_align();
        // SAFETY: the size is not zero.
        let start = unsafe { alloc_zeroed(layout) };
        if start.is_null() {
            handle_alloc_error(layout);
        }
        let pages = Pages { start, layout, context: context.clone() };
        let register = || MemoryRegion::register(context, start.expose_provenance(), layout.size(), access);
        let region = with_room(register).during(&format!("register {} KiB of buffers", layout.size() >> 10))?;
        Ok(Self { region, pages, count, slot_len })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn slot_len(&self) -> usize {
        self.slot_len
    }

    #[inline]
    fn start_of(&self, slot: usize, len: usize) -> *mut u8 {
        assert!(slot < self.count && len <= self.slot_len, "a buffer lies inside its pool");
        self.pages.start.wrapping_add(slot * self.slot_len)
    }

    /// The first `len` bytes of `slot`, which must not be posted as a receive.
    #[inline]
    pub fn bytes(&self, slot: usize, len: usize) -> &[u8] {
        // SAFETY: inside the pages, which are initialised.
        unsafe { std::slice::from_raw_parts(self.start_of(slot, len), len) }
    }

    /// The first `len` bytes of `slot`, which must not be posted at all.
    #[inline]
    pub fn bytes_mut(&mut self, slot: usize, len: usize) -> &mut [u8] {
        // SAFETY: as above, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start_of(slot, len), len) }
    }

    #[inline]
    pub fn sge(&self, slot: usize, len: usize) -> Sge {
        Sge { address: self.start_of(slot, len).addr() as u64, len: len as u32, key: self.region.local_key }
    }
}
