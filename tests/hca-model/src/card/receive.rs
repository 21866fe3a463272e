//! Receive queues, shared or not. The card reads every posted request ahead of its use, as hardware may.

use std::collections::VecDeque;

use super::cq::Completion;
use super::locked::Footprint;
use super::memory::{Scope, Span, Use};
use super::qp::Kind;
use super::rules::{Breach, require};
use super::tags::{Event, Report, TagList};
use super::{Card, ContextId, Handle, QpId};
use crate::abi::*;
use crate::host::dma::Memory;

const SEGMENT: usize = size_of::<mlx5_wqe_data_seg>();
const LINK: usize = size_of::<mlx5_wqe_srq_next_seg>();
/// Slots are read this many bytes at a time: a page costs the kernel no more than a slot does.
const WINDOW: usize = 4096;
/// An SRQ with a tag list takes no message while it has only this many receives.
const KEPT_FOR_TAGS: usize = 32;

pub struct Receive {
    /// What the CQE will say: a slot of an SRQ, or a count.
    pub index: u16,
    pub list: Vec<Span>,
    /// Present if its SRQ has a tag list.
    pub tag: Option<Report>,
}

impl Receive {
    /// Whether it is an entry of the tag list, and so no slot.
    pub fn is_tagged(&self) -> bool {
        self.tag.is_some_and(|report| !matches!(report.event, Event::Unexpected | Event::NoTag))
    }
}

pub struct ReceiveRing {
    pub address: u64,
    len: u32,
    stride: usize,
    /// The doorbell record's count, as far as it has been read.
    seen: u16,
    posted: VecDeque<Receive>,
}

impl ReceiveRing {
    pub fn new(address: u64, len: u32, stride: usize) -> Self {
        Self { address, len, stride, seen: 0, posted: VecDeque::new() }
    }

    pub fn end(&self) -> u64 {
        self.address + u64::from(self.len) * self.stride as u64
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.address, self.len, self.stride);
    }

    /// Returns nothing if the process has ended.
    fn slot<'w>(&self, memory: Memory, slot: u32, window: &'w mut (u64, Vec<u8>)) -> Option<&'w [u8]> {
        let offset = slot as usize * self.stride;
        let start = self.address + (offset / WINDOW * WINDOW) as u64;
        if window.0 != start {
            *window = (start, vec![0; WINDOW.min((self.end() - start) as usize)]);
            memory.read(start, &mut window.1).ok()?;
        }
        window.1.get(offset % WINDOW..)?.get(..self.stride)
    }

    fn post(&mut self, index: u16, segments: &[u8]) {
        let list = segments.chunks(SEGMENT).map(Span::of_segment).take_while(|span| span.key != MLX5_INVALID_LKEY);
        self.posted.push_back(Receive { index, list: list.collect(), tag: None });
        self.seen = self.seen.wrapping_add(1);
    }

    fn read_ahead(&mut self, memory: Memory, count: u16) -> Result<(), Breach> {
        let (new, len) = (count.wrapping_sub(self.seen), self.len);
        let held = self.posted.len() + usize::from(new);
        require!(held <= len as usize, RqOverrun, "the doorbell record ({count}) posts {held} receives to {len} slots");
        let mut window = Default::default();
        for _ in 0..new {
            let Some(slot) = self.slot(memory, u32::from(self.seen) % len, &mut window) else { break };
            self.post(self.seen, slot);
        }
        Ok(())
    }
}

pub struct Srq {
    pub context: ContextId,
    pub domain: Handle,
    /// How events name it.
    pub name: u64,
    pub limit: u32,
    pub max_segments: u32,
    pub tags: Option<TagList>,
    memory: Memory,
    record: u64,
    ring: ReceiveRing,
    /// The slot that the last posted one links to.
    next: u16,
    /// The slots that are posted and not yet completed.
    held: Vec<bool>,
}

impl Srq {
    pub fn new(
        context: ContextId,
        memory: Memory,
        domain: Handle,
        core: &ib_uverbs_create_srq,
        driver: &mlx5_ib_create_srq,
    ) -> Self {
        let len = (core.max_wr + 1).next_power_of_two();
        let stride = (LINK + SEGMENT * core.max_sge.max(1) as usize).next_power_of_two();
        Self {
            context,
            domain,
            name: core.user_handle,
            limit: 0,
            max_segments: core.max_sge,
            tags: None,
            memory,
            record: driver.db_addr,
            ring: ReceiveRing::new(driver.buf_addr, len, stride),
            next: 0,
            held: vec![false; len as usize],
        }
    }

    pub fn footprint(&self) -> Footprint {
        Footprint { context: self.context, rings: self.ring.address..self.ring.end(), record: self.record }
    }

    pub fn len(&self) -> u32 {
        self.ring.len
    }

    pub fn release(&mut self, receive: &Receive) {
        match (receive.tag, &mut self.tags) {
            (Some(report), Some(list)) if receive.is_tagged() => list.release(report.entry),
            _ => self.held[usize::from(receive.index)] = false,
        }
    }

    fn read_ahead(&mut self, count: u16) -> Result<(), Breach> {
        let (new, len) = (count.wrapping_sub(self.ring.seen), self.len());
        let held = self.ring.posted.len() + usize::from(new);
        require!(
            held < len as usize,
            SrqOverrun,
            "the doorbell record ({count}) posts {held} receives to {len} slots, of which one must stay as the tail"
        );
        let mut window = Default::default();
        for _ in 0..new {
            let (index, number) = (self.next, self.ring.seen);
            require!(u32::from(index) < len, SrqLink, "receive {number} is linked to slot {index}, of {len}");
            require!(
                !self.held[usize::from(index)],
                SrqLink,
                "receive {number} is linked to slot {index}, still posted"
            );
            let Some(slot) = self.ring.slot(self.memory, index.into(), &mut window) else { break };
            self.next = u16::from_be(mlx5_wqe_srq_next_seg::from_prefix(slot).next_wqe_index);
            self.held[usize::from(index)] = true;
            self.ring.post(index, &slot[LINK..]);
        }
        Ok(())
    }
}

impl Card {
    pub(super) fn read_srq(&mut self, handle: Handle) {
        let &Srq { context, memory, record, .. } = &self.srqs[&handle];
        let Some(count) = self.read_record(memory, record, 0) else { return };
        if let Some(Err(breach)) = self.srqs.get_mut(&handle).map(|srq| srq.read_ahead(count as u16)) {
            self.report(context, &format!("SRQ {handle}"), breach);
        }
    }

    pub(super) fn read_receive_ring(&mut self, id: QpId) {
        let qp = &self.qps[&id];
        let memory = qp.memory;
        // libmlx5 clears the record after the command that resets the QP.
        if qp.receive.len > 0
            && qp.state != IBV_QPS_RESET
            && let Some(count) = self.read_record(memory, qp.record, MLX5_RCV_DBR)
            && let Err(breach) = self.qp_mut(id).receive.read_ahead(memory, count as u16)
        {
            self.report_qp(id, breach);
        }
    }

    pub(super) fn take_receive(&mut self, id: QpId) -> Option<Receive> {
        let qp = &self.qps[&id];
        let Some(handle) = qp.srq else {
            if qp.receive.posted.is_empty() {
                self.read_receive_ring(id);
            }
            return self.qp_mut(id).receive.posted.pop_front();
        };
        let srq = &self.srqs[&handle];
        let kept = if srq.tags.is_some() { KEPT_FOR_TAGS } else { 0 };
        if srq.ring.posted.len() <= kept.max(srq.limit as usize) {
            self.read_srq(handle);
        }
        let srq = self.srqs.get_mut(&handle).filter(|srq| srq.ring.posted.len() > kept)?;
        let receive = srq.ring.posted.pop_front()?;
        if srq.ring.posted.len() < srq.limit as usize {
            srq.limit = 0;
            let (context, name) = (srq.context, srq.name);
            self.raise(context, name, IBV_EVENT_SRQ_LIMIT_REACHED);
        }
        Some(receive)
    }

    /// An SRQ's buffers belong to its own protection domain.
    pub(super) fn receive_scope(&self, id: QpId) -> Scope {
        let qp = &self.qps[&id];
        (id.0, qp.srq.map_or(qp.domain, |srq| self.srqs[&srq].domain))
    }

    /// Checks the whole list, also where this message is too short to reach.
    pub(super) fn check_receive(&self, id: QpId, receive: &Receive, len: u64) -> Result<(), Breach> {
        let scope = self.receive_scope(id);
        for &span in &receive.list {
            require!(span.len > 0, ZeroLength, "a pointer segment has length 0, which a card reads as 2 GiB");
            match self.qps[&id].kind {
                Kind::Ud => self.check_pinned(scope, span, "a UD QP's receive")?,
                _ if receive.is_tagged() => self.check_pinned(scope, span, "an entry of a tag list")?,
                _ => drop(self.translate(scope, span, Use::LocalWrite)?),
            }
        }
        let room: u64 = receive.list.iter().map(|span| span.len).sum();
        require!(len <= room, ReceiveLength, "{len} bytes arrived for a buffer of {room}");
        Ok(())
    }

    pub(super) fn complete_receive(&mut self, id: QpId, receive: &Receive, completion: Completion) {
        let qp = &self.qps[&id];
        let completion = Completion { qpn: qp.number, user_index: qp.user_index, index: receive.index, ..completion };
        if let Some(srq) = qp.srq.and_then(|srq| self.srqs.get_mut(&srq)) {
            srq.release(receive);
        }
        if let Some(report) = receive.tag {
            return self.complete_tagged(id, report, completion);
        }
        let cq = qp.init.recv_cq_handle;
        self.land_writes(id.0);
        self.complete(cq, &completion);
    }

    pub(super) fn fail_receive(&mut self, id: QpId, receive: &Receive, error: (u32, u8)) {
        let completion = Completion { opcode: MLX5_CQE_RESP_ERR, error: Some(error), ..Default::default() };
        self.complete_receive(id, receive, completion);
    }

    /// Reports a bad receive request, and completes it in error. Returns what its sender is told.
    pub(super) fn reject_receive(&mut self, id: QpId, receive: &Receive, breach: Breach) -> u32 {
        let (ours, theirs) = match breach.rule {
            super::rules::Rule::ReceiveLength => {
                (MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR)
            }
            _ => (MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, MLX5_CQE_SYNDROME_REMOTE_OP_ERR),
        };
        let qp = &self.qps[&id];
        let is_dct = qp.kind == Kind::Dct;
        self.report(qp.context, &format!("{qp}, receive request {}", receive.index), breach);
        self.fail_receive(id, receive, (ours, 0));
        if !is_dct {
            self.enter_error(id);
        }
        theirs
    }

    /// An SRQ keeps the requests that no message has begun to fill.
    pub(super) fn flush_receives(&mut self, id: QpId) {
        self.read_receive_ring(id);
        let qp = self.qp_mut(id);
        let (claims, posted) = (std::mem::take(&mut qp.claims), std::mem::take(&mut qp.receive.posted));
        for receive in claims.into_values().chain(posted) {
            self.fail_receive(id, &receive, (MLX5_CQE_SYNDROME_WR_FLUSH_ERR, 0));
        }
    }
}
