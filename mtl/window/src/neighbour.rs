//! The window of another process of this node, reached through the kernel.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::iovec;
use zerocopy::IntoBytes;

use crate::bounds::{Attachment, Bounds};
use crate::control::Control;
use crate::memory::{Fault, Inside, Memory};

/// The most blocks that one system call takes.
const MOST_BLOCKS: usize = 1024;
/// A process id passes on only when its process has died and all others have been used, which takes far longer.
const TRUST: Duration = Duration::from_millis(10);

pub struct Neighbour {
    pid: i32,
    /// What it keeps where, which shows that the id means the same process to us.
    cookie: (u64, usize),
    verified: Option<Instant>,
    base: usize,
    /// `None` for a dynamic window.
    size: Option<usize>,
    attachments: Vec<Attachment>,
    version: u64,
}

fn block(address: usize, len: usize) -> iovec {
    iovec { iov_base: std::ptr::with_exposed_provenance_mut(address), iov_len: len }
}

impl Neighbour {
    pub fn new(pid: i32, cookie: (u64, usize), base: usize, size: Option<usize>) -> Self {
        Self { pid, cookie, verified: None, base, size, attachments: Vec::new(), version: 0 }
    }

    /// Comes before each use. It checks who the process is, and learns what it has attached.
    pub fn approach(&mut self, control: &Control) -> Result<(), Fault> {
        if control.has_gpu_memory.load(Relaxed) {
            return Err(Fault::Unreachable);
        }
        if self.verified.is_none_or(|time| time.elapsed() >= TRUST) {
            let mut found = 0u64;
            self.read(&[block(self.cookie.1, size_of::<u64>())], found.as_mut_bytes())?;
            self.verified = Some((found == self.cookie.0).then(Instant::now).ok_or(Fault::Unreachable)?);
        }
        if control.version.load(Relaxed) != self.version {
            let _guard = control.guard();
            let [address, count] = control.attachments.each_ref().map(|word| word.load(Relaxed));
            let mut attachments = vec![Attachment::default(); count];
            self.read(&[block(address, size_of_val(&attachments[..]))], attachments.as_mut_bytes())?;
            (self.attachments, self.version) = (attachments, control.version.load(Relaxed));
        }
        Ok(())
    }

    fn read(&self, theirs: &[iovec], out: &mut [u8]) -> Result<(), Fault> {
        let ours = iovec { iov_base: out.as_mut_ptr().cast(), iov_len: out.len() };
        // SAFETY: in this process the kernel writes only to `out`.
        let copied = unsafe { libc::process_vm_readv(self.pid, &ours, 1, theirs.as_ptr(), theirs.len() as _, 0) };
        if copied as usize == out.len() { Ok(()) } else { Err(Fault::Unreachable) }
    }

    fn write(&self, theirs: &[iovec], bytes: &[u8]) -> Result<(), Fault> {
        let ours = iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        // SAFETY: in this process the kernel only reads `bytes`, and in the other it writes to its window.
        let copied = unsafe { libc::process_vm_writev(self.pid, &ours, 1, theirs.as_ptr(), theirs.len() as _, 0) };
        if copied as usize == bytes.len() { Ok(()) } else { Err(Fault::Unreachable) }
    }

    /// Calls `copy` with as many blocks at a time as it can take, and their place among the packed bytes.
    fn in_batches(
        &self,
        segments: Inside,
        mut copy: impl FnMut(&[iovec], std::ops::Range<usize>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let (mut batch, mut packed, mut result) = (smallvec::SmallVec::<[_; 4]>::new(), 0..0, Ok(()));
        segments.each_block(|offset, next| {
            if batch.len() == MOST_BLOCKS {
                result = result.and_then(|()| copy(&std::mem::take(&mut batch), packed.clone()));
                packed.start = next.start;
            }
            batch.push(block(self.base.wrapping_add(offset), next.len()));
            packed.end = next.end;
        });
        result.and_then(|()| copy(&batch, packed))
    }
}

impl Memory for Neighbour {
    fn bounds(&self) -> Bounds<'_> {
        self.size.map_or(Bounds::Attached(&self.attachments), Bounds::Size)
    }

    fn gather(&self, segments: Inside, out: &mut [u8]) -> Result<(), Fault> {
        self.in_batches(segments, |blocks, packed| self.read(blocks, &mut out[packed]))
    }

    fn scatter(&self, segments: Inside, bytes: &[u8]) -> Result<(), Fault> {
        self.in_batches(segments, |blocks, packed| self.write(blocks, &bytes[packed]))
    }
}
