//! Exposes the buffers of long messages, and reads those of peers.

use super::transfer_queue::{Key, Operation, Transfer};
use super::{Iface, QpPolicy};
use rustmx_memory::Purpose;
use rustmx_transport::{Exposure, PeerId, ReadFailed, ReadToken, Region, RemoteKey, RemoteMemory};
use zerocopy::IntoBytes;

fn lease_of(exposure: Exposure) -> usize {
    exposure.0 as u32 as usize
}

pub fn remote_key_of(exposure: Exposure) -> u32 {
    (exposure.0 >> 32) as u32
}

impl<S: QpPolicy> RemoteMemory for Iface<S> {
    unsafe fn expose(&mut self, _reader: PeerId, region: Region) -> Option<(Exposure, RemoteKey)> {
        if region.len == 0 || self.adapter.address.reads == 0 {
            return None;
        }
        let lease = self.registrations.lease(&self.adapter, self.qps.len(), region, Purpose::Source)?;
        let exposure = Exposure(u64::from(lease.keys.remote) << 32 | lease.id as u64);
        Some((exposure, Key::new(region, lease.keys.remote).as_bytes().into()))
    }

    fn revoke(&mut self, _reader: PeerId, exposure: Exposure) {
        self.registrations.revoke(lease_of(exposure));
    }

    fn withdraw(&mut self, _reader: PeerId, exposure: Exposure) {
        self.registrations.release(lease_of(exposure));
    }

    unsafe fn read(
        &mut self,
        peer: PeerId,
        key: &[u8],
        offset: usize,
        into: Region,
        token: ReadToken,
    ) -> Result<(), ReadFailed> {
        let remote = Key::locate(key, offset, into.len).filter(|_| self.can_read(peer)).ok_or(ReadFailed)?;
        let lease = self.registrations.lease(&self.adapter, self.qps.len(), into, Purpose::Target).ok_or(ReadFailed)?;
        // SAFETY: the caller's promise.
        unsafe {
            self.start(Transfer { lease: Some(lease), ..Transfer::new(peer, token, Operation::Fetch, remote, into) })
        };
        Ok(())
    }
}
