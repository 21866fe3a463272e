//! A rank's RDMA endpoints. To each peer, one is the lane for frames, and the others of its service help with reads.

use std::num::NonZeroU8;

use rustmx_rdma::{Glance, Kind, Rdma};
use rustmx_transport::{Appetite, PeerId, PeerName, PeerTable, ReadFailed, ReadToken, Route, Sink, Transport};

use crate::address::Entry;
use crate::pairing::{Reach, pair};
use crate::ports::MOST_RAILS;
use crate::stripes::Stripes;

/// A quiet endpoint is polled once in this many polls, so an idle card costs shm a few instructions.
const QUIET_POLL_PERIOD: u16 = 16;
/// An endpoint goes quiet after one to two times this many polls have found nothing there. What it then adds to
/// the next message is a thousandth of the time that has passed since the last.
const COOLING_PERIOD: u16 = 1 << 14;
const HOT: u8 = 2;

pub struct Endpoint {
    pub rdma: Rdma,
    port: Box<str>,
    /// Cooling periods until it is quiet. Until then it is busy, and every poll looks at it.
    heat: u8,
}

/// One of our endpoints, paired with one of a peer's. The peer has the same pairs in the same order.
#[derive(Clone, Copy)]
pub struct Rail(NonZeroU8);

impl Rail {
    const ALIVE: u8 = 0x80;

    fn new(endpoint: usize, alive: bool) -> Self {
        Self(NonZeroU8::MIN.saturating_add(endpoint as u8) | if alive { Self::ALIVE } else { 0 })
    }

    pub fn endpoint(self) -> usize {
        usize::from(self.0.get() & !Self::ALIVE) - 1
    }

    pub fn is_alive(self) -> bool {
        self.0.get() & Self::ALIVE != 0
    }
}

/// In four bytes, since each peer has them.
struct Pairs {
    lane: Rail,
    helpers: [Option<Rail>; MOST_RAILS - 1],
}

pub struct Rails {
    name: PeerName,
    pub endpoints: Vec<Endpoint>,
    peers: PeerTable<Pairs>,
    pub stripes: Stripes,
    /// The first busy endpoint, which a poll reaches without a loop; or past the last.
    favourite: usize,
    /// Polls between visits to the others, and until the next.
    period: u16,
    countdown: u16,
    /// As of the last such visit.
    polls: u16,
}

impl Rails {
    pub fn new(name: PeerName, endpoints: Vec<(String, Rdma)>) -> Self {
        let endpoints =
            endpoints.into_iter().map(|(port, rdma)| Endpoint { rdma, port: port.into(), heat: 0 }).collect();
        let (peers, stripes, period) = (PeerTable::default(), Stripes::default(), QUIET_POLL_PERIOD);
        Self { name, endpoints, peers, stripes, favourite: usize::MAX, period, countdown: period, polls: 0 }
    }

    pub fn addresses(&self) -> impl Iterator<Item = (&'static str, Vec<u8>)> {
        self.endpoints.iter().map(|endpoint| (endpoint.rdma.kind().name(), endpoint.rdma.address()))
    }

    /// Returns the lane's endpoint, or why there is none.
    pub fn connect(&mut self, peer: PeerId, name: PeerName, entries: &[Entry]) -> Result<(u8, Route), String> {
        let kind_of = |title| Kind::ALL.into_iter().find(|kind| kind.name() == title);
        let theirs: Vec<_> = entries.iter().filter_map(|&(title, address)| Some((kind_of(title)?, address))).collect();
        let our_services: Vec<_> = self.endpoints.iter().map(|endpoint| endpoint.rdma.kind().service()).collect();
        let their_services: Vec<_> = theirs.iter().map(|(kind, _)| kind.service()).collect();
        let mut pairs = pair(&our_services, &their_services, self.name <= name, |our, their| {
            let (rdma, address) = (&self.endpoints[our].rdma, theirs[their].1);
            match rdma.reaches(address) {
                Ok(()) if rdma.same_subnet(address) => Reach::Direct,
                Ok(()) => Reach::Routed,
                Err(_) => Reach::None,
            }
        });
        pairs.truncate(MOST_RAILS);
        let Some(&(lane, their_lane)) = pairs.first() else { return Err(self.why_no_pair(&theirs)) };

        let mut connect = |our: usize, their: usize| {
            self.warm(our);
            self.endpoints[our].rdma.connect(peer, name, theirs[their].1)
        };
        let route = connect(lane, their_lane).map_err(|reason| reason.0)?;
        let reads = route.reads != rustmx_transport::Reads::Never;
        let helper = |&(our, their): &(usize, usize)| Rail::new(our, reads && connect(our, their).is_ok());
        let mut helpers = pairs[1..].iter().map(helper);
        let helpers = std::array::from_fn(|_| helpers.next());
        self.peers.insert(peer, Pairs { lane: Rail::new(lane, true), helpers });
        Ok((lane as u8, route))
    }

    /// The lane first.
    pub fn pairs(&self, peer: PeerId) -> impl Iterator<Item = Rail> + use<> {
        let pairs =
            self.peers.get(peer).map(|pairs| [pairs.lane].into_iter().chain(pairs.helpers.into_iter().flatten()));
        pairs.into_iter().flatten()
    }

    /// The ports that carry the peer's traffic, the lane's first.
    pub fn ports_to(&self, peer: PeerId) -> String {
        let rails = self.pairs(peer).filter(|rail| rail.is_alive());
        rails.map(|rail| &*self.endpoints[rail.endpoint()].port).collect::<Vec<_>>().join(" and ")
    }

    fn why_no_pair(&self, theirs: &[(Kind, &[u8])]) -> String {
        if theirs.is_empty() {
            return "it has opened no RDMA transport; run `rustmx info` on its node to see why".into();
        }
        let ours = self.endpoints.iter().map(|endpoint| &endpoint.rdma);
        let refusal = ours.clone().find_map(|rdma| {
            let (_, address) = theirs.iter().find(|(kind, _)| kind.service() == rdma.kind().service())?;
            rdma.reaches(address).err()
        });
        refusal.map(|refusal| refusal.to_string()).unwrap_or_else(|| {
            let list = |kinds: Vec<Kind>| kinds.into_iter().map(Kind::name).collect::<Vec<_>>().join(", ");
            let (theirs, ours) =
                (list(theirs.iter().map(|entry| entry.0).collect()), list(ours.map(Rdma::kind).collect()));
            format!("it has {theirs} and we have {ours}; give both a service in common with mtl_rustmx_transports")
        })
    }

    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> usize {
        self.countdown -= 1;
        if self.countdown == 0
            && let events @ 1.. = self.poll_others(sink)
        {
            return events + self.poll_favourite(sink);
        }
        let Some(endpoint) = self.endpoints.get_mut(self.favourite) else { return 0 };
        let glance = endpoint.rdma.glance(sink);
        if matches!(glance, Glance::Frame | Glance::More(1..)) {
            endpoint.heat = HOT;
        }
        match glance {
            Glance::Nothing => 0,
            Glance::Frame => 1,
            Glance::More(frames) => frames + self.poll_favourite(sink),
        }
    }

    #[inline(never)]
    fn poll_favourite(&mut self, sink: &mut impl Sink) -> usize {
        if self.favourite < self.endpoints.len() { self.poll_endpoint(self.favourite, sink) } else { 0 }
    }

    #[inline(never)]
    fn poll_others(&mut self, sink: &mut impl Sink) -> usize {
        (self.polls, self.countdown) = (self.polls.wrapping_add(self.period), self.period);
        let [all, cooling] = [QUIET_POLL_PERIOD, COOLING_PERIOD].map(|period| self.polls % period < self.period);
        let (favourite, mut events) = (self.favourite, 0);
        for index in 0..self.endpoints.len() {
            if index != favourite && (all || self.endpoints[index].heat > 0) {
                events += self.poll_endpoint(index, sink);
            }
        }
        if cooling {
            self.endpoints.iter_mut().for_each(|endpoint| endpoint.heat = endpoint.heat.saturating_sub(1));
            self.plan_polls();
        }
        events
    }

    #[inline(always)]
    fn poll_endpoint(&mut self, index: usize, sink: &mut impl Sink) -> usize {
        let mut filter = Filter { sink, endpoint: index, peers: &mut self.peers, stripes: &mut self.stripes };
        let events = self.endpoints[index].rdma.poll(&mut filter);
        if events > 0 {
            self.warm(index);
        }
        if self.stripes.has_news() {
            self.finish_parts(sink);
        }
        events
    }

    /// Makes the next poll visit the quiet endpoints too.
    pub fn wake_lanes(&mut self) {
        self.countdown = 1;
        self.polls = (self.polls | (QUIET_POLL_PERIOD - 1)).wrapping_add(1).wrapping_sub(self.period);
    }

    /// The endpoint has had news, or is about to.
    #[inline]
    pub fn warm(&mut self, endpoint: usize) {
        if std::mem::replace(&mut self.endpoints[endpoint].heat, HOT) == 0 {
            self.plan_polls();
        }
    }

    #[cold]
    fn plan_polls(&mut self) {
        let mut busy = (0..self.endpoints.len()).filter(|&index| self.endpoints[index].heat > 0);
        self.favourite = busy.next().unwrap_or(usize::MAX);
        self.period = if busy.next().is_some() { 1 } else { QUIET_POLL_PERIOD };
        self.countdown = self.countdown.min(self.period);
    }
}

/// Keeps from the engine what the other rails can make good.
struct Filter<'a, S> {
    sink: &'a mut S,
    endpoint: usize,
    peers: &'a mut PeerTable<Pairs>,
    stripes: &'a mut Stripes,
}

impl<S: Sink> Sink for Filter<'_, S> {
    #[inline]
    fn identify(&mut self, name: PeerName) -> PeerId {
        self.sink.identify(name)
    }

    #[inline(always)]
    fn frame(&mut self, from: PeerId, frame: &[u8]) -> Appetite {
        self.sink.frame(from, frame)
    }

    fn read_finished(&mut self, part: ReadToken, result: Result<(), ReadFailed>) {
        self.stripes.note(part, result);
    }

    fn peer_silent(&mut self, peer: PeerId, cause: String) {
        self.sink.peer_silent(peer, cause);
    }

    fn peer_failed(&mut self, peer: PeerId, cause: String) {
        let helpers = self.peers.get_mut(peer).into_iter().flat_map(|pairs| &mut pairs.helpers);
        match helpers.flatten().find(|rail| rail.endpoint() == self.endpoint) {
            Some(rail) => {
                *rail = Rail::new(self.endpoint, false);
                tracing::warn!("{cause}; long messages go on over the other ports");
            }
            None => self.sink.peer_failed(peer, cause),
        }
    }
}
