//! An MPI call's buffer, as the engine sees it.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::slice;

use rustmx_datatype::Plan;
use rustmx_engine::Buffer;
use rustmx_memory::gpu::{self, Place, ShapeBuilder};
use rustmx_memory::{Stores, copy_with};

use crate::host::{EntryKind, Layout, Request, Status, host};
use crate::plans::Plans;

/// Dropping it waits for any copy to or from a GPU.
pub struct MpiBuffer {
    /// The first byte, or the origin of the layout's offsets.
    base: *mut u8,
    len: usize,
    pub request: *mut Request,
    access: ManuallyDrop<Access>,
}

enum Access {
    Contiguous,
    Walk(*mut Layout),
    /// Copies faster than a walk does. Counted under the engine's lock, so it outlives its place in the cache.
    Plan(Rc<Plan>),
    Gpu(Box<gpu::Buffer>),
}

impl MpiBuffer {
    /// `layout` is null if the `len` bytes from `base` are the message, and the host's.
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
        let access = if layout.is_null() { Access::Contiguous } else { unsafe { access(base, len, layout, plans) } };
        Self { base, len, request, access: ManuallyDrop::new(access) }
    }

    /// # Safety
    /// As for `new`.
    pub unsafe fn contiguous(base: *mut u8, len: usize, request: *mut Request) -> Self {
        Self { base, len, request, access: ManuallyDrop::new(Access::Contiguous) }
    }

    /// `None` too for an empty buffer at null, where a slice may not be.
    fn start(&self) -> Option<*mut u8> {
        (matches!(*self.access, Access::Contiguous) && !self.base.is_null()).then_some(self.base)
    }
}

/// The compiler's own code for this is a call, even for a contiguous buffer.
impl Drop for MpiBuffer {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn release(access: Access) {
            drop(access);
        }

        if !matches!(*self.access, Access::Contiguous) {
            // SAFETY: it is not used again.
            release(unsafe { ManuallyDrop::take(&mut self.access) });
        }
    }
}

/// # Safety
/// As for `MpiBuffer::new`.
#[inline(always)]
unsafe fn access(base: *mut u8, len: usize, layout: *mut Layout, plans: &mut Plans) -> Access {
    // SAFETY: the caller's promise.
    unsafe {
        match NonZeroUsize::new((*layout).gpu) {
            Some(place) => Access::Gpu(on_gpu(Place(place), base, len, layout)),
            None => plan_for(layout, len, plans).map_or(Access::Walk(layout), Access::Plan),
        }
    }
}

/// # Safety
/// As for `MpiBuffer::new`.
#[cold]
unsafe fn on_gpu(place: Place, base: *mut u8, len: usize, layout: *mut Layout) -> Box<gpu::Buffer> {
    // SAFETY: the caller's promise.
    unsafe {
        let (Layout { entries, extent, .. }, mut shape) = (&*layout, ShapeBuilder::default());
        for entry in (0..*entries).map(|index| (host().entry)(layout, index)) {
            match entry.kind {
                EntryKind::Blocks => shape.blocks(entry.offset, entry.len, entry.count, entry.stride),
                EntryKind::Loop => shape.open_loop(entry.count, entry.stride),
                EntryKind::EndLoop => shape.close_loop(),
            }
        }
        Box::new(gpu::Buffer::new(place, base.expose_provenance(), len, (*entries > 0).then(|| shape.finish(*extent))))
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
        let Layout { note, entries, extent, size, .. } = *layout;
        plans.get(&mut *note, (0..entries).map(|index| (host().entry)(layout, index)), extent, size, len)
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
            match &mut *self.access {
                Access::Contiguous => copy_with(stores, slice::from_raw_parts(self.base.add(position), out.len()), out),
                Access::Plan(plan) if stores == Stores::Streaming => plan.pack_streaming_raw(self.base, position, out),
                Access::Plan(plan) => plan.pack_raw(self.base, position, out),
                Access::Walk(layout) => return (host().pack)(*layout, out.as_mut_ptr(), out.len()),
                Access::Gpu(gpu) => gpu.pack(position, out, stores),
            }
        }
        out.len()
    }

    #[inline]
    fn unpack(&mut self, position: usize, bytes: &[u8]) {
        // SAFETY: `new`'s promise; and the engine stays within `len`, in order, as a layout needs.
        unsafe {
            match &mut *self.access {
                Access::Contiguous => self.base.add(position).copy_from(bytes.as_ptr(), bytes.len()),
                Access::Plan(plan) => plan.unpack_raw(self.base, position, bytes),
                Access::Walk(layout) => (host().unpack)(*layout, bytes.as_ptr(), bytes.len()),
                Access::Gpu(gpu) => gpu.unpack(position, bytes),
            }
        }
    }

    fn rewinds(&self) -> bool {
        !matches!(*self.access, Access::Walk(_))
    }

    /// Any other driver is reached through Open MPI, which no thread of ours may call.
    fn packs_unattended(&self) -> bool {
        !matches!(*self.access, Access::Gpu(_)) || gpu::cuda().is_some()
    }

    fn gpu(&mut self) -> Option<&mut gpu::Buffer> {
        if let Access::Gpu(gpu) = &mut *self.access { Some(gpu) } else { None }
    }

    #[inline(always)]
    fn received(&mut self, status: rustmx_engine::Status) -> bool {
        let status = Status { source: status.source, tag: status.tag, len: status.len };
        // SAFETY: `new`'s promise, and the function does not call back.
        status.len <= self.len && unsafe { (*self.request).at_once.is_some_and(|end| end(self.request, status)) }
    }
}
