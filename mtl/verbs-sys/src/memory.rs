//! Registered memory.

use crate::Context;
use crate::abi::*;
use crate::handle::Handle;
use std::io;
use std::sync::Arc;

/// Pinned pages that the card knows by a key.
pub struct MemoryRegion {
    raw: Handle<ibv_mr>,
    context: Arc<Context>,
    pub local_key: u32,
    pub remote_key: u32,
}

impl MemoryRegion {
    /// The kernel checks the range. Nothing is written until a work request, which is unsafe to post, names it.
    pub fn register(context: &Arc<Context>, address: usize, len: usize, access: u32) -> io::Result<Self> {
        assert!(access & !(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ) == 0, "no peer may write to our memory");
        let start = std::ptr::with_exposed_provenance_mut(address);
        let register = context.library.verbs.ibv_reg_mr;
        // SAFETY: the domain is alive.
        let raw =
            relaxed(access, |access| Handle::new(unsafe { register(context.domain.as_ptr(), start, len, access) }))?;
        // SAFETY: a region that was returned is readable.
        let ibv_mr { lkey, rkey, .. } = unsafe { *raw.as_ptr() };
        Ok(Self { raw, context: context.clone(), local_key: lkey, remote_key: rkey })
    }

    /// Lets children of `fork` have the pages, unless something else that libibverbs knows lies in them.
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
