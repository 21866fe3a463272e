//! A rank's RDMA endpoints. To each peer, one is the lane for frames, and the others of its service help with reads.

use rustmx_rdma::{Glance, Listing, Rdma};
use rustmx_transport::{PeerId, PeerName, Polling, ReadFailed, ReadToken, SendError, Sink, Transport};

use crate::plans::Plans;
use crate::ports::Opened;
use crate::scouting::Scouting;
use crate::stripes::Stripes;

/// A quiet endpoint is polled once in this many polls, so an idle card costs shm a few instructions.
const QUIET_POLL_PERIOD: u16 = 16;
/// An endpoint goes quiet after one to two times this many polls have found nothing there. What it then adds to
/// the next message is a thousandth of the time that has passed since the last.
const COOLING_PERIOD: u16 = 1 << 14;
const HOT: u8 = 2;
/// Other ranks' scouts are answered once in this many polls, which is long before the scout's own thread would.
const SCOUT_PERIOD: u16 = 1 << 10;

pub struct Endpoint {
    pub rdma: Rdma,
    pub listing: Listing,
    pub port: Box<str>,
    /// Among the scout's ports.
    pub port_index: usize,
    /// Cooling periods until it is quiet. Until then it is busy, and every poll looks at it.
    heat: u8,
}

pub struct Rails {
    pub name: PeerName,
    pub endpoints: Vec<Endpoint>,
    pub plans: Plans,
    pub scouting: Scouting,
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
    pub fn new(name: PeerName, Opened { ports, endpoints, scout, .. }: Opened) -> Self {
        let endpoint = |(port_index, rdma): (usize, Rdma)| {
            let mut listing = Listing::new(&rdma, &ports[port_index]);
            scout.iter().for_each(|scout| scout.enter(port_index, &mut listing));
            Endpoint { rdma, listing, port: ports[port_index].name().into(), port_index, heat: 0 }
        };
        Self {
            name,
            endpoints: endpoints.into_iter().map(endpoint).collect(),
            plans: Plans::default(),
            scouting: Scouting::new(scout),
            stripes: Stripes::default(),
            favourite: usize::MAX,
            period: QUIET_POLL_PERIOD,
            countdown: QUIET_POLL_PERIOD,
            polls: 0,
        }
    }

    pub fn addresses(&self) -> impl Iterator<Item = (&'static str, Vec<u8>)> {
        self.endpoints.iter().map(|endpoint| (endpoint.rdma.kind().name(), endpoint.listing.to_bytes()))
    }

    /// The endpoint that carries a connected peer's frames, or what to tell a sender while there is none.
    pub fn lane(&self, peer: PeerId) -> Result<u8, SendError> {
        match self.plans.of(peer).first() {
            Some(lane) => Ok(lane.pair.ours),
            None if self.scouting.is_searching(peer) => Err(SendError::Full),
            None => Err(SendError::PeerFailed),
        }
    }

    #[cold]
    pub fn send_first(
        &mut self,
        lane: u8,
        to: PeerId,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        self.endpoints[usize::from(lane)].rdma.send_with(to, len, fill)
    }

    /// A peer with no lane yet is being asked for an echo anyway.
    pub fn check(&mut self, peer: PeerId) {
        if let Ok(lane) = self.lane(peer) {
            self.endpoints[usize::from(lane)].rdma.check(peer);
        }
    }

    /// The ports that are expected to carry the peer's traffic, the lane's first.
    pub fn ports_to(&self, peer: PeerId) -> String {
        let pairs = self.likely_pairs(peer).into_iter();
        pairs.map(|pair| &*self.endpoints[usize::from(pair.ours)].port).collect::<Vec<_>>().join(" and ")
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
        let (all, mut events) = (self.polls % QUIET_POLL_PERIOD < self.period, 0);
        if all && (self.polls % SCOUT_PERIOD < self.period || self.scouting.is_busy()) {
            events = self.tend(sink);
        }
        let favourite = self.favourite;
        for index in 0..self.endpoints.len() {
            if index != favourite && (all || self.endpoints[index].heat > 0) {
                events += self.poll_endpoint(index, sink);
            }
        }
        events
    }

    /// It comes before the endpoints are visited, so that a favourite which goes quiet here is visited as a quiet one.
    #[cold]
    fn tend(&mut self, sink: &mut impl Sink) -> usize {
        if self.polls % COOLING_PERIOD < self.period {
            self.endpoints.iter_mut().for_each(|endpoint| endpoint.heat = endpoint.heat.saturating_sub(1));
            self.plan_polls();
        }
        self.scout(sink)
    }

    #[inline(always)]
    fn poll_endpoint(&mut self, index: usize, sink: &mut impl Sink) -> usize {
        let (plans, scouting, stripes) = (&mut self.plans, &mut self.scouting, &mut self.stripes);
        let mut filter = Filter { sink, endpoint: index, plans, scouting, stripes };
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
        // Either period takes this past a multiple, and it may change before that poll.
        (self.countdown, self.polls) = (1, self.polls | (QUIET_POLL_PERIOD - 1));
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
    plans: &'a mut Plans,
    scouting: &'a mut Scouting,
    stripes: &'a mut Stripes,
}

impl<S: Sink> Sink for Filter<'_, S> {
    #[inline]
    fn identify(&mut self, name: PeerName) -> PeerId {
        self.sink.identify(name)
    }

    #[inline(always)]
    fn frame(&mut self, from: PeerId, frame: &[u8]) -> Polling {
        self.sink.frame(from, frame)
    }

    fn read_finished(&mut self, part: ReadToken, result: Result<(), ReadFailed>) {
        self.stripes.note(part, result);
    }

    fn peer_silent(&mut self, peer: PeerId, cause: String) {
        self.sink.peer_silent(peer, cause);
    }

    fn peer_failed(&mut self, peer: PeerId, cause: String) {
        match self.plans.of(peer).iter().position(|rail| rail.endpoint() == self.endpoint) {
            Some(helper @ 1..) => {
                self.plans.change(peer, |plan| plan[helper].is_alive = false);
                tracing::warn!("{cause}; long messages go on over the other ports");
            }
            _ => {
                self.scouting.abandon(peer);
                self.sink.peer_failed(peer, cause);
            }
        }
    }
}
