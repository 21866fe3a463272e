//! Shared memory that has only a descriptor, and so belongs to no namespace and takes no room in `/dev/shm`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::ptr::NonNull;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, fchmod};

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// Zeroed, open to this user alone, and of a size that nobody can change under those who map it.
pub fn create(len: usize) -> io::Result<File> {
    // Trying would end the process with SIGXFSZ.
    if getrlimit(Resource::RLIMIT_FSIZE)?.0 < len as u64 {
        return Err(io::Error::other("`ulimit -f` is too low"));
    }
    let file = File::from(memfd_create(c"rustmx", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
    fchmod(&file, Mode::S_IRUSR | Mode::S_IWUSR)?;
    file.set_len(len as u64)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL))?;
    Ok(file)
}

pub struct Mapping(NonNull<[u8]>);

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}

impl Mapping {
    /// All of `file`, which must be `len` bytes long. The mapping needs no descriptor to stay open.
    pub fn shared(file: &File, len: usize) -> io::Result<Self> {
        let size = NonZero::new(len).filter(|_| file.metadata().is_ok_and(|file| file.len() == len as u64));
        // SAFETY: the kernel chooses the address, so no mapping is replaced.
        let start =
            unsafe { mmap(None, size.ok_or(io::ErrorKind::InvalidData)?, READ_WRITE, MapFlags::MAP_SHARED, file, 0) }?;
        Ok(Self(NonNull::slice_from_raw_parts(start.cast(), len)))
    }

    /// Of no file. A forked child finds zeroes in it, from Linux 4.14.
    pub fn private(len: usize) -> io::Result<Self> {
        let size = NonZero::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: as above.
        let start = unsafe { mmap_anonymous(None, size, READ_WRITE, MapFlags::MAP_PRIVATE) }?;
        // SAFETY: the range is our own mapping, and the advice changes nothing in this process.
        _ = unsafe { madvise(start, len, MmapAdvise::MADV_WIPEONFORK) };
        Ok(Self(NonNull::slice_from_raw_parts(start.cast(), len)))
    }

    pub fn bytes(&self) -> NonNull<[u8]> {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whatever borrows from it is dropped first.
        _ = unsafe { munmap(self.0.cast(), self.0.len()) };
    }
}
