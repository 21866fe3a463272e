//! Another process's memory, reached without its help.
#![allow(unsafe_code)]

use std::io::{Error, IoSlice};

#[derive(Clone, Copy, PartialEq)]
pub enum DmaError {
    /// The process has ended.
    Gone,
    Unmapped,
}

#[derive(Clone, Copy)]
pub struct Memory {
    pub pid: i32,
}

fn remote(address: u64, len: usize) -> libc::iovec {
    libc::iovec { iov_base: address as *mut _, iov_len: len }
}

impl Memory {
    /// Fills `into` from the ranges, in order.
    pub fn gather<const N: usize>(self, ranges: [(u64, usize); N], into: &mut [u8]) -> Result<(), DmaError> {
        let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let ranges = ranges.map(|(address, len)| remote(address, len));
        // SAFETY: the only memory of ours that is written is `into`.
        self.moved(unsafe { libc::process_vm_readv(self.pid, &local, 1, ranges.as_ptr(), N as _, 0) }, into.len())
    }

    pub fn read(self, address: u64, into: &mut [u8]) -> Result<(), DmaError> {
        self.gather([(address, into.len())], into)
    }

    /// Reads words that their owner may be storing. The kernel may copy byte by byte, so two copies must agree.
    pub fn read_whole_words(self, address: u64, len: usize, into: &mut Vec<u8>) -> Result<(), DmaError> {
        into.resize(2 * len, 0);
        loop {
            self.gather([(address, len); 2], into)?;
            if into[..len] == into[len..] {
                return Ok(());
            }
        }
    }

    /// Writes the parts in order, so that the last can publish the others.
    pub fn scatter<const N: usize>(self, parts: [(u64, &[u8]); N]) -> Result<(), DmaError> {
        let local = parts.map(|(_, bytes)| IoSlice::new(bytes));
        let ranges = parts.map(|(address, bytes)| remote(address, bytes.len()));
        // SAFETY: `IoSlice` is laid out as an iovec, and our memory is only read.
        let moved =
            unsafe { libc::process_vm_writev(self.pid, local.as_ptr().cast(), N as _, ranges.as_ptr(), N as _, 0) };
        self.moved(moved, parts.iter().map(|(_, bytes)| bytes.len()).sum())
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> Result<(), DmaError> {
        self.scatter([(address, bytes)])
    }

    fn moved(self, moved: isize, wanted: usize) -> Result<(), DmaError> {
        if moved >= 0 {
            return if moved as usize == wanted { Ok(()) } else { Err(DmaError::Unmapped) };
        }
        let error = Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::ESRCH) => Err(DmaError::Gone),
            Some(libc::EFAULT) => Err(DmaError::Unmapped),
            _ => panic!("the card needs the right to ptrace process {}, to reach its memory: {error}", self.pid),
        }
    }
}
