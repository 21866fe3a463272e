//! Parses the entries of a CQ.

use super::cursor::{CqeSlot, Cursor, LOW_24};
use super::rq::ReceiveQueue;
use super::{barrier, tags};
use crate::driver::{Cq, Cqe, Fault, Landing, REFILL_BATCH, TagCqe, Watch};
use crate::{During, Error};
use rustmx_verbs_sys::CompletionQueue;
use rustmx_verbs_sys::abi::*;
use std::sync::Arc;

/// The entry that the card will write next.
pub struct NextCqe {
    next: CqeSlot,
    cq: Arc<CompletionQueue>,
}

// SAFETY: the pointer leads into the queue, which this value keeps alive.
unsafe impl Send for NextCqe {}

impl Watch for NextCqe {
    fn may_have_cqe(&self) -> bool {
        // SAFETY: the slot is in the CQ that this value keeps alive.
        self.next.is_written(unsafe { self.next.last_byte() })
    }
}

/// A CQ whose CQEs we parse in place. The owner bit in a CQE's last byte tells whether the card has written it.
pub struct Mlx5Cq<R, const TAGS: bool = false> {
    cursor: Cursor,
    cq: Arc<CompletionQueue>,
    rq: R,
}

// SAFETY: the pointers lead into the queue, which this value keeps alive and nobody else polls.
unsafe impl<R: Send, const TAGS: bool> Send for Mlx5Cq<R, TAGS> {}

impl<R: ReceiveQueue, const TAGS: bool> Mlx5Cq<R, TAGS> {
    /// Nothing may have completed on `cq` yet.
    pub fn new(cq: &Arc<CompletionQueue>, rq: R) -> Result<Self, Error> {
        let view = cq.mlx5_view().during("map a completion queue")?;
        let (stride, count) = (view.cqe_size as usize, view.cqe_cnt as usize);
        if !matches!(stride, 64 | 128) || count % REFILL_BATCH != 0 {
            return Err(Error::unknown_layout("a completion queue"));
        }
        // SAFETY: the view is of a queue that we keep alive, and that the card does not write yet.
        let cursor = unsafe { Cursor::new(view.buf, count, stride, view.dbrec) };
        Ok(Self { cursor, cq: cq.clone(), rq })
    }

    /// Of the `next` CQE, which must be written.
    fn qpn_and_counter(&self, next: CqeSlot) -> (u32, u16) {
        // SAFETY: the entry is ours until `advance`.
        let entry = unsafe { &*next.entry };
        (u32::from_be(entry.sop_drop_qpn) & LOW_24, u16::from_be(entry.wqe_counter))
    }

    /// Offers `take` the `next` CQE, which must be a receive that ends in `last_byte`, and consumes it if `take` does.
    #[inline(always)]
    fn receive<T>(&mut self, next: CqeSlot, last_byte: u8, take: impl FnOnce(u32, &[u8]) -> Option<T>) -> Option<T> {
        let start = next.entry;
        // SAFETY: the card has put the bytes where it says, and they are ours until `advance`. Only a wide entry
        // has a first half.
        let packet = unsafe {
            let len = u32::from_be((*start).byte_cnt) as usize;
            if last_byte & MLX5_INLINE_SCATTER_32 != 0 {
                std::slice::from_raw_parts(start.cast(), len)
            } else if last_byte & MLX5_INLINE_SCATTER_64 != 0 {
                std::slice::from_raw_parts(start.sub(1).cast(), len)
            } else {
                self.rq.packet(self.qpn_and_counter(next).1, len)
            }
        };
        let taken = take(self.qpn_and_counter(next).0, packet)?;
        self.advance(true);
        Some(taken)
    }

    /// Consumes the next CQE, which must be written, and frees its slot if it was a `receive`.
    #[inline(always)]
    fn advance(&mut self, receive: bool) {
        // SAFETY: the receive is the oldest, and a batch is ended as soon as it is full.
        unsafe {
            if receive {
                self.rq.recycle(self.qpn_and_counter(self.cursor.next()).1);
            }
            if self.cursor.step() {
                self.end_batch();
            }
        }
    }

    /// # Safety
    /// As for [`Cursor::end_batch`].
    #[inline(never)]
    unsafe fn end_batch(&mut self) {
        // The receive queue's barrier also orders our reads of the CQEs before the cursor gives them back.
        self.rq.publish();
        // SAFETY: the caller's promise.
        unsafe { self.cursor.end_batch() }
    }

    /// Consumes the `next` CQE, which must be written, if it tells of the tag list or of a packet with a tag.
    fn take_tagged(&mut self, next: CqeSlot, last_byte: u8, handle: &mut impl FnMut(u32, Cqe)) -> bool {
        // SAFETY: the entry is ours until `advance`, and any bytes make either type.
        let (entry, head) = unsafe { (next.entry.read(), next.entry.cast::<[u8; 16]>().read()) };
        let (opcode, event, len) = (last_byte >> 4, entry.app_op, u32::from_be(entry.byte_cnt) as usize);
        if entry.app != tags::TAG_MATCHING || matches!(opcode, MLX5_CQE_REQ | MLX5_CQE_REQ_ERR) {
            return false;
        }
        let fault = (opcode == MLX5_CQE_RESP_ERR).then(|| self.fault());
        let (matched, declined, finished) = match (event, fault) {
            (tags::CONSUMED, _) => (true, false, false),
            (tags::CONSUMED_DECLINED, _) => (true, true, false),
            (tags::CONSUMED_WHOLE, _) => (true, false, true),
            (tags::CONSUMED_WHOLE_DECLINED, _) => (true, true, true),
            (tags::EXPECTED, _) => (false, false, true),
            (tags::CANCELLED, _) => (false, true, true),
            (tags::UNEXPECTED, None) => {
                self.receive(next, last_byte, |qpn, packet| {
                    handle(qpn, Cqe::Tagged(TagCqe::Unexpected(Ok(packet))));
                    Some(())
                });
                return true;
            }
            (tags::UNEXPECTED, Some(fault)) => {
                handle(self.qpn_and_counter(next).0, Cqe::Tagged(TagCqe::Unexpected(Err(fault))));
                self.advance(true);
                return true;
            }
            (tags::APPEND | tags::REMOVE | tags::SYNC, None) => {
                let (succeeded, count) = (head[0] >> 7 == 1, u16::from_be_bytes([head[4], head[5]]));
                handle(self.qpn_and_counter(next).0, Cqe::Tagged(TagCqe::Changed { succeeded, count }));
                self.advance(false);
                return true;
            }
            _ => return false,
        };
        let landing = match last_byte & MLX5_INLINE_SCATTER_64 {
            0 => Landing::InPlace(len),
            // SAFETY: the first half of a wide entry, which is ours too.
            _ => Landing::Inline(unsafe { std::slice::from_raw_parts(next.entry.sub(1).cast(), len.min(64)) }),
        };
        let cqe = TagCqe::Entry {
            index: u16::from_be(entry.app_info),
            matched: (matched && fault.is_none()).then(|| zerocopy::transmute!(head)),
            declined,
            finished: fault.map(Err).or(finished.then_some(Ok(landing))),
        };
        handle(self.qpn_and_counter(next).0, Cqe::Tagged(cqe));
        self.advance(false);
        true
    }

    fn error_entry(&self) -> mlx5_err_cqe {
        // SAFETY: the entry is ours until `advance`.
        unsafe { self.cursor.next().entry.cast::<mlx5_err_cqe>().read() }
    }

    /// What the next CQE says, which must be written, and neither a sound send nor a sound receive.
    #[cold]
    fn failure(&self) -> Cqe<'static> {
        let entry = self.error_entry();
        match entry.op_own >> 4 {
            MLX5_CQE_REQ_ERR => Cqe::Sent(u16::from_be(entry.wqe_counter), Err(self.fault())),
            MLX5_CQE_RESP_ERR => Cqe::ReceiveFailed(self.fault()),
            // A kind of receive that no rustmx peer sends. It has used a slot all the same.
            status => Cqe::ReceiveFailed(Fault::Other { status, vendor: 0 }),
        }
    }

    fn fault(&self) -> Fault {
        let entry = self.error_entry();
        match entry.syndrome {
            MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR => Fault::NoAnswer,
            MLX5_CQE_SYNDROME_WR_FLUSH_ERR => Fault::Flushed,
            MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR => Fault::Aborted,
            MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR => Fault::RemoteAccess,
            MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR | MLX5_CQE_SYNDROME_REMOTE_OP_ERR => Fault::RemoteRejection,
            MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR => Fault::LocalLength,
            MLX5_CQE_SYNDROME_LOCAL_PROT_ERR => Fault::LocalProtection,
            status => Fault::Other { status, vendor: entry.vendor_err_synd },
        }
    }
}

impl<R: ReceiveQueue, const TAGS: bool> Watch for Mlx5Cq<R, TAGS> {
    fn may_have_cqe(&self) -> bool {
        self.cursor.next().is_written(self.cursor.last_byte())
    }
}

impl<R: ReceiveQueue, const TAGS: bool> Cq for Mlx5Cq<R, TAGS> {
    type Watch = NextCqe;

    #[inline(always)]
    fn poll(&mut self, mut handle: impl FnMut(u32, Cqe)) -> bool {
        let (next, last_byte) = (self.cursor.next(), self.cursor.last_byte());
        if !next.is_written(last_byte) {
            return false;
        }
        barrier::after_owner();
        if TAGS && self.take_tagged(next, last_byte, &mut handle) {
            return true;
        }
        if last_byte >> 4 == MLX5_CQE_RESP_SEND {
            self.receive(next, last_byte, |qpn, packet| {
                handle(qpn, Cqe::Received(packet));
                Some(())
            });
        } else {
            let (qpn, counter) = self.qpn_and_counter(next);
            let cqe = if last_byte >> 4 == MLX5_CQE_REQ { Cqe::Sent(counter, Ok(())) } else { self.failure() };
            let receive = !matches!(cqe, Cqe::Sent(..));
            handle(qpn, cqe);
            self.advance(receive);
        }
        true
    }

    #[inline(always)]
    fn poll_receive<T>(&mut self, take: impl FnOnce(u32, &[u8]) -> Option<T>) -> Option<T> {
        let (next, last_byte) = (self.cursor.next(), self.cursor.last_byte());
        if TAGS || !next.is_written_with(last_byte, MLX5_CQE_RESP_SEND) {
            return None;
        }
        barrier::after_owner();
        self.receive(next, last_byte, take)
    }

    fn widen(&mut self) -> Result<(), Error> {
        self.rq.widen(self.cq.context())
    }

    fn watch(&self) -> NextCqe {
        NextCqe { next: self.cursor.next(), cq: self.cq.clone() }
    }

    fn rewatch(&self, watch: &mut NextCqe) {
        assert!(Arc::ptr_eq(&watch.cq, &self.cq));
        watch.next = self.cursor.next();
    }
}
