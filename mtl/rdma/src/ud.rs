//! UD: one queue pair for all peers, made reliable by [`protocol`].
//!
//! A thread shares it under a lock, and runs every timer. Whatever arrives while the rank computes, the
//! thread acknowledges and keeps for the next poll.

mod channel;
mod flights;
mod packet;
mod parking;
mod peers;
mod protocol;
mod receiving;
mod sending;
#[cfg(test)]
mod tests;
mod wire;

use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::{Driver, Fault, Handler, Inbox, Position, Ringer, Watch};
use crate::ticker::{Ticker, lock};
use crate::{Error, Glance, datagram};
use protocol::Protocol;
use receiving::{Absent, Audience, Present};
use rustmx_transport::{Lane, PeerId, PeerName, Polling, Reads, SendError, Sink, Transport, Unreachable};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use wire::Card;

/// 4 MiB at the largest MTU, which holds the full windows of eight peers.
const RECEIVE_SLOTS: u32 = 1024;
/// Completions in one poll: enough to spread the lock's cost, and few enough that other transports do not wait.
const POLL_BATCH: usize = 16;
/// A rendezvous saves no copy here, so it serves only to bound what waits unexpected.
const EAGER_LIMIT: u32 = 64 << 10;
/// Ticks between looks at the device's events, each a system call.
const EVENT_PERIOD: u8 = 64;
/// How long a close waits for the card to send the last acknowledgements, which needs no peer.
const CLOSE_PATIENCE: Duration = Duration::from_millis(100);

pub struct Ud<D: Driver> {
    ticker: Ticker,
    watch: <D::OwnInbox as Inbox>::Watch,
    shared: Arc<Shared<D>>,
    adapter: Adapter,
}

struct Shared<D: Driver> {
    /// There is something for the sink, or the watch is out of date. Written under the lock.
    attention: AtomicBool,
    endpoint: Mutex<Endpoint<D>>,
}

struct Endpoint<D: Driver> {
    inbox: D::OwnInbox,
    protocol: Protocol<Card<D>>,
}

impl<D: Driver> Endpoint<D> {
    /// Takes at most `most` completions, and returns how many.
    #[inline(always)]
    fn take(&mut self, audience: impl Audience, most: usize) -> usize {
        let mut completions = Completions { protocol: &mut self.protocol, audience };
        let mut taken = 0;
        while self.inbox.take(&mut completions) {
            taken += 1;
            if completions.audience.is_sated() || taken == most {
                break;
            }
        }
        taken
    }

    /// Does without the engine what has to be done, and says whether the next poll must look.
    fn catch_up(&mut self) -> bool {
        let taken = self.take(Absent, 2 * RECEIVE_SLOTS as usize);
        if let Some(fault) = self.protocol.wire.fault {
            self.protocol.fail_all(&fault.to_string());
        }
        taken > 0
    }
}

struct Completions<'a, D: Driver, A> {
    protocol: &'a mut Protocol<Card<D>>,
    audience: A,
}

impl<D: Driver, A: Audience> Handler for Completions<'_, D, A> {
    #[inline(always)]
    fn received(&mut self, _: u32, packet: &[u8]) {
        self.protocol.receive(datagram::payload(packet).unwrap_or_default(), &mut self.audience);
    }

    fn receive_failed(&mut self, _: u32, fault: Fault) {
        self.protocol.wire.note(Err(fault));
    }

    fn sent(&mut self, _: u32, position: Position, result: Result<(), Fault>) {
        self.protocol.wire.complete(position, result);
    }
}

impl<D: Driver> Ud<D> {
    pub fn open(mut adapter: Adapter) -> Result<Box<Self>, Error> {
        let mtu = adapter.address.mtu_bytes();
        let (queue, inbox) = datagram::open::<D>(&mut adapter, RECEIVE_SLOTS, mtu, Ringer::Foreground)?;
        let watch = inbox.watch();
        let protocol = Protocol::new(Card::new(adapter.clone(), queue)?, adapter.address, adapter.patience);
        let shared =
            Arc::new(Shared { attention: AtomicBool::new(false), endpoint: Mutex::new(Endpoint { inbox, protocol }) });
        let (for_thread, mut ticks) = (shared.clone(), 0_u8);
        let ticker = Ticker::start(move || {
            let mut endpoint = lock(&for_thread.endpoint);
            ticks = ticks.wrapping_add(1);
            if ticks.is_multiple_of(EVENT_PERIOD) {
                endpoint.protocol.wire.take_events();
            }
            let moved = endpoint.catch_up();
            endpoint.protocol.tick();
            if moved || endpoint.protocol.has_news() {
                for_thread.attention.store(true, Relaxed);
            }
        })?;
        Ok(Box::new(Self { ticker, watch, shared, adapter }))
    }

    pub fn local(&self) -> &Address {
        &self.adapter.address
    }

    pub fn lane_to(&self, address: &Address) -> Lane {
        let frame_limit = protocol::frame_limit(self.local().mtu_bytes().min(address.mtu_bytes()) as u16) as u32;
        let (transport, min_piece, eager_limit) = (self.adapter.kind.name(), frame_limit, EAGER_LIMIT);
        Lane { transport, frame_limit, min_piece, eager_limit, reads: Reads::Never, same_process: false }
    }

    #[inline(always)]
    pub fn glance(&mut self, sink: &mut impl Sink) -> Glance {
        if self.shared.attention.load(Relaxed) {
            Glance::More(0)
        } else if self.watch.may_have_news() {
            self.take_plain(sink)
        } else {
            Glance::Nothing
        }
    }

    #[inline(never)]
    fn take_plain(&mut self, sink: &mut impl Sink) -> Glance {
        let Endpoint { inbox, protocol } = &mut *lock(&self.shared.endpoint);
        // What the thread has kept came first.
        if !protocol.has_news()
            && let Some((_, packet)) = inbox.peek()
            && let Some(packet) = datagram::payload(packet)
            && let Some((peer, frame)) = protocol.receive_plain(packet)
        {
            let polling = sink.frame(peer, frame);
            inbox.skip();
            inbox.rewatch(&mut self.watch);
            return if polling == Polling::Continue && inbox.may_have_news() { Glance::More(1) } else { Glance::Frame };
        }
        Glance::More(0)
    }

    #[inline(never)]
    fn poll_busily(&mut self, sink: &mut impl Sink) -> usize {
        let mut endpoint = lock(&self.shared.endpoint);
        // What the thread has kept came first.
        let kept = endpoint.protocol.has_news();
        let events = match kept {
            true => endpoint.protocol.tell(sink, POLL_BATCH),
            false => endpoint.take(Present::new(sink), POLL_BATCH),
        };
        endpoint.inbox.rewatch(&mut self.watch);
        self.shared.attention.store(endpoint.protocol.has_news(), Relaxed);
        events
    }
}

impl<D: Driver> Transport for Ud<D> {
    fn address(&self) -> Vec<u8> {
        zerocopy::IntoBytes::as_bytes(self.local()).to_vec()
    }

    fn connect(&mut self, peer: PeerId, name: PeerName, address: &[u8]) -> Result<Lane, Unreachable> {
        let address = self.adapter.admit(name, address)?;
        let connected = lock(&self.shared.endpoint).protocol.connect(peer, &address);
        connected.map_err(|error| self.adapter.unreachable(error))?;
        Ok(self.lane_to(&address))
    }

    #[inline(never)]
    fn send_with(
        &mut self,
        to: PeerId,
        max_len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        lock(&self.shared.endpoint).protocol.send_with(to, max_len, fill)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        if self.watch.may_have_news() || self.shared.attention.load(Relaxed) { self.poll_busily(sink) } else { 0 }
    }

    fn check(&mut self, peer: PeerId) {
        lock(&self.shared.endpoint).protocol.check(peer);
    }

    fn flush(&mut self) -> bool {
        lock(&self.shared.endpoint).protocol.flush()
    }

    fn flush_peer(&mut self, peer: PeerId) -> bool {
        lock(&self.shared.endpoint).protocol.flush_peer(peer)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        lock(&self.shared.endpoint).protocol.counters(report);
    }
}

impl<D: Driver> Drop for Ud<D> {
    fn drop(&mut self) {
        self.ticker.stop();
        if self.adapter.context.is_inherited() {
            return;
        }
        let mut endpoint = lock(&self.shared.endpoint);
        let deadline = Instant::now() + CLOSE_PATIENCE;
        let mut farewells = endpoint.protocol.farewells().into_iter().peekable();
        while Instant::now() < deadline && (farewells.peek().is_some() || endpoint.protocol.wire.is_sending()) {
            while farewells.next_if(|&channel| endpoint.protocol.acknowledge_for_good(channel)).is_some() {}
            if !endpoint.catch_up() {
                std::thread::yield_now();
            }
        }
        endpoint.protocol.wire.stop();
    }
}
