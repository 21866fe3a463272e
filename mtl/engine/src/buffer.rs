//! The memory that an operation sends from or receives into.

use rustmx_memory::{Stores, copy_short, copy_with, gpu};

use crate::operation::Status;

/// A message's bytes in packed order, however they lie in memory.
///
/// Unless a buffer is contiguous, the engine visits it once, from the start and in order.
///
/// # Safety
/// The memory behind `as_slice` and `as_mut_slice` must stay where it is while the buffer lives, even as the
/// buffer itself moves: peers and cards reach it between calls.
#[allow(unsafe_code)]
pub unsafe trait Buffer {
    /// Only a buffer that may not be contiguous needs this method and the two that copy.
    fn size(&self) -> usize {
        self.as_slice().map_or(0, <[u8]>::len)
    }

    /// All of it, if it is contiguous.
    fn as_slice(&self) -> Option<&[u8]>;

    /// All of it, if it is contiguous. Asked of receive buffers only.
    fn as_mut_slice(&mut self) -> Option<&mut [u8]>;

    /// Fills `out` from `position` and returns the length written, which falls short only rather than
    /// split an element of at most 64 bytes.
    fn pack(&mut self, position: usize, out: &mut [u8], stores: Stores) -> usize {
        copy_with(stores, &self.as_slice().expect("contiguous")[position..][..out.len()], out);
        out.len()
    }

    fn unpack(&mut self, position: usize, bytes: &[u8]) {
        self.as_mut_slice().expect("contiguous")[position..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Whether `pack` may start again from the beginning.
    fn rewinds(&self) -> bool {
        self.as_slice().is_some()
    }

    /// Whether `pack` may run in `Engine::progress_unattended`.
    fn packs_unattended(&self) -> bool {
        true
    }

    /// Present if it lies on a GPU. It is then no slice, and what is unpacked may arrive only when this is finished or
    /// dropped, which whoever takes the completion must do.
    fn gpu(&mut self) -> Option<&mut gpu::Buffer> {
        None
    }

    /// A chance to end a receive on the spot, when it is all in place and its sender wants no answer. After `true` the buffer is
    /// dropped, and there is no completion.
    fn received(&mut self, _status: Status) -> bool {
        false
    }
}

/// Unpacks as much of `bytes` as fits.
#[inline(always)]
pub(crate) fn unpack_clipped(buffer: &mut impl Buffer, position: usize, bytes: &[u8]) {
    #[inline(never)]
    fn with_care(buffer: &mut impl Buffer, position: usize, bytes: &[u8]) {
        let fits = bytes.len().min(buffer.size().saturating_sub(position));
        if fits > 0 {
            buffer.unpack(position, &bytes[..fits]);
        }
    }

    match buffer.as_mut_slice().and_then(|all| all.get_mut(position..)?.get_mut(..bytes.len())) {
        Some(room) => copy_short(bytes, room),
        None => with_care(buffer, position, bytes),
    }
}

/// Like `unpack_clipped` for a whole message, which is in place afterwards.
#[inline(always)]
pub(crate) fn unpack_whole(buffer: &mut impl Buffer, bytes: &[u8]) {
    #[inline(never)]
    fn with_care(buffer: &mut impl Buffer, bytes: &[u8]) {
        let fits = bytes.len().min(buffer.size());
        if fits > 0 {
            buffer.unpack(0, &bytes[..fits]);
        }
        if let Some(gpu) = buffer.gpu() {
            gpu.finish();
        }
    }

    match buffer.as_mut_slice().and_then(|all| all.get_mut(..bytes.len())) {
        Some(room) => copy_short(bytes, room),
        None => with_care(buffer, bytes),
    }
}

/// Copies the bytes that fit, once where either side is contiguous.
pub(crate) fn copy<B: Buffer>(from: &mut B, to: &mut B) {
    /// Stays in the first-level cache between the two copies.
    const BOUNCE: usize = 8 << 10;

    if let Some(bytes) = from.as_slice() {
        return unpack_clipped(to, 0, bytes);
    }
    let wanted = from.size().min(to.size());
    if wanted > 0 && to.gpu().zip(from.gpu()).is_some_and(|(to, from)| to.copy_from(from, wanted)) {
        return;
    }
    let mut position =
        to.as_mut_slice().filter(|_| wanted > 0).map_or(0, |out| from.pack(0, &mut out[..wanted], Stores::Cached));
    if position < wanted {
        let mut bounce = vec![0; BOUNCE.min(from.size() - position)];
        while position < wanted {
            let len = from.pack(position, &mut bounce[..BOUNCE.min(from.size() - position)], Stores::Cached);
            unpack_clipped(to, position, &bounce[..len]);
            position += len;
        }
    }
}
