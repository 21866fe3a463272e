//! Registers users' memory, and keeps registrations for reuse while it can know that they still hold.

#[allow(unsafe_code)]
mod fork;
mod released;

pub use released::{hooks_are_trusted, memory_released, trust_memory_hooks};

use crate::Error;
use crate::adapter::Adapter;
use crate::buffers::page_size;
use rustmx_transport::Region;
use rustmx_verbs_sys::abi::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ};
use rustmx_verbs_sys::{Context, MemoryRegion};
use slab::Slab;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Once};

/// Few enough to search one by one in far less time than the shortest read takes.
const MOST_IDLE_ENTRIES: usize = 256;
/// Bounds the memory that stays pinned though no message uses it.
const MOST_IDLE_BYTES: usize = 2 << 30;

/// What the card will do with the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Source,
    Target,
}

/// One use of a registration, until [`Cache::release`].
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub entry: usize,
    pub local_key: u32,
    pub remote_key: u32,
}

struct Entry {
    pages: Range<usize>,
    region: MemoryRegion,
    users: u32,
    reusable: bool,
    last_used: u64,
}

pub struct Cache {
    context: Arc<Context>,
    port: String,
    longest: u64,
    /// The kernel would share pinned pages with a forked child.
    guards_forks: bool,
    entries: Slab<Entry>,
    released: released::Reader,
    hits: u64,
    misses: u64,
    failures: u64,
}

impl Cache {
    pub fn new(adapter: &Adapter) -> Self {
        Self {
            context: adapter.context.clone(),
            port: adapter.name.clone(),
            longest: adapter.limits.registration_bytes,
            guards_forks: !adapter.context.library().copies_on_fork(),
            entries: Slab::new(),
            released: released::Reader::new(),
            hits: 0,
            misses: 0,
            failures: 0,
        }
    }

    pub fn acquire(&mut self, region: Region, purpose: Purpose) -> Option<Lease> {
        self.forget_released();
        let page = page_size();
        let pages =
            region.address / page * page..region.address.checked_add(region.len)?.checked_next_multiple_of(page)?;
        let covers = |entry: &Entry| entry.reusable && entry.pages.start <= pages.start && pages.end <= entry.pages.end;
        let index = match self.entries.iter().find(|(_, entry)| covers(entry)) {
            Some((index, _)) => {
                self.hits += 1;
                index
            }
            None => {
                self.misses += 1;
                let entry = self.register(pages, purpose).inspect_err(|error| self.report(region, error)).ok()?;
                self.entries.insert(entry)
            }
        };
        let entry = &mut self.entries[index];
        entry.users += 1;
        entry.last_used = self.hits + self.misses;
        if self.guards_forks {
            fork::enter(&entry.pages);
        }
        Some(Lease { entry: index, local_key: entry.region.local_key, remote_key: entry.region.remote_key })
    }

    pub fn release(&mut self, index: usize) {
        let Some(entry) = self.entries.get_mut(index).filter(|entry| entry.users > 0) else { return };
        entry.users -= 1;
        if self.guards_forks {
            fork::leave(&entry.pages);
        }
        if entry.users == 0 && !entry.reusable {
            self.entries.remove(index);
        }
        self.trim(MOST_IDLE_ENTRIES);
    }

    /// Like `release`, but the key stops working as soon as no other message uses it.
    pub fn revoke(&mut self, index: usize) {
        if let Some(entry) = self.entries.get_mut(index) {
            entry.reusable = false;
        }
        self.release(index);
    }

    /// Unpins memory that the program has given up.
    #[inline]
    pub fn forget_released(&mut self) {
        while let Some(gone) = self.released.next() {
            self.entries.retain(|_, entry| {
                entry.reusable &= gone.end <= entry.pages.start || entry.pages.end <= gone.start;
                entry.reusable || entry.users > 0
            });
        }
    }

    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("cache_hits", self.hits);
        report("cache_misses", self.misses);
        report("registration_failures", self.failures);
    }

    /// Drops idle entries, the least recently used first, until they are within bounds. Says whether it dropped any.
    fn trim(&mut self, most_entries: usize) -> bool {
        let before = self.entries.len();
        loop {
            let idle = self.entries.iter().filter(|(_, entry)| entry.users == 0);
            let (count, bytes) =
                idle.clone().fold((0, 0), |(count, bytes), (_, entry)| (count + 1, bytes + entry.pages.len()));
            let excess = idle.filter(|_| count > most_entries || bytes > MOST_IDLE_BYTES);
            let Some((oldest, _)) = excess.min_by_key(|(_, entry)| entry.last_used) else { break };
            self.entries.remove(oldest);
        }
        self.entries.len() < before
    }

    fn register(&mut self, pages: Range<usize>, purpose: Purpose) -> io::Result<Entry> {
        if pages.len() as u64 > self.longest {
            return Err(io::Error::other(format!("the device registers at most {} bytes at once", self.longest)));
        }
        let context = self.context.clone();
        let register = |access| MemoryRegion::register(&context, pages.start, pages.len(), access);
        // A source is pinned for writing too. Pinned for reading, it could be a page that the next store replaces.
        let both = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_LOCAL_WRITE;
        let mut reusable = hooks_are_trusted();
        let region = register(both).or_else(|error| match error.raw_os_error() {
            Some(libc::ENOMEM) if self.trim(0) => register(both),
            Some(libc::EFAULT) if purpose == Purpose::Source => {
                reusable = false;
                register(IBV_ACCESS_REMOTE_READ)
            }
            _ => Err(error),
        })?;
        if self.guards_forks {
            fork::show_to_children(&pages);
        }
        Ok(Entry { pages, region, users: 0, reusable, last_used: 0 })
    }

    fn report(&mut self, region: Region, error: &io::Error) {
        static SAID: Once = Once::new();
        self.failures += 1;
        SAID.call_once(|| {
            let error = Error::from_verb(&format!("register a buffer of {} bytes", region.len), error).on(&self.port);
            tracing::warn!("{error}. Such messages are copied instead, which is slower");
        });
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        if self.guards_forks && !self.context.is_inherited() {
            for (_, entry) in &self.entries {
                (0..entry.users).for_each(|_| fork::leave(&entry.pages));
            }
        }
    }
}
