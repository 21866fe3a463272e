//! Posts with `ibv_post_send`. A request takes one place, and its id is its position.

use super::VerbsPath;
use crate::Error;
use crate::buffers::Buffers;
use crate::driver::{Cursors, Fault, INLINE_CONNECTED, Position, Ringer, Segment, SendQueue, Signal};
use rustmx_verbs_sys::QueuePair;
use rustmx_verbs_sys::abi::*;
use std::sync::Arc;

/// Datagrams between completions that nobody asked for.
const SIGNAL_GAP: Position = 32;

pub struct VerbsQueue {
    cursors: Cursors,
    pair: Arc<QueuePair>,
    /// One slot for each place, if the provider cannot inline all that we promise to.
    staging: Option<Buffers>,
    scratch: Box<[u8; INLINE_CONNECTED]>,
}

impl VerbsQueue {
    /// # Safety
    /// Unless the request is inline, `local` must be left to the card until it completes.
    #[inline]
    unsafe fn post(
        &mut self,
        mut request: ibv_send_wr,
        to: Option<&VerbsPath>,
        local: Segment,
        signal: Signal,
    ) -> Result<(), Fault> {
        debug_assert!(self.has_room());
        // Verbs have no request that stays local, so `confirm` could not catch up without a peer that may have left.
        let signal = if to.is_none() { Signal::Always } else { signal };
        let mut cursors = self.cursors;
        if cursors.advance(1, signal, SIGNAL_GAP.min(cursors.limit)) {
            request.send_flags |= IBV_SEND_SIGNALED;
        }
        if let Some(path) = to {
            request.remote_addr_or_ah = path.handle.as_ptr().expose_provenance() as u64;
            (request.rkey_or_remote_qpn, request.remote_qkey) = (path.queue, path.key);
        }
        let mut piece = ibv_sge { addr: local.address, length: local.len, lkey: local.key };
        (request.wr_id, request.sg_list, request.num_sge) =
            (self.cursors.head.into(), &raw mut piece, (local.len > 0).into());
        // SAFETY: the request is whole, and the rest is the caller's promise.
        unsafe { self.pair.post_send(&mut request) }
            .map_err(|error| Fault::Refused(error.raw_os_error().unwrap_or(0)))?;
        self.cursors = cursors;
        Ok(())
    }
}

impl SendQueue for VerbsQueue {
    type Path = VerbsPath;

    fn new(pair: Arc<QueuePair>, _ringer: Ringer) -> Result<Self, Error> {
        // A power of two, so that staging slots stay in step when positions wrap.
        let depth: Position = 1 << pair.capacity.max_send_wr.clamp(1, 256).ilog2();
        let staged = (pair.capacity.max_inline_data as usize) < INLINE_CONNECTED;
        let staging = staged.then(|| Buffers::new(pair.context(), depth.into(), INLINE_CONNECTED)).transpose()?;
        Ok(Self { cursors: Cursors::new(depth - 1), pair, staging, scratch: Box::new([0; INLINE_CONNECTED]) })
    }

    fn pair(&self) -> &QueuePair {
        &self.pair
    }

    #[inline]
    fn cursors(&self) -> &Cursors {
        &self.cursors
    }

    #[inline]
    fn send_inline(
        &mut self,
        to: Option<&VerbsPath>,
        max_len: usize,
        signal: Signal,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), Fault> {
        let len = fill(&mut self.scratch[..max_len]);
        let bytes = &self.scratch[..len];
        if let Some(staging) = self.staging.as_mut().filter(|_| len > self.pair.capacity.max_inline_data as usize) {
            let slot = usize::from(self.cursors.head & self.cursors.limit);
            staging.bytes_mut(slot, len).copy_from_slice(bytes);
            let from = staging.segment(slot, len);
            return self.send(to, from, signal);
        }
        let from = Segment { address: bytes.as_ptr().expose_provenance() as u64, len: len as u32, key: 0 };
        let request = ibv_send_wr { opcode: IBV_WR_SEND, send_flags: IBV_SEND_INLINE, ..Default::default() };
        // SAFETY: the provider copies inline bytes before it returns.
        unsafe { self.post(request, to, from, signal) }
    }

    #[inline]
    fn send(&mut self, to: Option<&VerbsPath>, from: Segment, signal: Signal) -> Result<(), Fault> {
        // SAFETY: the card only reads, and only what the key lets it.
        unsafe { self.post(ibv_send_wr { opcode: IBV_WR_SEND, ..Default::default() }, to, from, signal) }
    }

    unsafe fn read(&mut self, to: Option<&VerbsPath>, from: Segment, into: Segment) -> Result<(), Fault> {
        let (remote_addr_or_ah, rkey_or_remote_qpn) = (from.address, from.key);
        let request =
            ibv_send_wr { opcode: IBV_WR_RDMA_READ, remote_addr_or_ah, rkey_or_remote_qpn, ..Default::default() };
        // SAFETY: the caller's promise.
        unsafe { self.post(request, to, into, Signal::Always) }
    }

    fn probe(&mut self, to: Option<&VerbsPath>, from: Segment) -> Result<(), Fault> {
        // SAFETY: it names no memory of ours.
        unsafe { self.read(to, from, Segment::default()) }
    }

    #[inline]
    fn book(&mut self, _run: bool) -> Position {
        self.cursors.book(0)
    }

    /// Every send on a connection has asked for its own completion.
    fn confirm(&mut self, _to: Option<&VerbsPath>) {}

    #[inline]
    fn complete(&mut self, position: Position) {
        if self.cursors.is_outstanding(position) {
            self.cursors.tail = position.wrapping_add(1);
        }
    }

    fn restart(&mut self) {
        self.cursors = Cursors::new(self.cursors.limit);
    }
}
