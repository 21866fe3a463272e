//! Regions that the card pages on demand. They pin nothing and follow the process's mappings, so they are kept for
//! reuse without any memory hook. Each covers only the pages of one buffer, so no key opens the whole address space.

use rustmx_memory::{Keys, Purpose, page_size};
use rustmx_transport::Region;
use rustmx_verbs_sys::abi::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_ON_DEMAND, IBV_ACCESS_REMOTE_READ};
use rustmx_verbs_sys::{Context, MemoryRegion};
use slab::Slab;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;

/// The kernel visits each when the process unmaps anything near it, and keeps 16 bytes for each of its pages.
const MOST_IDLE: usize = 64;

/// Whether it is written here, or else read, and its first page. A source may be read-only, and a target is no peer's
/// business, so the two share no region.
type Place = (bool, usize);

struct Entry {
    region: MemoryRegion,
    place: Place,
    end: usize,
    users: usize,
}

#[derive(Default)]
pub struct PagedRegions {
    entries: Slab<Entry>,
    /// Those that may be used again.
    by_place: BTreeMap<Place, usize>,
    /// Oldest first.
    idle: VecDeque<usize>,
    /// Transfers that have used one.
    pub uses: u64,
}

impl PagedRegions {
    /// The entry that already covers `region`.
    pub fn find(&self, region: Region, purpose: Purpose) -> Option<usize> {
        let writes = purpose == Purpose::Target;
        let (_, &index) = self.by_place.range((writes, 0)..=(writes, region.address)).next_back()?;
        (region.address + region.len <= self.entries[index].end).then_some(index)
    }

    /// Returns an entry for `release`, with the pages of `region` faulted in.
    pub fn acquire(&mut self, context: &Arc<Context>, region: Region, purpose: Purpose) -> io::Result<(usize, Keys)> {
        let index = self.find(region, purpose).map_or_else(|| self.register(context, region, purpose), Ok)?;
        self.idle.retain(|&idle| idle != index);
        let entry = &mut self.entries[index];
        entry.users += 1;
        let keys = Keys { local: entry.region.local_key, remote: entry.region.remote_key };
        match entry.region.prefetch(region.address..region.address + region.len, entry.place.0) {
            // The card's own fault would fail too, and end the connection.
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => {
                self.revoke(index);
                Err(error)
            }
            // Otherwise it was only advice.
            _ => {
                self.uses += 1;
                Ok((index, keys))
            }
        }
    }

    fn register(&mut self, context: &Arc<Context>, region: Region, purpose: Purpose) -> io::Result<usize> {
        let (writes, page) = (purpose == Purpose::Target, page_size());
        let (start, end) = (region.address / page * page, (region.address + region.len).next_multiple_of(page));
        let access = IBV_ACCESS_ON_DEMAND | if writes { IBV_ACCESS_LOCAL_WRITE } else { IBV_ACCESS_REMOTE_READ };
        let region = MemoryRegion::register(context, start, end - start, access)?;
        let index = self.entries.insert(Entry { region, place: (writes, start), end, users: 0 });
        if let Some(shorter) = self.by_place.insert((writes, start), index) {
            self.drop_if_unused(shorter);
        }
        Ok(index)
    }

    pub fn release(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        entry.users -= 1;
        if self.by_place.get(&entry.place) != Some(&index) {
            return self.drop_if_unused(index);
        }
        self.idle.extend((entry.users == 0).then_some(index));
        if self.idle.len() > MOST_IDLE {
            let oldest = self.idle[0];
            self.by_place.remove(&self.entries[oldest].place);
            self.drop_if_unused(oldest);
        }
    }

    /// Like `release`, but the keys stop working as soon as no other transfer uses them.
    pub fn revoke(&mut self, index: usize) {
        let place = self.entries[index].place;
        if self.by_place.get(&place) == Some(&index) {
            self.by_place.remove(&place);
        }
        self.release(index);
    }

    fn drop_if_unused(&mut self, index: usize) {
        if self.entries[index].users == 0 {
            self.idle.retain(|&idle| idle != index);
            self.entries.remove(index);
        }
    }
}
