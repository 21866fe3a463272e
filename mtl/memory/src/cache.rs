//! A transport's way into its device's registrations.

use crate::gpu::direct;
use crate::{Device, Keys, fork, hooks_are_trusted, page_size, process, released};
use slab::Slab;
use std::io;

/// What the device will do with the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Source,
    Target,
}

/// One use of a registration, until [`Cache::release`].
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub id: usize,
    pub keys: Keys,
}

enum Held {
    /// `forks` is the process's count when the lease began.
    Host {
        entry: usize,
        forks: u64,
    },
    Gpu(direct::Registered),
}

/// All caches that are open on one device share its registrations. Each has leases and counters of its own.
pub struct Cache {
    device: usize,
    leases: Slab<Held>,
    releases_seen: u64,
    hits: u64,
    misses: u64,
    failures: u64,
}

impl Cache {
    pub fn open(device: impl Device + 'static) -> Self {
        fork::watch();
        let device = process::lock().open(Box::new(device));
        Self { device, leases: Slab::new(), releases_seen: 0, hits: 0, misses: 0, failures: 0 }
    }

    /// Pins nothing new unless `reserve` bytes of locked memory are left for [`crate::with_room`].
    pub fn acquire(&mut self, address: usize, len: usize, purpose: Purpose, reserve: usize) -> io::Result<Lease> {
        if let Some(lent) = direct::lent(address) {
            return self.acquire_lent(&lent);
        }
        let page = page_size();
        let end = address.checked_add(len).and_then(|end| end.checked_next_multiple_of(page));
        let pages = address / page * page..end.ok_or(io::ErrorKind::InvalidInput)?;
        let mut reusable = hooks_are_trusted();
        let mut process = process::lock();
        process.forget_released();
        let entry = if let Some(entry) = process.devices[self.device].table.reuse(&pages) {
            self.hits += 1;
            entry
        } else {
            self.misses += 1;
            // A source is pinned for writing too. Pinned for reading, it could be a page that the next store replaces.
            let registration = process.reserve(self.device, reserve).and_then(|()| {
                process.register(self.device, &pages, true).or_else(|error| match (error.raw_os_error(), purpose) {
                    (Some(libc::EFAULT), Purpose::Source) => {
                        reusable = false;
                        process.register(self.device, &pages, false)
                    }
                    _ => Err(error),
                })
            });
            let registration = registration.inspect_err(|_| self.failures += 1)?;
            process.devices[self.device].table.insert(pages, registration, reusable)
        };
        let keys = process.devices[self.device].table.registration(entry).keys();
        Ok(Lease { id: self.leases.insert(Held::Host { entry, forks: process.forks }), keys })
    }

    /// GPU memory counts against no limit of the host's, and no hook hears when it is freed.
    fn acquire_lent(&mut self, lent: &direct::Lent) -> io::Result<Lease> {
        let (registered, hit) = direct::register(process::lock().devices[self.device].device.as_ref(), lent);
        *(if hit { &mut self.hits } else { &mut self.misses }) += 1;
        match &*registered {
            &Ok((keys, _)) => Ok(Lease { id: self.leases.insert(Held::Gpu(registered)), keys }),
            Err(why) => {
                self.failures += 1;
                Err(io::Error::other(why.clone()))
            }
        }
    }

    /// Returns false if a fork may have parted the process from the pinned pages, so that what the device wrote is lost.
    pub fn release(&mut self, lease: usize) -> bool {
        let Some(held) = self.leases.try_remove(lease) else { return false };
        let Held::Host { entry, forks } = held else { return true };
        let mut process = process::lock();
        let forked = process.forks != forks;
        let open = &mut process.devices[self.device];
        open.table.release(entry);
        !forked || open.device.copies_on_fork()
    }

    /// What `release` would return now.
    pub fn is_intact(&self, lease: usize) -> bool {
        let Some(&Held::Host { forks, .. }) = self.leases.get(lease) else { return true };
        let process = process::lock();
        process.forks == forks || process.devices[self.device].device.copies_on_fork()
    }

    /// Like `release`, but the keys stop working as soon as no other transfer uses them.
    pub fn revoke(&mut self, lease: usize) {
        match self.leases.get(lease) {
            Some(&Held::Host { entry, .. }) => process::lock().devices[self.device].table.retire(entry),
            Some(Held::Gpu(registered)) => direct::retire(registered),
            None => {}
        }
        self.release(lease);
    }

    /// Unpins memory that the program has given up. It takes no lock if there is none.
    #[inline]
    pub fn forget_released(&mut self) {
        if self.releases_seen != released::count() {
            self.catch_up();
        }
    }

    #[cold]
    fn catch_up(&mut self) {
        self.releases_seen = released::count();
        process::lock().forget_released();
    }

    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("cache_hits", self.hits);
        report("cache_misses", self.misses);
        report("registration_failures", self.failures);
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        let mut process = process::lock();
        let table = &mut process.devices[self.device].table;
        for held in self.leases.drain() {
            // A peer may still have the key.
            match held {
                Held::Host { entry, .. } => {
                    table.retire(entry);
                    table.release(entry);
                }
                Held::Gpu(registered) => direct::retire(&registered),
            }
        }
        process.close(self.device);
    }
}
