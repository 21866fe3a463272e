//! UD: one QP for all peers, made reliable by [`protocol`].
//!
//! A thread shares it under a lock, and runs every timer. Whatever arrives while the rank computes, the
//! thread acknowledges and keeps for the next poll.

mod channel;
mod flights;
mod packet;
mod parking;
mod peers;
mod protocol;
mod qp;
mod receiving;
mod sending;
#[cfg(test)]
mod tests;
mod wire;

use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::{Cq, Cqe, DoorbellUser, Driver, Fill, SendQueue, Watch};
use crate::{Error, Glance, datagram, lock};
use protocol::Protocol;
use qp::UdQp;
use receiving::Consumer;
use rustmx_transport::{Helper, Lane, PeerId, PeerName, Polling, Reads, SendError, Sink, Transport, Unreachable};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// 4 MiB at the largest MTU, which holds the full windows of eight peers.
const RECEIVE_SLOTS: u32 = 1024;
/// CQEs in one poll: enough to spread the lock's cost, and few enough that other transports do not wait.
const POLL_BATCH: usize = 16;
/// A rendezvous saves no copy here, so it serves only to bound what waits unexpected.
const EAGER_LIMIT: u32 = 64 << 10;
/// Ticks between looks at the device's events, each a system call.
const EVENT_PERIOD: u8 = 64;
/// How long a close waits for the card to send the last acknowledgements, which needs no peer.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);

/// A UD transport. It joins the [`Protocol`] to one QP and its CQ, which the rank and the thread reach under one lock.
/// An idle poll takes no lock: it reads `watch` and one flag.
pub struct Ud<D: Driver> {
    ticker: Option<Helper>,
    watch: <D::RqCq as Cq>::Watch,
    shared: Arc<Shared<D>>,
    adapter: Adapter,
}

struct Shared<D: Driver> {
    /// There is something for the sink, or the watch is out of date. Written under the lock.
    attention: AtomicBool,
    iface: Mutex<Iface<D>>,
}

/// The CQ, and the protocol that its CQEs feed.
struct Iface<D: Driver> {
    cq: D::RqCq,
    protocol: Protocol<UdQp<D>>,
}

impl<D: Driver> Iface<D> {
    /// Takes at most `most` CQEs, and returns how many.
    fn take(&mut self, sink: Option<&mut dyn Sink>, most: usize) -> usize {
        let (Self { cq, protocol }, mut consumer, mut taken) = (self, Consumer { sink, stop: false }, 0);
        while !consumer.stop
            && taken < most
            && cq.poll(
                #[inline(always)]
                |_, cqe| match cqe {
                    Cqe::Received(packet) => {
                        protocol.receive(datagram::payload(packet, 0).unwrap_or_default(), &mut consumer)
                    }
                    Cqe::ReceiveFailed(fault) => protocol.wire.note(Err(fault)),
                    Cqe::Sent(position, result) => protocol.wire.complete(position, result),
                    Cqe::Tagged(_) => {}
                },
            )
        {
            taken += 1;
        }
        taken
    }

    /// Does without the engine what has to be done, and says whether the next poll must look.
    fn catch_up(&mut self) -> bool {
        let taken = self.take(None, 2 * RECEIVE_SLOTS as usize);
        if let Some(fault) = self.protocol.wire.fault {
            self.protocol.fail_all(&fault.to_string());
        }
        taken > 0
    }
}

impl<D: Driver> Ud<D> {
    pub fn open(mut adapter: Adapter) -> Result<Box<Self>, Error> {
        let mtu = adapter.address.mtu_bytes();
        let (sq, cq) = datagram::open::<D>(&mut adapter, RECEIVE_SLOTS, mtu, DoorbellUser::Foreground)?;
        let watch = cq.watch();
        let protocol = Protocol::new(UdQp::new(adapter.clone(), sq)?, adapter.address, adapter.timeout);
        let shared = Arc::new(Shared { attention: AtomicBool::new(false), iface: Mutex::new(Iface { cq, protocol }) });
        let (for_thread, mut ticks) = (shared.clone(), 0_u8);
        let ticker = crate::ticker::start(move || {
            let mut iface = lock(&for_thread.iface);
            ticks = ticks.wrapping_add(1);
            if ticks.is_multiple_of(EVENT_PERIOD) {
                iface.protocol.wire.take_async_events();
            }
            let moved = iface.catch_up();
            iface.protocol.tick();
            if moved || iface.protocol.has_events() {
                for_thread.attention.store(true, Relaxed);
            }
        })?;
        Ok(Box::new(Self { ticker: Some(ticker), watch, shared, adapter }))
    }

    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    pub fn lane_to(&self, address: &Address) -> Lane {
        let frame_limit =
            protocol::frame_limit(self.adapter.address.mtu_bytes().min(address.mtu_bytes()) as u16) as u32;
        let (transport, min_piece, eager_limit) = (self.adapter.kind.name(), frame_limit, EAGER_LIMIT);
        Lane {
            transport,
            frame_limit,
            min_piece,
            eager_limit,
            lead: eager_limit,
            reads: Reads::Never,
            same_process: false,
        }
    }

    #[inline(always)]
    pub fn glance(&mut self, sink: &mut impl Sink) -> Glance {
        if self.shared.attention.load(Relaxed) {
            Glance::More(0)
        } else if self.watch.may_have_cqe() {
            self.take_plain(sink)
        } else {
            Glance::Nothing
        }
    }

    #[inline(never)]
    fn take_plain(&mut self, sink: &mut impl Sink) -> Glance {
        let Iface { cq, protocol } = &mut *lock(&self.shared.iface);
        // What the thread has kept came first.
        if protocol.has_events() {
            return Glance::More(0);
        }
        let taken = cq.poll_receive(
            #[inline(always)]
            |_, packet| {
                protocol
                    .receive_plain(datagram::payload(packet, packet::HEADER_LEN + 1)?)
                    .map(|(peer, frame)| sink.frame(peer, frame))
            },
        );
        let Some(polling) = taken else { return Glance::More(0) };
        cq.rewatch(&mut self.watch);
        if polling == Polling::Continue && cq.may_have_cqe() { Glance::More(1) } else { Glance::Frame }
    }

    #[inline(never)]
    fn poll_busily(&mut self, sink: &mut impl Sink) -> usize {
        let mut iface = lock(&self.shared.iface);
        // What the thread has kept came first.
        let events = match iface.protocol.has_events() {
            true => iface.protocol.tell(sink, POLL_BATCH),
            false => iface.take(Some(sink), POLL_BATCH),
        };
        iface.cq.rewatch(&mut self.watch);
        self.shared.attention.store(iface.protocol.has_events(), Relaxed);
        events
    }
}

impl<D: Driver> Transport for Ud<D> {
    fn address(&self) -> Vec<u8> {
        zerocopy::IntoBytes::as_bytes(&self.adapter.address).to_vec()
    }

    fn connect(&mut self, peer: PeerId, name: PeerName, address: &[u8]) -> Result<Lane, Unreachable> {
        let address = self.adapter.admit(name, address)?;
        let connected = lock(&self.shared.iface).protocol.connect(peer, &address);
        connected.map_err(|error| self.adapter.unreachable(error))?;
        Ok(self.lane_to(&address))
    }

    #[inline(never)]
    fn send_with(&mut self, to: PeerId, max_len: usize, fill: impl Fill) -> Result<(), SendError> {
        lock(&self.shared.iface).protocol.send_with(to, max_len, fill)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        if self.watch.may_have_cqe() || self.shared.attention.load(Relaxed) { self.poll_busily(sink) } else { 0 }
    }

    fn check(&mut self, peer: PeerId) {
        lock(&self.shared.iface).protocol.check(peer);
    }

    fn flush(&mut self) -> bool {
        lock(&self.shared.iface).protocol.flush()
    }

    fn flush_peer(&mut self, peer: PeerId) -> bool {
        lock(&self.shared.iface).protocol.flush_peer(peer)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        lock(&self.shared.iface).protocol.counters(report);
    }
}

impl<D: Driver> Drop for Ud<D> {
    fn drop(&mut self) {
        self.ticker = None;
        if self.adapter.context.is_inherited() {
            return;
        }
        let mut iface = lock(&self.shared.iface);
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        let mut final_acks = iface.protocol.final_acks().into_iter().peekable();
        while Instant::now() < deadline && (final_acks.peek().is_some() || iface.protocol.wire.is_sending()) {
            while final_acks.next_if(|&channel| iface.protocol.send_ack(channel, 0, true)).is_some() {}
            if !iface.catch_up() {
                std::thread::yield_now();
            }
        }
        // The CQ and the wire share the QP, so it must let go of their buffers before either is dropped.
        iface.protocol.wire.sq.stop();
    }
}
