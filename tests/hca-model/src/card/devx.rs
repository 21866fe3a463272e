//! The firmware commands of a thin DEVX: the card's capabilities, and the states of QPs that verbs have made.
//!
//! No installed header has these layouts. A field is its first bit and its width, counted from the most significant.

use rustix::io::Errno;

use super::qp::Kind;
use super::rules::{Refusal, require};
use super::{Card, ContextId, QpId};
use crate::abi::*;

type Field = (usize, usize);

const OPCODE: Field = (0, 16);
const OP_MOD: Field = (0x30, 16);
const QUERY_HCA_CAP: u32 = 0x100;
const RST2INIT_QP: u32 = 0x502;
const INIT2RTR_QP: u32 = 0x503;
const RTR2RTS_QP: u32 = 0x504;
const TO_ERR_QP: u32 = 0x507;
const TO_RST_QP: u32 = 0x50a;

/// Bytes before the capabilities in an answer, and theirs that are in use.
const ANSWER_HEADER: usize = 16;
const CAPABILITIES: usize = 256;
const GENERAL_CAPS: u32 = 0;
const ODP_CAPS: u32 = 2;
const ATOMIC_CAPS: u32 = 3;

const LOG_MAX_RA_REQ_DC: Field = (0x12a, 6);
const LOG_MAX_MSG: Field = (0x1c3, 5);
const CQE_VERSION: Field = (0x1fc, 4);
const COMPACT_ADDRESS_VECTOR: Field = (0x200, 1);
const DCT: Field = (0x21a, 1);
const ATOMIC: Field = (0x21e, 1);
const PG: Field = (0x227, 1);
/// Send, receive, write, read, atomic and SRQ receive.
const RC_ODP: Field = (0x80, 6);
const UD_ODP: Field = (0xc0, 6);
const DC_ODP: Field = (0x100, 6);
const ATOMIC_REQ_8B_ENDIANNESS_MODE: Field = (0x40, 2);
/// From the lowest bit: compare-swap, fetch-add, and their masked forms.
const ATOMIC_OPERATIONS: Field = (0x90, 16);
const ATOMIC_SIZE_QP: Field = (0xb0, 16);
const ATOMIC_SIZE_DC: Field = (0xd0, 16);
const FETCH_ADD_PCI_ATOMIC: Field = (0x280, 16);
const COMPARE_SWAP_PCI_ATOMIC: Field = (0x2a0, 16);

const QPN: Field = (0x48, 24);
/// Where the QP context starts in a command, and its primary path in that.
const QPC: usize = 0xc0;
const PATH: usize = QPC + 0xc0;
const MTU: Field = (QPC + 0x40, 3);
const REMOTE_QPN: Field = (QPC + 0xa8, 24);
const LOG_SRA_MAX: Field = (QPC + 0x388, 3);
const RETRY_COUNT: Field = (QPC + 0x38d, 3);
const RNR_RETRY: Field = (QPC + 0x390, 3);
const NEXT_SEND_PSN: Field = (QPC + 0x3c8, 24);
const LOG_RRA_MAX: Field = (QPC + 0x488, 3);
const RIGHTS: [(Field, u32); 3] = [
    ((QPC + 0x490, 1), IBV_ACCESS_REMOTE_READ),
    ((QPC + 0x491, 1), IBV_ACCESS_REMOTE_WRITE),
    ((QPC + 0x492, 1), IBV_ACCESS_REMOTE_ATOMIC),
];
const MIN_RNR_NAK: Field = (QPC + 0x4a3, 5);
const NEXT_RCV_PSN: Field = (QPC + 0x4a8, 24);
const PKEY_INDEX: Field = (PATH + 0x10, 16);
const GRH: Field = (PATH + 0x28, 1);
const RLID: Field = (PATH + 0x30, 16);
const ACK_TIMEOUT: Field = (PATH + 0x40, 5);
const SRC_ADDR_INDEX: Field = (PATH + 0x48, 8);
const RGID: usize = PATH + 0x80;
const SL: Field = (PATH + 0x124, 4);
const VHCA_PORT_NUM: Field = (PATH + 0x128, 8);

/// What lies past the command's end reads as zero.
fn get(bytes: &[u8], (first, width): Field) -> u32 {
    let bit = |at: usize| bytes.get(at / 8).map_or(0, |byte| u32::from(byte >> (7 - at % 8) & 1));
    (first..first + width).fold(0, |value, at| value << 1 | bit(at))
}

fn set(bytes: &mut [u8], (first, width): Field, value: u32) {
    for (shift, at) in (first..first + width).rev().enumerate() {
        bytes[at / 8] |= (value >> shift & 1) as u8 * (0x80 >> (at % 8));
    }
}

impl Card {
    pub(super) fn query_capabilities(&self, context: ContextId, command: &[u8]) -> Result<Vec<u8>, Errno> {
        let spec = self.spec_of(context);
        let (sizes, pci_sizes) = (if spec.masked_atomics { 4 | 8 } else { 8 }, u32::from(spec.pci_atomics) * 0b11);
        let fields = match (get(command, OPCODE), get(command, OP_MOD) >> 1) {
            (QUERY_HCA_CAP, GENERAL_CAPS) => vec![
                (LOG_MAX_RA_REQ_DC, spec.dc_reads.ilog2()),
                (LOG_MAX_MSG, spec.max_message.ilog2()),
                (CQE_VERSION, 1),
                (COMPACT_ADDRESS_VECTOR, spec.compact_avs.into()),
                (DCT, spec.dc.into()),
                (ATOMIC, spec.atomics.into()),
                (PG, spec.paging.into()),
            ],
            (QUERY_HCA_CAP, ODP_CAPS) if spec.paging => {
                vec![(RC_ODP, 0b11_1111), (UD_ODP, 0b10_0000), (DC_ODP, 0b10_1111)]
            }
            (QUERY_HCA_CAP, ATOMIC_CAPS) if spec.atomics => vec![
                (ATOMIC_REQ_8B_ENDIANNESS_MODE, 1),
                (ATOMIC_OPERATIONS, if spec.masked_atomics { 0b1111 } else { 0b11 }),
                (ATOMIC_SIZE_QP, sizes),
                (ATOMIC_SIZE_DC, sizes),
                (FETCH_ADD_PCI_ATOMIC, pci_sizes),
                (COMPARE_SWAP_PCI_ATOMIC, pci_sizes),
            ],
            (QUERY_HCA_CAP, _) => Vec::new(),
            _ => return Err(Errno::OPNOTSUPP),
        };
        let mut answer = vec![0; ANSWER_HEADER + CAPABILITIES];
        fields.into_iter().for_each(|(field, value)| set(&mut answer[ANSWER_HEADER..], field, value));
        Ok(answer)
    }

    /// Words the command as verbs would, so that the same rules apply.
    pub(super) fn modify_by_firmware(&mut self, id: QpId, command: &[u8]) -> Result<(), Refusal> {
        let (word, byte) = (|field| get(command, field), |field| get(command, field) as u8);
        require!(word(QPN) == id.1, AttributeValue, "the command for QP {:#x} names {:#x}", id.1, word(QPN));
        let connected = if self.qps[&id].kind == Kind::Rc { u32::MAX } else { 0 };
        let path = IBV_QP_AV | IBV_QP_MIN_RNR_TIMER | IBV_QP_ACCESS_FLAGS;
        let peer = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
        let sending = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
        let (state, mask) = match word(OPCODE) {
            RST2INIT_QP => (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | (IBV_QP_ACCESS_FLAGS & connected)),
            INIT2RTR_QP => (IBV_QPS_RTR, IBV_QP_PATH_MTU | ((path | peer) & connected)),
            RTR2RTS_QP => (IBV_QPS_RTS, sending),
            TO_ERR_QP => (IBV_QPS_ERR, 0),
            TO_RST_QP => (IBV_QPS_RESET, 0),
            _ => return Err(Errno::OPNOTSUPP.into()),
        };
        let dest = ib_uverbs_qp_dest {
            dgid: std::array::from_fn(|index| byte((RGID + 8 * index, 8))),
            dlid: word(RLID) as u16,
            sgid_index: byte(SRC_ADDR_INDEX),
            sl: byte(SL),
            is_global: byte(GRH) | u8::from(self.devices[id.0].spec.roce),
            port_num: byte(VHCA_PORT_NUM),
            ..Default::default()
        };
        let request = ib_uverbs_modify_qp {
            attr_mask: IBV_QP_STATE | mask,
            qp_state: state as u8,
            dest,
            pkey_index: word(PKEY_INDEX) as u16,
            port_num: byte(VHCA_PORT_NUM),
            qp_access_flags: RIGHTS.into_iter().map(|(field, right)| word(field) * right).sum(),
            path_mtu: byte(MTU),
            dest_qp_num: word(REMOTE_QPN),
            rq_psn: word(NEXT_RCV_PSN),
            sq_psn: word(NEXT_SEND_PSN),
            max_rd_atomic: 1 << byte(LOG_SRA_MAX),
            max_dest_rd_atomic: 1 << byte(LOG_RRA_MAX),
            min_rnr_timer: byte(MIN_RNR_NAK),
            timeout: byte(ACK_TIMEOUT),
            retry_cnt: byte(RETRY_COUNT),
            rnr_retry: byte(RNR_RETRY),
            ..Default::default()
        };
        self.modify(id, &request)
    }
}
