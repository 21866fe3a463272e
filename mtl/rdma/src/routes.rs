//! Holds once what the paths to many peers have in common, so that an idle peer needs no path of its own.

use crate::Error;
use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::Driver;
use crate::lookup::Lookup;

/// What it takes to make a peer's path again.
#[derive(Clone, Copy, Default)]
pub struct Destination {
    pub queue: u32,
    route: u32,
    lid: u16,
}

pub struct Routes<D: Driver> {
    all: Vec<D::Route>,
    lookup: Lookup,
}

impl<D: Driver> Routes<D> {
    pub fn new() -> Self {
        Self { all: Vec::new(), lookup: Lookup::default() }
    }

    pub fn locate(&mut self, adapter: &Adapter, to: &Address) -> Result<Destination, Error> {
        let (route, lid) = D::route(adapter.handle_for(to)?, to)?;
        let known = self.lookup.find(route.as_ref(), |index| self.all[index as usize].as_ref());
        let route = known.unwrap_or_else(|| {
            let index = self.all.len();
            if index == self.all.capacity() {
                // As in a table of peers, since each peer may have a node to itself.
                self.all.reserve_exact(1 + index / 8);
            }
            self.all.push(route);
            self.lookup.insert(index as u32, |index| self.all[index as usize].as_ref());
            index as u32
        });
        Ok(Destination { queue: to.queue.get(), route, lid })
    }

    /// `key` is as for [`Driver::path`].
    pub fn path(&self, to: Destination, key: u64) -> D::Path {
        D::path(&self.all[to.route as usize], to.lid, to.queue, key)
    }
}
