//! Posts reads, writes and atomics in pieces, as their peers' QPs have room, and in order for each peer.

use super::iface::{KEPT_PEERS, RETRY_BATCH};
use super::qp::{Staged, Work};
use super::queues::PIECE;
use super::transfer_queue::{Operation, Transfer};
use super::{Iface, QpPolicy};
use crate::driver::{SendQueue, Sge, Signal};
use rustmx_transport::{PeerId, ReadFailed, ReadToken, Region, SendError, Sink};
use std::collections::VecDeque;

impl<S: QpPolicy> Iface<S> {
    pub(super) fn can_read(&self, peer: PeerId) -> bool {
        self.links.get(peer).is_some_and(|link| !link.failed && link.read_limit > 0)
    }

    /// # Safety
    /// Its local memory must be left to us until it is reported, or until the transport is dropped.
    pub(super) unsafe fn start(&mut self, mut transfer: Transfer) {
        let (peer, index) = (transfer.peer, self.transfers.all.vacant_key());
        if matches!(transfer.operation, Operation::Write | Operation::Atomic(_)) {
            // The next poll flushes, once for all that comes before it.
            (transfer.holds, transfer.earlier) = (2, self.transfers.unflushed.insert(peer, index));
            self.schedule_housekeeping();
        }
        self.transfers.all.insert(transfer);
        let queued = self.transfers.waiting.get(&peer).is_some_and(|waiting| !waiting.is_empty());
        if queued || !self.post_pieces(index) {
            let waiting = self.transfers.waiting.entry(peer).or_insert_with(|| {
                self.transfers.order.push_back(peer);
                VecDeque::new()
            });
            waiting.push_back(index);
            self.schedule_housekeeping();
        }
    }

    /// Posts as much of a transfer as there is room for, and returns false if some must wait.
    fn post_pieces(&mut self, index: usize) -> bool {
        let Transfer { peer, operation, local, .. } = self.transfers.all[index];
        while self.transfers.all[index].posted < local.len {
            let (qp, longest) = match (self.qp_for(peer), self.links.get(peer)) {
                (Ok(qp), Some(link)) => (qp, link.read_limit as usize),
                // This port may only be helping, and then a message can come by another long before the timeout.
                (Err(SendError::Full), Some(link)) if !(link.overdue && matches!(operation, Operation::Fetch)) => {
                    return false;
                }
                _ => {
                    self.piece_completed(index, false);
                    return true;
                }
            };
            if !self.post_piece(index, qp, longest) {
                return false;
            }
        }
        self.piece_completed(index, true);
        true
    }

    /// Returns false for want of a send buffer.
    fn post_piece(&mut self, index: usize, qp_index: usize, longest: usize) -> bool {
        let (transfer, qp) = (&mut self.transfers.all[index], &mut self.qps[qp_index]);
        let (start, av, signal) = (qp.sq.cursors().head, S::av(&qp.state), qp.signal(self.spare_cqes));
        let (offset, writes) = (transfer.posted, matches!(transfer.operation, Operation::Write));
        let len =
            (transfer.local.len - offset).min(if transfer.lease.is_some() { longest } else { longest.min(PIECE) });
        let remote =
            Sge { address: transfer.remote_address + offset as u64, len: len as u32, key: transfer.remote_key };
        let piece = transfer.local.part(offset, len);
        // SAFETY: whoever started the write leaves its source alone until we report it.
        let source = || unsafe { std::slice::from_raw_parts(piece.as_ptr(), len) };
        let (local, work) = match transfer.lease {
            Some(lease) => {
                (Sge { address: piece.address as u64, len: len as u32, key: lease.keys.local }, Work::Piece(index))
            }
            None if writes && len <= qp.sq.inline_write_limit(av) => {
                let posted = qp.sq.write_inline(av, source(), remote, signal);
                transfer.posted += len;
                self.account(qp_index, posted);
                return true;
            }
            None => {
                let offered = self.send_buffers.offers(qp.buffers.into(), &self.adapter.context);
                let Some((buffer, memory, slot)) = offered.then(|| self.send_buffers.take()).flatten() else {
                    return false;
                };
                if writes {
                    memory.bytes_mut(slot, len).copy_from_slice(source());
                }
                let staged = Staged { transfer: index as u32, buffer, offset, len: len as u32 };
                (memory.sge(slot, len), if writes { Work::Buffer(buffer) } else { Work::Staged(staged) })
            }
        };
        // SAFETY: the transfer or the QP holds `local` until the WQE has completed.
        let posted = unsafe {
            match transfer.operation {
                Operation::Write => qp.sq.write(av, local, remote, Signal::Always),
                Operation::Atomic(atomic) => qp.sq.atomic(av, atomic, remote, local),
                Operation::Fetch | Operation::Read | Operation::Flush => qp.sq.read(av, remote, local),
            }
        };
        if posted.is_ok() {
            transfer.posted += len;
            transfer.holds += u32::from(!matches!(work, Work::Buffer(_)));
            qp.hold(start, work);
        } else if let Some(buffer) = work.buffer() {
            self.send_buffers.give_back(buffer);
        }
        self.account(qp_index, posted);
        true
    }

    /// Copies what the card has put in a send buffer to its place.
    pub(super) fn unstage(&mut self, Staged { transfer: index, buffer, offset, len }: Staged, succeeded: bool) {
        let (transfer, bytes) = (&self.transfers.all[index as usize], self.send_buffers.bytes(buffer, len as usize));
        if succeeded && !matches!(transfer.operation, Operation::Flush) {
            // SAFETY: whoever started the transfer leaves its target to us until we report it.
            let place = unsafe { std::slice::from_raw_parts_mut(transfer.local.as_ptr().add(offset), bytes.len()) };
            match (transfer.operation, bytes.try_into()) {
                (Operation::Atomic(_), Ok(word)) => place.copy_from_slice(&u32::from_be_bytes(word).to_ne_bytes()),
                _ => place.copy_from_slice(bytes),
            }
        }
        self.piece_completed(index as usize, succeeded);
    }

    /// Returns false if some must go on waiting.
    pub(super) fn post_waiting_transfers(&mut self, peer: PeerId) -> bool {
        while let Some(&index) = self.transfers.waiting.get(&peer).and_then(VecDeque::front) {
            if !self.post_pieces(index) {
                return false;
            }
            self.transfers.waiting.get_mut(&peer).and_then(VecDeque::pop_front);
        }
        true
    }

    #[inline(never)]
    fn retry_transfers(&mut self) {
        for _ in 0..self.transfers.order.len().min(RETRY_BATCH) {
            let Some(peer) = self.transfers.order.pop_front() else { break };
            if self.post_waiting_transfers(peer) {
                self.transfers.waiting.remove(&peer);
            } else {
                self.transfers.order.push_back(peer);
            }
        }
        if self.transfers.order.is_empty() {
            self.transfers.order.shrink_to(KEPT_PEERS);
            self.transfers.waiting.shrink_to(KEPT_PEERS);
        } else {
            self.schedule_housekeeping();
        }
    }

    #[inline(never)]
    fn flush_changes(&mut self) {
        let mut unflushed = std::mem::take(&mut self.transfers.unflushed);
        for (peer, last) in unflushed.drain() {
            let Transfer { remote_address, remote_key, .. } = self.transfers.all[last];
            let nowhere = Region { address: 0, len: 1 };
            let flush = Transfer::new(peer, ReadToken(0), Operation::Flush, (remote_address, remote_key), nowhere);
            // SAFETY: a flush touches no local memory.
            unsafe { self.start(Transfer { earlier: Some(last), ..flush }) };
        }
        unflushed.shrink_to(KEPT_PEERS);
        self.transfers.unflushed = unflushed;
    }

    /// Drops one of the transfer's holds.
    pub(super) fn piece_completed(&mut self, index: usize, succeeded: bool) {
        let transfer = &mut self.transfers.all[index];
        transfer.failed |= !succeeded;
        transfer.holds -= 1;
        match *transfer {
            Transfer { holds: 1.., .. } => return,
            Transfer { operation: Operation::Flush, mut earlier, failed, .. } => {
                let first = self.transfers.finished.len();
                while let Some(change) = earlier {
                    earlier = self.transfers.all[change].earlier;
                    self.piece_completed(change, !failed);
                }
                self.transfers.finished[first..].reverse();
            }
            _ => {}
        }
        self.transfers.finished.push(index);
        self.schedule_housekeeping();
    }

    /// Returns how many transfers have ended.
    pub(super) fn advance_transfers(&mut self, sink: &mut dyn Sink) -> usize {
        if !self.transfers.unflushed.is_empty() {
            self.flush_changes();
        }
        if !self.transfers.order.is_empty() {
            self.retry_transfers();
        }
        let (transfers, finished) = (&mut self.transfers.all, self.transfers.finished.len());
        for Transfer { token, operation, local, lease, failed, .. } in
            self.transfers.finished.drain(..).map(|index| transfers.remove(index))
        {
            let is_intact = lease.is_none_or(|lease| self.registrations.release(lease.id));
            let (counter, amount, succeeded) = match operation {
                Operation::Fetch | Operation::Read => (&mut self.transfers.bytes_read, local.len, !failed && is_intact),
                Operation::Write => (&mut self.transfers.bytes_written, local.len, !failed),
                Operation::Atomic(_) => (&mut self.transfers.atomics, 1, !failed),
                Operation::Flush => continue,
            };
            *counter += if succeeded { amount as u64 } else { 0 };
            sink.read_finished(token, if succeeded { Ok(()) } else { Err(ReadFailed) });
        }
        finished
    }
}
