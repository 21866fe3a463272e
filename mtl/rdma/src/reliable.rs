//! What RC and DC share, since the card makes both reliable: frames, credits, remote memory and failures.
//!
//! Start at [`Reliable`]. What RC and DC do not share is behind [`ReliableService`] and [`QpPolicy`].

mod completions;
mod failure;
mod housekeeping;
mod iface;
mod keepalive;
mod link;
pub mod packet;
mod policy;
mod posting;
mod qp;
mod queues;
#[allow(unsafe_code)]
mod reads;
mod send_buffers;
mod service;
#[allow(unsafe_code)]
mod tag_arrivals;
#[allow(unsafe_code)]
mod tag_list;
#[allow(unsafe_code)]
mod tag_offload;
#[cfg(test)]
mod tests;
mod transfer_queue;
#[allow(unsafe_code)]
mod transfers;
#[allow(unsafe_code)]
mod windows;

pub use iface::{Iface, KEPT_PEERS};
pub use link::{Link, NO_QP};
pub use policy::QpPolicy;
pub use qp::NOBODY;
pub use queues::SharedQueues;
pub use service::{Av, ReliableService, Sq};

use crate::Glance;
use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::{Cq, Driver, Fill, Watch};
use iface::HOUSEKEEPING_PERIOD;
use queues::{FRAME_LIMIT, PIECE, UNCACHED_FROM};
use rustmx_transport::{
    Lane, PeerId, PeerName, Polling, Reads, RemoteMemory, SendError, Sink, Transport, Unreachable, WindowMemory,
};
use std::time::{Duration, Instant};

/// CQEs in one poll: enough to spread its fixed cost, and few enough that other transports do not wait.
const POLL_BATCH: usize = 16;
/// About where two copies come to cost more than the round trip of a rendezvous.
const EAGER_LIMIT: u32 = 32 << 10;
/// Senders beyond which the SRQ is widened: their eager messages can exhaust it without any flood.
const FEW_SENDERS: usize = 32;
/// How long a close waits for the card to let go of the SRQ. Some providers never say so.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(200);

/// An RC or DC transport. All its QPs receive through one SRQ and complete on one CQ, whose CQEs it hands to the
/// [`Iface`]. The card delivers in order and retransmits; credits keep any one peer from emptying the SRQ.
pub struct Reliable<S: QpPolicy> {
    // In the order of destruction: QPs, then the buffers that they receive into.
    iface: Iface<S>,
    cq: <S::Driver as Driver>::SrqCq,
    widened: bool,
}

impl<S: QpPolicy> Reliable<S> {
    pub fn new(iface: Iface<S>, cq: <S::Driver as Driver>::SrqCq) -> Box<Self> {
        if !iface.registrations.are_kept() {
            tracing::info!(
                "without memory hooks, messages under 1 MiB are copied and longer ones registered each time"
            );
        }
        Box::new(Self { iface, cq, widened: false })
    }

    pub fn adapter(&self) -> &Adapter {
        &self.iface.adapter
    }

    pub fn iface(&mut self) -> &mut Iface<S> {
        &mut self.iface
    }

    pub fn lane_to(&self, address: &Address) -> Lane {
        let both_read = self.adapter().address.reads.min(address.reads) > 0;
        let reads = Reads::From(if self.iface.registrations.are_kept() { EAGER_LIMIT } else { UNCACHED_FROM as u32 });
        Lane {
            lead: 0,
            transport: self.iface.adapter.kind.name(),
            frame_limit: FRAME_LIMIT as u32,
            min_piece: PIECE as u32,
            eager_limit: EAGER_LIMIT,
            reads: if both_read { reads } else { Reads::Never },
            // Whoever names this transport alone wants even these messages to pass through the card.
            same_process: false,
        }
    }

    #[inline(always)]
    pub fn glance(&mut self, sink: &mut impl Sink) -> Glance {
        self.iface.countdown -= 1;
        if self.iface.countdown == 0 {
            self.iface.countdown = 1;
            return Glance::More(0);
        }
        let taken = self.cq.poll_receive(
            #[inline(always)]
            |qpn, packet| self.iface.receive_plain(qpn, packet).map(|(peer, frame)| sink.frame(peer, frame)),
        );
        match taken {
            Some(Polling::Continue) if self.cq.may_have_cqe() => Glance::More(1),
            Some(_) => Glance::Frame,
            None if self.cq.may_have_cqe() => Glance::More(0),
            None => Glance::Nothing,
        }
    }

    #[inline(never)]
    fn poll_busily(&mut self, sink: &mut impl Sink) -> usize {
        let (mut polling, mut events) = (Polling::Continue, 0);
        while polling == Polling::Continue
            && events < POLL_BATCH
            && !(S::Driver::MATCHES_TAGS && self.iface.tag_list().awaits_client())
            && self.cq.poll(
                #[inline(always)]
                |qpn, cqe| polling = self.iface.handle(qpn, cqe, sink),
            )
        {
            events += 1;
        }
        // What these CQEs have made urgent, such as a finished read, does not wait for another poll.
        if self.iface.countdown <= 1 {
            self.iface.countdown = HOUSEKEEPING_PERIOD;
            events += self.iface.keep_house(sink);
            if self.iface.heard > FEW_SENDERS && !self.widened {
                self.widen();
            }
        }
        events
    }

    #[cold]
    fn widen(&mut self) {
        self.widened = true;
        if let Err(error) = self.cq.widen() {
            tracing::info!("{}", self.iface.adapter.cause(&format!("the receive queue stays short: {error}")));
        }
    }
}

impl<S: QpPolicy> Transport for Reliable<S> {
    fn address(&self) -> Vec<u8> {
        zerocopy::IntoBytes::as_bytes(&self.adapter().address).to_vec()
    }

    fn connect(&mut self, peer: PeerId, name: PeerName, address: &[u8]) -> Result<Lane, Unreachable> {
        let address = self.iface.adapter.admit(name, address)?;
        let linked = self.iface.link(peer, &address).map(drop);
        linked.map_err(|error| self.iface.adapter.unreachable(error))?;
        Ok(self.lane_to(&address))
    }

    #[inline(always)]
    fn send_with(&mut self, to: PeerId, max_len: usize, fill: impl Fill) -> Result<(), SendError> {
        self.iface.send(to, max_len, fill)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        self.iface.countdown -= 1;
        if self.iface.countdown == 0 || self.cq.may_have_cqe() { self.poll_busily(sink) } else { 0 }
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(&mut self.iface)
    }

    fn window_memory(&mut self) -> Option<&mut dyn WindowMemory> {
        Some(&mut self.iface)
    }

    fn check(&mut self, peer: PeerId) {
        self.iface.check(peer);
    }

    fn flush(&mut self) -> bool {
        (0..self.iface.qps.len()).filter(|&qp| !self.iface.flush_qp(qp)).count() == 0
    }

    /// A peer without a QP has nothing outstanding, since it keeps its QP until that has drained.
    fn flush_peer(&mut self, peer: PeerId) -> bool {
        let qp = self.iface.links.get(peer).map_or(NO_QP, |link| link.qp);
        qp == NO_QP || self.iface.flush_qp(qp as usize)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        S::counters(&self.iface, report);
        self.iface.counters(report);
    }
}

impl<S: QpPolicy> Drop for Reliable<S> {
    /// A QP that is destroyed while it may still take from an SRQ can lose the queue's slots.
    fn drop(&mut self) {
        if self.iface.adapter.context.is_inherited() {
            return;
        }
        S::close(&mut self.iface);
        self.iface.qps.iter_mut().for_each(qp::Qp::stop);
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        while self.iface.qps.iter().any(|qp| qp.receives) && Instant::now() < deadline {
            self.iface.take_async_events(1);
        }
        while self.cq.poll(|_, _| {}) {}
    }
}
