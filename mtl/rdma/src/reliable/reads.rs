//! Exposes memory, and posts RDMA reads in pieces as their peers' QPs have room.

use super::iface::{KEPT_PEERS, RETRY_BATCH};
use super::qp::{Qp, Work};
use super::read_queue::{Key, Read};
use super::{Iface, QpPolicy};
use crate::driver::{SendQueue, Sge};
use crate::registration;
use rustmx_memory::Purpose;
use rustmx_transport::{Exposure, PeerId, ReadFailed, ReadToken, Region, RemoteKey, RemoteMemory, SendError, Sink};
use std::collections::VecDeque;
use zerocopy::IntoBytes;

impl<S: QpPolicy> RemoteMemory for Iface<S> {
    unsafe fn expose(&mut self, _reader: PeerId, region: Region) -> Option<(Exposure, RemoteKey)> {
        if region.len == 0 || self.adapter.address.reads == 0 {
            return None;
        }
        let lease = registration::lease(&mut self.cache, &self.adapter, self.qps.len(), region, Purpose::Source)?;
        let (address, len) = ((region.address as u64).into(), (region.len as u64).into());
        let key = Key { address, len, remote_key: lease.keys.remote.into() };
        Some((Exposure(lease.id as u64), key.as_bytes().into()))
    }

    fn revoke(&mut self, _reader: PeerId, exposure: Exposure) {
        self.cache.revoke(exposure.0 as usize);
    }

    fn withdraw(&mut self, _reader: PeerId, exposure: Exposure) {
        self.cache.release(exposure.0 as usize);
    }

    unsafe fn read(
        &mut self,
        peer: PeerId,
        key: &[u8],
        offset: usize,
        into: Region,
        token: ReadToken,
    ) -> Result<(), ReadFailed> {
        let (source, remote_key) = Key::locate(key, offset, into.len).ok_or(ReadFailed)?;
        self.links.get(peer).filter(|link| !link.failed && link.read_limit > 0).ok_or(ReadFailed)?;
        let lease = registration::lease(&mut self.cache, &self.adapter, self.qps.len(), into, Purpose::Target)
            .ok_or(ReadFailed)?;
        let read = Read { peer, token, source, remote_key, into, lease, posted: 0, holds: 1, failed: false };
        let index = self.reads.all.insert(read);
        let queued = self.reads.waiting.get(&peer).is_some_and(|reads| !reads.is_empty());
        if queued || !self.post_pieces(index) {
            let reads = self.reads.waiting.entry(peer).or_insert_with(|| {
                self.reads.order.push_back(peer);
                VecDeque::new()
            });
            reads.push_back(index);
            self.schedule_housekeeping();
        }
        Ok(())
    }
}

impl<S: QpPolicy> Iface<S> {
    /// Posts as much of a read as there is room for, and returns false if some must wait.
    fn post_pieces(&mut self, index: usize) -> bool {
        let peer = self.reads.all[index].peer;
        while self.reads.all[index].posted < self.reads.all[index].into.len {
            let (qp, link) = match (self.qp_for(peer), self.links.get(peer)) {
                (Ok(qp), Some(link)) => (qp, link),
                // This port may only be helping, and then the data can come by another long before the timeout.
                (Err(SendError::Full), Some(link)) if !link.overdue => return false,
                _ => {
                    self.piece_completed(index, false);
                    return true;
                }
            };
            let read = &mut self.reads.all[index];
            let len = (read.into.len - read.posted).min(link.read_limit as usize) as u32;
            let from = Sge { address: read.source + read.posted as u64, len, key: read.remote_key };
            let into = Sge { address: (read.into.address + read.posted) as u64, len, key: read.lease.keys.local };
            let Qp { sq, state, .. } = &mut self.qps[qp];
            let start = sq.cursors().head;
            // SAFETY: whoever started the read leaves its target alone until we report it, after its last piece.
            let posted = unsafe { sq.read(S::av(state), from, into) };
            if posted.is_ok() {
                read.posted += len as usize;
                read.holds += 1;
                self.qps[qp].hold(start, Work::Read(index));
            }
            self.account(qp, posted);
        }
        self.piece_completed(index, true);
        true
    }

    /// Returns false if some must go on waiting.
    pub(super) fn post_waiting_reads(&mut self, peer: PeerId) -> bool {
        while let Some(&index) = self.reads.waiting.get(&peer).and_then(VecDeque::front) {
            if !self.post_pieces(index) {
                return false;
            }
            self.reads.waiting.get_mut(&peer).and_then(VecDeque::pop_front);
        }
        true
    }

    #[inline(never)]
    fn retry_reads(&mut self) {
        for _ in 0..self.reads.order.len().min(RETRY_BATCH) {
            let Some(peer) = self.reads.order.pop_front() else { break };
            if self.post_waiting_reads(peer) {
                self.reads.waiting.remove(&peer);
            } else {
                self.reads.order.push_back(peer);
            }
        }
        if self.reads.order.is_empty() {
            self.reads.order.shrink_to(KEPT_PEERS);
            self.reads.waiting.shrink_to(KEPT_PEERS);
        } else {
            self.schedule_housekeeping();
        }
    }

    /// Drops one of the read's holds.
    pub(super) fn piece_completed(&mut self, index: usize, succeeded: bool) {
        let read = &mut self.reads.all[index];
        read.failed |= !succeeded;
        read.holds -= 1;
        if read.holds == 0 {
            self.reads.finished.push(index);
            self.schedule_housekeeping();
        }
    }

    /// Returns how many reads it reported.
    pub(super) fn advance_reads(&mut self, sink: &mut dyn Sink) -> usize {
        if !self.reads.order.is_empty() {
            self.retry_reads();
        }
        let finished = self.reads.finished.len();
        for index in self.reads.finished.drain(..) {
            let mut read = self.reads.all.remove(index);
            read.failed |= !self.cache.release(read.lease.id);
            self.reads.bytes += if read.failed { 0 } else { read.into.len as u64 };
            sink.read_finished(read.token, if read.failed { Err(ReadFailed) } else { Ok(()) });
        }
        finished
    }
}
