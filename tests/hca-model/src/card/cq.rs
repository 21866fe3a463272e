//! Completion queues.

use std::mem::offset_of;

use super::counters::Counter;
use super::locked::Footprint;
use super::rules::breach;
use super::tags::{Event, Report};
use super::{Card, ContextId, Handle};
use crate::abi::*;
use crate::host::dma::Memory;

/// A larger CQE ends with this one.
const CQE: usize = size_of::<mlx5_cqe64>();
/// The most that a 128-byte CQE carries. One of 64 bytes carries half as much.
pub const MAX_SCATTER: usize = 64;
/// A consumer index has 24 bits.
const INDEX_MASK: u32 = 0xff_ffff;
/// In `app`.
const TAG_MATCHING: u8 = 1;
const SOLICITED_BIT: u8 = 2;
/// In `flags_rqpn`, as libmlx5's `handle_responder` reads it.
const GRH_IN_BUFFER: u32 = 1 << 28;
const SERVICE_LEVEL_SHIFT: u32 = 24;
/// Fills what a card leaves undefined, so that nobody comes to rely on zeros.
pub const JUNK: u8 = 0xa5;

pub struct Cq {
    pub context: ContextId,
    /// How events name it.
    pub name: u64,
    pub channel: Option<Handle>,
    pub len: u32,
    pub entry_size: u32,
    memory: Memory,
    ring: u64,
    record: u64,
    ignores_overrun: bool,
    overrun: bool,
    produced: u32,
    /// As last read from the doorbell record.
    consumed: u32,
    /// The request for an event that stands, and the last that was served.
    armed: Option<u32>,
    served: Option<u32>,
}

#[derive(Clone, Default)]
pub struct Completion {
    pub opcode: u32,
    /// Of the send request, or zero for a receive.
    pub request_opcode: u32,
    pub qpn: u32,
    pub user_index: u32,
    pub index: u16,
    pub len: u32,
    /// In network order.
    pub immediate: [u8; 4],
    pub solicited: bool,
    pub source: Source,
    /// The syndrome and the vendor's code.
    pub error: Option<(u32, u8)>,
    /// A payload that travels in the CQE.
    pub data: Vec<u8>,
    pub tag: Option<Report>,
}

#[derive(Clone, Copy, Default)]
pub struct Source {
    pub lid: u16,
    pub qpn: u32,
    pub service_level: u8,
    pub has_grh: bool,
}

impl Completion {
    /// The bytes of a 128-byte CQE.
    fn encode(&self, owner: bool) -> [u8; 2 * CQE] {
        let mut entry = [JUNK; 2 * CQE];
        let mut put = |offset: usize, bytes: &[u8]| entry[CQE + offset..][..bytes.len()].copy_from_slice(bytes);
        put(0, &[0; CQE]);
        put(offset_of!(mlx5_cqe64, srqn_uidx), &self.user_index.to_be_bytes());
        put(offset_of!(mlx5_cqe64, sop_drop_qpn), &(self.request_opcode << 24 | self.qpn).to_be_bytes());
        put(offset_of!(mlx5_cqe64, wqe_counter), &self.index.to_be_bytes());
        if let Some((syndrome, vendor)) = self.error {
            put(offset_of!(mlx5_err_cqe, syndrome), &[syndrome as u8]);
            put(offset_of!(mlx5_err_cqe, vendor_err_synd), &[vendor]);
        } else {
            type Head = mlx5_cqe64__bindgen_ty_1__bindgen_ty_1;
            let Source { lid, qpn, service_level, has_grh } = self.source;
            let flags = (u32::from(has_grh) * GRH_IN_BUFFER) | (u32::from(service_level) << SERVICE_LEVEL_SHIFT);
            put(offset_of!(Head, slid), &lid.to_be_bytes());
            put(offset_of!(Head, flags_rqpn), &(flags | qpn).to_be_bytes());
            put(offset_of!(mlx5_cqe64, imm_inval_pkey), &self.immediate);
            put(offset_of!(mlx5_cqe64, byte_cnt), &self.len.to_be_bytes());
        }
        let matched = self.tag.filter(|report| !matches!(report.event, Event::Unexpected | Event::NoTag));
        if let Some(Report { event, entry, head }) = self.tag {
            put(offset_of!(mlx5_cqe64, app), &[TAG_MATCHING, event as u8]);
            put(offset_of!(mlx5_cqe64, app_info), &entry.to_be_bytes());
            if matched.is_some() {
                put(0, if event == Event::Expected { &[JUNK; 16] } else { &head });
                put(offset_of!(mlx5_cqe64, wqe_counter), &[JUNK; 2]);
            }
        }
        // The smaller payload takes the place of the fields that name the source.
        let (format, place) = match self.data.len() {
            0 => (0, &mut entry[..0]),
            len if len <= MAX_SCATTER / 2 && matched.is_none() => {
                (MLX5_INLINE_SCATTER_32, &mut entry[CQE..][..MAX_SCATTER / 2])
            }
            _ => (MLX5_INLINE_SCATTER_64, &mut entry[..MAX_SCATTER]),
        };
        place.fill(JUNK);
        place[..self.data.len()].copy_from_slice(&self.data);
        let flags = (u8::from(self.solicited) * SOLICITED_BIT) | u8::from(owner);
        entry[CQE + offset_of!(mlx5_cqe64, op_own)] = (self.opcode << 4 | format) as u8 | flags;
        entry
    }
}

impl Cq {
    pub fn footprint(&self) -> Footprint {
        let rings = self.ring..self.ring + u64::from(self.len * self.entry_size);
        Footprint { context: self.context, rings, record: self.record }
    }

    pub fn new(
        context: ContextId,
        memory: Memory,
        core: &ib_uverbs_ex_create_cq,
        driver: &mlx5_ib_create_cq,
        channel: Option<Handle>,
    ) -> Self {
        Self {
            context,
            name: core.user_handle,
            channel,
            len: (core.cqe + 1).next_power_of_two(),
            entry_size: driver.cqe_size,
            memory,
            ring: driver.buf_addr,
            record: driver.db_addr,
            ignores_overrun: core.flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN != 0,
            overrun: false,
            produced: 0,
            consumed: 0,
            armed: None,
            served: None,
        }
    }

    fn is_full(&self) -> bool {
        !self.ignores_overrun && self.produced.wrapping_sub(self.consumed) & INDEX_MASK >= self.len
    }
}

impl Card {
    /// Reads one big-endian word of a doorbell record. Returns nothing if its process has ended.
    pub(super) fn read_record(&mut self, memory: Memory, record: u64, word: u32) -> Option<u32> {
        memory.read_whole_words(record + 4 * u64::from(word), 4, &mut self.records).ok()?;
        Some(u32::from_be(u32::from_prefix(&self.records)))
    }

    fn cq_mut(&mut self, handle: Handle) -> &mut Cq {
        self.cqs.get_mut(&handle).expect("a CQ outlives its QPs")
    }

    pub(super) fn complete(&mut self, handle: Handle, completion: &Completion) {
        let cq = &self.cqs[&handle];
        let (context, memory) = (cq.context, cq.memory);
        if cq.is_full() {
            let Some(consumed) = self.read_record(memory, cq.record, 0) else { return };
            self.cq_mut(handle).consumed = consumed;
        }
        let cq = self.cq_mut(handle);
        if cq.overrun {
            return;
        }
        if cq.is_full() {
            cq.overrun = true;
            let (name, len, Completion { qpn, index, .. }) = (cq.name, cq.len, completion);
            let breach = breach!(CqOverrun, "all {len} entries are unread as QP {qpn:#x} completes request {index}");
            self.report(context, &format!("CQ {handle}"), breach);
            return self.raise(context, name, IBV_EVENT_CQ_ERR);
        }
        let entry = completion.encode(cq.produced & cq.len != 0);
        let (body, owner) = entry[entry.len() - cq.entry_size as usize..].split_at(cq.entry_size as usize - 1);
        let address = cq.ring + u64::from(cq.produced % cq.len) * u64::from(cq.entry_size);
        cq.produced = cq.produced.wrapping_add(1);
        // This fails only if the process has ended: libmlx5 frees a ring after destroying its queue.
        let _ = memory.scatter([(address, body), (address + body.len() as u64, owner)]);
        let urgent = completion.solicited || completion.error.is_some();
        if cq.armed.is_some_and(|request| urgent || request & MLX5_CQ_DB_REQ_NOT_SOL == 0) {
            self.notify(handle);
        }
        self.count(context, Counter::Completions, 1);
        self.count(context, Counter::ErrorCompletions, completion.error.is_some().into());
        self.count(context, Counter::ScatteredToCqe, (!completion.data.is_empty()).into());
    }

    /// All CQs of a context share one doorbell, so the records tell which of them are armed.
    pub(super) fn hear_arming(&mut self, context: ContextId) {
        let waiting = self.cqs.iter().filter(|(_, cq)| cq.context == context && cq.channel.is_some());
        for (handle, memory, record) in waiting.map(|(id, cq)| (*id, cq.memory, cq.record)).collect::<Vec<_>>() {
            let Some(request) = self.read_record(memory, record, 1) else { return };
            let cq = self.cq_mut(handle);
            if cq.served != Some(request) {
                cq.armed = Some(request);
                if request & MLX5_CQ_DB_REQ_NOT_SOL == 0 && (request ^ cq.produced) & INDEX_MASK != 0 {
                    self.notify(handle);
                }
            }
        }
    }

    fn notify(&mut self, handle: Handle) {
        let cq = self.cq_mut(handle);
        cq.served = cq.armed.take();
        let event = ib_uverbs_comp_event_desc { cq_handle: cq.name };
        if let Some((_, queue)) = cq.channel.and_then(|channel| self.channels.get_mut(&channel)) {
            queue.push(event.bytes());
        }
    }
}
