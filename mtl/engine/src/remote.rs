//! Lets a transport reach buffers between calls.
#![allow(unsafe_code)]

use std::ops::Range;

use rustmx_transport::{Exposure, PeerId, ReadFailed, ReadToken, Region, RemoteKey, Transport};

use crate::buffer::Buffer;
use crate::slab::Handle;

/// The send keeps its buffer until the exposure is withdrawn: see `State::finish_send`.
pub fn expose(transport: &mut impl Transport, reader: PeerId, buffer: &impl Buffer) -> Option<(Exposure, RemoteKey)> {
    let bytes = buffer.as_slice()?;
    // SAFETY: `Buffer` keeps the bytes in place. The call that finishes the send also withdraws the exposure, before
    // the caller can take the buffer back, and the engine drops its transport before its buffers.
    unsafe { transport.remote_memory()?.expose(reader, Region::new(bytes.as_ptr(), bytes.len())) }
}

/// Leaves the buffer's registration in the transport's cache.
pub fn register(transport: &mut impl Transport, reader: PeerId, buffer: &impl Buffer) {
    if let Some((exposure, _)) = expose(transport, reader, buffer) {
        transport.remote_memory().expect("it made the exposure").withdraw(reader, exposure);
    }
}

/// The receive keeps its buffer, and leaves `range` alone, until the read finishes: see `Transfer::reading`.
pub fn read(
    transport: &mut impl Transport,
    from: PeerId,
    key: &[u8],
    buffer: &mut impl Buffer,
    range: Range<usize>,
    receive: Handle,
) -> Result<(), ReadFailed> {
    let offset = range.start;
    let target = &mut buffer.as_mut_slice().ok_or(ReadFailed)?[range];
    let target = Region::new(target.as_mut_ptr(), target.len());
    // SAFETY: `Buffer` keeps the bytes in place. No receive finishes, even by failure, with a read in flight,
    // fragments are clipped to end before the range, and the engine drops its transport before its buffers.
    unsafe { transport.remote_memory().ok_or(ReadFailed)?.read(from, key, offset, target, ReadToken(receive.bits())) }
}
