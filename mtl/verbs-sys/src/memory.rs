//! Registered memory.

use crate::Context;
use crate::abi::*;
use crate::handle::{Handle, check};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

/// Memory that the card knows by a key.
pub struct MemoryRegion {
    raw: Handle<ibv_mr>,
    context: Arc<Context>,
    pub local_key: u32,
    pub remote_key: u32,
}

const REMOTE_CHANGES: u32 = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

impl MemoryRegion {
    /// The kernel checks the range. Nothing is written until a work request, which is unsafe to post, names it.
    pub fn register(context: &Arc<Context>, address: usize, len: usize, access: u32) -> io::Result<Self> {
        assert!(access & REMOTE_CHANGES == 0, "peers may change only a window");
        // SAFETY: no peer may change it.
        relaxed(access, |access| unsafe { Self::register_window(context, address, len, access) })
    }

    /// The same with any rights, and with the card's writes in order, as its atomics need.
    ///
    /// # Safety
    /// If `access` lets peers change the memory, they must be free to until the region is dropped.
    pub unsafe fn register_window(context: &Arc<Context>, address: usize, len: usize, access: u32) -> io::Result<Self> {
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: the domain is alive.
        Self::own(context, unsafe { (context.library.verbs.ibv_reg_mr)(context.domain.as_ptr(), start, len, access) })
    }

    /// Gives the bytes of a dmabuf from `offset` on the `addresses`, which must start as far into a page as they do.
    /// The region keeps the buffer, so the descriptor may be closed.
    pub fn register_dmabuf(
        context: &Arc<Context>,
        file: BorrowedFd,
        offset: u64,
        addresses: Range<usize>,
        access: u32,
    ) -> io::Result<Self> {
        assert!(access & REMOTE_CHANGES == 0, "peers may change only a window");
        let too_old = || io::Error::new(io::ErrorKind::Unsupported, "dmabuf needs rdma-core 34 or later");
        let register = context.library.dmabuf.as_ref().ok_or_else(too_old)?.ibv_reg_dmabuf_mr;
        let (domain, len, start) = (context.domain.as_ptr(), addresses.len(), addresses.start as u64);
        relaxed(access, |access| {
            // SAFETY: the domain is alive, and the kernel checks the rest.
            Self::own(context, unsafe { register(domain, offset, len, start, file.as_raw_fd(), access) })
        })
    }

    /// `made` is what a verb that registers has just returned.
    fn own(context: &Arc<Context>, made: *mut ibv_mr) -> io::Result<Self> {
        let raw = Handle::new(made)?;
        // SAFETY: a region that was returned is readable.
        let ibv_mr { lkey, rkey, .. } = unsafe { *raw.as_ptr() };
        Ok(Self { raw, context: context.clone(), local_key: lkey, remote_key: rkey })
    }

    /// Has the driver fault in some of an on-demand region now, which is far quicker than the card's own faults.
    pub fn prefetch(&self, addresses: Range<usize>, writable: bool) -> io::Result<()> {
        const LONGEST: usize = 1 << 30;
        let (advise, domain) = (self.context.extended(ADVISE_MR)?, self.context.domain.as_ptr());
        let advice = if writable { IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE } else { IBV_ADVISE_MR_ADVICE_PREFETCH };
        addresses.clone().step_by(LONGEST).try_for_each(|start| {
            let length = (addresses.end - start).min(LONGEST) as u32;
            let mut sge = ibv_sge { addr: start as u64, length, lkey: self.local_key };
            // SAFETY: the domain is alive, and the kernel checks the range and changes none of its bytes.
            check(unsafe { advise(domain, advice, IBV_ADVISE_MR_FLAG_FLUSH, &mut sge, 1) })
        })
    }

    /// Lets children of `fork` have a pinned region's pages, unless something else that libibverbs knows lies in them.
    ///
    /// It counts the users of each page, and hides one only when its count leaves zero. So the count itself must be
    /// taken back, or a ring that is later allocated in these pages would not be hidden.
    pub fn show_to_children(&mut self) {
        // SAFETY: the region is ours alone. `ibv_dereg_mr` takes back the count of `length` bytes, which are now none.
        unsafe {
            let region = &mut *self.raw.as_ptr();
            (self.context.library.verbs.ibv_dofork_range)(region.addr, std::mem::take(&mut region.length));
        }
    }
}

/// Lets the card's writes overtake each other on the bus, which some processors need for their full bandwidth. They
/// cannot overtake a completion, and nothing is read before that. Old libraries and kernels refuse the flag.
fn relaxed<T>(access: u32, register: impl Fn(u32) -> io::Result<T>) -> io::Result<T> {
    register(access | IBV_ACCESS_RELAXED_ORDERING).or_else(|error| match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EFAULT) => Err(error),
        _ => register(access),
    })
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: this is the only handle.
        unsafe { self.context.destroy(self.context.library.verbs.ibv_dereg_mr, &self.raw) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordering_is_relaxed_unless_the_flag_is_refused() {
        let refusing = |errno| move |access| if access == 1 { Ok(1) } else { Err(io::Error::from_raw_os_error(errno)) };
        assert_eq!(relaxed(1, Ok).unwrap(), 1 | 1 << 20);
        assert_eq!(relaxed(1, refusing(libc::EINVAL)).unwrap(), 1);
        assert_eq!(relaxed(1, refusing(libc::ENOMEM)).unwrap_err().raw_os_error(), Some(libc::ENOMEM));
    }
}
