//! Posts with `ibv_post_send`. Each WQE counts as one, and its `wr_id` is its index.

use crate::Error;
use crate::buffers::Buffers;
use crate::driver::{
    AtomicWork, Cursors, DoorbellUser, Fault, Fill, INLINE_CONNECTED, SendQueue, Sge, Signal, WqeIndex,
};
use rustmx_transport::AtomicOperation;
use rustmx_verbs_sys::abi::*;
use rustmx_verbs_sys::{AddressHandle, QueuePair};
use std::sync::Arc;

/// Datagrams between CQEs that nobody asked for.
const SIGNAL_GAP: WqeIndex = 32;

pub struct VerbsAv {
    pub handle: Arc<AddressHandle>,
    pub qpn: u32,
    pub key: u32,
}

pub struct VerbsSq {
    cursors: Cursors,
    qp: Arc<QueuePair>,
    /// One slot for each WQE, if the provider cannot inline all that we promise to.
    staging: Option<Buffers>,
    scratch: Box<[u8; INLINE_CONNECTED]>,
}

impl VerbsSq {
    /// # Safety
    /// Unless the WQE is inline, `local` must be left to the card until it completes.
    unsafe fn post(
        &mut self,
        mut wr: ibv_send_wr,
        to: Option<&VerbsAv>,
        local: Sge,
        signal: Signal,
    ) -> Result<(), Fault> {
        assert!(self.has_room() && to.is_some() == self.qp.is_ud());
        // Verbs have no WQE that stays local, so `request_cqe` could not catch up without a peer that may have left.
        let signal = if to.is_none() { Signal::Always } else { signal };
        let mut cursors = self.cursors;
        if cursors.advance_to(cursors.head.wrapping_add(1), signal, Some(SIGNAL_GAP.min(cursors.limit))) {
            wr.send_flags |= IBV_SEND_SIGNALED;
        }
        if let Some(av) = to {
            wr.remote_addr_or_ah = av.handle.as_ptr().expose_provenance() as u64;
            (wr.rkey_or_remote_qpn, wr.remote_qkey) = (av.qpn, av.key);
        }
        let mut sge = ibv_sge { addr: local.address, length: local.len, lkey: local.key };
        (wr.wr_id, wr.sg_list, wr.num_sge) = (self.cursors.head.into(), &raw mut sge, (local.len > 0).into());
        // SAFETY: the WQE is whole, and the rest is the caller's promise.
        unsafe { self.qp.post_send(&mut wr) }.map_err(|error| Fault::Refused(error.raw_os_error().unwrap_or(0)))?;
        self.cursors = cursors;
        Ok(())
    }
}

fn aimed(opcode: u32, remote: Sge) -> ibv_send_wr {
    ibv_send_wr { opcode, remote_addr_or_ah: remote.address, rkey_or_remote_qpn: remote.key, ..Default::default() }
}

/// For bytes that go inline.
fn unregistered(bytes: &[u8]) -> Sge {
    Sge { address: bytes.as_ptr().expose_provenance() as u64, len: bytes.len() as u32, key: 0 }
}

impl SendQueue for VerbsSq {
    type Av = VerbsAv;

    fn new(qp: Arc<QueuePair>, _ringer: DoorbellUser) -> Result<Self, Error> {
        // A power of two, so that staging slots stay in step when positions wrap.
        let depth: WqeIndex = 1 << qp.capacity.max_send_wr.clamp(1, 256).ilog2();
        let staged = (qp.capacity.max_inline_data as usize) < INLINE_CONNECTED;
        let staging = staged.then(|| Buffers::new(qp.context(), depth.into(), INLINE_CONNECTED)).transpose()?;
        Ok(Self { cursors: Cursors::new(depth - 1), qp, staging, scratch: Box::new([0; INLINE_CONNECTED]) })
    }

    fn queue_pair(&self) -> &QueuePair {
        &self.qp
    }

    fn cursors(&self) -> &Cursors {
        &self.cursors
    }

    fn send_inline(
        &mut self,
        to: Option<&VerbsAv>,
        max_len: usize,
        signal: Signal,
        fill: impl Fill,
    ) -> Result<(), Fault> {
        let len = fill(&mut self.scratch[..max_len]);
        let bytes = &self.scratch[..len];
        if let Some(staging) = self.staging.as_mut().filter(|_| len > self.qp.capacity.max_inline_data as usize) {
            let slot = usize::from(self.cursors.head & self.cursors.limit);
            staging.bytes_mut(slot, len).copy_from_slice(bytes);
            let from = staging.sge(slot, len);
            return self.send(to, from, signal);
        }
        let from = unregistered(bytes);
        let wr = ibv_send_wr { opcode: IBV_WR_SEND, send_flags: IBV_SEND_INLINE, ..Default::default() };
        // SAFETY: the provider copies inline bytes before it returns.
        unsafe { self.post(wr, to, from, signal) }
    }

    fn send(&mut self, to: Option<&VerbsAv>, from: Sge, signal: Signal) -> Result<(), Fault> {
        // SAFETY: the card only reads, and only what the key lets it.
        unsafe { self.post(ibv_send_wr { opcode: IBV_WR_SEND, ..Default::default() }, to, from, signal) }
    }

    unsafe fn read(&mut self, to: Option<&VerbsAv>, from: Sge, into: Sge) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        unsafe { self.post(aimed(IBV_WR_RDMA_READ, from), to, into, Signal::Always) }
    }

    fn inline_write_limit(&self, _: Option<&VerbsAv>) -> usize {
        self.qp.capacity.max_inline_data as usize
    }

    fn write_inline(&mut self, to: Option<&VerbsAv>, bytes: &[u8], into: Sge, signal: Signal) -> Result<(), Fault> {
        let wr = ibv_send_wr { send_flags: IBV_SEND_INLINE, ..aimed(IBV_WR_RDMA_WRITE, into) };
        // SAFETY: the provider copies inline bytes before it returns.
        unsafe { self.post(wr, to, unregistered(bytes), signal) }
    }

    fn write(&mut self, to: Option<&VerbsAv>, from: Sge, into: Sge, signal: Signal) -> Result<(), Fault> {
        // SAFETY: here the card only reads, and only what the key lets it.
        unsafe { self.post(aimed(IBV_WR_RDMA_WRITE, into), to, from, signal) }
    }

    unsafe fn atomic(&mut self, to: Option<&VerbsAv>, atomic: AtomicWork, at: Sge, reply: Sge) -> Result<(), Fault> {
        let (opcode, compare_add) = match atomic.operation {
            AtomicOperation::Add => (IBV_WR_ATOMIC_FETCH_AND_ADD, atomic.operand),
            AtomicOperation::CompareSwap(expected) => (IBV_WR_ATOMIC_CMP_AND_SWP, expected),
            _ => return Err(Fault::Refused(libc::EOPNOTSUPP)),
        };
        let [rkey_or_remote_qpn, remote_qkey] = zerocopy::transmute!(compare_add);
        let (send_flags, swap) = (if atomic.fenced { IBV_SEND_FENCE } else { 0 }, atomic.operand);
        let wr =
            ibv_send_wr { send_flags, rkey_or_remote_qpn, remote_qkey, swap, atomic_rkey: at.key, ..aimed(opcode, at) };
        // SAFETY: the caller's promise.
        unsafe { self.post(wr, to, reply, Signal::Always) }
    }

    fn book(&mut self, _run: bool) -> WqeIndex {
        self.cursors.book(0)
    }

    /// Every send on a connection has asked for its own CQE.
    fn request_cqe(&mut self, _to: Option<&VerbsAv>) {}

    fn complete(&mut self, position: WqeIndex) {
        if self.cursors.is_outstanding(position) {
            self.cursors.tail = position.wrapping_add(1);
        }
    }
}
