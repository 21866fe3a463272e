//! An MPI call's buffer, as the engine sees it.
#![allow(unsafe_code)]

use std::rc::Rc;
use std::slice;

use rustmx_datatype::Plan;
use rustmx_engine::Buffer;
use rustmx_memory::{Stores, copy_with};

use crate::host::{Layout, Request, Status, host};
use crate::plans::Plans;

pub struct MpiBuffer {
    /// The first byte, or the origin of the layout's offsets.
    base: *mut u8,
    len: usize,
    pub request: *mut Request,
    /// Null if the bytes are contiguous.
    layout: *mut Layout,
    /// Copies faster than the layout does. Counted under the engine's lock, so it outlives its place in the cache.
    plan: Option<Rc<Plan>>,
}

impl MpiBuffer {
    /// `layout` is null if the `len` bytes from `base` are the message.
    ///
    /// # Safety
    /// The memory, the layout and the request stay valid, and the operation's alone, until it completes.
    #[inline(always)]
    pub unsafe fn new(
        base: *mut u8,
        len: usize,
        layout: *mut Layout,
        request: *mut Request,
        plans: &mut Plans,
    ) -> Self {
        // SAFETY: the caller's promise.
        let plan = if layout.is_null() { None } else { unsafe { plan_for(layout, len, plans) } };
        Self { base, len, request, layout, plan }
    }

    /// # Safety
    /// As for `new`.
    pub unsafe fn contiguous(base: *mut u8, len: usize, request: *mut Request) -> Self {
        Self { base, len, request, layout: std::ptr::null_mut(), plan: None }
    }

    /// `None` too for an empty buffer at null, where a slice may not be.
    fn start(&self) -> Option<*mut u8> {
        (self.layout.is_null() && !self.base.is_null()).then_some(self.base)
    }
}

/// The plan for a message of `len` bytes, if its type has earned one.
///
/// # Safety
/// The layout is live, and so is its type.
#[inline(never)]
pub unsafe fn plan_for(layout: *mut Layout, len: usize, plans: &mut Plans) -> Option<Rc<Plan>> {
    // SAFETY: the caller's promise. The engine's lock guards the note.
    unsafe {
        let Layout { note, entries, extent, size } = *layout;
        plans.get(note.as_mut()?, (0..entries).map(|index| (host().entry)(layout, index)), extent, size, len)
    }
}

// SAFETY: the memory is the user's, and MPI forbids moving it before the operation completes.
unsafe impl Buffer for MpiBuffer {
    fn size(&self) -> usize {
        self.len
    }

    fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: `new`'s promise.
        self.start().map(|start| unsafe { slice::from_raw_parts(start, self.len) })
    }

    fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: `new`'s promise, and only a receive's buffer is asked.
        self.start().map(|start| unsafe { slice::from_raw_parts_mut(start, self.len) })
    }

    #[inline]
    fn pack(&mut self, position: usize, out: &mut [u8], stores: Stores) -> usize {
        // SAFETY: `new`'s promise; and the engine stays within `len`, in order, as a layout needs.
        unsafe {
            match &self.plan {
                None if self.layout.is_null() => {
                    copy_with(stores, slice::from_raw_parts(self.base.add(position), out.len()), out)
                }
                Some(plan) if stores == Stores::Streaming => plan.pack_streaming_raw(self.base, position, out),
                Some(plan) => plan.pack_raw(self.base, position, out),
                None => return (host().pack)(self.layout, out.as_mut_ptr(), out.len()),
            }
        }
        out.len()
    }

    #[inline]
    fn unpack(&mut self, position: usize, bytes: &[u8]) {
        // SAFETY: `new`'s promise; and the engine stays within `len`, in order, as a layout needs.
        unsafe {
            match &self.plan {
                None if self.layout.is_null() => self.base.add(position).copy_from(bytes.as_ptr(), bytes.len()),
                Some(plan) => plan.unpack_raw(self.base, position, bytes),
                None => (host().unpack)(self.layout, bytes.as_ptr(), bytes.len()),
            }
        }
    }

    fn rewinds(&self) -> bool {
        self.layout.is_null() || self.plan.is_some()
    }

    fn packs_unattended(&self) -> bool {
        // SAFETY: `new`'s promise.
        unsafe { self.layout.as_ref() }.is_none_or(|layout| !layout.note.is_null())
    }

    #[inline(always)]
    fn received(&mut self, status: rustmx_engine::Status) -> bool {
        let status = Status { source: status.source, tag: status.tag, len: status.len };
        // SAFETY: `new`'s promise, and the function does not call back.
        status.len <= self.len && unsafe { (*self.request).at_once.is_some_and(|end| end(self.request, status)) }
    }
}
