//! Opens windows to peers, and starts writes, reads and atomics on theirs.

use super::queues::{PIECE, UNCACHED_FROM};
use super::transfer_queue::{Key, Operation, Transfer};
use super::{Iface, QpPolicy};
use crate::driver::AtomicWork;
use rustmx_memory::Purpose;
use rustmx_transport::{
    Access, Atomic, AtomicOperation, Atomics, Exposure, PeerId, ReadFailed, ReadToken, Region, RemoteKey, WindowMemory,
};
use zerocopy::IntoBytes;

/// A window's key is a [`Key`] and a byte of these, which tell of its owner's card.
const STANDARD_ATOMICS: u8 = 1;
const MASKED_ATOMICS: u8 = 2;
const NEEDS_FENCE: u8 = 4;

impl<S: QpPolicy> WindowMemory for Iface<S> {
    unsafe fn open(&mut self, region: Region) -> Option<(Exposure, RemoteKey)> {
        if region.len == 0 || self.adapter.address.reads == 0 {
            return None;
        }
        // SAFETY: the caller's promise, and the registration goes in `close` or with the transport.
        let (window, atomics) = unsafe { self.registrations.open_window(&self.adapter, self.qps.len(), region) }?;
        let card = &self.adapter.offloads;
        let flags = [
            (atomics, STANDARD_ATOMICS),
            (atomics && card.masked_atomics, MASKED_ATOMICS),
            (card.bus_atomics, NEEDS_FENCE),
        ];
        let mut key = RemoteKey::from(Key::new(region, window.remote_key).as_bytes());
        key.push(flags.into_iter().map(|(holds, flag)| u8::from(holds) * flag).sum());
        Some((Exposure(self.windows.insert(window) as u64), key))
    }

    fn close(&mut self, exposure: Exposure) {
        self.windows.remove(exposure.0 as usize);
    }

    fn atomics(&mut self, _peer: PeerId, key: &[u8]) -> Atomics {
        let (theirs, ours) = (key.get(size_of::<Key>()).copied().unwrap_or(0), &self.adapter.offloads);
        if theirs & MASKED_ATOMICS != 0 && ours.masked_atomics && self.adapter.kind.is_mlx5() {
            Atomics::Masked
        } else if theirs & STANDARD_ATOMICS != 0 && ours.atomics {
            Atomics::Standard
        } else {
            Atomics::None
        }
    }

    unsafe fn access(
        &mut self,
        peer: PeerId,
        key: &[u8],
        offset: usize,
        access: Access,
        token: ReadToken,
    ) -> Result<(), ReadFailed> {
        let (&flags, place) = key.split_last().filter(|_| self.can_read(peer)).ok_or(ReadFailed)?;
        let (Access::Write(local) | Access::Read(local) | Access::Atomic(Atomic { result: local, .. })) = access;
        let remote = Key::locate(place, offset, local.len).ok_or(ReadFailed)?;
        let (operation, purpose) = match access {
            Access::Write(_) => (Operation::Write, Purpose::Source),
            Access::Read(_) => (Operation::Read, Purpose::Target),
            Access::Atomic(Atomic { operation, operand, .. }) => {
                // A card answers any other by ending the connection.
                let is_aligned = matches!(local.len, 4 | 8) && remote.0.is_multiple_of(local.len as u64);
                if !is_aligned || self.atomics(peer, key) < needed_for(operation, local.len) {
                    return Err(ReadFailed);
                }
                (
                    Operation::Atomic(AtomicWork { operation, operand, fenced: flags & NEEDS_FENCE != 0 }),
                    Purpose::Target,
                )
            }
        };
        // What is not worth a registration, or cannot have one, is copied.
        let registers = local.len > if self.registrations.are_kept() { PIECE } else { UNCACHED_FROM };
        let lease =
            registers.then(|| self.registrations.lease(&self.adapter, self.qps.len(), local, purpose)).flatten();
        // SAFETY: the caller's promise.
        unsafe { self.start(Transfer { lease, ..Transfer::new(peer, token, operation, remote, local) }) };
        Ok(())
    }
}

fn needed_for(operation: AtomicOperation, width: usize) -> Atomics {
    match (operation, width) {
        (AtomicOperation::Add | AtomicOperation::CompareSwap(_), 8) => Atomics::Standard,
        _ => Atomics::Masked,
    }
}
