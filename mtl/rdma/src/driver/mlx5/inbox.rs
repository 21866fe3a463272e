//! Parses the entries of a completion queue.

use super::cursor::{Cursor, LOW_24, Place};
use super::ring::Ring;
use super::{barrier, unexpected_layout};
use crate::driver::slots::Slots;
use crate::driver::{Fault, Handler, Inbox, REFILL_BATCH, Watch};
use crate::{During, Error};
use rustmx_verbs_sys::CompletionQueue;
use rustmx_verbs_sys::abi::*;
use std::sync::Arc;

/// The entry that the card will write next.
pub struct NextEntry {
    place: Place,
    queue: Arc<CompletionQueue>,
}

// SAFETY: the pointer leads into the queue, which this value keeps alive.
unsafe impl Send for NextEntry {}

impl Watch for NextEntry {
    #[inline(always)]
    fn may_have_news(&self) -> bool {
        self.place.is_written(self.place.last_byte())
    }
}

pub struct Mlx5Inbox<R> {
    cursor: Cursor,
    queue: Arc<CompletionQueue>,
    // Dropped before the buffers that it points at.
    ring: R,
    buffers: Slots,
}

// SAFETY: the pointers lead into the queue, which this value keeps alive and nobody else polls.
unsafe impl<R: Send> Send for Mlx5Inbox<R> {}

impl<R: Ring> Mlx5Inbox<R> {
    /// Nothing may have completed on `queue` yet.
    pub fn new(queue: &Arc<CompletionQueue>, ring: R, buffers: Slots) -> Result<Self, Error> {
        let view = queue.mlx5_view().during("map a completion queue")?;
        let (stride, count) = (view.cqe_size as usize, view.cqe_cnt as usize);
        if !matches!(stride, 64 | 128) || count % REFILL_BATCH != 0 {
            return Err(unexpected_layout("a completion queue"));
        }
        // SAFETY: the view is of a queue that we keep alive, and that the card does not write yet.
        let cursor = unsafe { Cursor::new(view.buf, count, stride, view.dbrec) };
        Ok(Self { cursor, queue: queue.clone(), ring, buffers })
    }

    /// Of the next completion, which must be written.
    #[inline(always)]
    fn queue_and_counter(&self) -> (u32, u16) {
        // SAFETY: the entry is ours until `advance`.
        let entry = unsafe { &*self.cursor.next.entry };
        (u32::from_be(entry.sop_drop_qpn) & LOW_24, u16::from_be(entry.wqe_counter))
    }

    /// The queue and packet of the next completion, which must be a receive that ends in `last_byte`.
    #[inline(always)]
    fn received(&self, last_byte: u8) -> (u32, &[u8]) {
        let (start, (queue, counter)) = (self.cursor.next.entry, self.queue_and_counter());
        // SAFETY: the card has put the bytes where it says, and they are ours until `advance`. Only a wide entry
        // has a first half.
        let packet = unsafe {
            let len = u32::from_be((*start).byte_cnt) as usize;
            if last_byte & MLX5_INLINE_SCATTER_32 != 0 {
                std::slice::from_raw_parts(start.cast(), len)
            } else if last_byte & MLX5_INLINE_SCATTER_64 != 0 {
                std::slice::from_raw_parts(start.sub(1).cast(), len)
            } else {
                self.buffers.bytes(self.ring.slot(counter), len)
            }
        };
        (queue, packet)
    }

    /// Frees the slot of the next completion, which must be a receive.
    #[inline(always)]
    fn recycle(&mut self) {
        self.ring.recycle(self.queue_and_counter().1);
    }

    #[inline(always)]
    fn advance(&mut self) {
        if self.cursor.step() {
            self.publish();
        }
    }

    #[inline(never)]
    fn publish(&mut self) {
        // The ring's barrier also orders our reads of the entries before the cursor gives them back.
        self.ring.publish();
        self.cursor.end_batch();
    }

    #[cold]
    fn take_failure(&mut self, handler: &mut impl Handler) {
        // SAFETY: the entry is ours until `advance`.
        let entry = unsafe { self.cursor.next.entry.cast::<mlx5_err_cqe>().read() };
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
        self.recycle();
    }
}

impl<R: Ring> Inbox for Mlx5Inbox<R> {
    type Watch = NextEntry;

    #[inline(always)]
    fn may_have_news(&self) -> bool {
        self.cursor.next.is_written(self.cursor.next.last_byte())
    }

    #[inline(always)]
    fn take(&mut self, handler: &mut impl Handler) -> bool {
        let last_byte = self.cursor.next.last_byte();
        if !self.cursor.next.is_written(last_byte) {
            return false;
        }
        barrier::after_owner();
        match last_byte >> 4 {
            MLX5_CQE_RESP_SEND => {
                let (queue, packet) = self.received(last_byte);
                handler.received(queue, packet);
                self.recycle();
            }
            MLX5_CQE_REQ => {
                let (queue, counter) = self.queue_and_counter();
                handler.sent(queue, counter, Ok(()));
            }
            _ => self.take_failure(handler),
        }
        self.advance();
        true
    }

    #[inline(always)]
    fn peek(&self) -> Option<(u32, &[u8])> {
        let last_byte = self.cursor.next.last_byte();
        if !self.cursor.next.is_written_with(last_byte, MLX5_CQE_RESP_SEND) {
            return None;
        }
        barrier::after_owner();
        Some(self.received(last_byte))
    }

    #[inline(always)]
    fn skip(&mut self) {
        debug_assert!(self.peek().is_some());
        self.recycle();
        self.advance();
    }

    fn widen(&mut self) -> Result<(), Error> {
        for slot in self.buffers.fill(self.queue.context())? {
            self.ring.add(slot, self.buffers.segment(slot));
        }
        self.ring.publish();
        Ok(())
    }

    fn watch(&self) -> NextEntry {
        NextEntry { place: self.cursor.next, queue: self.queue.clone() }
    }

    #[inline(always)]
    fn rewatch(&self, watch: &mut NextEntry) {
        debug_assert!(Arc::ptr_eq(&watch.queue, &self.queue));
        watch.place = self.cursor.next;
    }
}
