//! Polls with `ibv_poll_cq`, and posts receives again in lists.

use crate::driver::slots::{FIRST_SHARED_SLOTS, Slots};
use crate::driver::{Cq, Cqe, Fault, REFILL_BATCH, Watch, WqeIndex};
use crate::{During, Error};
use rustmx_verbs_sys::abi::*;
use rustmx_verbs_sys::{CompletionQueue, QueuePair, SharedReceiveQueue};
use std::io;
use std::sync::Arc;

/// Marks a receive's id, whose low bits are its slot. A failed CQE has no opcode to tell by.
const RECEIVE: u64 = 1 << 32;

pub enum Receives {
    Shared(Arc<SharedReceiveQueue>),
    Own(Arc<QueuePair>),
}

pub struct VerbsCq {
    completions: Arc<CompletionQueue>,
    polled: [ibv_wc; REFILL_BATCH],
    unseen: std::ops::Range<usize>,
    freed: Vec<usize>,
    /// A poll has failed, and that has been reported.
    broken: bool,
    // Dropped before the buffers that it points at.
    receives: Receives,
    buffers: Slots,
}

impl VerbsCq {
    pub fn new(
        completions: &Arc<CompletionQueue>,
        receives: Receives,
        slots: usize,
        len: usize,
    ) -> Result<Self, Error> {
        let first = if matches!(receives, Receives::Shared(_)) { FIRST_SHARED_SLOTS - 1 } else { slots };
        let buffers = Slots::new(completions.context(), first, slots, len)?;
        let (completions, freed) = (completions.clone(), (0..buffers.first_count()).collect());
        let mut cq =
            Self { completions, polled: Default::default(), unseen: 0..0, freed, broken: false, receives, buffers };
        cq.refill().during("post receives")?;
        Ok(cq)
    }

    fn refill(&mut self) -> io::Result<()> {
        let posted = self.freed.chunks(REFILL_BATCH).try_for_each(|slots| {
            let mut sges = [ibv_sge::default(); REFILL_BATCH];
            let mut wrs = [ibv_recv_wr::default(); REFILL_BATCH];
            let mut list = std::ptr::null_mut();
            for ((wr, sge), &slot) in wrs.iter_mut().zip(&mut sges).zip(slots).rev() {
                let buffer = self.buffers.sge(slot);
                *sge = ibv_sge { addr: buffer.address, length: buffer.len, lkey: buffer.key };
                *wr = ibv_recv_wr { wr_id: RECEIVE | slot as u64, next: list, sg_list: sge, num_sge: 1 };
                list = wr;
            }
            // SAFETY: the list is well formed, and we read a slot again only after its CQE.
            unsafe {
                match &self.receives {
                    Receives::Shared(srq) => srq.post(list),
                    Receives::Own(qp) => qp.post_receive(list),
                }
            }
        });
        self.freed.clear();
        posted
    }
}

#[cold]
fn fault_of(wc: &ibv_wc) -> Fault {
    match wc.status {
        IBV_WC_RETRY_EXC_ERR => Fault::NoAnswer,
        IBV_WC_WR_FLUSH_ERR => Fault::Flushed,
        IBV_WC_REM_ABORT_ERR => Fault::Aborted,
        IBV_WC_REM_ACCESS_ERR => Fault::RemoteAccess,
        IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR => Fault::RemoteRejection,
        IBV_WC_LOC_LEN_ERR => Fault::LocalLength,
        IBV_WC_LOC_PROT_ERR => Fault::LocalProtection,
        status => Fault::Other { status: status as u8, vendor: wc.vendor_err as u8 },
    }
}

impl Watch for VerbsCq {}

impl Cq for VerbsCq {
    type Watch = ();

    fn poll(&mut self, mut handle: impl FnMut(u32, Cqe)) -> bool {
        if self.unseen.is_empty() {
            match self.completions.poll(&mut self.polled) {
                Some(count) => self.unseen = 0..count,
                None if std::mem::replace(&mut self.broken, true) => {}
                None => handle(0, Cqe::ReceiveFailed(Fault::Device)),
            }
        }
        let Some(index) = self.unseen.next() else { return false };
        let wc = &self.polled[index];
        let result = if wc.status == IBV_WC_SUCCESS { Ok(()) } else { Err(fault_of(wc)) };
        let qpn = wc.qp_num;
        if wc.wr_id & RECEIVE == 0 {
            handle(qpn, Cqe::Sent(wc.wr_id as WqeIndex, result));
            return true;
        }
        let slot = (wc.wr_id & !RECEIVE) as usize;
        let received = |()| Cqe::Received(self.buffers.bytes(slot, wc.byte_len as usize));
        handle(qpn, result.map_or_else(Cqe::ReceiveFailed, received));
        // A QP that has stopped would only flush the slot again, for ever.
        if result != Err(Fault::Flushed) || matches!(self.receives, Receives::Shared(_)) {
            self.freed.push(slot);
        }
        if self.freed.len() >= REFILL_BATCH.min(self.buffers.first_count() / 2)
            && let Err(error) = self.refill()
        {
            handle(qpn, Cqe::ReceiveFailed(Fault::Refused(error.raw_os_error().unwrap_or(0))));
        }
        true
    }

    fn widen(&mut self) -> Result<(), Error> {
        self.freed.extend(self.buffers.fill(self.completions.context())?);
        self.refill().during("post receives")
    }

    fn watch(&self) {}
}
