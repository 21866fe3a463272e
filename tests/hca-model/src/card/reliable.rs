//! One RC or DC request, from finding its responder to its last byte.

use std::time::Duration;

use super::atomic::is_masked;
use super::counters::Counter;
use super::cq::{Completion, MAX_SCATTER, Source};
use super::device::Route;
use super::faults::Fault;
use super::matching::Verdict;
use super::memory::{Place, Span};
use super::paging::FAULT_TIME;
use super::qp::Kind;
use super::receive::Receive;
use super::requester::Stop;
use super::rules::{Breach, Rule, require};
use super::tags::{Event, Report};
use super::wqe::Request;
use super::{Card, QpId};
use crate::abi::*;

/// The bytes that a request moves in one turn. They stay in the cache between their two copies.
pub const CHUNK: usize = 256 << 10;
const PSN_MASK: u32 = 0xff_ffff;
/// An `rnr_retry` of 7 never gives up.
const FOR_EVER: u8 = 7;
/// The unit of a QP's `timeout`, which is a power of two of it.
const TIMEOUT_UNIT: Duration = Duration::from_nanos(4096);
/// A card would wait a whole timeout to try a silent peer again. That would only slow tests.
const PROBE_EVERY: Duration = Duration::from_millis(1);
/// The vendor's code that UCX expects on a receive that a DCI began and did not finish.
const ABORTED: u8 = 0x99;

/// Decodes `min_rnr_timer`: 10, 20, 30, 40, 60, 80, 120 µs and so on, with 0 as the longest.
fn rnr_delay(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { u32::from(code) };
    Duration::from_micros(if code == 1 { 10 } else { (20 + 10 * u64::from(code % 2)) << (code / 2 - 1) })
}

/// The bytes at the start of a message that its receive does not take.
fn skipped(receive: &Receive) -> u64 {
    if receive.is_tagged() { size_of::<ibv_tmh>() as u64 } else { 0 }
}

impl Card {
    pub(super) fn transfer(&mut self, id: QpId, request: &mut Request) -> Result<(), Stop> {
        let Some((route, peer)) = self.find_responder(id, request)? else {
            return Err(self.wait_for_peer(id, request));
        };
        let needs_receive = request.is_send() || request.head.opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
        if request.peer.is_none() {
            if !self.begin(id, peer, request, needs_receive)? {
                self.count_packets(id, peer, request.len);
                return Ok(());
            }
            request.peer = Some(peer);
            if self.qps[&id].kind == Kind::Dci {
                self.count_class(id, request);
            }
            // Meanwhile other senders may take later slots of the SRQ, and complete them first.
            let faults = self
                .faults_in(self.qps[&peer].context, if request.is_send() { Span::default() } else { request.remote });
            let due = self.lagged() + if faults { FAULT_TIME } else { Duration::ZERO };
            if due > self.now {
                return Err(Stop::Until(due));
            }
        }
        if needs_receive && !self.qps[&peer].claims.contains_key(&id) {
            return Err(self.wait_for_peer(id, request));
        }
        request.silent_since = None;

        let mut buffer = std::mem::take(&mut self.buffer);
        let chunk = &mut buffer[..CHUNK.min((request.len - request.moved) as usize)];
        let result = if request.is_read() {
            self.read_chunk(id, peer, request, chunk)
        } else {
            self.push_chunk(id, peer, request, chunk)
        };
        let len = chunk.len();
        self.buffer = buffer;
        let data = result?;
        let (here, there) = (self.qps[&id].context, self.qps[&peer].context);
        let (from, to) = if request.is_read() { (there, here) } else { (here, there) };
        self.count_traffic(from, to, len);
        request.moved += len as u64;
        if request.moved < request.len {
            return Err(Stop::Until(self.now));
        }

        if request.is_read() {
            request.reply = data;
        } else if let Some(receive) = self.qp_mut(peer).claims.remove(&id) {
            let (opcode, immediate) = match request.head.opcode {
                MLX5_OPCODE_SEND => (MLX5_CQE_RESP_SEND, [0; 4]),
                MLX5_OPCODE_SEND_IMM => (MLX5_CQE_RESP_SEND_IMM, request.immediate),
                _ => (MLX5_CQE_RESP_WR_IMM, request.immediate),
            };
            let source =
                Source { lid: self.devices[id.0].lid(), qpn: id.1, service_level: route.service_level, has_grh: false };
            let (len, solicited) = ((request.len - skipped(&receive)) as u32, request.solicited);
            let completion = Completion { opcode, len, immediate, solicited, source, data, ..Default::default() };
            self.complete_receive(peer, &receive, completion);
        }
        self.count_packets(id, peer, request.len);
        Ok(())
    }

    fn count_packets(&mut self, id: QpId, peer: QpId, len: u64) {
        let qp = self.qp_mut(id);
        let psn = qp.attributes.sq_psn.wrapping_add(len.div_ceil(qp.path_mtu()).max(1) as u32) & PSN_MASK;
        qp.attributes.sq_psn = psn;
        self.qp_mut(peer).attributes.rq_psn = psn;
    }

    fn find_responder(&mut self, id: QpId, request: &Request) -> Result<Option<(Route, QpId)>, Stop> {
        match self.responder_of(id, request) {
            Err(breach) if breach.rule == Rule::Address => {
                self.report_request(id, request, breach);
                Err(Stop::Failed(MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR))
            }
            found => Ok(found?),
        }
    }

    /// Returns nothing if the packets would vanish.
    pub(super) fn responder_of(&self, id: QpId, request: &Request) -> Result<Option<(Route, QpId)>, Breach> {
        let qp = &self.qps[&id];
        let (route, qpn, kind) = match qp.route {
            Some(route) => (route, qp.attributes.dest_qp_num, Kind::Rc),
            None => (self.route(id.0, &request.target.address)?, request.target.qpn, Kind::Dct),
        };
        self.check_destination(&route, qpn, kind)?;
        let answers = self.qps.get(&(route.to, qpn)).is_some_and(|peer| {
            let paired =
                kind == Kind::Dct || peer.route.is_some_and(|back| (back.to, peer.attributes.dest_qp_num) == id);
            paired && peer.kind == kind && peer.can_receive() && !self.contexts[&peer.context].severed
        });
        let reaches = self.is_cabled(&route) && !self.contexts[&qp.context].severed;
        Ok((answers && reaches).then_some((route, (route.to, qpn))))
    }

    fn wait_for_peer(&self, id: QpId, request: &mut Request) -> Stop {
        let &ib_uverbs_modify_qp { timeout, retry_cnt, .. } = &self.qps[&id].attributes;
        // A timeout of 0 never expires.
        let limit = (timeout > 0).then(|| TIMEOUT_UNIT * (1 << timeout) * (u32::from(retry_cnt) + 1));
        let limit = limit.map(|limit| limit.min(self.options.retry_time.unwrap_or(limit)));
        let waited = self.now - *request.silent_since.get_or_insert(self.now);
        if limit.is_some_and(|limit| waited >= limit) {
            return Stop::Failed(MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR);
        }
        Stop::Until(self.now + PROBE_EVERY)
    }

    /// The responder's checks on a first packet. Returns false if nothing of the request is left.
    fn begin(&mut self, id: QpId, peer: QpId, request: &mut Request, needs_receive: bool) -> Result<bool, Stop> {
        let context = self.qps[&id].context;
        if request.rnr_naks == 0 && self.strikes(Fault::RetryExceeded, context) {
            return Err(Stop::Failed(MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR));
        }
        if request.rnr_naks == 0 && self.strikes(Fault::DeadPeer, context) {
            self.sever(self.qps[&peer].memory.pid, true);
            return Err(self.wait_for_peer(id, request));
        }
        if let Err(breach) = self.check_arrival(id, peer, request) {
            return Err(self.refuse(id, peer, request, breach));
        }
        if !needs_receive {
            return Ok(true);
        }
        let (ready, mut event) = (!self.strikes(Fault::Rnr, context), None);
        if ready && request.is_send() && self.tag_list(peer).is_some() {
            match self.match_message(id, peer, request)? {
                Verdict::Ordinary(ordinary) => event = Some(ordinary),
                Verdict::Eager(receive) => {
                    self.qp_mut(peer).claims.insert(id, receive);
                    return Ok(true);
                }
                Verdict::Rendezvous => return Ok(false),
            }
        }
        let Some(mut receive) = ready.then(|| self.take_receive(peer)).flatten() else {
            self.count(context, Counter::RnrNaks, 1);
            (request.rnr_naks, request.silent_since) = (request.rnr_naks.saturating_add(1), None);
            let retries = self.qps[&id].attributes.rnr_retry;
            if retries != FOR_EVER && request.rnr_naks > retries.into() {
                return Err(Stop::Failed(MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR));
            }
            // The timer is only a minimum. Backing off spares the CPU while a receiver sleeps.
            let backoff = (rnr_delay(1) * request.rnr_naks).min(PROBE_EVERY);
            return Err(Stop::Until(self.now + rnr_delay(self.qps[&peer].attributes.min_rnr_timer).max(backoff)));
        };
        receive.tag = event.map(|event| Report { event, entry: 0, head: [0; 16] });
        if event == Some(Event::Unexpected) {
            self.count_unexpected(peer);
        }
        if request.is_send()
            && let Err(breach) = self.check_receive(peer, &receive, request.len)
        {
            return Err(Stop::Failed(self.reject_receive(peer, &receive, breach)));
        }
        self.qp_mut(peer).claims.insert(id, receive);
        Ok(true)
    }

    fn check_arrival(&self, id: QpId, peer: QpId, request: &Request) -> Result<(), Breach> {
        let (qp, other) = (&self.qps[&id], &self.qps[&peer]);
        let (ours, theirs) = (qp.path_mtu(), other.path_mtu());
        let agree = ours == theirs || qp.kind == Kind::Dci && ours < theirs;
        require!(agree || request.len <= ours.min(theirs), Mtu, "the path MTU is {ours} here and {theirs} at {other}");
        if qp.kind == Kind::Dci {
            let key = request.target.key;
            require!(key == other.dc_key, DcKey, "it carries key {key:#x}, and {other} has {:#x}", other.dc_key);
        } else {
            let (sent, expected) = (qp.attributes.sq_psn & PSN_MASK, other.attributes.rq_psn & PSN_MASK);
            require!(sent == expected, Psn, "it has PSN {sent:#x}, and {other} expects {expected:#x}");
        }
        if request.is_read() && qp.kind == Kind::Rc {
            let (asked, served) = (usize::from(qp.attributes.max_rd_atomic), other.attributes.max_dest_rd_atomic);
            let queued = qp.send.requests.iter().filter(|request| request.is_read());
            let reads = 1 + if asked > served.into() { queued.take(asked - 1).count() } else { 0 };
            require!(
                reads <= served.into(),
                ReadDepth,
                "{reads} in flight, and {other} has max_dest_rd_atomic {served}"
            );
        }
        if !request.is_send() {
            let purpose = request.remote_use();
            let (right, name) = purpose.right();
            require!(other.attributes.qp_access_flags & right != 0, Access, "{other} lacks {name}");
            if let Some(atomic) = request.atomic {
                let (address, width) = (request.remote.address, atomic.width);
                require!(address.is_multiple_of(width as u64), Alignment, "{address:#x} is no multiple of {width}");
                let served = self.devices[peer.0].spec.masked_atomics || !is_masked(request.head.opcode);
                require!(served, Malformed, "the card has no masked atomics");
            }
            // The key of an empty transfer is not looked at.
            if request.len > 0 {
                self.translate((peer.0, other.domain), request.remote, purpose)?;
            }
        }
        Ok(())
    }

    /// Reports what the responder found. An RC responder fails with its requester, and a DCT carries on.
    fn refuse(&mut self, id: QpId, peer: QpId, request: &Request, breach: Breach) -> Stop {
        let (syndrome, event) = match breach.rule {
            Rule::Psn => (MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, None),
            Rule::Mtu | Rule::ReadDepth | Rule::Alignment | Rule::Malformed => {
                (MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR, Some(IBV_EVENT_QP_REQ_ERR))
            }
            _ => (MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR, Some(IBV_EVENT_QP_ACCESS_ERR)),
        };
        self.report_request(id, request, Breach { detail: format!("at the responder, {}", breach.detail), ..breach });
        let other = &self.qps[&peer];
        if let (Kind::Rc, Some(event)) = (other.kind, event) {
            self.raise(other.context, other.init.user_handle, event);
            // A QP connected to itself fails with this request, in its turn.
            if peer != id {
                self.enter_error(peer);
            }
        }
        Stop::Failed(syndrome)
    }

    /// The next part of the remote side. Its key is checked again, since the region may have gone meanwhile.
    fn remote_part(&self, peer: QpId, request: &Request, len: usize) -> Result<Place, Breach> {
        let span = Span { address: request.remote.address + request.moved, len: len as u64, ..request.remote };
        self.translate((peer.0, self.qps[&peer].domain), span, request.remote_use())
    }

    /// Returns the bytes, if they go in the CQE.
    fn read_chunk(&mut self, id: QpId, peer: QpId, request: &mut Request, chunk: &mut [u8]) -> Result<Vec<u8>, Stop> {
        if chunk.is_empty() {
            return Ok(Vec::new());
        }
        self.land_writes(peer.0);
        let read = self.remote_part(peer, request, chunk.len()).and_then(|place| Ok((place.read(chunk)?, place)));
        let (true, place) = read.map_err(|breach| self.refuse(id, peer, request, breach))? else {
            return Err(self.wait_for_peer(id, request));
        };
        let in_cqe = request.signaled && request.len <= self.qps[&id].read_scatter;
        if let Some(atomic) = request.atomic {
            let written = self.write_remotely(peer, place, &atomic.apply(chunk));
            written.map_err(|breach| self.refuse(id, peer, request, breach))?;
            atomic.order_reply(chunk, in_cqe);
        }
        if in_cqe {
            return Ok(chunk.to_vec());
        }
        let list: Vec<_> = request.pointers().collect();
        self.scatter((id.0, self.qps[&id].domain), &list, request.moved, chunk)?;
        Ok(Vec::new())
    }

    /// Returns the bytes, if they go in the CQE.
    fn push_chunk(&mut self, id: QpId, peer: QpId, request: &Request, chunk: &mut [u8]) -> Result<Vec<u8>, Stop> {
        self.gather(id, request, request.moved, chunk)?;
        let other = &self.qps[&peer];
        if request.is_send() {
            let (receive, room) = (&other.claims[&id], other.receive_scatter);
            let skipped = skipped(receive);
            let chunk = &chunk[skipped.saturating_sub(request.moved) as usize..];
            // A match's TMH takes the place of the shorter payload.
            if request.len - skipped <= room && (!receive.is_tagged() || room == MAX_SCATTER as u64) {
                return Ok(chunk.to_vec());
            }
            let offset = request.moved.saturating_sub(skipped);
            if let Err(breach) = self.scatter(self.receive_scope(peer), &receive.list, offset, chunk) {
                let receive = self.qp_mut(peer).claims.remove(&id).expect("the transfer holds a receive");
                return Err(Stop::Failed(self.reject_receive(peer, &receive, breach)));
            }
        } else if !chunk.is_empty() {
            let place = self.remote_part(peer, request, chunk.len());
            let written = place.and_then(|place| self.write_remotely(peer, place, chunk));
            written.map_err(|breach| self.refuse(id, peer, request, breach))?;
        }
        Ok(Vec::new())
    }

    /// The QP stops in the middle of a message.
    pub(super) fn abort_transfer(&mut self, id: QpId) {
        let peer = self.qp_mut(id).send.requests.front_mut().and_then(|request| request.peer.take());
        self.abort_receive(id, peer);
    }

    /// A DCT gives back the receive that a DCI began to fill. An RC QP keeps it until it is flushed.
    pub(super) fn abort_receive(&mut self, id: QpId, peer: Option<QpId>) {
        if let Some(peer) = peer
            && let Some(other) = self.qps.get_mut(&peer).filter(|other| other.kind == Kind::Dct)
            && let Some(receive) = other.claims.remove(&id)
        {
            self.fail_receive(peer, &receive, (MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR, ABORTED));
        }
    }
}
