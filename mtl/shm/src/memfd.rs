//! Shared memory that has only a descriptor, and so belongs to no namespace and takes no room in `/dev/shm`.

use std::fs::File;
use std::io;

use memmap2::MmapRaw;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, fchmod};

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

/// All of `file`, which must be `len` bytes long. The mapping needs no descriptor to stay open.
pub fn map(file: &File, len: usize) -> io::Result<MmapRaw> {
    Some(MmapRaw::map_raw(file)?).filter(|mapping| mapping.len() == len).ok_or(io::ErrorKind::InvalidData.into())
}
