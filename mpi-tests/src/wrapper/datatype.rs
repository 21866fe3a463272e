//! Every MPI type constructor.

use std::{ops::Range, sync::Arc};

use mpi::{Address, ffi, raw::AsRaw, traits::Equivalence};

use super::int;

/// A committed type. The last clone frees it.
#[derive(Clone)]
pub struct Datatype(Arc<Handle>);

struct Handle {
    raw: ffi::MPI_Datatype,
    derived: bool,
}

// SAFETY: a committed type never changes, and only cases under `MPI_THREAD_MULTIPLE` start threads.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.derived {
            // SAFETY: we own the handle, and MPI lets pending operations outlive it.
            must!(unsafe { ffi::MPI_Type_free(&mut self.raw) });
        }
    }
}

#[derive(Clone, Copy)]
pub enum Order {
    C = ffi::MPI_ORDER_C as isize,
    Fortran = ffi::MPI_ORDER_FORTRAN as isize,
}

/// How one dimension of a distributed array is dealt out.
#[derive(Clone, Copy)]
pub enum Distribution {
    Block,
    Cyclic(i32),
}

/// Calls a constructor, whose last argument receives the new type.
macro_rules! construct {
    ($constructor:ident($($argument:expr),*)) => {{
        let mut raw = ffi::MPI_Datatype(std::ptr::null_mut());
        // SAFETY: the old types are live, and every array is as long as the count that goes with it.
        unsafe {
            must!(ffi::$constructor($($argument,)* &mut raw));
            must!(ffi::MPI_Type_commit(&mut raw));
        }
        Datatype(Arc::new(Handle { raw, derived: true }))
    }};
}

fn column<Row, Field>(rows: &[Row], field: impl Fn(&Row) -> Field) -> Vec<Field> {
    rows.iter().map(field).collect()
}

impl Datatype {
    pub fn of<T: Equivalence>() -> Self
    where
        T::Out: Copy, // Only predefined types are.
    {
        Self(Arc::new(Handle { raw: T::equivalent_datatype().as_raw(), derived: false }))
    }

    pub fn byte() -> Self {
        Self::of::<u8>()
    }

    pub fn dup(&self) -> Self {
        construct!(MPI_Type_dup(self.raw()))
    }

    pub fn contiguous(&self, count: usize) -> Self {
        construct!(MPI_Type_contiguous(int(count), self.raw()))
    }

    pub fn vector(&self, count: usize, length: usize, stride: i32) -> Self {
        construct!(MPI_Type_vector(int(count), int(length), stride, self.raw()))
    }

    pub fn hvector(&self, count: usize, length: usize, stride: Address) -> Self {
        construct!(MPI_Type_create_hvector(int(count), int(length), stride, self.raw()))
    }

    /// Each block is a length and a displacement.
    pub fn indexed(&self, blocks: &[(usize, i32)]) -> Self {
        let (lengths, places) = (column(blocks, |block| int(block.0)), column(blocks, |block| block.1));
        construct!(MPI_Type_indexed(int(blocks.len()), lengths.as_ptr(), places.as_ptr(), self.raw()))
    }

    pub fn hindexed(&self, blocks: &[(usize, Address)]) -> Self {
        let (lengths, places) = (column(blocks, |block| int(block.0)), column(blocks, |block| block.1));
        construct!(MPI_Type_create_hindexed(int(blocks.len()), lengths.as_ptr(), places.as_ptr(), self.raw()))
    }

    pub fn indexed_block(&self, length: usize, places: &[i32]) -> Self {
        construct!(MPI_Type_create_indexed_block(int(places.len()), int(length), places.as_ptr(), self.raw()))
    }

    pub fn hindexed_block(&self, length: usize, places: &[Address]) -> Self {
        construct!(MPI_Type_create_hindexed_block(int(places.len()), int(length), places.as_ptr(), self.raw()))
    }

    /// Each field is a length, a displacement and a type.
    pub fn structure(fields: &[(usize, Address, Datatype)]) -> Self {
        let (lengths, places) = (column(fields, |field| int(field.0)), column(fields, |field| field.1));
        let types = column(fields, |field| field.2.raw());
        construct!(MPI_Type_create_struct(int(fields.len()), lengths.as_ptr(), places.as_ptr(), types.as_ptr()))
    }

    /// Each dimension is its size and the range taken from it.
    pub fn subarray(&self, dimensions: &[(usize, Range<usize>)], order: Order) -> Self {
        let sizes = column(dimensions, |dimension| int(dimension.0));
        let taken = column(dimensions, |dimension| int(dimension.1.len()));
        let starts = column(dimensions, |dimension| int(dimension.1.start));
        let rank = int(dimensions.len());
        construct!(MPI_Type_create_subarray(
            rank,
            sizes.as_ptr(),
            taken.as_ptr(),
            starts.as_ptr(),
            order as i32,
            self.raw()
        ))
    }

    /// The share of `process`. Each dimension is its size, its distribution and the number of processes along it.
    pub fn darray(&self, process: usize, dimensions: &[(usize, Distribution, usize)], order: Order) -> Self {
        let sizes = column(dimensions, |dimension| int(dimension.0));
        let grid = column(dimensions, |dimension| int(dimension.2));
        let deal = |distribution| match distribution {
            Distribution::Block => (ffi::MPI_DISTRIBUTE_BLOCK as i32, ffi::MPI_DISTRIBUTE_DFLT_DARG),
            Distribution::Cyclic(run) => (ffi::MPI_DISTRIBUTE_CYCLIC as i32, run),
        };
        let (kinds, runs): (Vec<_>, Vec<_>) = dimensions.iter().map(|dimension| deal(dimension.1)).unzip();
        let (processes, process, rank) = (grid.iter().product(), int(process), int(dimensions.len()));
        construct!(MPI_Type_create_darray(
            processes,
            process,
            rank,
            sizes.as_ptr(),
            kinds.as_ptr(),
            runs.as_ptr(),
            grid.as_ptr(),
            order as i32,
            self.raw()
        ))
    }

    pub fn resized(&self, lower_bound: Address, extent: Address) -> Self {
        construct!(MPI_Type_create_resized(self.raw(), lower_bound, extent))
    }

    pub fn size(&self) -> usize {
        let mut size = 0;
        // SAFETY: the type is live.
        must!(unsafe { ffi::MPI_Type_size_x(self.raw(), &mut size) });
        size as usize
    }

    pub fn extent(&self) -> Address {
        let (mut lower_bound, mut extent) = (0, 0);
        // SAFETY: the type is live.
        must!(unsafe { ffi::MPI_Type_get_extent(self.raw(), &mut lower_bound, &mut extent) });
        extent
    }

    /// The displacements between which `count` elements have their data.
    pub fn span(&self, count: usize) -> Range<Address> {
        if count == 0 || self.size() == 0 {
            return 0..0;
        }
        let (mut start, mut len) = (0, 0);
        // SAFETY: the type is live.
        must!(unsafe { ffi::MPI_Type_get_true_extent(self.raw(), &mut start, &mut len) });
        let last = (count as Address - 1) * self.extent();
        start + last.min(0)..start + len + last.max(0)
    }

    pub(super) fn is_derived(&self) -> bool {
        self.0.derived
    }

    pub(super) fn raw(&self) -> ffi::MPI_Datatype {
        self.0.raw
    }
}
