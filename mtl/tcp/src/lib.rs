//! Internal to rustmx, with no stable interface: frames over TCP, with one connection for each pair of processes.
//!
//! The program's own thread reads and writes open connections. A thread, the attendant, makes and takes calls, and sends
//! what is left over, so that neither waits for the program. Until it is told to listen, the transport stands by: it
//! holds its ports shut, and has no thread.

mod address;
mod attendant;
mod bursts;
mod call;
mod callers;
mod connection;
mod framing;
mod handshake;
mod links;
mod listeners;
mod networks;
mod outbox;
mod settings;
mod silence;
mod socket;
#[cfg(test)]
mod tests;

use std::io;

use rustmx_transport::{
    Lane, Loopback, Pace, PeerId, PeerName, PieceHeader, Reads, SendError, Sink, Stores, Transport, Unreachable,
};

pub use listeners::Reach;
pub use settings::{Interfaces, Ports, Settings};

use address::Address;
use attendant::{Attendant, Order};
use call::Call;
use framing::{FRAME_LIMIT, LONGEST_PIECE, READ_AHEAD, WORD};
use links::{Link, Links};
use listeners::Listener;
use networks::Networks;

/// While TCP is quiet, one poll in so many looks at the clock.
const QUIET_POLLS: u32 = 8;

/// What TCP must know of the process.
#[derive(Clone, Copy)]
pub struct Seat {
    pub name: PeerName,
    pub job_size: usize,
    /// A poll that finds nothing gives up the core, so each must count.
    pub crowded: bool,
}

pub struct Tcp {
    /// Polls until the next that does anything.
    countdown: u32,
    /// Present once it listens.
    links: Option<Box<Links>>,
    seat: Seat,
    settings: Settings,
    networks: Networks,
    address: Address,
    shut: Vec<Listener>,
    /// Where a frame is put together.
    scratch: Vec<u8>,
    us: Option<PeerId>,
    to_self: Loopback,
}

impl Tcp {
    pub const NAME: &str = "tcp";
    pub const COUNTERS: [&str; 2] = ["tcp_connections", "tcp_writes"];

    const LANE: Lane = Lane {
        transport: Self::NAME,
        frame_limit: FRAME_LIMIT as u32,
        // A longer payload is better sent from where it lies.
        min_piece: 8 << 10,
        // A round trip takes as long as sending about this much.
        eager_limit: 128 << 10,
        lead: 256 << 10,
        reads: Reads::Never,
        same_process: false,
    };

    pub fn open(seat: Seat, settings: &Settings, reach: Reach) -> Result<Self, String> {
        let networks = Networks::find(settings.interfaces.as_ref())?;
        let listeners = listeners::bind(&networks, settings.ports.as_ref(), reach)?;
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(|error| format!("no random numbers: {error}"))?;
        let places = listeners.iter().map(|(listener, _)| listener.place).collect();
        let address = Address { secret, stack: networks.stack, stood_by: reach == Reach::Nobody, places };
        let (settings, to_self, (links, shut, scratch, us)) =
            (settings.clone(), Loopback::new(seat.name), Default::default());
        let mut tcp =
            Self { countdown: u32::MAX, links, seat, settings, networks, address, shut, scratch, us, to_self };
        for (listener, listens) in listeners {
            if listens { tcp.attend(listener)? } else { tcp.shut.push(listener) }
        }
        Ok(tcp)
    }

    /// Lets other hosts call from now on.
    pub fn listen(&mut self) -> Result<(), String> {
        std::mem::take(&mut self.shut).into_iter().try_for_each(|listener| self.attend(listener))
    }

    pub fn listens_everywhere(&self) -> bool {
        self.shut.is_empty()
    }

    /// Each interface that the settings allow, with its address, the best first.
    pub fn interfaces(settings: &Settings) -> Vec<String> {
        let networks = Networks::find(settings.interfaces.as_ref()).into_iter().flat_map(|networks| networks.all);
        networks.filter(|one| one.allowed).map(|one| format!("{} {}", one.interface, one.ours)).collect()
    }

    fn attend(&mut self, listener: Listener) -> Result<(), String> {
        let place = listener.place;
        let attend = || -> io::Result<()> {
            if self.links.is_none() {
                socket::make_room_for(self.seat.job_size + 4 * callers::MOST_CALLERS);
                let attendant = Attendant::start(self.seat.name, self.address.secret, self.settings.peer_timeout)?;
                self.links = Some(Links::new(attendant, self.settings.peer_timeout)?.into());
                (self.scratch, self.countdown) = (vec![0; WORD + FRAME_LIMIT], 1);
            }
            listener.listen()?;
            self.links.as_ref().expect("just made").attendant.order(Order::Listen(listener.socket));
            Ok(())
        };
        attend().map_err(|error| format!("cannot listen on {place}: {}", socket::explain(&error)))?;
        tracing::info!("listening on {place}");
        Ok(())
    }

    #[inline(never)]
    fn poll_links(&mut self, sink: &mut impl Sink) -> usize {
        let Some(links) = &mut self.links else {
            self.countdown = u32::MAX;
            return 0;
        };
        let events = links.poll(sink) + self.to_self.poll(sink);
        self.countdown = if links.heat > 0 || self.seat.crowded { 1 } else { QUIET_POLLS };
        events
    }

    fn gather(&mut self, to: PeerId, header: &[u8], payload: &[u8], divisible: bool) -> Result<(), SendError> {
        self.countdown = 1;
        if self.us == Some(to) {
            return self.to_self.send_gathered(to, header, payload);
        }
        let links = self.links.as_mut().ok_or(SendError::PeerFailed)?;
        let head = &mut self.scratch[..WORD + header.len()];
        head[..WORD].copy_from_slice(&framing::word(header.len() + payload.len(), divisible));
        head[WORD..].copy_from_slice(header);
        links.send(to, true, || [head, payload])
    }

    fn links(&self) -> impl Iterator<Item = (PeerId, &Link)> {
        self.links.iter().flat_map(|links| links.table.iter())
    }
}

impl Transport for Tcp {
    fn address(&self) -> Vec<u8> {
        self.address.to_bytes()
    }

    fn connect(&mut self, peer: PeerId, name: PeerName, address: &[u8]) -> Result<Lane, Unreachable> {
        let unstarted = "it is not started, since another transport should reach this peer; \
                         set mtl_rustmx_transports to self,tcp to use it";
        let links = self.links.as_mut().ok_or_else(|| Unreachable(unstarted.into()))?;
        if name == self.seat.name {
            self.us = Some(peer);
        } else if links.table.get(peer).is_none() {
            let address = Address::parse(address).ok_or_else(|| Unreachable("its address is malformed".into()))?;
            let ways = self.networks.ways_to(&address).map_err(Unreachable)?;
            links.attendant.order(Order::Call(Call::new(
                self.seat.name,
                name,
                address.secret,
                address.stood_by,
                &ways,
            )));
            links.table.insert(peer, Link::Calling);
        }
        Ok(Self::LANE)
    }

    #[inline]
    fn send_with(&mut self, to: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), SendError> {
        self.countdown = 1;
        if self.us == Some(to) {
            return self.to_self.send_with(to, len, fill);
        }
        let scratch = &mut self.scratch;
        self.links.as_mut().ok_or(SendError::PeerFailed)?.send(to, false, move || {
            let len = fill(&mut scratch[WORD..][..len]);
            scratch[..WORD].copy_from_slice(&framing::word(len, false));
            [&scratch[..WORD + len], &[]]
        })
    }

    fn send_gathered(&mut self, to: PeerId, header: &[u8], payload: &[u8]) -> Result<(), SendError> {
        self.gather(to, header, payload, false)
    }

    fn send_pieces(
        &mut self,
        to: PeerId,
        header: PieceHeader,
        payload: &[u8],
        piece: usize,
    ) -> Result<usize, SendError> {
        let len = piece.min(payload.len());
        self.gather(to, &header, &payload[..len], true).map(|()| len)
    }

    fn reserve_pieces(&mut self, to: PeerId, len: usize) -> bool {
        // A shorter payload comes with the read that finds its envelope, so it cannot be read into its place.
        (READ_AHEAD + 1..=LONGEST_PIECE).contains(&len) && self.links.as_mut().is_some_and(|links| links.reserve(to))
    }

    fn pace(&mut self, _: PeerId) -> Pace {
        // The kernel overlaps the two sides' copies by itself, so more frames gain little.
        Pace {
            stores: Stores::Cached,
            frame_cost: FRAME_LIMIT as u32,
            gathers: true,
            first_step: Some(LONGEST_PIECE as u32),
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        self.countdown -= 1;
        if self.countdown == 0 { self.poll_links(sink) } else { 0 }
    }

    fn wake_lanes(&mut self) {
        if let Some(links) = &mut self.links {
            (links.sweeps, self.countdown) = (true, 1);
        }
    }

    fn check(&mut self, peer: PeerId) {
        self.links.iter_mut().for_each(|links| links.check(peer));
        self.countdown = 1;
    }

    fn flush(&mut self) -> bool {
        let peers: Vec<_> = self.links().map(|(peer, _)| peer).collect();
        peers.into_iter().all(|peer| self.flush_peer(peer))
    }

    fn flush_peer(&mut self, peer: PeerId) -> bool {
        self.wake_lanes();
        self.links.as_mut().is_none_or(|links| links.has_delivered(peer))
    }

    fn delays(&self, report: &mut dyn FnMut(PeerId, String)) {
        for (peer, link) in self.links() {
            match link {
                Link::Calling => report(peer, "tcp is still connecting".into()),
                Link::Open(connection) => {
                    let (place, bytes) = (&connection.place, connection.on_their_way());
                    match connection.outbox.socket.silence() {
                        Some(time) => {
                            report(peer, format!("tcp to {place} has had no answer for {} s", time.as_secs()))
                        }
                        None if bytes > 0 => {
                            report(peer, format!("tcp to {place} holds {bytes} bytes that it has not read"))
                        }
                        None => {}
                    }
                }
                Link::Ended(_) | Link::Reported => {}
            }
        }
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let Some(links) = &self.links else { return };
        let writes = |(_, link): (_, &Link)| if let Link::Open(open) = link { open.outbox.lock().writes } else { 0 };
        let values = [links.connections, links.writes + self.links().map(writes).sum::<u64>()];
        Self::COUNTERS.into_iter().zip(values).for_each(|(name, value)| report(name, value));
    }
}
