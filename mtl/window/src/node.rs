//! The memory that a window's ranks on one node share: their control words and, if we allocate it, the window itself.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use memmap2::{MmapMut, MmapRaw};
use rustmx_shm::Segment;

use crate::control::{Control, Turn};

/// It holds the cookie.
const HEAD: usize = size_of::<Control>();

enum Mapping {
    Shared(Segment),
    Private(MmapRaw),
}

/// Each rank has a seat: its place among those that share the memory.
pub struct Node {
    mapping: Mapping,
    /// Where each seat's part of the window starts, and then the end.
    offsets: Vec<usize>,
}

/// `sizes` has the bytes to allocate for each seat.
fn lay_out(sizes: &[usize]) -> io::Result<(Vec<usize>, usize)> {
    let seats = sizes.len();
    let mut end = HEAD + seats * size_of::<Control>() + seats * seats * size_of::<Turn>();
    let mut offsets = Vec::new();
    for &size in sizes {
        // Pages of its own, so that they come from the rank's own memory bank.
        offsets.push(end.checked_next_multiple_of(rustmx_memory::page_size()).ok_or(io::ErrorKind::OutOfMemory)?);
        end = offsets[offsets.len() - 1].checked_add(size).ok_or(io::ErrorKind::OutOfMemory)?;
    }
    Ok((offsets, end))
}

impl Node {
    /// With one seat.
    pub fn private(size: usize) -> io::Result<Self> {
        let (offsets, len) = lay_out(&[size])?;
        Ok(Self { mapping: Mapping::Private(MmapMut::map_anon(len)?.into()), offsets })
    }

    /// Returns the id by which the others attach it too.
    pub fn create(sizes: &[usize], cookie: u64) -> io::Result<(Self, i32)> {
        let (offsets, len) = lay_out(sizes)?;
        let segment = Segment::create(len)?;
        let id = segment.id();
        let node = Self { mapping: Mapping::Shared(segment), offsets };
        node.at::<AtomicU64>(0).store(cookie, SeqCst);
        Ok((node, id))
    }

    pub fn attach(sizes: &[usize], id: i32, cookie: u64) -> io::Result<Self> {
        let (offsets, len) = lay_out(sizes)?;
        let node = Self { mapping: Mapping::Shared(Segment::attach(id, len)?), offsets };
        // In another IPC namespace the id is a stranger's.
        if node.at::<AtomicU64>(0).load(SeqCst) == cookie { Ok(node) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    fn start(&self) -> *mut u8 {
        match &self.mapping {
            Mapping::Shared(segment) => segment.start.as_ptr(),
            Mapping::Private(mapping) => mapping.as_mut_ptr(),
        }
    }

    fn at<T>(&self, offset: usize) -> &T {
        assert!(offset + size_of::<T>() <= self.offsets[0]);
        // SAFETY: it lies in the mapping, where this module's callers name aligned atomics, for which any bits are valid.
        unsafe { &*self.start().add(offset).cast() }
    }

    pub fn control(&self, seat: usize) -> &Control {
        self.at(HEAD + seat * size_of::<Control>())
    }

    pub fn turn(&self, target: usize, origin: usize) -> &Turn {
        let seats = self.offsets.len();
        self.at(HEAD + seats * size_of::<Control>() + (target * seats + origin) * size_of::<Turn>())
    }

    /// The address of a seat's part of the window.
    pub fn part(&self, seat: usize) -> usize {
        self.start().expose_provenance() + self.offsets[seat]
    }
}
