//! Memory regions, and the checks on every access to one.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use rustix::io::Errno;

use super::commands::{Command, Reply, Response};
use super::counters::Counter;
use super::faults::Fault;
use super::locked::pages_of;
use super::rules::{Breach, Refusal, breach, require};
use super::{Card, ContextId, Handle};
use crate::abi::*;
use crate::host::dma::{DmaError, Memory};
use crate::host::unmaps::Unmaps;

pub struct Region {
    pub domain: Handle,
    /// The addresses that work requests use, and where the first lies.
    pub range: Range<u64>,
    pub start: Place,
    pub access: u32,
    pub pages: Pages,
}

pub enum Pages {
    Pinned {
        pid: i32,
        all: Range<u64>,
        /// Those that the process has given up since.
        stale: Vec<Range<u64>>,
    },
    /// The numbers of those that the card has faulted in.
    OnDemand(HashSet<u64>),
    /// Another device's, which count against no limit.
    Foreign,
}

impl Region {
    fn remotely_writable_bytes(&self) -> i64 {
        let len = (self.range.end - self.range.start).min(u32::MAX.into());
        if self.access & REMOTE_CHANGES == 0 { 0 } else { len as i64 }
    }
}

const REMOTE_CHANGES: u32 = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

/// Where a checked span begins.
#[derive(Clone)]
pub enum Place {
    Pinned(Memory, u64),
    OnDemand(Memory, u64),
    /// A file stands in for a dmabuf.
    File(Rc<File>, u64),
}

impl Place {
    fn plus(mut self, bytes: u64) -> Self {
        let (Self::Pinned(_, address) | Self::OnDemand(_, address) | Self::File(_, address)) = &mut self;
        *address += bytes;
        self
    }

    /// Returns false if the process has ended.
    pub fn read(&self, into: &mut [u8]) -> Result<bool, Breach> {
        self.verdict(match self {
            Self::Pinned(memory, address) | Self::OnDemand(memory, address) => memory.read(*address, into),
            Self::File(file, offset) => file.read_exact_at(into, *offset).map_err(|_| DmaError::Unmapped),
        })
    }

    /// A process that has ended has no use for the bytes, so that is no error.
    pub fn write(&self, bytes: &[u8]) -> Result<(), Breach> {
        let result = match self {
            Self::Pinned(memory, address) | Self::OnDemand(memory, address) => memory.write(*address, bytes),
            Self::File(file, offset) => file.write_all_at(bytes, *offset).map_err(|_| DmaError::Unmapped),
        };
        self.verdict(result).map(drop)
    }

    fn verdict(&self, result: Result<(), DmaError>) -> Result<bool, Breach> {
        match (result, self) {
            (Err(DmaError::Unmapped), Self::OnDemand(_, address)) => {
                Err(breach!(Paging, "the memory at {address:#x} cannot be faulted in"))
            }
            (Err(DmaError::Unmapped), Self::Pinned(_, address) | Self::File(_, address)) => {
                Err(breach!(StaleRegistration, "the memory at {address:#x} is no longer mapped"))
            }
            _ => Ok(result.is_ok()),
        }
    }
}

/// A device and a key.
type RegionId = (usize, u32);

/// Finds regions by address. It maps a process, the logarithm of a length and a start to the region's end: among
/// regions of like length, only those that start nearby can touch a range.
#[derive(Default)]
pub struct Places(BTreeMap<(i32, u32, u64, RegionId), u64>);

impl Places {
    fn entry(pid: i32, pages: &Range<u64>, id: RegionId) -> (i32, u32, u64, RegionId) {
        (pid, (pages.end - pages.start).ilog2(), pages.start, id)
    }

    fn touching(&self, pid: i32, pages: &Range<u64>) -> impl Iterator<Item = RegionId> {
        let Range { start, end } = *pages;
        let near = move |log: u32| (pid, log, start.saturating_sub(2 << log), (0, 0))..(pid, log, end, (0, 0));
        (0..u64::BITS - 1)
            .flat_map(move |log| self.0.range(near(log)))
            .filter(move |entry| *entry.1 > start)
            .map(|entry| entry.0.3)
    }
}

/// A pointer segment, or the remote side of a read or a write.
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub key: u32,
    pub address: u64,
    pub len: u64,
}

impl Span {
    pub fn of_segment(bytes: &[u8]) -> Self {
        let mlx5_wqe_data_seg { byte_count, lkey, addr } = Plain::from_prefix(bytes);
        Self { key: u32::from_be(lkey), address: u64::from_be(addr), len: u32::from_be(byte_count).into() }
    }
}

#[derive(Clone, Copy)]
pub enum Use {
    LocalRead,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
    RemoteAtomic,
}

impl Use {
    pub fn right(self) -> (u32, &'static str) {
        match self {
            Self::LocalRead => (0, ""),
            Self::LocalWrite => (IBV_ACCESS_LOCAL_WRITE, "IBV_ACCESS_LOCAL_WRITE"),
            Self::RemoteRead => (IBV_ACCESS_REMOTE_READ, "IBV_ACCESS_REMOTE_READ"),
            Self::RemoteWrite => (IBV_ACCESS_REMOTE_WRITE, "IBV_ACCESS_REMOTE_WRITE"),
            Self::RemoteAtomic => (IBV_ACCESS_REMOTE_ATOMIC, "IBV_ACCESS_REMOTE_ATOMIC"),
        }
    }
}

/// Whose keys a work request may use: a device, and a protection domain on it.
pub type Scope = (usize, Handle);

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

impl Card {
    pub(super) fn reg_mr(&mut self, command: &Command) -> Reply {
        let ib_uverbs_reg_mr { start, length, hca_va, pd_handle, access_flags: access, .. } = command.core();
        let (context, memory) = (command.context, self.contexts[&command.context].memory);
        let on_demand = access & IBV_ACCESS_ON_DEMAND != 0;
        if on_demand && !self.spec_of(context).paging {
            return Err(Errno::OPNOTSUPP.into());
        }
        let (domain, range) = self.check_region(context, pd_handle, hca_va, length, access)?;
        let (start, pages) = if on_demand {
            let is_remote = access & (REMOTE_CHANGES | IBV_ACCESS_REMOTE_READ) != 0;
            self.count(context, Counter::OnDemandRegistrations, 1);
            self.count(context, Counter::WholeSpaceKeys, (is_remote && length == u64::MAX).into());
            (Place::OnDemand(memory, start), Pages::OnDemand(HashSet::new()))
        } else {
            (Place::Pinned(memory, start), self.pin(context, pages_of(&(start..start + length)))?)
        };
        let key = self.add_region(context, Region { domain, range, start, access, pages });
        Ok(Response::new(&ib_uverbs_reg_mr_resp { mr_handle: key, lkey: key, rkey: key, ..Default::default() }))
    }

    /// Returns the domain, and the addresses that work requests will use.
    pub(super) fn check_region(
        &self,
        context: ContextId,
        domain: Handle,
        address: u64,
        len: u64,
        access: u32,
    ) -> Result<(Handle, Range<u64>), Refusal> {
        let domain = self.own_domain(context, domain)?;
        let changes = access & REMOTE_CHANGES != 0;
        require!(!changes || access & IBV_ACCESS_LOCAL_WRITE != 0, Access, "remote write needs local write");
        require!(len > 0, ZeroLength, "the region is empty");
        Ok((domain, address..address.checked_add(len).ok_or(Errno::INVAL)?))
    }

    fn pin(&mut self, context: ContextId, all: Range<u64>) -> Result<Pages, Errno> {
        // As in the kernel, a page counts once for each region that holds it.
        let (pid, pinned) = (self.contexts[&context].memory.pid, all.end - all.start);
        self.check_locked(context, pinned, None)?;
        if self.strikes(Fault::RegFail, context) {
            return Err(Errno::NOMEM);
        }
        // An earlier unmapping at these addresses says nothing about the new region.
        self.note_unmaps();
        let watched = self.unmaps.get(&pid).is_some_and(|unmaps| unmaps.watch(&all));
        self.count(context, Counter::UnwatchedRegistrations, (!watched).into());
        self.count(context, Counter::RegisteredBytes, pinned as i64);
        Ok(Pages::Pinned { pid, all, stale: Vec::new() })
    }

    /// Returns its key.
    pub(super) fn add_region(&mut self, context: ContextId, region: Region) -> u32 {
        self.count(context, Counter::Registrations, 1);
        self.count(context, Counter::RemotelyWritableBytes, region.remotely_writable_bytes());
        // The low byte varies on a card too.
        let device = self.contexts[&context].device;
        let index = self.devices[device].next_key;
        self.devices[device].next_key += 1;
        let key = index << 8 | index.wrapping_mul(37) & 0xff;
        if let Pages::Pinned { pid, all, .. } = &region.pages {
            self.places.0.insert(Places::entry(*pid, all, (device, key)), all.end);
        }
        self.regions.insert((device, key), region);
        key
    }

    pub(super) fn dereg_mr(&mut self, command: &Command) -> Reply {
        let key = (self.contexts[&command.context].device, command.core::<ib_uverbs_dereg_mr>().mr_handle);
        self.own_domain(command.context, self.regions.get(&key).ok_or(Errno::INVAL)?.domain)?;
        self.remove_region(key);
        Ok(Response::default())
    }

    pub(super) fn remove_region(&mut self, key: RegionId) {
        self.land_writes(key.0);
        let Some(region) = self.regions.remove(&key) else { return };
        let context = self.domains[&region.domain];
        self.count(context, Counter::RemotelyWritableBytes, -region.remotely_writable_bytes());
        let Pages::Pinned { pid, all: pages, .. } = region.pages else { return };
        self.count(context, Counter::RegisteredBytes, -((pages.end - pages.start) as i64));
        self.places.0.remove(&Places::entry(pid, &pages, key));
        let Some(unmaps) = self.unmaps.get(&pid) else { return };
        // Watching splits mappings, and mremap refuses a split one, so stop wherever no other region needs it.
        let pinned = |other: RegionId| match &self.regions[&other].pages {
            Pages::Pinned { all, .. } => Some((all.start, all.end)),
            _ => None,
        };
        let mut kept: Vec<_> = self.places.touching(pid, &pages).filter_map(pinned).collect();
        kept.sort_unstable();
        let mut from = pages.start;
        for (start, end) in kept.into_iter().chain([(pages.end, pages.end)]) {
            if from < start {
                unmaps.forget(&(from..start));
            }
            from = from.max(end);
        }
    }

    pub fn watch_unmaps(&mut self, pid: i32, file: Option<OwnedFd>) {
        if let Some(unmaps) = file.and_then(Unmaps::new) {
            self.unmaps.entry(pid).or_insert(unmaps);
        }
    }

    pub fn unmap_files(&self) -> impl Iterator<Item = &OwnedFd> {
        self.unmaps.values().map(|unmaps| &unmaps.file)
    }

    pub fn note_unmaps(&mut self) {
        for (pid, unmaps) in &self.unmaps {
            while let Some(gone) = unmaps.next() {
                for key in self.places.touching(*pid, &gone) {
                    if let Some(Region { pages: Pages::Pinned { stale, .. }, .. }) = self.regions.get_mut(&key)
                        && !stale.contains(&gone)
                    {
                        stale.push(gone.clone());
                    }
                }
            }
        }
    }

    pub(super) fn translate(&self, (device, domain): Scope, span: Span, purpose: Use) -> Result<Place, Breach> {
        let Span { key, address, len } = span;
        let region = self.regions.get(&(device, key)).ok_or_else(|| match purpose {
            Use::LocalRead | Use::LocalWrite => breach!(Lkey, "no memory region has lkey {key:#x}"),
            _ => breach!(Rkey, "no memory region has rkey {key:#x}"),
        })?;
        require!(region.domain == domain, ProtectionDomain, "key {key:#x} is of another protection domain");
        let inside = address >= region.range.start && address.saturating_add(len) <= region.range.end;
        require!(inside, Bounds, "{len} bytes at {address:#x} leave {:#x?}, of key {key:#x}", region.range);
        let (right, name) = purpose.right();
        require!(region.access & right == right, Access, "key {key:#x} lacks {name}");
        let place = region.start.clone().plus(address - region.range.start);
        if let (Place::Pinned(_, start), Pages::Pinned { stale, .. }) = (&place, &region.pages) {
            let fresh = !stale.iter().any(|gone| overlap(gone, &(*start..start + len)));
            require!(fresh, StaleRegistration, "pages at {start:#x} were given up after key {key:#x} pinned them");
        }
        Ok(place)
    }

    /// Spreads `bytes` over a scatter list, from `offset` into it.
    pub(super) fn scatter(&self, scope: Scope, list: &[Span], mut offset: u64, mut bytes: &[u8]) -> Result<(), Breach> {
        for span in list {
            let skipped = offset.min(span.len);
            let (part, rest) = bytes.split_at(bytes.len().min((span.len - skipped) as usize));
            if !part.is_empty() {
                let span = Span { address: span.address.wrapping_add(skipped), len: part.len() as u64, ..*span };
                self.translate(scope, span, Use::LocalWrite)?.write(part)?;
            }
            (offset, bytes) = (offset - skipped, rest);
        }
        Ok(())
    }
}
