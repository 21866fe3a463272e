//! Holds once what the AVs to many peers have in common, so that an idle peer needs no AV of its own.

use crate::Error;
use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::Driver;
use crate::lookup::Lookup;

/// What it takes to make a peer's AV again.
#[derive(Clone, Copy, Default)]
pub struct Destination {
    pub qpn: u32,
    ah: u32,
    lid: u16,
    pub compact: bool,
}

#[derive_where::derive_where(Default)]
pub struct AhCache<D: Driver> {
    all: Vec<D::Ah>,
    lookup: Lookup,
}

impl<D: Driver> AhCache<D> {
    pub fn locate(&mut self, adapter: &Adapter, to: &Address) -> Result<Destination, Error> {
        let (ah, lid) = D::ah(adapter.handle_for(to)?, to)?;
        let known = self.lookup.find(ah.as_ref(), |index| self.all[index as usize].as_ref());
        let ah = known.unwrap_or_else(|| {
            let index = self.all.len();
            if index == self.all.capacity() {
                // As in a table of peers, since each peer may have a node to itself.
                self.all.reserve_exact(1 + index / 8);
            }
            self.all.push(ah);
            self.lookup.insert(index as u32, |index| self.all[index as usize].as_ref());
            index as u32
        });
        Ok(Destination { qpn: to.qpn.get(), ah, lid, compact: adapter.is_compact_to(to) })
    }

    /// `key` is as for [`Driver::av`].
    pub fn av(&self, to: Destination, key: u64) -> D::Av {
        D::av(&self.all[to.ah as usize], to.lid, to.qpn, key, to.compact)
    }
}
