//! A process's RDMA interfaces, each one transport on one port, as a single transport.
//!
//! To each peer, one interface carries the lane, and the others of its service help with long reads and writes.

mod inquiry;
mod pairing;
mod parts;
mod plans;
mod polling;
mod ports;
mod scouting;
mod search;
mod stripes;
mod tags;
mod windows;

use rustmx_rdma::{Listing, Rdma};
use rustmx_shm::Shm;
use rustmx_transport::{
    Lane, PeerId, PeerName, PeerTable, RemoteMemory, SendError, Sink, TagOffload, Transport, Unreachable, WindowMemory,
};

pub use ports::{all_ports, has_network};

use crate::address;
use crate::options::{OpenError, Opening, Options, Place};
use parts::Stripes;
use plans::Plans;
use ports::Opened;
use search::Scouting;

/// A quiet interface is polled once in this many polls, so an idle card costs shm a few instructions.
const QUIET_POLL_PERIOD: u16 = 16;

/// Every counter that the interfaces may report.
pub const RDMA_COUNTERS: [&str; 17] = [
    "bytes_read",
    "bytes_written",
    "cache_hits",
    "cache_misses",
    "card_atomics",
    "connections",
    "credit_stalls",
    "dropped_packets",
    "extra_initiators",
    "extra_send_buffers",
    "initiator_waits",
    "offloaded_matches",
    "offloaded_receives",
    "offloaded_rendezvous",
    "on_demand_transfers",
    "registration_failures",
    "retransmissions",
];

struct Interface {
    rdma: Rdma,
    listing: Listing,
    port: Box<str>,
    /// Among the scout's ports.
    port_index: usize,
    /// Cooling periods until it is quiet. Until then it is busy, and every poll looks at it.
    heat: u8,
}

pub struct Rails {
    name: PeerName,
    interfaces: Vec<Interface>,
    /// The first of each peer's plan, from its first frame on, which a send then finds with one load.
    lanes: PeerTable<u8>,
    plans: Plans,
    scouting: Scouting,
    stripes: Stripes,
    /// The first busy interface, which a poll reaches without a loop; or past the last.
    favourite: usize,
    /// Polls between visits to the others, and until the next.
    period: u16,
    countdown: u16,
    /// As of the last such visit.
    polls: u16,
}

impl Rails {
    pub fn open(options: &Options, place: &Place) -> Opening<Self> {
        let why = match ports::usable(options)? {
            Ok(ports) => match ports::open(ports, options, place) {
                opened if !opened.interfaces.is_empty() => return Ok(Ok(Self::new(place.name, opened))),
                // A port that is usable but will not open has most likely been given a wrong value.
                opened if place.spans_nodes || options.tunes_ports() => {
                    return Err(OpenError::Unavailable(opened.absences.join("; ")));
                }
                opened => opened.absences.join("; "),
            },
            Err(why) => why,
        };
        if !options.asks_for_rdma() {
            tracing::info!("no RDMA: {why}");
        } else if place.spans_nodes || !options.allows(Shm::NAME) {
            return Err(OpenError::Unavailable(why));
        } else {
            tracing::warn!("no RDMA, which a job on one node can do without: {why}");
        }
        Ok(Err(why))
    }

    fn new(name: PeerName, Opened { ports, interfaces, scout, .. }: Opened) -> Self {
        let interface = |(port_index, rdma): (usize, Rdma)| {
            let mut listing = Listing::new(&rdma, &ports[port_index]);
            scout.iter().for_each(|scout| scout.enter(port_index, &mut listing));
            Interface { rdma, listing, port: ports[port_index].name().into(), port_index, heat: 0 }
        };
        let (interfaces, period) = (interfaces.into_iter().map(interface).collect(), QUIET_POLL_PERIOD);
        let ((lanes, plans, stripes), scouting) = (Default::default(), Scouting::new(scout));
        Self {
            name,
            interfaces,
            lanes,
            plans,
            scouting,
            stripes,
            favourite: usize::MAX,
            period,
            countdown: period,
            polls: 0,
        }
    }

    /// The interface that carries a connected peer's frames, or what to tell a sender while there is none.
    fn carrier(&mut self, peer: PeerId) -> Result<&mut Rdma, SendError> {
        match self.plans.of(peer).first() {
            Some(first) => Ok(&mut self.interfaces[usize::from(*self.lanes.insert(peer, first.pair.ours))].rdma),
            None if self.scouting.is_searching(peer) => Err(SendError::Full),
            None => Err(SendError::PeerFailed),
        }
    }
}

impl Transport for Rails {
    fn address(&self) -> Vec<u8> {
        address::encode(self.interfaces.iter().map(|one| (one.rdma.kind().name(), one.listing.to_bytes())))
    }

    fn connect(&mut self, peer: PeerId, name: PeerName, address: &[u8]) -> Result<Lane, Unreachable> {
        self.find_rails(peer, name, &address::decode(address)?).map_err(Unreachable)
    }

    fn explain(&self, peer: PeerId, _: &Lane) -> String {
        let ports = self.likely_pairs(peer).into_iter().map(|pair| &*self.interfaces[usize::from(pair.ours)].port);
        format!(" on {}", ports.collect::<Vec<_>>().join(" and "))
    }

    #[inline(always)]
    fn send_with(&mut self, to: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), SendError> {
        match self.lanes.get(to).and_then(|&lane| self.interfaces.get_mut(usize::from(lane))) {
            Some(interface) => interface.rdma.send_with(to, len, fill),
            None => {
                let mut fill = Some(fill);
                send_first(self, to, len, &mut |room| fill.take().map_or(0, |fill| fill(room)))
            }
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        self.poll_interfaces(sink)
    }

    fn wake_lanes(&mut self) {
        self.wake_interfaces();
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(self)
    }

    fn window_memory(&mut self) -> Option<&mut dyn WindowMemory> {
        Some(self)
    }

    fn tag_offload(&mut self) -> Option<&mut dyn TagOffload> {
        let has_lists = self.lists().next().is_some();
        has_lists.then_some(self)
    }

    fn takes_tags(&mut self, to: PeerId) -> Result<bool, SendError> {
        self.carrier(to)?.takes_tags(to)
    }

    /// A peer with no lane yet is being asked for an echo anyway.
    fn check(&mut self, peer: PeerId) {
        self.carrier(peer).into_iter().for_each(|rdma| rdma.check(peer));
    }

    fn flush_peer(&mut self, peer: PeerId) -> bool {
        self.carrier(peer).map_or(true, |rdma| rdma.flush_peer(peer))
    }

    fn flush(&mut self) -> bool {
        // Each is hurried, even after one has said no.
        self.interfaces.iter_mut().map(|interface| usize::from(!interface.rdma.flush())).sum::<usize>() == 0
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.interfaces.iter().for_each(|interface| interface.rdma.counters(report));
    }
}

/// `fill` is behind a pointer, so that the transports' sends are not compiled again for every caller.
#[cold]
fn send_first(
    rails: &mut Rails,
    to: PeerId,
    len: usize,
    fill: &mut dyn FnMut(&mut [u8]) -> usize,
) -> Result<(), SendError> {
    rails.carrier(to)?.send_with(to, len, fill)
}
