//! Memory regions, and the checks on every access to one.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::io::Errno;

use super::commands::{Command, Reply, Response};
use super::counters::Counter;
use super::faults::Fault;
use super::locked::pages_of;
use super::rules::{Breach, breach, require};
use super::{Card, Handle};
use crate::abi::*;
use crate::host::dma::{DmaError, Memory};
use crate::host::unmaps::Unmaps;

pub struct Region {
    pub domain: Handle,
    memory: Memory,
    /// The addresses that work requests use, and where the first lies in the process.
    range: Range<u64>,
    start: u64,
    access: u32,
    pages: Range<u64>,
    /// Pages that the process has given up since.
    stale: Vec<Range<u64>>,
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
}

impl Use {
    pub fn right(self) -> (u32, &'static str) {
        match self {
            Self::LocalRead => (0, ""),
            Self::LocalWrite => (IBV_ACCESS_LOCAL_WRITE, "IBV_ACCESS_LOCAL_WRITE"),
            Self::RemoteRead => (IBV_ACCESS_REMOTE_READ, "IBV_ACCESS_REMOTE_READ"),
            Self::RemoteWrite => (IBV_ACCESS_REMOTE_WRITE, "IBV_ACCESS_REMOTE_WRITE"),
        }
    }
}

/// Whose keys a work request may use: a device, and a protection domain on it.
pub type Scope = (usize, Handle);

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

/// A process that has ended has no use for its bytes, so only a missing page is an error.
pub fn landed(result: Result<(), DmaError>, address: u64) -> Result<(), Breach> {
    require!(result != Err(DmaError::Unmapped), StaleRegistration, "the memory at {address:#x} is no longer mapped");
    Ok(())
}

impl Card {
    pub(super) fn reg_mr(&mut self, command: &Command) -> Reply {
        let ib_uverbs_reg_mr { start, length, hca_va, pd_handle, access_flags: access, .. } = command.core();
        let domain = self.own_domain(command, pd_handle)?;
        if access & IBV_ACCESS_ON_DEMAND != 0 {
            return Err(Errno::OPNOTSUPP.into());
        }
        let changes = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
        require!(!changes || access & IBV_ACCESS_LOCAL_WRITE != 0, Access, "remote write needs local write");
        require!(length > 0, ZeroLength, "the region is empty");
        let range = hca_va..hca_va.checked_add(length).ok_or(Errno::INVAL)?;
        let pages = pages_of(&(start..start + length));
        // As in the kernel, a page counts once for each region that holds it.
        let pinned = (pages.end - pages.start) as i64;
        let (device, memory) = (self.contexts[&command.context].device, self.contexts[&command.context].memory);
        self.check_locked(command.context, pinned as u64, None)?;
        if self.strikes(Fault::RegFail, command.context) {
            return Err(Errno::NOMEM.into());
        }
        // An earlier unmapping at these addresses says nothing about the new region.
        self.note_unmaps();
        let watched = self.unmaps.get(&memory.pid).is_some_and(|unmaps| unmaps.watch(&pages));
        self.count(command.context, Counter::UnwatchedRegistrations, (!watched).into());
        self.count(command.context, Counter::Registrations, 1);
        self.count(command.context, Counter::RegisteredBytes, pinned);
        // The low byte varies on a card too.
        let index = self.devices[device].next_key;
        self.devices[device].next_key += 1;
        let key = index << 8 | index.wrapping_mul(37) & 0xff;
        self.places.0.insert(Places::entry(memory.pid, &pages, (device, key)), pages.end);
        self.regions.insert((device, key), Region { domain, memory, range, start, access, pages, stale: Vec::new() });
        Ok(Response::new(&ib_uverbs_reg_mr_resp { mr_handle: key, lkey: key, rkey: key, ..Default::default() }))
    }

    pub(super) fn dereg_mr(&mut self, command: &Command) -> Reply {
        let key = (self.contexts[&command.context].device, command.core::<ib_uverbs_dereg_mr>().mr_handle);
        self.own_domain(command, self.regions.get(&key).ok_or(Errno::INVAL)?.domain)?;
        self.remove_region(key);
        Ok(Response::default())
    }

    pub(super) fn remove_region(&mut self, key: (usize, u32)) {
        let Some(Region { domain, memory, pages, .. }) = self.regions.remove(&key) else { return };
        self.count(self.domains[&domain], Counter::RegisteredBytes, -((pages.end - pages.start) as i64));
        self.places.0.remove(&Places::entry(memory.pid, &pages, key));
        let Some(unmaps) = self.unmaps.get(&memory.pid) else { return };
        // Watching splits mappings, and mremap refuses a split one, so stop wherever no other region needs it.
        let others = self.places.touching(memory.pid, &pages).map(|other| &self.regions[&other].pages);
        let mut kept: Vec<_> = others.map(|other| (other.start, other.end)).collect();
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
                    if let Some(region) = self.regions.get_mut(&key).filter(|region| !region.stale.contains(&gone)) {
                        region.stale.push(gone.clone());
                    }
                }
            }
        }
    }

    /// Checks a span, and returns its address in the process.
    pub(super) fn translate(&self, (device, domain): Scope, span: Span, purpose: Use) -> Result<u64, Breach> {
        let Span { key, address, len } = span;
        let region = self.regions.get(&(device, key)).ok_or_else(|| match purpose {
            Use::LocalRead | Use::LocalWrite => breach!(Lkey, "no memory region has lkey {key:#x}"),
            Use::RemoteRead | Use::RemoteWrite => breach!(Rkey, "no memory region has rkey {key:#x}"),
        })?;
        require!(region.domain == domain, ProtectionDomain, "key {key:#x} is of another protection domain");
        let inside = address >= region.range.start && address.saturating_add(len) <= region.range.end;
        require!(inside, Bounds, "{len} bytes at {address:#x} leave {:#x?}, of key {key:#x}", region.range);
        let (right, name) = purpose.right();
        require!(region.access & right == right, Access, "key {key:#x} lacks {name}");
        let start = address - region.range.start + region.start;
        let fresh = !region.stale.iter().any(|gone| overlap(gone, &(start..start + len)));
        require!(fresh, StaleRegistration, "pages at {start:#x} were given up after key {key:#x} pinned them");
        Ok(start)
    }

    /// Spreads `bytes` over a scatter list, from `offset` into it.
    pub(super) fn scatter(
        &self,
        (scope, memory): (Scope, Memory),
        list: &[Span],
        mut offset: u64,
        mut bytes: &[u8],
    ) -> Result<(), Breach> {
        for span in list {
            let skipped = offset.min(span.len);
            let (part, rest) = bytes.split_at(bytes.len().min((span.len - skipped) as usize));
            if !part.is_empty() {
                let span = Span { address: span.address.wrapping_add(skipped), len: part.len() as u64, ..*span };
                let address = self.translate(scope, span, Use::LocalWrite)?;
                landed(memory.write(address, part), address)?;
            }
            (offset, bytes) = (offset - skipped, rest);
        }
        Ok(())
    }
}
