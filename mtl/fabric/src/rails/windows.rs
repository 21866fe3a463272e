//! Opens a window on every rail, and keeps all its atomics on one, since a card's are atomic only among themselves.
//!
//! A window's key is how many of its interfaces are on that one port, and then their keys and the others'.
#![allow(unsafe_code)]

use rustmx_transport::{
    Access, Atomic, Atomics, Exposure, PeerId, ReadFailed, ReadToken, Region, RemoteKey, Transport, WindowMemory,
};
use smallvec::SmallVec;

use crate::rails::Rails;
use crate::rails::parts::{Keys, Transfer, extend_key, split_key};

/// The keys that serve for atomics, or for everything else.
fn keys_for(atomics: bool, key: &[u8]) -> Option<Keys> {
    let (&on_first_port, rest) = key.split_first()?;
    let mut keys = split_key(rest)?;
    if atomics {
        keys.truncate(on_first_port.into());
    }
    Some(keys)
}

impl Rails {
    /// The first of our interfaces that is likely to lead to one of these keys, and that key.
    fn likely_way<'k>(&self, peer: PeerId, keys: &'k Keys) -> Option<(usize, &'k [u8])> {
        self.likely_pairs(peer).into_iter().find_map(|pair| {
            let (_, key) = keys.iter().find(|(interface, _)| *interface == pair.theirs)?;
            Some((pair.ours.into(), &key[..]))
        })
    }
}

impl WindowMemory for Rails {
    /// On all rails or none, so that no peer is left with a key that it cannot use.
    unsafe fn open(&mut self, region: Region) -> Option<(Exposure, RemoteKey)> {
        let mut able: Vec<_> =
            (0..self.interfaces.len()).filter(|&one| self.interfaces[one].rdma.window_memory().is_some()).collect();
        let first_port = self.interfaces[*able.first()?].port_index;
        let is_elsewhere = |&interface: &usize| self.interfaces[interface].port_index != first_port;
        able.sort_by_key(is_elsewhere);
        let mut key = RemoteKey::from_slice(&[able.partition_point(|one| !is_elsewhere(one)) as u8]);
        let exposure = self.stripes.exposures.insert(SmallVec::new());
        for interface in able {
            // SAFETY: the caller's promise.
            let opened = self.interfaces[interface].rdma.window_memory().and_then(|one| unsafe { one.open(region) });
            let Some((own, own_key)) = opened else {
                self.close(Exposure(exposure as u64));
                return None;
            };
            extend_key(&mut key, interface as u8, &own_key);
            self.stripes.exposures[exposure].push((interface, own));
        }
        Some((Exposure(exposure as u64), key))
    }

    fn close(&mut self, exposure: Exposure) {
        for (interface, exposure) in self.stripes.exposures.remove(exposure.0 as usize) {
            self.interfaces[interface].rdma.window_memory().expect("it opened the window").close(exposure);
        }
    }

    fn atomics(&mut self, peer: PeerId, key: &[u8]) -> Atomics {
        let keys = keys_for(true, key).unwrap_or_default();
        let way = self.likely_way(peer, &keys);
        way.and_then(|(interface, key)| Some(self.interfaces[interface].rdma.window_memory()?.atomics(peer, key)))
            .unwrap_or(Atomics::None)
    }

    unsafe fn access(
        &mut self,
        peer: PeerId,
        key: &[u8],
        offset: usize,
        access: Access,
        token: ReadToken,
    ) -> Result<(), ReadFailed> {
        let (Access::Write(local) | Access::Read(local) | Access::Atomic(Atomic { result: local, .. })) = access;
        let keys = keys_for(matches!(access, Access::Atomic(_)), key).ok_or(ReadFailed)?;
        self.likely_way(peer, &keys).ok_or(ReadFailed)?;
        let transfer = Transfer { peer, token, access: Some(access), keys, unfinished: 0, result: Ok(()) };
        // SAFETY: the caller's promise.
        unsafe { self.submit(transfer, offset, local) }
    }
}
