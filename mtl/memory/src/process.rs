//! The registrations of all devices, under one lock. They share the limit on locked memory, and a fork strikes them all.

use crate::gpu::direct;
use crate::released::Reader;
use crate::table::Table;
use crate::{Device, Registration};
use memmap2::{Mmap, MmapMut};
use slab::Slab;
use std::io;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub struct OpenDevice {
    pub table: Table<Box<dyn Registration>>,
    /// Locked memory that transfers cannot take, held for queues that are yet to be made. Pinning it is the only sure
    /// way to have it: other libraries draw on the same limit, and privileged processes have none.
    reserve: Option<(Box<dyn Registration>, Mmap)>,
    pub device: Box<dyn Device>,
    caches: usize,
}

pub struct Process {
    pub devices: Slab<OpenDevice>,
    released: Reader,
    pub forks: u64,
}

static PROCESS: Mutex<Process> = Mutex::new(Process { devices: Slab::new(), released: Reader::new(), forks: 0 });

pub fn lock() -> MutexGuard<'static, Process> {
    PROCESS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn lacks_room(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ENOMEM)
}

/// Calls `create`, which pins memory. At the limit it tries again without the idle registrations of any device, and
/// then without the reserves.
pub fn with_room<T>(mut create: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut made = create();
    if made.as_ref().is_err_and(lacks_room) {
        // Held throughout, so that no transfer takes the room first.
        let mut process = lock();
        while made.as_ref().is_err_and(lacks_room) && (process.drop_idle() || process.drop_a_reserve()) {
            made = create();
        }
    }
    made
}

/// Whether more locked memory will be free once the transfers under way have ended.
pub fn transfers_hold_memory() -> bool {
    lock().devices.iter().any(|(_, open)| open.table.is_in_use())
}

impl Process {
    pub fn open(&mut self, device: Box<dyn Device>) -> usize {
        let known = self.devices.iter().find(|(_, open)| open.device.identity() == device.identity());
        let index = known.map(|(index, _)| index);
        let index = index.unwrap_or_else(|| {
            self.devices.insert(OpenDevice { table: Table::default(), reserve: None, device, caches: 0 })
        });
        self.devices[index].caches += 1;
        index
    }

    pub fn close(&mut self, device: usize) {
        self.devices[device].caches -= 1;
        if self.devices[device].caches == 0 {
            direct::forget_device(self.devices.remove(device).device.as_ref());
        }
    }

    pub fn forget_released(&mut self) {
        while let Some(gone) = self.released.next() {
            self.devices.iter_mut().for_each(|(_, open)| open.table.forget(&gone));
        }
    }

    /// At the limit, the idle registrations of all devices make way.
    pub fn register(
        &mut self,
        device: usize,
        pages: &Range<usize>,
        writable: bool,
    ) -> io::Result<Box<dyn Registration>> {
        match self.devices[device].device.register(pages.clone(), writable) {
            Err(error) if lacks_room(&error) && self.drop_idle() => self.register(device, pages, writable),
            result => result,
        }
    }

    /// Makes the device's reserve about `bytes` long. It shrinks by halves, since each change costs a registration.
    pub fn reserve(&mut self, device: usize, bytes: usize) -> io::Result<()> {
        let held = self.devices[device].reserve.as_ref().map_or(0, |(_, blank)| blank.len());
        if (bytes..=2 * bytes.next_multiple_of(crate::page_size())).contains(&held) {
            return Ok(());
        }
        self.devices[device].reserve = None;
        if bytes > 0 {
            let blank = MmapMut::map_anon(bytes.next_multiple_of(crate::page_size()))?.make_read_only()?;
            let start = blank.as_ptr().expose_provenance();
            self.devices[device].reserve = Some((self.register(device, &(start..start + blank.len()), false)?, blank));
        }
        Ok(())
    }

    fn drop_idle(&mut self) -> bool {
        let mut dropped = false;
        for (_, open) in &mut self.devices {
            while open.table.drop_oldest() {
                dropped = true;
            }
        }
        dropped
    }

    fn drop_a_reserve(&mut self) -> bool {
        self.devices.iter_mut().any(|(_, open)| open.reserve.take().is_some())
    }
}
