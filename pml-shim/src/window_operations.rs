//! The C half's call that starts an operation on a window.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use rustmx_engine::Buffer;
use rustmx_memory::Stores;
use rustmx_window::{Action, Element, Entry, Error, Lent, Operation, Operator, Reduction, Shape};
use zerocopy::TryFromBytes;

use crate::buffer::MpiBuffer;
use crate::host::{EntryKind, Layout, Request, host};
use crate::messages::Data;
use crate::plans::Plans;
use crate::state::with;
use crate::window_staging::{Staged, rustmx_window_progress};
use crate::windows::{Verdict, Window, verdict};

#[repr(C)]
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "made in C")]
pub enum Deed {
    Put,
    Get,
    Accumulate,
    Fetch,
    CompareSwap,
}

/// The target's side of an operation.
#[repr(C)]
pub struct Target {
    pub rank: u32,
    pub place: isize,
    pub count: usize,
    /// Of one element: its packed size, its lowest byte, the one past its highest, and the distance to the next.
    pub size: usize,
    pub low: isize,
    pub high: isize,
    pub extent: isize,
    /// Null if the bytes are contiguous. Only its entries are read.
    pub layout: *mut Layout,
}

#[repr(C)]
pub struct Order {
    pub deed: Deed,
    /// As `Operator` and `Element` number them.
    pub operator: u8,
    pub element_kind: u8,
    pub element_len: u8,
    pub target: Target,
    pub data: Data,
    /// Only for a compare-and-swap.
    pub compare: *const Data,
    pub result: Data,
    /// Ended once the buffers are free, unless the operation is refused. It may be null if the result has no layout.
    pub request: *mut Request,
}

impl Target {
    /// # Safety
    /// Its layout is live.
    #[inline]
    unsafe fn shape(&self) -> Shape {
        let len = self.count * self.size;
        if self.layout.is_null() {
            return Shape::contiguous(self.low, len);
        }
        // SAFETY: the caller's promise.
        let entries = unsafe { (0..(*self.layout).entries).map(|index| (host().entry)(self.layout, index)) };
        let entries = entries.map(|crate::host::Entry { kind, offset, len, count, stride }| match kind {
            EntryKind::Blocks => Entry::Blocks { offset, len, count, stride },
            EntryKind::Loop => Entry::Loop { count, stride },
            EntryKind::EndLoop => Entry::EndLoop,
        });
        let last = (self.count as i128 - 1) * self.extent as i128;
        let span = self.low as i128 + last.min(0)..self.high as i128 + last.max(0);
        Shape { len, span, entries: entries.collect(), extent: self.extent }
    }
}

fn room(len: usize) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| Error::NoMemory)?;
    bytes.resize(len, 0);
    Ok(bytes)
}

/// # Safety
/// The order's buffers are live, and its result stays so until its request ends.
unsafe fn stage(order: &Order, result_len: usize, plans: &mut Plans) -> Result<Box<Staged>, Error> {
    // SAFETY: the caller's promise.
    unsafe {
        let mut buffer = |data: &Data| MpiBuffer::new(data.base, data.len, data.layout, null_mut(), plans);
        let compare = order.compare.as_ref();
        let sources = [(!order.data.layout.is_null() || compare.is_some()).then_some(&order.data), compare];
        let (mut data, mut filled) = (room(sources.iter().flatten().map(|source| source.len).sum())?, 0);
        for source in sources.into_iter().flatten().filter(|source| source.len > 0) {
            filled += buffer(source).pack(0, &mut data[filled..][..source.len], Stores::Cached);
        }
        let destination = (!order.result.layout.is_null() && result_len > 0).then(|| buffer(&order.result));
        let result = room(if destination.is_some() { result_len } else { 0 })?;
        Ok(Box::new(Staged { data, result, destination, request: order.request }))
    }
}

/// The order's buffers stay valid until the operation has been flushed, or its request has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_issue(window: &Window, order: &Order) -> Verdict {
    let reduction = || Reduction {
        operator: Operator::try_read_from_bytes(&[order.operator]).expect("C has the same list"),
        element: Element { kind: order.element_kind, len: order.element_len },
    };
    let action = match order.deed {
        Deed::Put => Action::Put,
        Deed::Get => Action::Get,
        Deed::Accumulate => Action::Accumulate(reduction()),
        Deed::Fetch => Action::Fetch(reduction()),
        Deed::CompareSwap => Action::CompareSwap,
    };
    let Order { target, data, result, .. } = order;
    // SAFETY: the caller is inside an MPI call, and lends us its buffers. What is staged lasts until its ticket is back.
    unsafe {
        // As with a message, whichever side receives may have room to spare.
        let mut shape = target.shape();
        if matches!(action, Action::Put | Action::Accumulate(_)) {
            shape.len = shape.len.min(data.len);
        }
        let result_len = result.len.min(shape.len);
        let (data, result) = (Lent::new(data.base, data.len), Lent::new(result.base, result_len));
        let mut operation = Operation { action, shape, data, result, ticket: 0 };
        if order.request.is_null() && order.data.layout.is_null() && order.compare.is_null() {
            return verdict(window.handle().issue(target.rank, target.place, operation));
        }
        let staged = match with(|shim| stage(order, result_len, &mut shim.plans)) {
            Ok(staged) => Box::into_raw(staged),
            Err(error) => return verdict(Err(error)),
        };
        for (lent, bytes) in
            [(&mut operation.data, &mut (*staged).data), (&mut operation.result, &mut (*staged).result)]
        {
            if !bytes.is_empty() {
                *lent = Lent::new(bytes.as_mut_ptr(), bytes.len());
            }
        }
        operation.ticket = staged.expose_provenance() as u64;
        let result = window.handle().issue(target.rank, target.place, operation);
        if result.is_err() {
            with(|_| drop(Box::from_raw(staged)));
        }
        rustmx_window_progress();
        verdict(result)
    }
}
