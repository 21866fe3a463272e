//! The two kinds of receive ring. Each slot points at its own buffer for good, so a refill writes no pointer.

use super::send::pointer_to;
use super::{barrier, unexpected_layout};
use crate::driver::Segment;
use crate::driver::slots::{FIRST_SHARED_SLOTS, Slots};
use crate::{During, Error};
use rustmx_verbs_sys::abi::{MLX5_RCV_DBR, mlx5_wqe_data_seg, mlx5_wqe_srq_next_seg};
use rustmx_verbs_sys::{Context, QueuePair, SharedReceiveQueue};
use std::sync::Arc;

pub trait Ring: Send {
    /// The slot of the next receive, whose completion bears `counter`.
    fn slot(&self, counter: u16) -> usize;

    /// Frees that slot.
    fn recycle(&mut self, counter: u16);

    /// Frees a slot that has never been posted.
    fn add(&mut self, _slot: usize, _buffer: Segment) {
        unreachable!("this ring starts full");
    }

    /// Tells the card of the slots that were freed.
    fn publish(&self);
}

/// Stands in where nothing is received.
pub struct Absent;

impl Ring for Absent {
    fn slot(&self, _counter: u16) -> usize {
        0
    }

    fn recycle(&mut self, _counter: u16) {}

    fn publish(&self) {
        barrier::before_refill();
    }
}

#[repr(C)]
struct LinkedSlot {
    link: mlx5_wqe_srq_next_seg,
    buffer: mlx5_wqe_data_seg,
}

/// A shared receive queue. Its slots may complete out of order, so the card follows a list, whose tail is not posted.
pub struct Linked {
    slots: *mut LinkedSlot,
    mask: usize,
    tail: *mut LinkedSlot,
    posted: u16,
    record: *mut u32,
    _queue: Arc<SharedReceiveQueue>,
}

// SAFETY: the pointers lead into the queue, which this value keeps alive and alone posts to.
unsafe impl Send for Linked {}

impl Linked {
    pub fn fill(queue: &Arc<SharedReceiveQueue>, context: &Arc<Context>, len: usize) -> Result<(Self, Slots), Error> {
        let view = queue.mlx5_view().during("map a shared receive queue")?;
        let mask = view.tail as usize;
        if view.stride as usize != size_of::<LinkedSlot>() || view.head != 0 || !(mask + 1).is_power_of_two() {
            return Err(unexpected_layout("a shared receive queue"));
        }
        let buffers = Slots::new(context, FIRST_SHARED_SLOTS, mask + 1, len)?;
        let tail = buffers.first_count() - 1;
        let slots = view.buf.cast::<LinkedSlot>();
        for slot in 0..=tail {
            // SAFETY: libmlx5 has linked the slots from head to tail, and none is posted yet.
            unsafe { (*slots.add(slot)).buffer = pointer_to(buffers.segment(slot)) };
        }
        let posted = tail as u16;
        let ring =
            Self { slots, mask, tail: slots.wrapping_add(tail), posted, record: view.dbrec, _queue: queue.clone() };
        ring.publish();
        Ok((ring, buffers))
    }
}

impl Ring for Linked {
    #[inline(always)]
    fn slot(&self, counter: u16) -> usize {
        usize::from(counter) & self.mask
    }

    #[inline(always)]
    fn recycle(&mut self, counter: u16) {
        // SAFETY: the tail is a slot of the queue, and the card does not own it.
        unsafe { (*self.tail).link.next_wqe_index = counter.to_be() };
        self.tail = self.slots.wrapping_add(self.slot(counter));
        self.posted = self.posted.wrapping_add(1);
    }

    fn add(&mut self, slot: usize, buffer: Segment) {
        // SAFETY: it is a slot of the queue, and the card does not own it.
        unsafe { (*self.slots.add(slot & self.mask)).buffer = pointer_to(buffer) };
        self.recycle(slot as u16);
    }

    #[inline]
    fn publish(&self) {
        barrier::before_refill();
        // SAFETY: the record lives as long as the queue.
        unsafe { self.record.write_volatile(u32::from(self.posted).to_be()) }
    }
}

/// A queue pair's own ring, whose slots complete in order.
pub struct Cyclic {
    mask: usize,
    posted: u16,
    record: *mut u32,
    _pair: Arc<QueuePair>,
}

// SAFETY: as for `Linked`.
unsafe impl Send for Cyclic {}

impl Cyclic {
    pub fn fill(pair: &Arc<QueuePair>, len: usize) -> Result<(Self, Slots), Error> {
        let view = pair.mlx5_view().during("map a receive queue")?;
        let count = view.rq_wqe_cnt as usize;
        if view.rq_stride as usize != size_of::<mlx5_wqe_data_seg>() || !count.is_power_of_two() {
            return Err(unexpected_layout("a receive queue"));
        }
        let buffers = Slots::new(pair.context(), count, count, len)?;
        for slot in 0..count {
            // SAFETY: the ring has `count` slots, and none is posted yet.
            unsafe { view.rq_buf.cast::<mlx5_wqe_data_seg>().add(slot).write(pointer_to(buffers.segment(slot))) };
        }
        let record = view.dbrec.wrapping_add(MLX5_RCV_DBR);
        let ring = Self { mask: count - 1, posted: count as u16, record, _pair: pair.clone() };
        ring.publish();
        Ok((ring, buffers))
    }
}

impl Ring for Cyclic {
    #[inline(always)]
    fn slot(&self, _counter: u16) -> usize {
        usize::from(self.posted) & self.mask
    }

    #[inline(always)]
    fn recycle(&mut self, _counter: u16) {
        self.posted = self.posted.wrapping_add(1);
    }

    #[inline]
    fn publish(&self) {
        barrier::before_refill();
        // SAFETY: the record lives as long as the pair.
        unsafe { self.record.write_volatile(u32::from(self.posted).to_be()) }
    }
}
