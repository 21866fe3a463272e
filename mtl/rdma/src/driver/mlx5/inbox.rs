//! Parses the entries of a completion queue.

use super::ring::Ring;
use super::{barrier, unexpected_layout};
use crate::buffers::Buffers;
use crate::driver::{Fault, Handler, Inbox, REFILL_BATCH, Watch};
use crate::{During, Error};
use rustmx_verbs_sys::CompletionQueue;
use rustmx_verbs_sys::abi::*;
use std::sync::Arc;

/// Queue pair numbers, and the count of completions taken, have 24 bits.
const LOW_24: u32 = 0xff_ffff;

/// The entry that the card will write next.
pub struct NextEntry {
    entry: *const mlx5_cqe64,
    /// The owner bit that the card writes on this lap.
    owner: u8,
    queue: Arc<CompletionQueue>,
}

// SAFETY: the pointer leads into the queue, which this value keeps alive.
unsafe impl Send for NextEntry {}

impl NextEntry {
    #[inline(always)]
    fn is_written(&self, last_byte: u8) -> bool {
        (last_byte ^ self.owner) & MLX5_CQE_OWNER_MASK == 0
    }

    #[inline(always)]
    fn last_byte(&self) -> u8 {
        // SAFETY: the entry lies in the queue. The card writes this byte last.
        unsafe { (&raw const (*self.entry).op_own).read_volatile() }
    }
}

impl Watch for NextEntry {
    #[inline(always)]
    fn may_have_news(&self) -> bool {
        self.is_written(self.last_byte())
    }
}

pub struct Mlx5Inbox<R> {
    next: NextEntry,
    /// Of a 128-byte entry, we point at the second half.
    first: *const mlx5_cqe64,
    end: *const mlx5_cqe64,
    stride: usize,
    taken: u32,
    record: *mut u32,
    // Dropped before the buffers that it points at.
    ring: R,
    buffers: Buffers,
}

// SAFETY: the pointers lead into the queue, which `next` keeps alive and nobody else polls.
unsafe impl<R: Send> Send for Mlx5Inbox<R> {}

impl<R: Ring> Mlx5Inbox<R> {
    /// Nothing may have completed on `queue` yet.
    pub fn new(queue: &Arc<CompletionQueue>, ring: R, buffers: Buffers) -> Result<Self, Error> {
        let view = queue.mlx5_view().during("map a completion queue")?;
        let (stride, count) = (view.cqe_size as usize, view.cqe_cnt as usize);
        if !matches!(stride, 64 | 128) || count % REFILL_BATCH != 0 {
            return Err(unexpected_layout("a completion queue"));
        }
        let first = view.buf.wrapping_add(stride - size_of::<mlx5_cqe64>()).cast::<mlx5_cqe64>();
        for index in 0..count {
            // With the owner bit of the second lap, a fresh entry is told from a written one by that bit alone.
            // SAFETY: the queue has `count` entries, which the card does not write yet.
            unsafe { (*first.byte_add(index * stride)).op_own = MLX5_CQE_INVALID << 4 | MLX5_CQE_OWNER_MASK };
        }
        let next = NextEntry { entry: first, owner: 0, queue: queue.clone() };
        let end = first.wrapping_byte_add(count * stride);
        Ok(Self { next, first, end, stride, taken: 0, record: view.dbrec, ring, buffers })
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.next.entry = self.next.entry.wrapping_byte_add(self.stride);
        self.taken = self.taken.wrapping_add(1);
        // The queue's length is a multiple of the batch, so this finds its end too.
        if (self.taken as usize).is_multiple_of(REFILL_BATCH) {
            self.publish();
        }
    }

    #[inline(never)]
    fn publish(&mut self) {
        if self.next.entry == self.end {
            self.next.entry = self.first;
            self.next.owner ^= MLX5_CQE_OWNER_MASK;
        }
        self.ring.publish();
        // SAFETY: the record lives as long as the queue. The ring's barrier has ordered our reads before this.
        unsafe { self.record.write_volatile((self.taken & LOW_24).to_be()) }
    }

    #[cold]
    fn take_failure(&mut self, handler: &mut impl Handler) {
        // SAFETY: the entry is ours until `advance`.
        let entry = unsafe { self.next.entry.cast::<mlx5_err_cqe>().read() };
        let (queue, counter) = (u32::from_be(entry.s_wqe_opcode_qpn) & LOW_24, u16::from_be(entry.wqe_counter));
        let fault = match entry.syndrome {
            MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR => Fault::NoAnswer,
            MLX5_CQE_SYNDROME_WR_FLUSH_ERR => Fault::Flushed,
            MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR => Fault::Aborted,
            MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR => Fault::RemoteAccess,
            MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR | MLX5_CQE_SYNDROME_REMOTE_OP_ERR => Fault::RemoteRejection,
            MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR => Fault::LocalLength,
            MLX5_CQE_SYNDROME_LOCAL_PROT_ERR => Fault::LocalProtection,
            status => Fault::Other { status, vendor: entry.vendor_err_synd },
        };
        let opcode = entry.op_own >> 4;
        if opcode == MLX5_CQE_REQ_ERR {
            return handler.sent(queue, counter, Err(fault));
        }
        // Any other opcode is a kind of receive that no rustmx peer sends. It has used a slot all the same.
        let unknown = Fault::Other { status: opcode, vendor: 0 };
        handler.receive_failed(queue, if opcode == MLX5_CQE_RESP_ERR { fault } else { unknown });
        self.ring.recycle(self.ring.slot(counter));
    }
}

impl<R: Ring> Inbox for Mlx5Inbox<R> {
    type Watch = NextEntry;

    #[inline(always)]
    fn may_have_news(&self) -> bool {
        self.next.may_have_news()
    }

    #[inline(always)]
    fn take(&mut self, handler: &mut impl Handler) -> bool {
        let last_byte = self.next.last_byte();
        if !self.next.is_written(last_byte) {
            return false;
        }
        barrier::after_owner();
        let start = self.next.entry;
        // SAFETY: the entry is ours until `advance`.
        let entry = unsafe { &*start };
        let (queue, counter) = (u32::from_be(entry.sop_drop_qpn) & LOW_24, u16::from_be(entry.wqe_counter));
        match last_byte >> 4 {
            MLX5_CQE_RESP_SEND => {
                let (slot, len) = (self.ring.slot(counter), u32::from_be(entry.byte_cnt) as usize);
                // SAFETY: the card has put the bytes where it says. Only a wide entry has a first half.
                let packet = unsafe {
                    if last_byte & MLX5_INLINE_SCATTER_32 != 0 {
                        std::slice::from_raw_parts(start.cast(), len)
                    } else if last_byte & MLX5_INLINE_SCATTER_64 != 0 {
                        std::slice::from_raw_parts(start.sub(1).cast(), len)
                    } else {
                        self.buffers.bytes(slot, len)
                    }
                };
                // The card learns of this only in `advance`, and doing it now leaves less to keep across the call.
                self.ring.recycle(slot);
                handler.received(queue, packet);
            }
            MLX5_CQE_REQ => handler.sent(queue, counter, Ok(())),
            _ => self.take_failure(handler),
        }
        self.advance();
        true
    }

    fn watch(&self) -> NextEntry {
        NextEntry { queue: self.next.queue.clone(), ..self.next }
    }

    #[inline(always)]
    fn rewatch(&self, watch: &mut NextEntry) {
        debug_assert!(Arc::ptr_eq(&watch.queue, &self.next.queue));
        (watch.entry, watch.owner) = (self.next.entry, self.next.owner);
    }
}
