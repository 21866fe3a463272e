//! The doorbell pages of one open device: a file that libmlx5 maps as if it were the card's PCI window.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{MapFlags, ProtFlags};

use crate::abi::*;

/// A BlueFlame register has two halves, which writers use in turn.
pub const REGISTER_SIZE: usize = 512;
pub const HALF: usize = REGISTER_SIZE / 2;
pub const REGISTERS_PER_PAGE: u32 = 2;
/// Fills the 256 pages that the low byte of an mmap offset can name, less the one by which libmlx5 overshoots.
pub const DYNAMIC_REGISTERS: u32 = 255 * REGISTERS_PER_PAGE;
/// libmlx5's `MLX5_BF_OFFSET` and `MLX5_IB_MMAP_CMD_SHIFT`, which are in no installed header.
const FIRST_REGISTER: usize = 0x800;
const COMMAND_SHIFT: u32 = 8;

pub struct Uar {
    words: *const AtomicU64,
    /// The mmap command with which libmlx5 maps the static registers.
    static_pages: u32,
}

fn page(command: u32, index: u32) -> usize {
    ((command << COMMAND_SHIFT) + index) as usize * rustix::param::page_size()
}

fn len() -> usize {
    page(MLX5_IB_MMAP_ALLOC_WC + 1, 0)
}

impl Uar {
    pub fn new(uncached: bool) -> rustix::io::Result<(Self, OwnedFd)> {
        let file = rustix::fs::memfd_create("hca-model-uar", rustix::fs::MemfdFlags::CLOEXEC)?;
        rustix::fs::ftruncate(&file, len() as u64)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let words = unsafe { rustix::mm::mmap(std::ptr::null_mut(), len(), access, MapFlags::SHARED, &file, 0) }?;
        let static_pages = if uncached { MLX5_IB_MMAP_NC_PAGE } else { MLX5_IB_MMAP_REGULAR_PAGE };
        Ok((Self { words: words.cast(), static_pages }, file))
    }

    /// Where a register lies in the file. A dynamic one belongs to a thread domain.
    pub fn register_offset(&self, dynamic: bool, index: u32, size: usize) -> usize {
        let command = if dynamic { MLX5_IB_MMAP_ALLOC_WC } else { self.static_pages };
        page(command, index / REGISTERS_PER_PAGE) + FIRST_REGISTER + (index % REGISTERS_PER_PAGE) as usize * size
    }

    pub fn take_cq_doorbell(&self) -> bool {
        self.take(page(self.static_pages, 0) + MLX5_CQ_DOORBELL as usize).is_some()
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < len());
        // SAFETY: the word is inside the mapping, which lives as long as `self`.
        unsafe { &*self.words.add(offset / 8) }
    }

    /// Takes what was last written to a doorbell. No doorbell is all zeros.
    pub fn take(&self, offset: usize) -> Option<[u8; 8]> {
        let word = self.word(offset);
        (word.load(Ordering::Relaxed) != 0).then(|| word.swap(0, Ordering::SeqCst).to_ne_bytes())
    }

    /// Reads the head last. If it is still clear, no new write had begun.
    pub fn copy_half(&self, offset: usize) -> [u8; HALF] {
        let mut half = [0; HALF];
        for (index, bytes) in half.chunks_mut(8).enumerate().rev() {
            bytes.copy_from_slice(&self.word(offset + 8 * index).load(Ordering::Acquire).to_ne_bytes());
        }
        half
    }
}

impl Drop for Uar {
    fn drop(&mut self) {
        // SAFETY: no reference into the mapping outlives `self`.
        let _ = unsafe { rustix::mm::munmap(self.words.cast_mut().cast(), len()) };
    }
}
