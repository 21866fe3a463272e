//! What becomes of a message to an SRQ that has a tag list, and the rendezvous that the card then carries out.

use std::time::Duration;

use super::counters::Counter;
use super::cq::Completion;
use super::memory::Span;
use super::receive::Receive;
use super::requester::Stop;
use super::rules::{Breach, breach, require};
use super::tags::{Change, Entry, Event, MAX_RENDEZVOUS_HEADER, Report, TagList};
use super::wqe::{Origin, Piece, Request};
use super::{Card, QpId};
use crate::abi::*;

const TMH: usize = size_of::<ibv_tmh>();
const HEADERS: usize = TMH + size_of::<ibv_rvh>();
/// How long the `late-append` fault holds one back: time for many messages to pass.
pub const APPEND_DELAY: Duration = Duration::from_millis(1);

/// How a message has met the list.
pub enum Verdict {
    /// It needs an ordinary receive, whose CQE will have this event.
    Ordinary(Event),
    /// The entry takes all that follows the TMH.
    Eager(Receive),
    /// The match was all of it.
    Rendezvous,
}

impl Card {
    pub(super) fn tag_list(&mut self, id: QpId) -> Option<&mut TagList> {
        self.srqs.get_mut(&self.qps[&id].srq?)?.tags.as_mut()
    }

    pub(super) fn change_list(&mut self, id: QpId, end: u16, change: Change) -> Result<(), Breach> {
        let list = self.tag_list(id).ok_or_else(|| breach!(TagList, "the QP's SRQ has no tag list"))?;
        let report = list.change(change)?;
        let qp = self.qp_mut(id);
        // No such request asks for the CQE that frees other blocks.
        qp.send.freed = end;
        let context = qp.context;
        self.count(context, Counter::TagAppends, (change.event == Event::Append).into());
        self.count(context, Counter::TagRemovals, (change.event == Event::Remove && report.head[0] != 0).into());
        if change.wants_cqe {
            self.complete_tagged(id, report, Completion { opcode: MLX5_CQE_NO_PACKET, ..Default::default() });
        }
        Ok(())
    }

    pub(super) fn complete_tagged(&mut self, id: QpId, report: Report, completion: Completion) {
        let list = self.tag_list(id).expect("only a list makes reports");
        if matches!(report.event, Event::Expected | Event::ConsumedWhole | Event::RendezvousIncomplete) {
            list.release(report.entry);
        }
        let (cq, user_index) = (list.cq, list.user_index);
        self.land_writes(id.0);
        self.complete(cq, &Completion { qpn: id.1, user_index, tag: Some(report), ..completion });
    }

    /// Looks at a message's first packet.
    pub(super) fn match_message(&mut self, id: QpId, peer: QpId, request: &Request) -> Result<Verdict, Stop> {
        let mut start = [0; HEADERS];
        self.gather(id, request, 0, &mut start[..HEADERS.min(request.len as usize)])?;
        let (opcode, len) = (u32::from(start[0]), request.len);
        let lens = match opcode {
            IBV_TMH_NO_TAG => 1..=u64::MAX,
            IBV_TMH_FIN | IBV_TMH_EAGER => TMH as u64..=u64::MAX,
            IBV_TMH_RNDV => HEADERS as u64..=MAX_RENDEZVOUS_HEADER,
            _ => return Err(breach!(TagHeader, "it starts with {opcode:#x}, which is no tag operation").into()),
        };
        require!(lens.contains(&len), TagHeader, "tag operation {opcode} has {len} bytes");
        if matches!(opcode, IBV_TMH_NO_TAG | IBV_TMH_FIN) {
            return Ok(Verdict::Ordinary(Event::NoTag));
        }
        let Some(entry) = self.tag_list(peer).and_then(|list| list.take(ibv_tmh::from_prefix(&start).tag)) else {
            return Ok(Verdict::Ordinary(Event::Unexpected));
        };
        self.count(self.qps[&peer].context, Counter::TagMatches, 1);
        let head = start[..TMH].try_into().expect("a TMH is 16 bytes");
        let report = |event| Report { event, entry: entry.index, head };
        let receive = |event| Receive { index: 0, list: Vec::from_iter(entry.buffer), tag: Some(report(event)) };
        let rvh = ibv_rvh::from_prefix(&start[TMH..]);
        let remote =
            Span { key: u32::from_be(rvh.rkey), address: u64::from_be(rvh.va), len: u32::from_be(rvh.len).into() };
        // The kernel leaves rendezvous to the card only on a QP that has no send queue.
        let fetches = self.qps[&peer].send_blocks == 0 && remote.len <= entry.buffer.map_or(0, |span| span.len);
        let (landing, event) = match opcode {
            IBV_TMH_EAGER if len <= self.qps[&peer].path_mtu() => (len - TMH as u64, Event::ConsumedWhole),
            IBV_TMH_EAGER => (len - TMH as u64, Event::Expected),
            _ if fetches => (remote.len, Event::Expected),
            _ => (HEADERS as u64, Event::RendezvousIncomplete),
        };
        let (scope, receive) = (self.receive_scope(peer), receive(event));
        let checked = self.check_receive(peer, &receive, landing).and_then(|()| match event {
            Event::RendezvousIncomplete => self.scatter(scope, &receive.list, 0, &start),
            _ => Ok(()),
        });
        if let Err(breach) = checked {
            return Err(Stop::Failed(self.reject_receive(peer, &receive, breach)));
        }
        let received = |len| Completion { opcode: MLX5_CQE_RESP_SEND, len, ..Default::default() };
        match event {
            Event::Expected => self.complete_tagged(peer, report(Event::Consumed), received(0)),
            Event::RendezvousIncomplete => self.complete_receive(peer, &receive, received(HEADERS as u32)),
            _ => {}
        }
        if opcode == IBV_TMH_EAGER {
            return Ok(Verdict::Eager(receive));
        }
        if fetches {
            self.start_rendezvous(peer, entry, remote, start);
        }
        Ok(Verdict::Rendezvous)
    }

    /// The card reads the data over the QP that received the headers, and then sends those back.
    fn start_rendezvous(&mut self, id: QpId, entry: Entry, remote: Span, mut headers: [u8; HEADERS]) {
        let into = entry.buffer.filter(|_| remote.len > 0).map(|span| Piece::Pointer(Span { len: remote.len, ..span }));
        let read = Request::of_card(MLX5_OPCODE_RDMA_READ, Origin::Fetch(entry.index));
        let read = Request { remote, len: remote.len, pieces: Vec::from_iter(into), due: self.lagged(), ..read };
        headers[0] = IBV_TMH_FIN as u8;
        let (bytes, pieces, len) = (headers.into(), vec![Piece::Inline(0..HEADERS)], HEADERS as u64);
        let finish = Request::of_card(MLX5_OPCODE_SEND, Origin::Finish);
        let finish = Request { bytes, pieces, len, due: self.lagged(), ..finish };
        self.qp_mut(id).send.requests.extend([read, finish]);
        self.active.insert(id);
    }

    pub(super) fn end_fetch(&mut self, id: QpId, entry: u16, len: u64, error: Option<u32>) {
        let opcode = if error.is_some() { MLX5_CQE_RESP_ERR } else { MLX5_CQE_RESP_SEND };
        let completion =
            Completion { opcode, len: len as u32, error: error.map(|code| (code, 0)), ..Default::default() };
        self.count(self.qps[&id].context, Counter::TagRendezvous, error.is_none().into());
        self.complete_tagged(id, Report { event: Event::Expected, entry, head: [0; TMH] }, completion);
    }

    /// An ordinary receive has been taken for a message that no entry matched.
    pub(super) fn count_unexpected(&mut self, id: QpId) {
        self.count(self.qps[&id].context, Counter::TagUnexpected, 1);
        if let Some(Err(breach)) = self.tag_list(id).map(TagList::count_unexpected) {
            self.report_qp(id, breach);
        }
    }
}
