//! One-sided windows of bytes on `MPI_COMM_WORLD`.

use std::ptr;

use mpi::ffi;

use super::int;

pub struct Window {
    raw: ffi::MPI_Win,
    /// MPI writes to it, so it is touched only through the window.
    _memory: Vec<u8>,
}

impl Window {
    /// Over the program's own memory, as `MPI_Win_create` makes it. Every rank calls it, and drops it.
    pub fn over(mut memory: Vec<u8>) -> Self {
        let (mut raw, start, len) = (ffi::MPI_Win(ptr::null_mut()), memory.as_mut_ptr().cast(), memory.len() as _);
        // SAFETY: the memory outlives the window.
        must!(unsafe { ffi::MPI_Win_create(start, len, 1, ffi::RSMPI_INFO_NULL, ffi::RSMPI_COMM_WORLD, &mut raw) });
        Self { raw, _memory: memory }
    }

    /// Every rank calls it, and writes to the start of one window between two fences.
    pub fn put_between_fences(&self, target: i32, bytes: &[u8]) {
        let len = int(bytes.len());
        // SAFETY: the second fence ends MPI's use of `bytes`.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            must!(ffi::MPI_Win_fence(0, self.raw));
            must!(ffi::MPI_Put(bytes.as_ptr().cast(), len, byte, target, 0, len, byte, self.raw));
            must!(ffi::MPI_Win_fence(ffi::MPI_MODE_NOSUCCEED as i32, self.raw));
        }
    }

    /// Reads the start of a window whose owner takes no part.
    pub fn get_under_lock(&self, target: i32, len: usize) -> Vec<u8> {
        let mut bytes = vec![0_u8; len];
        // SAFETY: the unlock ends MPI's use of `bytes`.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            must!(ffi::MPI_Win_lock(ffi::MPI_LOCK_SHARED as i32, target, 0, self.raw));
            must!(ffi::MPI_Get(bytes.as_mut_ptr().cast(), int(len), byte, target, 0, int(len), byte, self.raw));
            must!(ffi::MPI_Win_unlock(target, self.raw));
        }
        bytes
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and no epoch is open.
        must!(unsafe { ffi::MPI_Win_free(&mut self.raw) });
    }
}
