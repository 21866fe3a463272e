//! UD: one packet, which may be lost, repeated or overtaken.

use std::time::Duration;

use super::counters::Counter;
use super::cq::{Completion, JUNK, Source};
use super::device::{Gid, Route};
use super::faults::Fault;
use super::qp::Kind;
use super::requester::Stop;
use super::rules::{Breach, Rule, require};
use super::wqe::Request;
use super::{Card, ContextId, QpId};
use crate::abi::*;

/// Every UD receive buffer begins with room for a GRH.
const GRH: usize = 40;
/// In a request's Q_Key, this bit means "use the QP's own".
const OWN_QKEY: u32 = 1 << 31;
/// Long enough for a few dozen later packets to pass.
const MAX_DETOUR: Duration = Duration::from_micros(500);

#[derive(Clone)]
pub struct Datagram {
    sender: ContextId,
    route: Route,
    qpn: u32,
    /// The GRH's room, and then the payload.
    bytes: Vec<u8>,
    completion: Completion,
}

/// An InfiniBand GRH or an IPv6 header; or an IPv4 header, which RoCE v2 puts in the last 20 bytes.
fn write_header(header: &mut [u8], source: Gid, target: Gid, len: u16) {
    const UDP: u8 = 17;
    const INFINIBAND: u8 = 0x1b;
    let [high, low] = len.to_be_bytes();
    if source.roce_v2 && source.is_ipv4() {
        let ip = &mut header[20..];
        ip[..12].copy_from_slice(&[0x45, 0, high, low, 0, 0, 0x40, 0, 64, UDP, 0, 0]);
        ip[12..16].copy_from_slice(&source.raw[12..]);
        ip[16..].copy_from_slice(&target.raw[12..]);
        let sum: u32 = ip.chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
        ip[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    } else {
        header[..8].copy_from_slice(&[0x60, 0, 0, 0, high, low, if source.roce_v2 { UDP } else { INFINIBAND }, 64]);
        header[8..24].copy_from_slice(&source.raw);
        header[24..].copy_from_slice(&target.raw);
    }
}

impl Card {
    pub(super) fn send_datagram(&mut self, id: QpId, request: &Request) -> Result<(), Stop> {
        let (context, len, mtu) = (self.qps[&id].context, request.len, self.devices[id.0].spec.mtu);
        require!(len <= mtu, Mtu, "a datagram of {len} bytes exceeds the MTU of {mtu}");
        self.count_class(id, request);
        let route = match self.check_datagram(id, request) {
            Ok(route) => route,
            Err(breach) if breach.rule == Rule::Grh => return Err(breach.into()),
            Err(_) if self.goes_astray(id, request) => {
                self.count(context, Counter::UdDrops, 1);
                return Ok(());
            }
            // The fabric or the receiver drops it, and the sender never learns.
            Err(breach) => {
                self.report_request(id, request, breach);
                self.count(context, Counter::UdDrops, 1);
                return Ok(());
            }
        };
        let mut bytes = vec![JUNK; GRH + len as usize];
        self.gather(id, request, 0, &mut bytes[GRH..])?;
        if let Some((source, target)) = route.gids {
            write_header(&mut bytes[..GRH], source, target, len as u16);
        }
        let has_immediate = request.head.opcode == MLX5_OPCODE_SEND_IMM;
        let (lid, has_grh) = (self.devices[id.0].lid(), route.gids.is_some());
        let completion = Completion {
            opcode: if has_immediate { MLX5_CQE_RESP_SEND_IMM } else { MLX5_CQE_RESP_SEND },
            len: bytes.len() as u32,
            immediate: if has_immediate { request.immediate } else { [0; 4] },
            solicited: request.solicited,
            source: Source { lid, qpn: id.1, service_level: route.service_level, has_grh },
            ..Default::default()
        };
        let datagram = Datagram { sender: context, route, qpn: request.target.qpn, bytes, completion };
        self.count(context, Counter::TxBytes, len as i64);

        if self.strikes(Fault::DeadPeer, context)
            && let Some(peer) = self.qps.get(&(route.to, datagram.qpn))
        {
            self.sever(peer.memory.pid, true);
        }
        if self.contexts[&context].severed || self.strikes(Fault::UdLoss, context) {
            self.count(context, Counter::UdDrops, 1);
            return Ok(());
        }
        if self.strikes(Fault::UdDuplicate, context) {
            self.detour(datagram.clone());
        }
        if self.strikes(Fault::UdReorder, context) {
            self.detour(datagram)
        } else {
            self.deliver(datagram)
        }
        Ok(())
    }

    /// The address is good for a port that this fabric does not lead to.
    fn goes_astray(&self, id: QpId, request: &Request) -> bool {
        self.route(id.0, &request.target.address).is_ok_and(|route| route.may_stray || !self.is_joined(&route))
    }

    /// A switch would put a request of another class than the site's in a lossy queue.
    pub(super) fn count_class(&mut self, id: QpId, request: &Request) {
        if self.devices[id.0].spec.traffic_class.is_some_and(|class| class != request.target.address.traffic_class) {
            self.count(self.qps[&id].context, Counter::WrongClassRequests, 1);
        }
    }

    fn check_datagram(&self, id: QpId, request: &Request) -> Result<Route, Breach> {
        let route = self.route(id.0, &request.target.address)?;
        self.check_destination(&route, request.target.qpn, Kind::Ud)?;
        let (len, mtu) = (request.len, self.devices[route.to].spec.mtu);
        require!(len <= mtu, Mtu, "a datagram of {len} bytes exceeds the receiving port's MTU of {mtu}");
        if let Some(peer) = self.qps.get(&(route.to, request.target.qpn)).filter(|peer| peer.can_receive()) {
            let given = (request.target.key >> 32) as u32;
            let key = if given & OWN_QKEY != 0 { self.qps[&id].attributes.qkey } else { given };
            require!(
                key == peer.attributes.qkey,
                Qkey,
                "it has Q_Key {key:#x}, and {peer} {:#x}",
                peer.attributes.qkey
            );
        }
        Ok(route)
    }

    fn detour(&mut self, datagram: Datagram) {
        self.late_datagrams.push((self.now + MAX_DETOUR.mul_f64(self.fault_dice.f64()), datagram));
    }

    pub(super) fn deliver_late_datagrams(&mut self) -> bool {
        let now = self.now;
        let due: Vec<_> = self.late_datagrams.extract_if(.., |(due, _)| *due <= now).collect();
        due.into_iter().map(|(_, datagram)| self.deliver(datagram)).count() > 0
    }

    fn deliver(&mut self, Datagram { sender, route, qpn, bytes, completion }: Datagram) {
        let id = (route.to, qpn);
        let listens =
            |qp: &super::qp::Qp| qp.kind == Kind::Ud && qp.can_receive() && !self.contexts[&qp.context].severed;
        let arrives = self.is_cabled(&route) && self.qps.get(&id).is_some_and(listens);
        let Some(receive) = arrives.then(|| self.take_receive(id)).flatten() else {
            return self.count(sender, Counter::UdDrops, 1);
        };
        let checked = self.check_receive(id, &receive, bytes.len() as u64);
        if let Err(breach) = checked.and_then(|()| self.scatter(self.receive_scope(id), &receive.list, 0, &bytes)) {
            self.reject_receive(id, &receive, breach);
            return;
        }
        self.count(self.qps[&id].context, Counter::RxBytes, (bytes.len() - GRH) as i64);
        self.complete_receive(id, &receive, completion);
    }
}
