//! The send side of a QP: requests run in order, and their completions follow in order.

use std::hash::{DefaultHasher, Hasher};
use std::time::Duration;

use super::cq::Completion;
use super::faults::Fault;
use super::matching::APPEND_DELAY;
use super::memory::{Span, Use};
use super::paging::FAULT_TIME;
use super::qp::Kind;
use super::rules::{Breach, Rule, require};
use super::tags::Event;
use super::wqe::{Origin, Piece, Request};
use super::{Card, QpId};
use crate::abi::*;

/// A QP runs up to this many requests in a turn. The number varies, so that QPs overtake one another.
const MAX_BURST: u32 = 16;
/// How much of a held request's buffers is watched for change.
const DIGEST_LEN: u64 = 4096;

/// Why a request is not finished.
pub enum Stop {
    /// Go on at this time.
    Until(Duration),
    /// It completes with this syndrome.
    Failed(u32),
    /// The requester broke a rule.
    Broke(Breach),
}

impl From<Breach> for Stop {
    fn from(breach: Breach) -> Self {
        Self::Broke(breach)
    }
}

/// What a card tells a requester that breaks a rule by itself.
fn syndrome(rule: Rule) -> u32 {
    match rule {
        Rule::Mtu | Rule::MessageSize => MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR,
        Rule::ReadDepth | Rule::Grh | Rule::TagHeader | Rule::TagList | Rule::TagCount => {
            MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR
        }
        _ => MLX5_CQE_SYNDROME_LOCAL_PROT_ERR,
    }
}

impl Card {
    pub(super) fn report_request(&mut self, id: QpId, request: &Request, breach: Breach) {
        let qp = &self.qps[&id];
        self.report(qp.context, &format!("{qp}, {request}"), breach);
    }

    /// Gives a QP one turn. Returns whether it did anything.
    pub(super) fn serve(&mut self, id: QpId) -> bool {
        let mut worked = false;
        for _ in 0..self.dice.u32(1..=MAX_BURST) {
            let now = self.now;
            let qp = self.qp_mut(id);
            let flushing = qp.state != IBV_QPS_RTS;
            let Some(mut request) = qp.send.requests.pop_front() else { break };
            let outcome = match (flushing, request.due > now) {
                (true, _) => Err(Stop::Failed(MLX5_CQE_SYNDROME_WR_FLUSH_ERR)),
                _ if request.ran_ahead => Ok(()),
                (false, true) => Err(Stop::Until(request.due)),
                (false, false) => {
                    if request.is_read() && !request.begun {
                        self.let_overtake(id, &request);
                    }
                    let (moved, outcome) = (request.moved, self.run(id, &mut request));
                    worked |= request.moved != moved;
                    outcome
                }
            };
            let error = match outcome {
                Ok(()) => None,
                Err(Stop::Failed(syndrome)) => Some(syndrome),
                Err(Stop::Broke(breach)) => {
                    let syndrome = syndrome(breach.rule);
                    self.report_request(id, &request, breach);
                    Some(syndrome)
                }
                Err(Stop::Until(due)) => {
                    request.due = due;
                    self.qp_mut(id).send.requests.push_front(request);
                    break;
                }
            };
            self.finish(id, request, error);
            worked = true;
        }
        worked | self.write_completions(id)
    }

    /// Without a fence, a write may take effect before the read or atomic in front of it. So may an atomic on the bus.
    fn let_overtake(&mut self, id: QpId, ahead: &Request) {
        let Ok(Some((route, _))) = self.responder_of(id, ahead) else { return };
        let (qp, on_bus) = (&self.qps[&id], self.devices[route.to].spec.pci_atomics);
        let may_pass = |next: &Request| {
            let changes = next.head.opcode == MLX5_OPCODE_RDMA_WRITE || (next.atomic.is_some() && on_bus);
            // A DCI finishes with one target before it turns to another.
            let same_target = self.responder_of(id, next).is_ok_and(|to| to.is_some_and(|to| to.0.to == route.to));
            changes && same_target && next.target.qpn == ahead.target.qpn && !next.fenced && !next.malformed
        };
        if !qp.send.requests.front().is_some_and(may_pass) || !self.strikes(Fault::Overtake, qp.context) {
            return;
        }
        let mut next = self.qp_mut(id).send.requests.pop_front().expect("just seen");
        // If it must wait or has failed, it is tried again in its turn.
        next.ran_ahead = self.run(id, &mut next).is_ok();
        next.begun = next.ran_ahead;
        self.qp_mut(id).send.requests.push_front(next);
    }

    fn run(&mut self, id: QpId, request: &mut Request) -> Result<(), Stop> {
        if request.malformed {
            return Err(Stop::Failed(MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR));
        }
        if !std::mem::replace(&mut request.begun, true) {
            self.check_request(id, request)?;
            if self.strikes(Fault::PortDown, self.qps[&id].context) {
                self.set_port(id.0, false);
            }
            let context = self.qps[&id].context;
            if request.pointers().filter(|&span| self.faults_in(context, span)).count() > 0 {
                return Err(Stop::Until(self.now + FAULT_TIME));
            }
        }
        if let Some(change) = request.change {
            return Ok(self.change_list(id, request.end(), change)?);
        }
        match self.qps[&id].kind {
            _ if request.head.opcode == MLX5_OPCODE_NOP => Ok(()),
            Kind::Ud => self.send_datagram(id, request),
            _ => self.transfer(id, request),
        }
    }

    fn check_request(&mut self, id: QpId, request: &Request) -> Result<(), Breach> {
        let (qp, len, max) = (&self.qps[&id], request.len, self.devices[id.0].spec.max_message);
        require!(len <= max, MessageSize, "{len} bytes exceed the port's max_msg_sz of {max}");
        require!(!request.is_read() || qp.attributes.max_rd_atomic > 0, ReadDepth, "the QP's max_rd_atomic is 0");
        let purpose = if request.is_read() { Use::LocalWrite } else { Use::LocalRead };
        for span in request.pointers() {
            self.translate((id.0, qp.domain), span, purpose)?;
        }
        let Some(digest) = request.digest else { return Ok(()) };
        let rewritten =
            self.read_blocks(id, request.index, request.bytes.len()).is_some_and(|now| now != request.bytes);
        let refilled = digest != 0 && self.digest(id, request).is_some_and(|now| now != digest);
        if rewritten || refilled {
            let what = if rewritten { "its slot in the ring" } else { "its buffer" };
            let breach =
                super::rules::breach!(ChangedInFlight, "{what} changed between the doorbell and the completion");
            self.report_request(id, request, breach);
        }
        Ok(())
    }

    /// Sometimes makes a new request wait, and notes what it would have sent.
    pub(super) fn hold_request(&mut self, id: QpId, request: &mut Request) {
        request.due = self.lagged();
        let appends = request.change.is_some_and(|change| change.event == Event::Append);
        if appends && self.strikes(Fault::LateAppend, self.qps[&id].context) {
            request.due += APPEND_DELAY;
        }
        if request.due > self.now && !request.malformed {
            // A read ahead of it may fill its buffer.
            let may_change = request.is_read() || self.qps[&id].send.requests.iter().any(Request::is_read);
            request.digest = Some(if may_change { 0 } else { self.digest(id, request).unwrap_or(0) });
        }
    }

    fn digest(&self, id: QpId, request: &Request) -> Option<u64> {
        let mut bytes = vec![0; request.len.min(DIGEST_LEN) as usize];
        self.gather(id, request, 0, &mut bytes).ok()?;
        let mut hasher = DefaultHasher::new();
        hasher.write(&bytes);
        Some(hasher.finish())
    }

    /// Reads a request's payload, from `offset` on.
    pub(super) fn gather(&self, id: QpId, request: &Request, mut offset: u64, mut into: &mut [u8]) -> Result<(), Stop> {
        let qp = &self.qps[&id];
        for piece in &request.pieces {
            let len = match piece {
                Piece::Inline(data) => data.len() as u64,
                Piece::Pointer(span) => span.len,
            };
            let skipped = offset.min(len);
            let (part, rest) = into.split_at_mut(into.len().min((len - skipped) as usize));
            match piece {
                _ if part.is_empty() => {}
                Piece::Inline(data) => {
                    part.copy_from_slice(&request.bytes[data.start + skipped as usize..][..part.len()])
                }
                Piece::Pointer(span) => {
                    let span = Span { address: span.address.wrapping_add(skipped), len: part.len() as u64, ..*span };
                    if !self.translate((id.0, qp.domain), span, Use::LocalRead)?.read(part)? {
                        return Err(Stop::Failed(MLX5_CQE_SYNDROME_WR_FLUSH_ERR));
                    }
                }
            }
            (offset, into) = (offset - skipped, rest);
        }
        Ok(())
    }

    fn finish(&mut self, id: QpId, request: Request, error: Option<u32>) {
        if error.is_some() {
            self.abort_receive(id, request.peer);
            let qp = self.qp_mut(id);
            match (qp.kind, qp.state) {
                // A UD QP goes on receiving.
                (Kind::Ud, IBV_QPS_RTS) => qp.state = IBV_QPS_SQE,
                (_, IBV_QPS_RTS) => self.enter_error(id),
                _ => {}
            }
        }
        match request.origin {
            Origin::Fetch(entry) => return self.end_fetch(id, entry, request.len, error),
            Origin::Ring if request.signaled || error.is_some() => {}
            _ => return,
        }
        let (due, end) = (self.lagged(), request.end());
        let qp = self.qp_mut(id);
        let completion = Completion {
            opcode: if error.is_some() { MLX5_CQE_REQ_ERR } else { MLX5_CQE_REQ },
            request_opcode: request.head.opcode,
            qpn: qp.number,
            user_index: qp.user_index,
            index: request.index,
            len: if request.is_read() { request.len as u32 } else { 0 },
            error: error.map(|syndrome| (syndrome, 0)),
            data: request.reply,
            ..Default::default()
        };
        qp.send.completions.push_back((due, end, completion));
    }

    fn write_completions(&mut self, id: QpId) -> bool {
        let (now, mut wrote) = (self.now, false);
        loop {
            let qp = self.qp_mut(id);
            let is_due = qp.send.completions.front().is_some_and(|(due, ..)| *due <= now);
            let Some((_, end, completion)) = is_due.then(|| qp.send.completions.pop_front()).flatten() else {
                if qp.send.requests.is_empty() && qp.send.completions.is_empty() {
                    self.active.remove(&id);
                }
                return wrote;
            };
            qp.send.freed = end;
            let cq = qp.init.send_cq_handle;
            self.complete(cq, &completion);
            wrote = true;
        }
    }
}
