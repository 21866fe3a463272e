//! The parts of a rank's window that lie on a GPU. Only that rank can reach them, and only through the driver.
#![allow(unsafe_code)]

use std::ops::Range;

use rustmx_memory::Stores;
use rustmx_memory::gpu::{self, Buffer, Place, ShapeBuilder};

use crate::shape::Segment;

pub struct GpuRegion {
    /// As offsets in the window.
    pub range: Range<usize>,
    place: Place,
}

impl GpuRegion {
    /// `None` for the host's memory.
    pub fn find(base: usize, range: Range<usize>) -> Option<Self> {
        let place = (!range.is_empty()).then(|| gpu::locate(base + range.start))??;
        Some(Self { range, place })
    }
}

/// The GPU that any of the segments may touch. Its driver copies the host's bytes among them too.
pub fn place_of(regions: &[GpuRegion], segments: &[Segment]) -> Option<Place> {
    let touched = |hull: Range<usize>| regions.iter().find(|it| it.range.start < hull.end && hull.start < it.range.end);
    segments.iter().filter_map(Segment::hull).find_map(touched).map(|region| region.place)
}

/// # Safety
/// The segments lie in a window at `base`, and MPI's rules keep other users of their bytes away.
unsafe fn buffer(place: Place, base: usize, segments: &[Segment]) -> Buffer {
    let mut shape = ShapeBuilder::default();
    for segment in segments {
        let (mut blocks, count) = (segment.blocks(), segment.blocks().len());
        let first = blocks.next().unwrap_or(0);
        let stride = blocks.next().map_or(0, |second| second.wrapping_sub(first));
        shape.blocks(first as isize, segment.len(), count, stride as isize);
    }
    // SAFETY: the caller's promise.
    unsafe { Buffer::new(place, base, segments.iter().map(Segment::size).sum(), Some(shape.finish(0))) }
}

/// # Safety
/// As for `buffer`.
#[cold]
pub unsafe fn gather(place: Place, base: usize, segments: &[Segment], out: &mut [u8]) {
    // SAFETY: the caller's promise.
    unsafe { buffer(place, base, segments) }.pack(0, out, Stores::Cached);
}

/// The bytes are in place when it returns.
///
/// # Safety
/// As for `buffer`.
#[cold]
pub unsafe fn scatter(place: Place, base: usize, segments: &[Segment], bytes: &[u8]) {
    // SAFETY: the caller's promise.
    unsafe { buffer(place, base, segments) }.unpack(0, bytes);
}
