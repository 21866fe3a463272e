//! An MPI call's buffer, as the engine sees it.

use std::ffi::c_void;
use std::rc::Rc;
use std::slice;

use rustmx_datatype::Plan;
use rustmx_engine::{Buffer, copy_with};
use rustmx_transport::Stores;

use crate::host::{Request, Status};
use crate::plans::Plans;
use crate::state::host;

pub struct MpiBuffer {
    /// The first byte, or the origin of the layout's offsets.
    base: *mut u8,
    len: usize,
    pub request: *mut Request,
    /// Null if the bytes are contiguous.
    convertor: *mut c_void,
    /// Does the convertor's work. Counted under the engine's lock, so it outlives its type and its place in the cache.
    plan: Option<Rc<Plan>>,
    /// Kept here, since cm frees its requests before the last poll.
    at_once: Option<unsafe extern "C" fn(*mut Request, Status) -> bool>,
}

impl MpiBuffer {
    /// `convertor` is null if the `len` bytes from `base` are the message.
    ///
    /// # Safety
    /// The memory, the convertor and the request stay valid, and the operation's alone, until it completes.
    #[inline(always)]
    pub unsafe fn new(
        base: *mut u8,
        len: usize,
        convertor: *mut c_void,
        request: *mut Request,
        plans: &mut Plans,
    ) -> Self {
        // SAFETY: the caller's promise.
        let plan = if convertor.is_null() { None } else { unsafe { plan_for(convertor, len, plans) } };
        Self { base, len, request, convertor, plan, at_once: None }
    }

    /// # Safety
    /// As for `new`.
    #[inline(always)]
    pub unsafe fn contiguous(base: *mut u8, len: usize, request: *mut Request) -> Self {
        // SAFETY: the caller's promise.
        let at_once = unsafe { (*request).at_once };
        Self { base, len, request, convertor: std::ptr::null_mut(), plan: None, at_once }
    }

    /// `None` too for an empty buffer at null, where a slice may not be.
    #[inline(always)]
    fn start(&self) -> Option<*mut u8> {
        (self.convertor.is_null() && !self.base.is_null()).then_some(self.base)
    }
}

#[inline(never)]
unsafe fn plan_for(convertor: *mut c_void, len: usize, plans: &mut Plans) -> Option<Rc<Plan>> {
    // SAFETY: the convertor is live, and so is its type. The engine's lock guards the note.
    unsafe {
        let datatype = (host().datatype)(convertor);
        let entries = (0..datatype.entries).map(|index| (host().entry)(convertor, index));
        plans.get(datatype.note.as_mut()?, entries, datatype.extent, datatype.size, len)
    }
}

// SAFETY: the memory is the user's, and MPI forbids moving it before the operation completes.
unsafe impl Buffer for MpiBuffer {
    #[inline]
    fn size(&self) -> usize {
        self.len
    }

    #[inline]
    fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: `new`'s promise.
        self.start().map(|start| unsafe { slice::from_raw_parts(start, self.len) })
    }

    #[inline]
    fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: `new`'s promise, and only a receive's buffer is asked.
        self.start().map(|start| unsafe { slice::from_raw_parts_mut(start, self.len) })
    }

    #[inline]
    fn pack(&mut self, position: usize, out: &mut [u8], stores: Stores) -> usize {
        // SAFETY: `new`'s promise; and the engine stays within `len`, in order, as a convertor needs.
        unsafe {
            match &self.plan {
                None if self.convertor.is_null() => {
                    copy_with(stores, slice::from_raw_parts(self.base.add(position), out.len()), out)
                }
                Some(plan) if stores == Stores::Streaming => plan.pack_streaming_raw(self.base, position, out),
                Some(plan) => plan.pack_raw(self.base, position, out),
                None => return (host().pack)(self.convertor, out.as_mut_ptr(), out.len()),
            }
        }
        out.len()
    }

    #[inline]
    fn unpack(&mut self, position: usize, bytes: &[u8]) {
        // SAFETY: `new`'s promise; and the engine stays within `len`, in order, as a convertor needs.
        unsafe {
            match &self.plan {
                None if self.convertor.is_null() => self.base.add(position).copy_from(bytes.as_ptr(), bytes.len()),
                Some(plan) => plan.unpack_raw(self.base, position, bytes),
                None => (host().unpack)(self.convertor, bytes.as_ptr(), bytes.len()),
            }
        }
    }

    #[inline(always)]
    fn received(&mut self, status: rustmx_engine::Status) -> bool {
        let status = Status { source: status.source, tag: status.tag, len: status.len };
        // SAFETY: `new`'s promise, and the function does not call back.
        status.len <= self.len && self.at_once.is_some_and(|end| unsafe { end(self.request, status) })
    }
}
