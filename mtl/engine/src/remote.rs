//! Lets a transport reach buffers between calls.
#![allow(unsafe_code)]

use std::ops::Range;

use rustmx_fabric::{GpuWay, gpu_way};
use rustmx_memory::gpu;
use rustmx_transport::{Exposure, Lane, PeerId, ReadFailed, ReadToken, Reads, Region, RemoteKey, Transport};

use crate::buffer::Buffer;
use crate::slab::Handle;

/// A card may put what a short read brings in its completion, for the processor to copy, which here it cannot.
const SHORTEST_GPU_READ: usize = 4 << 10;

/// The send keeps its buffer until the exposure is withdrawn: see `State::finish_send`.
pub fn expose(transport: &mut impl Transport, reader: PeerId, buffer: &impl Buffer) -> Option<(Exposure, RemoteKey)> {
    let bytes = buffer.as_slice()?;
    // SAFETY: `Buffer` keeps the bytes in place. The call that finishes the send also withdraws the exposure, before
    // the caller can take the buffer back, and the engine drops its transport before its buffers.
    unsafe { transport.remote_memory()?.expose(reader, Region::new(bytes.as_ptr(), bytes.len())) }
}

/// The same for GPU memory. A key for a neighbour's GPU is no transport's, and so has no exposure.
pub fn expose_gpu(
    transport: &mut impl Transport,
    reader: PeerId,
    lane: &Lane,
    buffer: &mut gpu::Buffer,
) -> Option<(Option<Exposure>, RemoteKey)> {
    let len = buffer.size();
    match (gpu_way(lane), lane.reads) {
        (GpuWay::Mapping, _) if len > lane.eager_limit as usize => Some((None, buffer.export()?.into())),
        (GpuWay::Card, Reads::From(least)) if len >= least as usize => {
            let region = Region { address: buffer.lend(0..len)?.start, len };
            // SAFETY: as in `expose`, and only a card will reach the bytes.
            let (exposure, key) = unsafe { transport.remote_memory()?.expose(reader, region) }?;
            Some((Some(exposure), key))
        }
        _ => None,
    }
}

/// Leaves the buffer's registration in the transport's cache.
pub fn register(transport: &mut impl Transport, reader: PeerId, buffer: &impl Buffer) {
    if let Some((exposure, _)) = expose(transport, reader, buffer) {
        transport.remote_memory().expect("it made the exposure").withdraw(reader, exposure);
    }
}

/// The receive keeps its buffer, and leaves `range` alone, until the read finishes: see `Transfer::reading`.
/// A buffer on a GPU may be given only to a card.
pub fn read(
    transport: &mut impl Transport,
    from: PeerId,
    key: &[u8],
    buffer: &mut impl Buffer,
    range: Range<usize>,
    receive: Handle,
) -> Result<(), ReadFailed> {
    let offset = range.start;
    let (len, target) = (range.len(), buffer.as_mut_slice().map(|all| all[range.clone()].as_mut_ptr()));
    let target = match (target, buffer.gpu()) {
        (Some(start), _) => Region::new(start, len),
        (None, Some(gpu)) if len >= SHORTEST_GPU_READ => {
            Region { address: gpu.lend(range).ok_or(ReadFailed)?.start, len }
        }
        _ => return Err(ReadFailed),
    };
    // SAFETY: `Buffer` keeps the bytes in place. No receive finishes, even by failure, with a read in flight,
    // fragments are clipped to end before the range, and the engine drops its transport before its buffers.
    unsafe { transport.remote_memory().ok_or(ReadFailed)?.read(from, key, offset, target, ReadToken(receive.bits())) }
}
