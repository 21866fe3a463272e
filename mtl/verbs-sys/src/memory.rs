//! Registered memory.

use crate::abi::ibv_mr;
use crate::{Context, Handle};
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
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: the domain is alive, and a region that was returned is readable.
        unsafe {
            let raw = Handle::new((context.library.verbs.ibv_reg_mr)(context.domain.as_ptr(), start, len, access))?;
            let ibv_mr { lkey, rkey, .. } = *raw.as_ptr();
            Ok(Self { raw, context: context.clone(), local_key: lkey, remote_key: rkey })
        }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: this is the only handle.
        unsafe { self.context.destroy(self.context.library.verbs.ibv_dereg_mr, &self.raw) }
    }
}
