//! Hearing doorbells, and fetching the work requests that they announce.
//!
//! A register is plain memory here, so a write may replace another before the card looks. Any write to a register
//! therefore makes the card read the doorbell record of every QP that uses it.

use std::time::Duration;

use super::blueflame::{Copies, Look};
use super::counters::Counter;
use super::qp::{Kind, state_name};
use super::rules::{Breach, breach, require};
use super::wqe::{BLOCK, Head, Piece, Request};
use super::{Card, ContextId, QpId};
use crate::abi::*;
use crate::host::uar::HALF;

/// Far longer than a busy machine keeps a thread between its store to the record and its store to the register.
const RING_WITHIN: Duration = Duration::from_secs(3);
/// libmlx5 packs doorbell records into pages, and one read takes all in a page.
const RECORD_PAGE: u64 = 4096;

#[derive(Default)]
pub struct Register {
    /// The QPs that ring here, in the order of their doorbell records' addresses.
    qps: Vec<(u64, QpId)>,
    pub copies: Copies,
}

impl Register {
    pub fn add(&mut self, record: u64, id: QpId) {
        self.qps.push((record + 4 * u64::from(MLX5_SND_DBR), id));
        self.qps.sort_unstable();
    }

    pub fn is_unused(&self) -> bool {
        self.qps.is_empty()
    }

    pub fn remove(&mut self, id: QpId) {
        self.qps.retain(|(_, other)| *other != id);
    }
}

impl Card {
    pub(super) fn hear_doorbells(&mut self) -> bool {
        let (mut heard, mut from) = (false, 0);
        while let Some((&id, _)) = self.contexts.range(from..).next() {
            heard |= self.hear_context(id);
            from = id + 1;
        }
        heard
    }

    pub(super) fn hear_context(&mut self, id: ContextId) -> bool {
        let context = &self.contexts[&id];
        let armed = context.uar.take_cq_doorbell();
        let mut rung = Vec::new();
        for &offset in context.registers.keys() {
            let heads = [offset, offset + HALF].map(|half| context.uar.take(half).map(|bytes| Head::read(&bytes)));
            if heads != [None; 2] {
                rung.push((
                    offset,
                    Look { heads, halves: [offset, offset + HALF].map(|half| context.uar.copy_half(half)) },
                ));
            }
        }
        for (offset, look) in &rung {
            self.hear_register(id, *offset, look);
        }
        if armed {
            self.hear_arming(id);
        }
        armed || !rung.is_empty()
    }

    /// The producer index of each QP on a register, or nothing if the process has ended.
    fn producer_indices(&mut self, id: ContextId, offset: usize) -> Option<Vec<(QpId, u16)>> {
        let context = &self.contexts[&id];
        let mut indices = Vec::new();
        for page in context.registers[&offset].qps.chunk_by(|a, b| a.0 / RECORD_PAGE == b.0 / RECORD_PAGE) {
            let (first, last) = (page[0].0, page[page.len() - 1].0);
            context.memory.read_whole_words(first, (last - first) as usize + 4, &mut self.records).ok()?;
            let index = |record: u64| u32::from_be(u32::from_prefix(&self.records[(record - first) as usize..])) as u16;
            indices.extend(page.iter().map(|&(record, qp)| (qp, index(record))));
        }
        Some(indices)
    }

    fn hear_register(&mut self, context: ContextId, offset: usize, look: &Look) {
        let Some(indices) = self.producer_indices(context, offset) else { return };
        for head in look.heads.iter().flatten() {
            self.count(context, Counter::Doorbells, 1);
            if let Err(breach) = self.check_doorbell(head, &indices) {
                self.report(context, &format!("QP {:#x}, doorbell for work request {}", head.qpn, head.index), breach);
            }
        }
        let (mut fetched, mut last) = (0, None);
        for (id, produced) in indices {
            let qp = &self.qps[&id];
            if qp.send.fetched != produced && qp.state != IBV_QPS_RESET {
                match self.fetch(id, produced) {
                    Ok(count) => (fetched, last) = (fetched + count, Some(id)),
                    Err(breach) => {
                        self.report_qp(id, breach);
                        self.qp_mut(id).send.fetched = produced;
                        self.enter_error(id);
                    }
                }
            }
        }
        self.check_blueflame(context, offset, look, last.filter(|_| fetched == 1));
    }

    fn check_doorbell(&self, head: &Head, indices: &[(QpId, u16)]) -> Result<(), Breach> {
        let &(id, produced) = indices
            .iter()
            .find(|(id, _)| id.1 == head.qpn)
            .ok_or_else(|| breach!(Doorbell, "no such QP uses the register that was written"))?;
        require!(self.qps[&id].state != IBV_QPS_RESET, SendState, "the QP is in RESET");
        let announced = produced.wrapping_sub(head.index).wrapping_sub(1) < 1 << 15;
        require!(announced, Doorbell, "the doorbell record still says {produced}");
        Ok(())
    }

    /// Reads blocks of the send ring, which may wrap. Returns nothing if the process has ended.
    pub(super) fn read_blocks(&self, id: QpId, index: u16, len: usize) -> Option<Vec<u8>> {
        let qp = &self.qps[&id];
        let offset = (u32::from(index) % qp.send_blocks) as usize * BLOCK;
        let first = len.min(qp.send_blocks as usize * BLOCK - offset);
        let mut bytes = vec![0; len];
        qp.memory.gather([(qp.send_ring + offset as u64, first), (qp.send_ring, len - first)], &mut bytes).ok()?;
        Some(bytes)
    }

    /// Returns the number of requests.
    fn fetch(&mut self, id: QpId, produced: u16) -> Result<usize, Breach> {
        let qp = &self.qps[&id];
        let (first, freed, blocks, context) = (qp.send.fetched, qp.send.freed, qp.send_blocks, qp.context);
        let (new, in_use) = (produced.wrapping_sub(first), produced.wrapping_sub(freed));
        let can_send = matches!(qp.state, IBV_QPS_RTS | IBV_QPS_SQE | IBV_QPS_ERR);
        require!(can_send, SendState, "work request {first} was rung in {}", state_name(qp.state));
        require!(
            u32::from(in_use.max(new)) <= blocks,
            SqOverrun,
            "work requests reach block {produced} in a ring of {blocks}, and completions have freed only up to {freed}"
        );
        let by_kind = match qp.kind {
            Kind::Rc => Counter::RcRequests,
            Kind::Ud => Counter::UdRequests,
            Kind::Dci | Kind::Dct => Counter::DcRequests,
        };
        let Some(bytes) = self.read_blocks(id, first, usize::from(new) * BLOCK) else { return Ok(0) };
        let (mut index, mut count) = (first, 0);
        while index != produced {
            let mut request = Request::cut(&bytes[usize::from(index.wrapping_sub(first)) * BLOCK..], index);
            if let Err(breach) = request.parse(&self.qps[&id], &self.devices[id.0].spec) {
                self.report_request(id, &request, breach);
                request.malformed = true;
            }
            if let Some((_, by_opcode)) = request.head.name() {
                self.count(context, by_opcode, 1);
            }
            let inline =
                request.pieces.iter().map(|piece| if let Piece::Inline(data) = piece { data.len() } else { 0 });
            self.count(context, Counter::InlineBytes, inline.sum::<usize>() as i64);
            self.count(context, by_kind, 1);
            self.count(context, Counter::FencedRequests, request.fenced.into());
            self.count(context, Counter::CompactAvs, request.target.is_compact.into());
            self.hold_request(id, &mut request);
            (index, count) = (request.end(), count + 1);
            self.qp_mut(id).send.requests.push_back(request);
        }
        let send = &mut self.qp_mut(id).send;
        (send.fetched, send.unrung_since) = (produced, None);
        self.active.insert(id);
        Ok(count)
    }

    fn has_unrung(&mut self, id: QpId) -> bool {
        let qp = &self.qps[&id];
        let fetched = qp.send.fetched;
        qp.send_blocks > 0
            && qp.state != IBV_QPS_RESET
            && self.read_record(qp.memory, qp.record, MLX5_SND_DBR).is_some_and(|produced| produced as u16 != fetched)
    }

    /// For a QP that is about to be reset or destroyed.
    pub(super) fn check_all_rung(&mut self, id: QpId) {
        self.settle_blueflame(id);
        if self.has_unrung(id) {
            let index = self.qps[&id].send.fetched;
            self.report_qp(
                id,
                breach!(NeverRung, "work request {index} is in the doorbell record, but was never rung"),
            );
        }
    }

    pub(super) fn audit_doorbell(&mut self, id: QpId) {
        let (unrung, now) = (self.has_unrung(id), self.now);
        let send = &mut self.qp_mut(id).send;
        send.unrung_since = unrung.then(|| send.unrung_since.unwrap_or(now));
        if send.unrung_since.is_some_and(|since| now - since > RING_WITHIN) {
            let index = send.fetched;
            self.hear_context(self.qps[&id].context);
            if self.qp_mut(id).send.unrung_since.take().is_some() {
                self.report_qp(
                    id,
                    breach!(NeverRung, "work request {index} has waited {RING_WITHIN:?} for its doorbell"),
                );
            }
        }
    }
}
