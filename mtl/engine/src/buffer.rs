//! The memory that an operation sends from or receives into.

use rustmx_transport::Stores;

use crate::{Status, far_copy};

/// A message's bytes in packed order, however they lie in memory.
///
/// Unless a buffer is contiguous, the engine visits it once, from the start and in order.
///
/// # Safety
/// The memory behind `as_slice` and `as_mut_slice` must stay where it is while the buffer lives, even as the
/// buffer itself moves: peers and cards reach it between calls.
#[allow(unsafe_code)]
pub unsafe trait Buffer {
    fn size(&self) -> usize;

    /// All of it, if it is contiguous.
    fn as_slice(&self) -> Option<&[u8]>;

    /// All of it, if it is contiguous. Asked of receive buffers only.
    fn as_mut_slice(&mut self) -> Option<&mut [u8]>;

    /// Fills `out` from `position` and returns the length written, which falls short only rather than
    /// split an element of at most 64 bytes.
    fn pack(&mut self, position: usize, out: &mut [u8], stores: Stores) -> usize;

    fn unpack(&mut self, position: usize, bytes: &[u8]);

    /// Whether `pack` may run in [`Engine::progress_unattended`](crate::Engine::progress_unattended).
    fn packs_unattended(&self) -> bool {
        true
    }

    /// A chance to end a receive on the spot, when its message has come in one piece. After `true` the buffer is
    /// dropped, and there is no completion.
    #[inline(always)]
    fn received(&mut self, _status: Status) -> bool {
        false
    }
}

// SAFETY: a vector's heap block does not move with it, and the engine never resizes one.
#[allow(unsafe_code)]
unsafe impl Buffer for Vec<u8> {
    fn size(&self) -> usize {
        self.len()
    }

    fn as_slice(&self) -> Option<&[u8]> {
        Some(self)
    }

    fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        Some(self)
    }

    fn pack(&mut self, position: usize, out: &mut [u8], stores: Stores) -> usize {
        copy_with(stores, &self[position..][..out.len()], out);
        out.len()
    }

    fn unpack(&mut self, position: usize, bytes: &[u8]) {
        self[position..][..bytes.len()].copy_from_slice(bytes);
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

/// Copies the bytes that fit, once where either side is contiguous.
pub(crate) fn copy<B: Buffer>(from: &mut B, to: &mut B) {
    /// Stays in the first-level cache between the two copies.
    const BOUNCE: usize = 8 << 10;

    if let Some(bytes) = from.as_slice() {
        return unpack_clipped(to, 0, bytes);
    }
    let wanted = from.size().min(to.size());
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

/// `to.copy_from_slice(from)`, by the kind of store that suits the transport.
#[inline]
pub fn copy_with(stores: Stores, from: &[u8], to: &mut [u8]) {
    match stores {
        Stores::Cached => to.copy_from_slice(from),
        Stores::Streaming => far_copy::for_a_far_core(from, to),
    }
}

/// `to.copy_from_slice(from)`, without the call to `memcpy` that costs more than a short payload's copy.
#[inline(always)]
pub fn copy_short(from: &[u8], to: &mut [u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(from: &[u8], to: &mut [u8]) {
        let tail = from.len() - N;
        let ends: [[u8; N]; 2] = [from[..N].try_into().expect("N bytes"), from[tail..].try_into().expect("N bytes")];
        to[..N].copy_from_slice(&ends[0]);
        to[tail..].copy_from_slice(&ends[1]);
    }

    let to = &mut to[..from.len()];
    match from.len() {
        8..=16 => both_ends::<8>(from, to),
        4..8 => both_ends::<4>(from, to),
        17..=32 => both_ends::<16>(from, to),
        0 => {}
        1 => to[0] = from[0],
        2 | 3 => both_ends::<2>(from, to),
        33..=64 => both_ends::<32>(from, to),
        _ => to.copy_from_slice(from),
    }
}
