//! The header of an RC or DC packet: credits (2 bytes), kind (2), and on DC the sender's token (8).
//!
//! Even the longer one leaves 20 bytes for a frame in the 32 that a CQE can carry. A card that matches tags
//! takes a packet's first byte for its opcode. There the first four are big-endian, so that it is zero.

use super::ReliableService;
use crate::driver::{Driver, Fill};

const CONTROL: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketKind {
    /// Costs its sender one credit.
    Frame,
    /// Only returns credits, perhaps none.
    Grant,
    /// The sender's address, ahead of its first packet on DC.
    Hello,
}

pub const fn header_len<S: ReliableService>() -> usize {
    if S::NAMES_SENDER { CONTROL + size_of::<u64>() } else { CONTROL }
}

/// To or from a little-endian word of the packet.
fn reorder<S: ReliableService>(control: u32) -> u32 {
    if S::Driver::MATCHES_TAGS { control.swap_bytes() } else { control }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The credits returned, and above them the kind. For a frame it is just the credits.
    pub control: u32,
    /// The sender's token or, if packets do not bear that, the number of the QP that received it.
    pub sender: u64,
}

impl Header {
    pub fn new(kind: PacketKind, credits: u16, sender: u64) -> Self {
        Self { control: (kind as u32) << u16::BITS | u32::from(credits), sender }
    }

    pub fn kind(self) -> Option<PacketKind> {
        [PacketKind::Frame, PacketKind::Grant, PacketKind::Hello].get((self.control >> u16::BITS) as usize).copied()
    }

    /// Writes the header and has `fill` write the body. Returns the packet's length.
    #[inline(always)]
    pub fn write<S: ReliableService>(self, packet: &mut [u8], fill: impl Fill) -> usize {
        let (header, body) = packet.split_at_mut(header_len::<S>());
        header[..CONTROL].copy_from_slice(&reorder::<S>(self.control).to_le_bytes());
        if S::NAMES_SENDER {
            header[CONTROL..].copy_from_slice(&self.sender.to_le_bytes());
        }
        header.len() + fill(body)
    }

    /// Splits a packet that arrived on `qpn`.
    pub fn parse<S: ReliableService>(qpn: u32, packet: &[u8]) -> Option<(Self, &[u8])> {
        let (control, rest) = packet.split_first_chunk::<CONTROL>()?;
        let (sender, body) = match S::NAMES_SENDER {
            true => rest.split_first_chunk().map(|(token, body)| (u64::from_le_bytes(*token), body))?,
            false => (qpn.into(), rest),
        };
        Some((Self { control: reorder::<S>(u32::from_le_bytes(*control)), sender }, body))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::tests::seeded;
    use crate::{dc::Dc, driver::mlx5::Mlx5, rc::Rc};
    use proptest::prelude::*;

    fn survives<S: ReliableService>(bytes: &[u8]) {
        let Some((header, body)) = Header::parse::<S>(7, bytes) else {
            return assert!(bytes.len() < header_len::<S>());
        };
        let mut again = vec![0; bytes.len()];
        header.write::<S>(&mut again, crate::driver::copy_of(body));
        assert_eq!(again, bytes);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_bytes_parse_or_are_too_short(bytes in prop::collection::vec(any::<u8>(), 0..40)) {
            survives::<Rc<Mlx5>>(&bytes);
            survives::<Rc<Mlx5<true>>>(&bytes);
            survives::<Dc>(&bytes);
        }
    }
}
