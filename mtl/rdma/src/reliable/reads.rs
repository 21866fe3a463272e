//! Remote reads: their keys, and their queueing and splitting.

use super::chores::RETRY_BATCH;
use super::station::{Lane, Work};
use super::{KEPT_PEERS, Station, Wiring};
use crate::driver::{Segment, SendQueue};
use crate::registration;
use hashbrown::HashMap;
use rustmx_memory::{Lease, Purpose};
use rustmx_transport::{Exposure, PeerId, ReadFailed, ReadToken, Region, RemoteKey, SendError, Sink};
use slab::Slab;
use std::collections::VecDeque;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Key {
    address: U64,
    len: U64,
    remote_key: U32,
}

impl Key {
    /// The address and card's key of `len` bytes at `offset`. A read that the card refuses would end the connection.
    fn locate(bytes: &[u8], offset: usize, len: usize) -> Option<(u64, u32)> {
        let key = Self::read_from_bytes(bytes).ok()?;
        key.address.get().checked_add(key.len.get())?;
        let inside = len > 0 && offset.checked_add(len)? as u64 <= key.len.get();
        inside.then(|| (key.address.get() + offset as u64, key.remote_key.get()))
    }
}

struct Read {
    peer: PeerId,
    token: ReadToken,
    source: u64,
    remote_key: u32,
    into: Region,
    lease: Lease,
    /// Bytes posted so far.
    posted: usize,
    /// Its pieces in flight, and one more while it has pieces to post.
    holds: u32,
    failed: bool,
}

#[derive(Default)]
pub struct Reads {
    all: Slab<Read>,
    /// By peer, so that those of a slow one are in nobody's way.
    waiting: HashMap<PeerId, VecDeque<usize>>,
    /// The keys of `waiting`, in the order in which they are tried again.
    turns: VecDeque<PeerId>,
    finished: Vec<usize>,
    pub bytes: u64,
}

impl Reads {
    pub fn are_waiting(&self) -> bool {
        !self.turns.is_empty()
    }
}

impl<W: Wiring> Station<W> {
    fn lease(&mut self, region: Region, purpose: Purpose) -> Option<Lease> {
        registration::lease(&mut self.cache, &self.adapter, self.lanes.len(), region, purpose)
    }

    pub(super) fn expose(&mut self, region: Region) -> Option<(Exposure, RemoteKey)> {
        if region.len == 0 || self.adapter.address.reads == 0 {
            return None;
        }
        let lease = self.lease(region, Purpose::Source)?;
        let (address, len) = ((region.address as u64).into(), (region.len as u64).into());
        let key = Key { address, len, remote_key: lease.keys.remote.into() };
        Some((Exposure(lease.id as u64), key.as_bytes().into()))
    }

    /// # Safety
    /// As for `Transport::read`.
    pub(super) unsafe fn start_read(
        &mut self,
        wiring: &mut W,
        peer: PeerId,
        key: &[u8],
        offset: usize,
        into: Region,
        token: ReadToken,
    ) -> Result<(), ReadFailed> {
        let (source, remote_key) = Key::locate(key, offset, into.len).ok_or(ReadFailed)?;
        self.links.get(peer).filter(|link| !link.failed && link.read_limit > 0).ok_or(ReadFailed)?;
        let lease = self.lease(into, Purpose::Target).ok_or(ReadFailed)?;
        let read = Read { peer, token, source, remote_key, into, lease, posted: 0, holds: 1, failed: false };
        let index = self.reads.all.insert(read);
        let queued = self.reads.waiting.get(&peer).is_some_and(|reads| !reads.is_empty());
        if queued || !self.post_pieces(wiring, index) {
            let reads = self.reads.waiting.entry(peer).or_insert_with(|| {
                self.reads.turns.push_back(peer);
                VecDeque::new()
            });
            reads.push_back(index);
            self.hurry();
        }
        Ok(())
    }

    /// Posts as much of a read as there is room for, and returns false if some must wait.
    fn post_pieces(&mut self, wiring: &mut W, index: usize) -> bool {
        let peer = self.reads.all[index].peer;
        while self.reads.all[index].posted < self.reads.all[index].into.len {
            let (lane, link) = match (self.lane_for(wiring, peer), self.links.get(peer)) {
                (Ok(lane), Some(link)) => (lane, link),
                // This port may only be helping, and then the data can come by another long before the timeout.
                (Err(SendError::Full), Some(link)) if !link.overdue => return false,
                _ => {
                    self.piece_completed(index, false);
                    return true;
                }
            };
            let read = &mut self.reads.all[index];
            let len = (read.into.len - read.posted).min(link.read_limit as usize) as u32;
            let from = Segment { address: read.source + read.posted as u64, len, key: read.remote_key };
            let into = Segment { address: (read.into.address + read.posted) as u64, len, key: read.lease.keys.local };
            let Lane { queue, turn, .. } = &mut self.lanes[lane];
            let start = queue.cursors().head;
            // SAFETY: whoever started the read leaves its target alone until we report it, after its last piece.
            let posted = unsafe { queue.read(W::path(turn), from, into) };
            if posted.is_ok() {
                read.posted += len as usize;
                read.holds += 1;
                self.lanes[lane].hold(start, Work::Read(index));
            }
            self.account(wiring, lane, posted);
        }
        self.piece_completed(index, true);
        true
    }

    /// Returns false if some must go on waiting.
    pub(super) fn post_waiting_reads(&mut self, wiring: &mut W, peer: PeerId) -> bool {
        while let Some(&index) = self.reads.waiting.get(&peer).and_then(VecDeque::front) {
            if !self.post_pieces(wiring, index) {
                return false;
            }
            self.reads.waiting.get_mut(&peer).and_then(VecDeque::pop_front);
        }
        true
    }

    #[inline(never)]
    fn retry_reads(&mut self, wiring: &mut W) {
        for _ in 0..self.reads.turns.len().min(RETRY_BATCH) {
            let Some(peer) = self.reads.turns.pop_front() else { break };
            if self.post_waiting_reads(wiring, peer) {
                self.reads.waiting.remove(&peer);
            } else {
                self.reads.turns.push_back(peer);
            }
        }
        if self.reads.turns.is_empty() {
            self.reads.turns.shrink_to(KEPT_PEERS);
            self.reads.waiting.shrink_to(KEPT_PEERS);
        } else {
            self.hurry();
        }
    }

    /// Drops one of the read's holds.
    pub(super) fn piece_completed(&mut self, index: usize, succeeded: bool) {
        let read = &mut self.reads.all[index];
        read.failed |= !succeeded;
        read.holds -= 1;
        if read.holds == 0 {
            self.reads.finished.push(index);
            self.hurry();
        }
    }

    /// Returns how many reads it reported.
    #[inline]
    pub(super) fn advance_reads(&mut self, wiring: &mut W, sink: &mut dyn Sink) -> usize {
        if self.reads.are_waiting() {
            self.retry_reads(wiring);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::tests::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_key_lets_a_read_leave_its_region(
            bytes in prop::collection::vec(prop_oneof![Just(0), Just(0xff), any::<u8>()], 19..22),
            offset in prop_oneof![0..9_usize, any::<usize>()],
            len in prop_oneof![0..9_usize, any::<usize>()],
        ) {
            if let Some((address, _)) = Key::locate(&bytes, offset, len) {
                let key = Key::read_from_bytes(&bytes).unwrap();
                let end = u128::from(key.address.get()) + u128::from(key.len.get());
                prop_assert!(len > 0 && key.address.get() <= address && u128::from(address) + len as u128 <= end);
            }
        }
    }
}
