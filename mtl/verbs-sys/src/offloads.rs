//! What a card can do beyond sends and reads.

use crate::Context;
use crate::abi::*;
use crate::handle::check;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    /// Fetch-add and compare-swap, on 8 bytes.
    pub atomics: bool,
    /// mlx5's masked forms, on 4 and 8 bytes.
    pub masked_atomics: bool,
    /// The bus does its atomics, so only a fence keeps them in order.
    pub bus_atomics: bool,
    pub compact_avs: bool,
    /// The `IBV_ODP_SUPPORT_` bits of the operations that may fault.
    pub rc_paging: u32,
    pub dc_paging: u32,
    /// The entries of a tag list on RC, or zero.
    pub tags: u32,
}

/// A field of the answer to QUERY_HCA_CAP: its first bit, counted from the most significant, and its width.
/// No installed header has these.
type Field = (usize, usize);

const GENERAL: u8 = 0;
const COMPACT_ADDRESS_VECTOR: Field = (0x200, 1);

const PAGING: u8 = 2;
const DC_OPERATIONS: [(Field, u32); 3] =
    [((0x102, 1), IBV_ODP_SUPPORT_WRITE), ((0x103, 1), IBV_ODP_SUPPORT_READ), ((0x104, 1), IBV_ODP_SUPPORT_ATOMIC)];

const ATOMICS: u8 = 3;
const HOST_ORDER_MODE: Field = (0x40, 2);
const OPERATIONS: Field = (0x90, 16);
const SIZES: [Field; 2] = [(0xb0, 16), (0xd0, 16)];
const BUS_SIZES: [Field; 2] = [(0x280, 16), (0x2a0, 16)];

/// One group of an mlx5 card's capabilities. All are zero if it cannot be asked.
struct Capabilities(Vec<u8>);

impl Capabilities {
    fn get(&self, (first, width): Field) -> u32 {
        let bit = |at: usize| self.0.get(at / 8).map_or(0, |byte| u32::from(byte >> (7 - at % 8) & 1));
        (first..first + width).fold(0, |value, at| value << 1 | bit(at))
    }
}

impl Context {
    /// It asks the card's firmware, so keep the answer.
    pub fn offloads(&self) -> Offloads {
        let attributes = self.extended_attributes();
        let level = attributes.orig_attr.atomic_cap;
        let atomics = self.capabilities(ATOMICS, level != IBV_ATOMIC_NONE);
        let bus_atomics = level == IBV_ATOMIC_GLOB || BUS_SIZES.iter().any(|&sizes| atomics.get(sizes) != 0);
        let has_widths = SIZES.iter().all(|&sizes| atomics.get(sizes) & (4 | 8) == 4 | 8);
        let has_masks = atomics.get(OPERATIONS) & 0b1111 == 0b1111 && atomics.get(HOST_ORDER_MODE) == 1;
        let pages = attributes.odp_general_caps & u64::from(IBV_ODP_SUPPORT) != 0;
        let paging = self.capabilities(PAGING, pages);
        Offloads {
            atomics: level != IBV_ATOMIC_NONE,
            masked_atomics: has_masks && has_widths && !bus_atomics,
            bus_atomics,
            compact_avs: self.capabilities(GENERAL, true).get(COMPACT_ADDRESS_VECTOR) == 1,
            rc_paging: if pages { attributes.rc_odp_caps } else { 0 },
            dc_paging: DC_OPERATIONS.iter().map(|&(field, bit)| paging.get(field) * bit).sum(),
            tags: if attributes.tm_flags & IBV_TM_CAP_RC != 0 { attributes.max_num_tags } else { 0 },
        }
    }

    /// Those that this libibverbs does not know are zero.
    fn extended_attributes(&self) -> ibv_device_attr_ex {
        let mut attributes = ibv_device_attr_ex::default();
        let (context, size) = (self.raw.as_ptr(), size_of_val(&attributes));
        let query = self.extended(QUERY_DEVICE_EX);
        // SAFETY: the context is open, the input is optional, and the verb fills only the size that it is told.
        match query.and_then(|query| check(unsafe { query(context, std::ptr::null(), &mut attributes, size) })) {
            Ok(()) => attributes,
            Err(_) => ibv_device_attr_ex { orig_attr: self.attributes().unwrap_or_default(), ..Default::default() },
        }
    }

    fn capabilities(&self, group: u8, worth_asking: bool) -> Capabilities {
        const HEADER: usize = 16;
        // Opcode 0x100, and the group's current values rather than its most.
        let command = [1, 0, 0, 0, 0, 0, 0, group << 1 | 1, 0, 0, 0, 0, 0, 0, 0, 0];
        let mut answer = vec![0; HEADER + 4096];
        let devx = self.library.devx.as_ref().filter(|_| worth_asking && self.mlx5().is_ok());
        // SAFETY: the context is libmlx5's, and each buffer has its length. The kernel allows any context this command.
        let answered = devx.is_some_and(|devx| unsafe {
            let (context, len) = (self.raw.as_ptr(), answer.len());
            (devx.mlx5dv_devx_general_cmd)(context, command.as_ptr(), command.len(), answer.as_mut_ptr(), len) == 0
        });
        Capabilities(if answered { answer.split_off(HEADER) } else { Vec::new() })
    }
}
