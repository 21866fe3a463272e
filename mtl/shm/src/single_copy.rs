//! Reads another process's memory through the kernel.
#![allow(unsafe_code)]

use std::io;

use memmap2::MmapMut;
use rustmx_transport::{ReadFailed, Region};

/// This process's cookie, where readers look for it: on a page that not even its children have.
pub struct Beacon(MmapMut);

impl Beacon {
    pub fn new(cookie: u64) -> io::Result<Self> {
        let mut page = MmapMut::map_anon(size_of::<u64>())?;
        page.copy_from_slice(&cookie.to_ne_bytes());
        // SAFETY: the range is our own mapping, and the advice, from Linux 4.14, changes nothing in this process.
        unsafe { libc::madvise(page.as_mut_ptr().cast(), page.len(), libc::MADV_WIPEONFORK) };
        Ok(Self(page))
    }

    pub fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }
}

/// A peer, as it described itself. Its pid may mean another process here, or none.
#[derive(Clone)]
pub struct Process {
    pid: i32,
    cookie: u64,
    /// Where it keeps the cookie: in a `Beacon`.
    cookie_address: usize,
    denied: bool,
}

impl Process {
    pub fn new(pid: i32, cookie: u64, cookie_address: usize) -> Self {
        Self { pid, cookie, cookie_address, denied: false }
    }

    /// Checks that the pid is the peer, and that we may read it.
    pub fn verify(&self) -> io::Result<()> {
        let mut found = [0; size_of::<u64>()];
        // SAFETY: `found` is ours to write.
        unsafe { self.copy(self.cookie_address, Region::new(found.as_mut_ptr(), found.len())) }?;
        if found != self.cookie.to_ne_bytes() {
            return Err(io::Error::other("its pid is another process in this PID namespace"));
        }
        Ok(())
    }

    /// # Safety
    /// `into` is the caller's to write.
    pub unsafe fn read(&mut self, address: usize, into: Region) -> Result<(), ReadFailed> {
        if self.denied {
            return Err(ReadFailed);
        }
        // Every time, since a pid passes on when its process dies. It costs a microsecond.
        if let Err(error) = self.verify() {
            tracing::info!("no single copy from pid {}: {error}", self.pid);
            self.denied = true;
            return Err(ReadFailed);
        }
        // SAFETY: the caller's promise.
        unsafe { self.copy(address, into) }.map_err(|_| ReadFailed)
    }

    unsafe fn copy(&self, address: usize, into: Region) -> io::Result<()> {
        let mut done = 0;
        // The kernel stops short at 2 GiB, or at a page that it cannot read.
        while done < into.len {
            let rest = into.part(done, into.len - done);
            let local = libc::iovec { iov_base: rest.as_ptr().cast(), iov_len: rest.len };
            let remote =
                libc::iovec { iov_base: std::ptr::without_provenance_mut(address.wrapping_add(done)), ..local };
            // SAFETY: the kernel writes only to `into`, which the caller vouches for, and checks the other address.
            match unsafe { libc::process_vm_readv(self.pid, &local, 1, &remote, 1, 0) } {
                ..=0 => return Err(io::Error::last_os_error()),
                copied => done += copied as usize,
            }
        }
        Ok(())
    }
}

pub extern "C" fn nobody_admitted() -> bool {
    false
}

/// Under Yama, lets our launcher's descendants read us: the job's other ranks, but not the user's other processes.
/// Yama keeps one such grant for a process and cannot be asked for it, so this replaces any earlier one.
pub fn admit_siblings() {
    let launcher = std::os::unix::process::parent_id();
    // Everybody descends from pid 1.
    if launcher > 1 {
        tracing::info!("for single copy, the descendants of pid {launcher} may read this process");
        // SAFETY: takes no pointer. It fails where there is no Yama, and so no need.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(launcher), 0, 0, 0) };
    }
}
