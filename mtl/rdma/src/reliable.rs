//! What RC and DC share, since the card makes both reliable: frames, credits, remote reads and failures.
//!
//! A *link* is our state for one peer, and a *lane* is a send queue. A [`Wiring`] says how a link gets a lane.

mod chores;
mod completions;
pub mod packet;
mod probes;
#[allow(unsafe_code)]
mod reads;
mod send_buffers;
mod station;
#[cfg(test)]
mod tests;

pub use station::{KEPT_PEERS, Link, NO_LANE, NOBODY, Receiving, Station};

use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::{Driver, Inbox, Segment, SendQueue, Signal};
use crate::{Error, Glance};
use completions::Completions;
use packet::PacketKind;
use rustmx_memory::hooks_are_trusted;
use rustmx_transport::{
    Exposure, Lane, PeerId, PeerName, Polling, ReadFailed, ReadToken, Reads, Region, RemoteKey, RemoteMemory,
    SendError, Sink, Transport, Unreachable,
};
use station::{FRAME_LIMIT, Work};
use std::time::{Duration, Instant};

/// Completions in one poll: enough to spread its fixed cost, and few enough that other transports do not wait.
const POLL_BATCH: usize = 16;
/// Polls between rounds of chores when none is urgent: a few microseconds in a rank that spins.
const CHORE_PERIOD: u32 = 128;
/// About where two copies come to cost more than the round trip of a rendezvous.
const EAGER_LIMIT: u32 = 32 << 10;
/// Without the cache each read pays for two registrations, which only a long message earns back.
const UNCACHED_READS_FROM: u32 = 1 << 20;
/// Senders beyond which the shared receive queue is widened: their eager messages can exhaust it without any flood.
const FEW_SENDERS: usize = 32;
/// How long a close waits for the card to let go of the shared receive queue. Some providers never say so.
const CLOSE_PATIENCE: Duration = Duration::from_millis(200);

pub type Path<W> = <<W as Wiring>::Driver as Driver>::Path;
pub type Queue<W> = <<W as Wiring>::Driver as Driver>::Queue;

/// The part of a service that RC and DC do not share.
pub trait Wiring: Sized + Send {
    type Driver: Driver;
    /// What a link remembers of its peer's address.
    type Target: Send;
    /// What a lane remembers of its owner's use of it.
    type Turn: Default + Send;

    /// The longest packet that is sent inline.
    const INLINE: usize;
    /// Whether each packet bears its sender's token. If not, the queue pair that it arrives on tells the sender.
    const NAMES_SENDER: bool;
    /// Whether peers take turns with lanes. If not, a peer gets its lane by answering a call.
    const SHARES_LANES: bool;

    fn target(&mut self, adapter: &Adapter, address: &Address) -> Result<Self::Target, Error>;

    /// The [`packet::Header::sender`] of the link's packets. It never changes once the link is among the senders.
    fn sender(link: &Link<Self::Target>) -> u64;

    /// What a probe of the link's peer reads no bytes of.
    fn probe_target(target: &Self::Target) -> Segment;

    /// To the lane's owner.
    fn path(turn: &Self::Turn) -> Option<&Path<Self>>;

    /// For a short frame that the lane has just admitted.
    fn signal(turn: &Self::Turn) -> Signal;

    /// Counts one more post on the lane, unless its owner must first give way.
    fn admit(&self, turn: &mut Self::Turn) -> bool;

    /// Gives `peer` a lane that will admit it, now or later. It has none, or its own has refused.
    fn find_lane(&mut self, station: &mut Station<Self>, peer: PeerId);

    fn lane_of(&self, station: &Station<Self>, queue: u32) -> Option<u32>;

    /// Everything posted on `lane` has completed.
    fn lane_drained(&mut self, station: &mut Station<Self>, lane: u32);

    /// `packet` comes from a sender that is unknown to [`Station::sender`], and may introduce it.
    fn meet(&mut self, station: &mut Station<Self>, packet: &[u8], sink: &mut dyn Sink);

    /// Runs with each round of chores, and returns how much happened.
    fn tend(&mut self, station: &mut Station<Self>, sink: &mut dyn Sink) -> usize;

    /// `peer` has failed. Whatever is posted for it must go on to complete.
    fn abandon(&mut self, station: &mut Station<Self>, peer: PeerId);

    /// Stops whatever else can take from the shared receive queue, or leaves it among the station's lanes.
    fn close(&mut self, station: &mut Station<Self>);

    fn counters(&self, station: &Station<Self>, report: &mut dyn FnMut(&'static str, u64));
}

pub struct Reliable<W: Wiring> {
    // In the order of destruction: queue pairs, then the buffers that they receive into.
    wiring: W,
    station: Station<W>,
    inbox: <W::Driver as Driver>::SharedInbox,
    widened: bool,
}

impl<W: Wiring> Reliable<W> {
    pub fn new(wiring: W, station: Station<W>, inbox: <W::Driver as Driver>::SharedInbox) -> Box<Self> {
        if !hooks_are_trusted() {
            tracing::info!(
                "without memory hooks, messages under 1 MiB are copied and longer ones registered each time"
            );
        }
        Box::new(Self { wiring, station, inbox, widened: false })
    }

    pub fn local(&self) -> &Address {
        &self.station.adapter.address
    }

    pub fn lane_to(&self, address: &Address) -> Lane {
        let cached_from = if hooks_are_trusted() { EAGER_LIMIT } else { UNCACHED_READS_FROM };
        Lane {
            transport: self.station.adapter.kind.name(),
            frame_limit: FRAME_LIMIT as u32,
            min_piece: station::PIECE as u32,
            eager_limit: EAGER_LIMIT,
            reads: if self.local().reads.min(address.reads) == 0 { Reads::Never } else { Reads::From(cached_from) },
            // Whoever names this transport alone wants even these messages to pass through the card.
            same_process: false,
        }
    }

    /// Takes any frame that is not short, and now and then one that is.
    #[inline(never)]
    fn send_slowly(
        &mut self,
        to: PeerId,
        max_len: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        let station = &mut self.station;
        let max_len = packet::header_len::<W>() + max_len;
        let copied = max_len > W::INLINE;
        let index = station.lane_for_frame(&mut self.wiring, to, copied)?;
        let (Some(link), lane) = (station.links.get_mut(to), &mut station.lanes[index]) else {
            return Err(SendError::PeerFailed);
        };
        link.credits -= 1;
        let header = link.header(PacketKind::Frame, &station.adapter);
        let write = |packet: &mut [u8]| header.write::<W>(packet, fill);
        let (start, path) = (lane.queue.cursors().head, W::path(&lane.turn));
        let posted = match copied.then(|| station.send_buffers.take()).flatten() {
            Some((buffer, memory, slot)) => {
                let len = write(memory.bytes_mut(slot, max_len));
                let posted = lane.queue.send(path, memory.segment(slot, len), Signal::Always);
                match posted {
                    Ok(()) => lane.hold(start, Work::Buffer(buffer)),
                    Err(_) => station.send_buffers.give_back(buffer),
                }
                posted
            }
            None if station.spare_places > 0 => lane.queue.send_inline(path, max_len, W::signal(&lane.turn), write),
            None => lane.queue.send_inline(path, max_len, Signal::Always, write),
        };
        lane.frames_end = lane.queue.cursors().head;
        station.account(&mut self.wiring, index, posted);
        Ok(())
    }

    #[inline(always)]
    pub fn glance(&mut self, sink: &mut impl Sink) -> Glance {
        self.station.countdown -= 1;
        if self.station.countdown == 0 {
            self.station.countdown = 1;
            return Glance::More(0);
        }
        let Some((queue, packet)) = self.inbox.peek() else {
            return if self.inbox.may_have_news() { Glance::More(0) } else { Glance::Nothing };
        };
        let Some((peer, frame)) = self.station.receive_plain(queue, packet) else { return Glance::More(0) };
        let polling = sink.frame(peer, frame);
        self.inbox.skip();
        if polling == Polling::Continue && self.inbox.may_have_news() { Glance::More(1) } else { Glance::Frame }
    }

    /// Says whether all frames on the lane have arrived or its owner has failed, and if not, asks for a completion.
    fn flush_lane(&mut self, index: usize) -> bool {
        let lane = &self.station.lanes[index];
        let alive = self.station.links.get(lane.owner).is_some_and(|link| !link.failed);
        let awaited = alive && lane.queue.cursors().awaits(lane.frames_end);
        if awaited {
            self.station.confirm(index);
        }
        !awaited
    }

    /// Returns `None` if there was no completion.
    #[inline(never)]
    fn take_one(&mut self, sink: &mut impl Sink) -> Option<Polling> {
        let (wiring, station) = (&mut self.wiring, &mut self.station);
        let mut completions = Completions { wiring, station, sink, polling: Polling::Continue };
        self.inbox.take(&mut completions).then_some(completions.polling)
    }

    /// Goes on with a poll after the `first` attempt to take a completion.
    #[inline(never)]
    fn poll_on(&mut self, sink: &mut impl Sink, first: Option<Polling>) -> usize {
        let (mut taken, mut events) = (first, usize::from(first.is_some()));
        while taken == Some(Polling::Continue) && events < POLL_BATCH && self.inbox.may_have_news() {
            taken = self.take_one(sink);
            events += usize::from(taken.is_some());
        }
        // What these completions have made urgent, such as a finished read, does not wait for another poll.
        if self.station.countdown <= 1 {
            self.station.countdown = CHORE_PERIOD;
            events += self.station.do_chores(&mut self.wiring, sink);
            if self.station.heard > FEW_SENDERS && !self.widened {
                self.widen();
            }
        }
        events
    }

    #[cold]
    fn widen(&mut self) {
        self.widened = true;
        if let Err(error) = self.inbox.widen() {
            tracing::info!("{}", self.station.adapter.cause(&format!("the receive queue stays short: {error}")));
        }
    }
}

impl<W: Wiring> Transport for Reliable<W> {
    fn address(&self) -> Vec<u8> {
        zerocopy::IntoBytes::as_bytes(self.local()).to_vec()
    }

    fn connect(&mut self, peer: PeerId, name: PeerName, address: &[u8]) -> Result<Lane, Unreachable> {
        let address = self.station.adapter.admit(name, address)?;
        let linked = self.station.link(&mut self.wiring, peer, &address).map(drop);
        linked.map_err(|error| self.station.adapter.unreachable(error))?;
        Ok(self.lane_to(&address))
    }

    #[inline(always)]
    fn send_with(
        &mut self,
        to: PeerId,
        max_len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        let station = &mut self.station;
        let packet_len = packet::header_len::<W>() + max_len;
        if max_len <= FRAME_LIMIT
            && let Some(link) = station.links.get_mut(to)
            && let Some(lane) = station.lanes.get_mut(link.lane as usize)
            && link.credits > 0
            && (link.greeted || !W::NAMES_SENDER)
            && lane.queue.takes_short(W::path(&lane.turn), packet_len)
            && self.wiring.admit(&mut lane.turn)
        {
            link.credits -= 1;
            let header = link.header(PacketKind::Frame, &station.adapter);
            lane.queue.send_short(
                W::path(&lane.turn),
                packet_len,
                W::signal(&lane.turn),
                #[inline(always)]
                move |packet| header.write::<W>(packet, fill),
            );
            lane.frames_end = lane.queue.cursors().head;
            return Ok(());
        }
        let mut fill = Some(fill);
        self.send_slowly(to, max_len, &mut |space| fill.take().map_or(0, |fill| fill(space)))
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        self.station.countdown -= 1;
        if self.station.countdown != 0 && !self.inbox.may_have_news() {
            return 0;
        }
        match self.take_one(sink) {
            Some(Polling::Stop) if self.station.countdown > 1 => 1,
            first => self.poll_on(sink, first),
        }
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(self)
    }

    fn check(&mut self, peer: PeerId) {
        self.station.check(peer);
    }

    fn flush(&mut self) -> bool {
        (0..self.station.lanes.len()).filter(|&lane| !self.flush_lane(lane)).count() == 0
    }

    /// A peer without a lane has nothing outstanding, since it keeps its lane until that has drained.
    fn flush_peer(&mut self, peer: PeerId) -> bool {
        let lane = self.station.links.get(peer).map_or(NO_LANE, |link| link.lane);
        lane == NO_LANE || self.flush_lane(lane as usize)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.wiring.counters(&self.station, report);
        self.station.counters(report);
    }
}

impl<W: Wiring> Drop for Reliable<W> {
    /// A queue pair that is destroyed while it may still take from a shared receive queue can lose the queue's slots.
    fn drop(&mut self) {
        if self.station.adapter.context.is_inherited() {
            return;
        }
        self.wiring.close(&mut self.station);
        self.station.lanes.iter_mut().for_each(station::Lane::stop);
        let deadline = Instant::now() + CLOSE_PATIENCE;
        while self.station.lanes.iter().any(|lane| lane.receives) && Instant::now() < deadline {
            self.station.take_events(&mut self.wiring, 1);
        }
        while self.inbox.take(&mut completions::Discard) {}
    }
}

#[allow(unsafe_code)]
impl<W: Wiring> RemoteMemory for Reliable<W> {
    unsafe fn expose(&mut self, _reader: PeerId, region: Region) -> Option<(Exposure, RemoteKey)> {
        self.station.expose(region)
    }

    fn revoke(&mut self, _reader: PeerId, exposure: Exposure) {
        self.station.cache.revoke(exposure.0 as usize);
    }

    fn withdraw(&mut self, _reader: PeerId, exposure: Exposure) {
        self.station.cache.release(exposure.0 as usize);
    }

    unsafe fn read(
        &mut self,
        from: PeerId,
        key: &[u8],
        offset: usize,
        into: Region,
        token: ReadToken,
    ) -> Result<(), ReadFailed> {
        // SAFETY: the caller's promise.
        unsafe { self.station.start_read(&mut self.wiring, from, key, offset, into, token) }
    }
}
