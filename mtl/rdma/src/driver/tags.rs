//! What a card that matches tags reads in a packet, is told of its list, and says in a CQE.

use super::{Fault, Sge};
use rustmx_verbs_sys::abi::{IBV_TMH_EAGER, IBV_TMH_FIN, IBV_TMH_RNDV};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The TMH, which starts each packet that has a tag. The first byte of any other is zero.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct TagHeader {
    pub opcode: u8,
    reserved: [u8; 3],
    /// The sender's own. With the tag, it is all that a receiver sees of a packet that matches.
    pub context: U32,
    pub tag: U64,
}

impl TagHeader {
    pub const EAGER: u8 = IBV_TMH_EAGER as u8;
    pub const RENDEZVOUS: u8 = IBV_TMH_RNDV as u8;
    pub const FINISHED: u8 = IBV_TMH_FIN as u8;

    pub fn new(opcode: u8, context: u32, tag: u64) -> Self {
        Self { opcode, reserved: [0; 3], context: context.into(), tag: tag.into() }
    }

    /// With the RVH, which tells the card where to read.
    pub fn rendezvous(context: u32, tag: u64, from: Sge) -> Vec<u8> {
        let header = Self::new(Self::RENDEZVOUS, context, tag);
        [header.as_bytes(), &from.address.to_be_bytes(), &from.key.to_be_bytes(), &from.len.to_be_bytes()].concat()
    }
}

/// One request to the list. A `count` is that of the unexpected messages which have been dealt with.
#[derive(Clone, Copy)]
pub enum Change {
    /// Fills the entry that the last append named as `next`, or at first entry 0.
    Append {
        next: u16,
        tag: u64,
        mask: u64,
        into: Sge,
        count: u16,
    },
    Remove {
        entry: u16,
    },
    Sync {
        count: u16,
    },
}

pub enum TagCqe<'a> {
    /// A packet with a tag that matched nothing. The card has counted it, even if it did not all arrive.
    Unexpected(Result<&'a [u8], Fault>),
    /// News of an entry: a packet has matched it, or the card has finished with it, or both.
    Entry {
        index: u16,
        matched: Option<TagHeader>,
        /// It is a rendezvous that the card leaves to us.
        declined: bool,
        finished: Option<Result<Landing<'a>, Fault>>,
    },
    /// The oldest change is done. Only a removal can fail. `count` is the card's own.
    Changed { succeeded: bool, count: u16 },
}

#[derive(Clone, Copy)]
pub enum Landing<'a> {
    /// This many bytes are in the entry's buffer.
    InPlace(usize),
    /// They came in the CQE.
    Inline(&'a [u8]),
}
