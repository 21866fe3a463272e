//! The format of a UD packet.

use crate::driver::Fill;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const HEADER_LEN: usize = size_of::<Header>();

#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub struct Header {
    /// See [`pair_key`].
    pub key: U64,
    pub sequence: U32,
    /// The sequence number that the sender expects next.
    pub ack: U32,
    pub flags: U32,
}

impl Header {
    /// Writes the header and has `fill` write the body. Returns the packet's length.
    #[inline(always)]
    pub fn write(self, packet: &mut [u8], fill: impl Fill) -> usize {
        let (header, body) = packet.split_at_mut(HEADER_LEN);
        header.copy_from_slice(self.as_bytes());
        HEADER_LEN + fill(body)
    }
}

/// The receiver should acknowledge at once.
pub const ACK_NOW: u32 = 1;
/// The frame goes on in the next packet.
pub const MORE: u32 = 2;
/// The body is the sender's address. It is numbered like any other packet, and is the first in its direction.
/// Later ones are keepalives.
pub const HELLO: u32 = 4;
/// Not numbered. The body is a little-endian `u128`, whose bit `n` says that packet `ack + n` has arrived.
pub const BARE_ACK: u32 = 8;
/// With `BARE_ACK`: the sender lives, but refuses packets for want of memory.
pub const BUSY: u32 = 16;
/// With `BARE_ACK`: the packets that were refused are welcome now.
pub const RESEND: u32 = 32;

/// Just short of the wrap, so that every busy job crosses it and none meets it first after hours.
pub const FIRST_SEQUENCE: u32 = u32::MAX - 500;

/// Names a direction between two ends by their random tokens. A packet of another job has a key that we do not know.
pub fn pair_key(from: u64, to: u64) -> u64 {
    from.wrapping_add(to.wrapping_mul(2))
}

/// The token that [`pair_key`] was given first.
pub fn sender_of(key: u64, to: u64) -> u64 {
    key.wrapping_sub(to.wrapping_mul(2))
}
