//! Polls with `ibv_poll_cq`, and posts receives again in lists.

use crate::driver::slots::{FIRST_SHARED_SLOTS, Slots};
use crate::driver::{Fault, Handler, Inbox, Position, REFILL_BATCH, Watch};
use crate::{During, Error};
use rustmx_verbs_sys::abi::*;
use rustmx_verbs_sys::{CompletionQueue, QueuePair, SharedReceiveQueue};
use std::io;
use std::sync::Arc;

/// Marks a receive's id, whose low bits are its slot. A failed completion has no opcode to tell by.
const RECEIVE: u64 = 1 << 32;

pub enum Receives {
    Shared(Arc<SharedReceiveQueue>),
    Own(Arc<QueuePair>),
}

pub struct VerbsInbox {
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

impl VerbsInbox {
    pub fn new(
        completions: &Arc<CompletionQueue>,
        receives: Receives,
        slots: usize,
        len: usize,
    ) -> Result<Self, Error> {
        let first = if matches!(receives, Receives::Shared(_)) { FIRST_SHARED_SLOTS - 1 } else { slots };
        let buffers = Slots::new(completions.context(), first, slots, len)?;
        let (completions, freed) = (completions.clone(), (0..buffers.first_count()).collect());
        let mut inbox =
            Self { completions, polled: Default::default(), unseen: 0..0, freed, broken: false, receives, buffers };
        inbox.refill().during("post receives")?;
        Ok(inbox)
    }

    fn refill(&mut self) -> io::Result<()> {
        let posted = self.freed.chunks(REFILL_BATCH).try_for_each(|slots| {
            let mut pieces = [ibv_sge::default(); REFILL_BATCH];
            let mut requests = [ibv_recv_wr::default(); REFILL_BATCH];
            let mut list = std::ptr::null_mut();
            for ((request, piece), &slot) in requests.iter_mut().zip(&mut pieces).zip(slots).rev() {
                let buffer = self.buffers.segment(slot);
                *piece = ibv_sge { addr: buffer.address, length: buffer.len, lkey: buffer.key };
                *request = ibv_recv_wr { wr_id: RECEIVE | slot as u64, next: list, sg_list: piece, num_sge: 1 };
                list = request;
            }
            // SAFETY: the list is well formed, and we read a slot again only after its completion.
            unsafe {
                match &self.receives {
                    Receives::Shared(queue) => queue.post(list),
                    Receives::Own(pair) => pair.post_receive(list),
                }
            }
        });
        self.freed.clear();
        posted
    }
}

#[cold]
fn fault_of(completion: &ibv_wc) -> Fault {
    match completion.status {
        IBV_WC_RETRY_EXC_ERR => Fault::NoAnswer,
        IBV_WC_WR_FLUSH_ERR => Fault::Flushed,
        IBV_WC_REM_ABORT_ERR => Fault::Aborted,
        IBV_WC_REM_ACCESS_ERR => Fault::RemoteAccess,
        IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR => Fault::RemoteRejection,
        IBV_WC_LOC_LEN_ERR => Fault::LocalLength,
        IBV_WC_LOC_PROT_ERR => Fault::LocalProtection,
        status => Fault::Other { status: status as u8, vendor: completion.vendor_err as u8 },
    }
}

/// Only the provider can look into its queue.
pub struct Blind;

impl Watch for Blind {
    #[inline]
    fn may_have_news(&self) -> bool {
        true
    }
}

impl Inbox for VerbsInbox {
    type Watch = Blind;

    #[inline]
    fn may_have_news(&self) -> bool {
        true
    }

    #[inline]
    fn take(&mut self, handler: &mut impl Handler) -> bool {
        if self.unseen.is_empty() {
            match self.completions.poll(&mut self.polled) {
                Some(count) => self.unseen = 0..count,
                None if std::mem::replace(&mut self.broken, true) => {}
                None => handler.receive_failed(0, Fault::Device),
            }
        }
        let Some(index) = self.unseen.next() else { return false };
        let completion = &self.polled[index];
        let result = if completion.status == IBV_WC_SUCCESS { Ok(()) } else { Err(fault_of(completion)) };
        let queue = completion.qp_num;
        if completion.wr_id & RECEIVE == 0 {
            handler.sent(queue, completion.wr_id as Position, result);
            return true;
        }
        let slot = (completion.wr_id & !RECEIVE) as usize;
        match result {
            Ok(()) => handler.received(queue, self.buffers.bytes(slot, completion.byte_len as usize)),
            Err(fault) => handler.receive_failed(queue, fault),
        }
        // A queue pair that has stopped would only flush the slot again, for ever.
        if result != Err(Fault::Flushed) || matches!(self.receives, Receives::Shared(_)) {
            self.freed.push(slot);
        }
        if self.freed.len() >= REFILL_BATCH.min(self.buffers.first_count() / 2)
            && let Err(error) = self.refill()
        {
            handler.receive_failed(queue, Fault::Refused(error.raw_os_error().unwrap_or(0)));
        }
        true
    }

    fn widen(&mut self) -> Result<(), Error> {
        self.freed.extend(self.buffers.fill(self.completions.context())?);
        self.refill().during("post receives")
    }

    fn watch(&self) -> Blind {
        Blind
    }

    #[inline]
    fn rewatch(&self, _watch: &mut Blind) {}
}
