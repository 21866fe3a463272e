//! Carries a piece out on a window's memory.
#![allow(unsafe_code)]

use std::ptr::with_exposed_provenance_mut;
use std::slice;

use rustmx_memory::gpu::Place;
use rustmx_memory::{Stores, copy_short, copy_with};
use smallvec::{SmallVec, smallvec};

use crate::action::Action;
use crate::bounds::Bounds;
use crate::control::Control;
use crate::on_gpu::{self, GpuRegion};
use crate::reduce::{ForeignReducer, Operator, Reduction};
use crate::shape::Segment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    OutOfBounds,
    /// The kernel refuses.
    Unreachable,
}

/// Segments that have been found to lie inside the window.
#[derive(Clone, Copy)]
pub struct Inside<'a>(&'a [Segment]);

impl Inside<'_> {
    /// Calls `visit` with each block's offset in the window, and its place among the packed bytes.
    #[inline(always)]
    pub fn each_block(self, mut visit: impl FnMut(usize, std::ops::Range<usize>)) {
        let mut position = 0;
        for segment in self.0 {
            for offset in segment.blocks() {
                visit(offset, position..position + segment.len());
                position += segment.len();
            }
        }
    }
}

/// One rank's part of a window. Each slice is as long as the segments together.
pub trait Memory {
    fn bounds(&self) -> Bounds<'_>;

    fn gather(&self, segments: Inside, out: &mut [u8]) -> Result<(), Fault>;

    fn scatter(&self, segments: Inside, bytes: &[u8]) -> Result<(), Fault>;

    /// Says whether it could be done without a copy.
    fn reduce_in_place(&self, _: Inside, _: Reduction, _: ForeignReducer, _: &[u8]) -> bool {
        false
    }
}

/// One piece, with the origin's bytes for it and room for those that go back.
pub struct Work<'a> {
    pub action: Action,
    pub segments: &'a [Segment],
    pub data: &'a [u8],
    pub result: &'a mut [u8],
}

impl Work<'_> {
    #[inline]
    pub fn carry_out(self, memory: &impl Memory, control: &Control, foreign: ForeignReducer) -> Result<(), Fault> {
        let Self { action, segments, data, result } = self;
        let segments = memory.bounds().hold(segments).then_some(Inside(segments)).ok_or(Fault::OutOfBounds)?;
        match action {
            Action::Check => Ok(()),
            Action::Put => memory.scatter(segments, data),
            Action::Get => memory.gather(segments, result),
            _ => {
                let _guard = control.guard();
                if matches!(action, Action::Accumulate(reduction) if memory.reduce_in_place(segments, reduction, foreign, data))
                {
                    return Ok(());
                }
                let mut held: SmallVec<[u8; 32]> =
                    smallvec![0; if result.is_empty() { data.len() } else { result.len() }];
                memory.gather(segments, &mut held)?;
                // Programs do give one buffer as both the operand and the result.
                let operand =
                    SmallVec::<[u8; 32]>::from_slice(if data.as_ptr() == result.as_ptr() { data } else { &[] });
                let data = if operand.is_empty() { data } else { &operand };
                copy_short(&held[..result.len()], result);
                match action {
                    Action::Fetch(Reduction { operator: Operator::None, .. }) => Ok(()),
                    Action::Accumulate(reduction) | Action::Fetch(reduction) => {
                        reduction.apply(foreign, data, &mut held);
                        memory.scatter(segments, &held)
                    }
                    _ if data[held.len()..] == held[..] => memory.scatter(segments, &data[..held.len()]),
                    _ => Ok(()),
                }
            }
        }
    }
}

/// A part that is in this process's address space.
pub struct Mapped<'a> {
    base: usize,
    bounds: Bounds<'a>,
    gpu_regions: &'a [GpuRegion],
    /// For what it gathers.
    pub stores: Stores,
}

impl<'a> Mapped<'a> {
    /// # Safety
    /// The bytes within `bounds` of `base` are a window's, and stay so while this lives. Those outside
    /// `gpu_regions` are the host's.
    pub unsafe fn new(base: usize, bounds: Bounds<'a>, gpu_regions: &'a [GpuRegion]) -> Self {
        Self { base, bounds, gpu_regions, stores: Stores::Cached }
    }

    #[inline(always)]
    fn gpu(&self, segments: Inside) -> Option<Place> {
        if self.gpu_regions.is_empty() { None } else { on_gpu::place_of(self.gpu_regions, segments.0) }
    }

    /// # Safety
    /// It is a block of `Inside`, and the host's. MPI's rules keep other users of those bytes away.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the bytes are the program's, not this view's")]
    unsafe fn block(&self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: the caller's promise, and `new`'s.
        unsafe { slice::from_raw_parts_mut(with_exposed_provenance_mut(self.base.wrapping_add(offset)), len) }
    }
}

impl Memory for Mapped<'_> {
    fn bounds(&self) -> Bounds<'_> {
        self.bounds
    }

    #[inline]
    fn gather(&self, segments: Inside, out: &mut [u8]) -> Result<(), Fault> {
        if let Some(place) = self.gpu(segments) {
            // SAFETY: they are inside the window.
            unsafe { on_gpu::gather(place, self.base, segments.0, out) };
            return Ok(());
        }
        segments.each_block(|offset, packed| {
            // SAFETY: it is such a block.
            let block = unsafe { self.block(offset, packed.len()) };
            if block.len() < rustmx_memory::SHORTEST_STREAMED {
                copy_short(block, &mut out[packed]);
            } else {
                copy_with(self.stores, block, &mut out[packed]);
            }
        });
        Ok(())
    }

    #[inline]
    fn scatter(&self, segments: Inside, bytes: &[u8]) -> Result<(), Fault> {
        if let Some(place) = self.gpu(segments) {
            // SAFETY: they are inside the window.
            unsafe { on_gpu::scatter(place, self.base, segments.0, bytes) };
            return Ok(());
        }
        segments.each_block(|offset, packed| {
            // SAFETY: it is such a block.
            copy_short(&bytes[packed.clone()], unsafe { self.block(offset, packed.len()) })
        });
        Ok(())
    }

    fn reduce_in_place(&self, segments: Inside, reduction: Reduction, foreign: ForeignReducer, bytes: &[u8]) -> bool {
        if self.gpu(segments).is_some() {
            return false;
        }
        // A pair's two halves may be blocks of their own.
        let are_whole = segments.0.iter().all(|segment| segment.len().is_multiple_of(reduction.element.len.into()));
        if are_whole {
            segments.each_block(|offset, packed| {
                // SAFETY: it is such a block.
                reduction.apply(foreign, &bytes[packed.clone()], unsafe { self.block(offset, packed.len()) });
            });
        }
        are_whole
    }
}
