//! The two kinds of receive queue. Each slot points at its own buffer for good, so a refill writes no pointer.

use super::barrier;
use super::sq::pointer_to;
use crate::buffers::Buffers;
use crate::driver::slots::{FIRST_SHARED_SLOTS, Slots};
use crate::{During, Error};
use rustmx_verbs_sys::abi::{MLX5_RCV_DBR, mlx5_wqe_data_seg, mlx5_wqe_srq_next_seg};
use rustmx_verbs_sys::{Context, QueuePair, SharedReceiveQueue};
use std::sync::Arc;

/// A receive queue and its buffers. `counter` must be that of the oldest receive CQE not yet recycled.
pub trait ReceiveQueue: Send {
    /// # Safety
    /// The card must have completed that receive.
    unsafe fn packet(&self, counter: u16, len: usize) -> &[u8];

    /// Frees that receive's slot.
    ///
    /// # Safety
    /// As for [`packet`](Self::packet).
    unsafe fn recycle(&mut self, counter: u16);

    /// Tells the card of the slots that were freed.
    fn publish(&self);

    /// Frees the slots that have never been posted.
    fn widen(&mut self, _context: &Arc<Context>) -> Result<(), Error> {
        Ok(())
    }
}

/// For a CQ on which only sends complete.
pub struct NoRq;

impl ReceiveQueue for NoRq {
    unsafe fn packet(&self, _: u16, _: usize) -> &[u8] {
        &[]
    }

    unsafe fn recycle(&mut self, _: u16) {}

    fn publish(&self) {
        barrier::before_refill();
    }
}

#[repr(C)]
struct SrqWqe {
    link: mlx5_wqe_srq_next_seg,
    buffer: mlx5_wqe_data_seg,
}

/// An SRQ. Its slots may complete out of order, so the card follows a list, whose tail is not posted.
pub struct Srq {
    slots: *mut SrqWqe,
    mask: usize,
    tail: *mut SrqWqe,
    posted: u16,
    record: *mut u32,
    // Dropped before the buffers that it points at.
    _srq: Arc<SharedReceiveQueue>,
    buffers: Slots,
}

// SAFETY: the pointers lead into the queue, which this value keeps alive and alone posts to.
unsafe impl Send for Srq {}

impl Srq {
    pub fn fill(srq: &Arc<SharedReceiveQueue>, context: &Arc<Context>, len: usize) -> Result<Self, Error> {
        let view = srq.mlx5_view().during("map a shared receive queue")?;
        let mask = view.tail as usize;
        if view.stride as usize != size_of::<SrqWqe>() || view.head != 0 || !(mask + 1).is_power_of_two() {
            return Err(Error::unknown_layout("a shared receive queue"));
        }
        let buffers = Slots::new(context, FIRST_SHARED_SLOTS, mask + 1, len)?;
        let tail = buffers.first_count() - 1;
        let slots = view.buf.cast::<SrqWqe>();
        for slot in 0..=tail {
            // SAFETY: libmlx5 has linked the slots from head to tail, and none is posted yet.
            unsafe { (*slots.add(slot)).buffer = pointer_to(buffers.sge(slot)) };
        }
        let posted = tail as u16;
        let filled = Self {
            slots,
            mask,
            tail: slots.wrapping_add(tail),
            posted,
            record: view.dbrec,
            _srq: srq.clone(),
            buffers,
        };
        filled.publish();
        Ok(filled)
    }
}

impl ReceiveQueue for Srq {
    #[inline(always)]
    unsafe fn packet(&self, counter: u16, len: usize) -> &[u8] {
        self.buffers.bytes(usize::from(counter) & self.mask, len)
    }

    #[inline]
    unsafe fn recycle(&mut self, counter: u16) {
        // SAFETY: the tail is a slot of the queue, and the card does not own it.
        unsafe { (*self.tail).link.next_wqe_index = counter.to_be() };
        self.tail = self.slots.wrapping_add(usize::from(counter) & self.mask);
        self.posted = self.posted.wrapping_add(1);
    }

    fn widen(&mut self, context: &Arc<Context>) -> Result<(), Error> {
        for slot in self.buffers.fill(context)? {
            // SAFETY: it is a slot of the queue, and the card has never owned it.
            unsafe {
                (*self.slots.add(slot)).buffer = pointer_to(self.buffers.sge(slot));
                self.recycle(slot as u16);
            }
        }
        self.publish();
        Ok(())
    }

    #[inline]
    fn publish(&self) {
        barrier::before_refill();
        // SAFETY: the record lives as long as the queue.
        unsafe { self.record.write_volatile(u32::from(self.posted).to_be()) }
    }
}

/// A QP's own receive queue, whose slots complete in order.
pub struct Rq {
    mask: usize,
    posted: u16,
    record: *mut u32,
    _qp: Arc<QueuePair>,
    buffers: Buffers,
}

// SAFETY: as for `Srq`.
unsafe impl Send for Rq {}

impl Rq {
    pub fn fill(qp: &Arc<QueuePair>, len: usize) -> Result<Self, Error> {
        let view = qp.mlx5_view().during("map a receive queue")?;
        let count = view.rq_wqe_cnt as usize;
        if view.rq_stride as usize != size_of::<mlx5_wqe_data_seg>() || !count.is_power_of_two() {
            return Err(Error::unknown_layout("a receive queue"));
        }
        let buffers = Buffers::new(qp.context(), count, len)?;
        for slot in 0..count {
            // SAFETY: the ring has `count` slots, and none is posted yet.
            unsafe { view.rq_buf.cast::<mlx5_wqe_data_seg>().add(slot).write(pointer_to(buffers.sge(slot, len))) };
        }
        let record = view.dbrec.wrapping_add(MLX5_RCV_DBR);
        let filled = Self { mask: count - 1, posted: count as u16, record, _qp: qp.clone(), buffers };
        filled.publish();
        Ok(filled)
    }
}

impl ReceiveQueue for Rq {
    #[inline(always)]
    unsafe fn packet(&self, _: u16, len: usize) -> &[u8] {
        self.buffers.bytes(usize::from(self.posted) & self.mask, len)
    }

    unsafe fn recycle(&mut self, _: u16) {
        self.posted = self.posted.wrapping_add(1);
    }

    #[inline]
    fn publish(&self) {
        barrier::before_refill();
        // SAFETY: the record lives as long as the pair.
        unsafe { self.record.write_volatile(u32::from(self.posted).to_be()) }
    }
}
