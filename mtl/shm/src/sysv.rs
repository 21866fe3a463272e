//! System V shared memory. Marked for removal at birth, a segment has no name to leave behind and vanishes with its
//! last user, yet Linux lets others attach it by id, from any user or PID namespace.
#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::sys::mman::{MmapAdvise, madvise};

pub struct Segment {
    id: i32,
    pub start: NonNull<u8>,
    pub len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Segment {}
// SAFETY: nothing changes through a shared reference.
unsafe impl Sync for Segment {}

impl Segment {
    /// Zeroed, and open to this user alone.
    pub fn create(len: usize) -> io::Result<Self> {
        // SAFETY: takes no pointer.
        let id = Errno::result(unsafe { libc::shmget(libc::IPC_PRIVATE, len, libc::IPC_CREAT | 0o600) })?;
        let segment = Self::map(id, len);
        // SAFETY: this command ignores the pointer.
        Errno::result(unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) })?;
        segment
    }

    pub fn attach(id: i32, len: usize) -> io::Result<Self> {
        let segment = Self::map(id, len)?;
        // Asked once attached, when the id cannot pass to another segment.
        if size(id)? != len {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(segment)
    }

    fn map(id: i32, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so no mapping is replaced.
        let start = unsafe { libc::shmat(id, std::ptr::null(), 0) };
        if start.addr() == usize::MAX {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { id, start: NonNull::new(start.cast()).expect("the kernel never chooses page zero"), len })
    }

    pub fn id(&self) -> i32 {
        self.id
    }

    /// A forked child will not have the segment, and so cannot keep it alive.
    pub fn keep_from_children(&self) -> io::Result<()> {
        // SAFETY: the range is our own mapping, and the advice changes nothing in this process.
        Ok(unsafe { madvise(self.start.cast(), self.len, MmapAdvise::MADV_DONTFORK) }?)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whatever borrows from it is dropped first.
        unsafe { libc::shmdt(self.start.as_ptr().cast()) };
    }
}

/// Whether the last user of a segment has left it.
pub fn is_gone(id: i32) -> bool {
    size(id).is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EIDRM)))
}

fn size(id: i32) -> io::Result<usize> {
    // SAFETY: the structure is plain numbers.
    let mut status: libc::shmid_ds = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes one such structure.
    Errno::result(unsafe { libc::shmctl(id, libc::IPC_STAT, &mut status) })?;
    Ok(status.shm_segsz)
}
