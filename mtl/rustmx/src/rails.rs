//! A rank's RDMA endpoints. To each peer, one is the lane for frames, and the others of its service help with reads.

use rustmx_rdma::{Kind, Rdma};
use rustmx_transport::{Appetite, PeerId, PeerName, PeerTable, ReadFailed, ReadToken, Route, Sink, Transport};
use smallvec::SmallVec;

use crate::address::Entry;
use crate::pairing::{Reach, pair};
use crate::ports::MOST_RAILS;
use crate::stripes::Stripes;

/// An endpoint that has carried nothing yet is polled once in this many polls, so an idle card costs shm little.
const IDLE_POLL_PERIOD: u8 = 8;

pub struct Endpoint {
    pub rdma: Rdma,
    pub port: String,
    in_use: bool,
}

/// One of our endpoints, paired with one of a peer's. The peer has the same pairs in the same order.
#[derive(Clone, Copy)]
pub struct Rail {
    pub endpoint: u8,
    pub alive: bool,
}

pub type Pairs = SmallVec<[Rail; MOST_RAILS]>;

pub struct Rails {
    name: PeerName,
    pub endpoints: Vec<Endpoint>,
    pub peers: PeerTable<Pairs>,
    pub stripes: Stripes,
    polls: u8,
}

impl Rails {
    pub fn new(name: PeerName, endpoints: Vec<(String, Rdma)>) -> Self {
        let endpoints = endpoints.into_iter().map(|(port, rdma)| Endpoint { rdma, port, in_use: false }).collect();
        Self { name, endpoints, peers: PeerTable::default(), stripes: Stripes::default(), polls: 0 }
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
            let endpoint = &mut self.endpoints[our];
            endpoint.in_use = true;
            endpoint.rdma.connect(peer, name, theirs[their].1)
        };
        let route = connect(lane, their_lane).map_err(|reason| reason.0)?;
        let reads = route.reads != rustmx_transport::Reads::Never;
        let rail = |&(our, their): &(usize, usize)| Rail {
            endpoint: our as u8,
            alive: our == lane || (reads && connect(our, their).is_ok()),
        };
        self.peers.insert(peer, pairs.iter().map(rail).collect());
        Ok((lane as u8, route))
    }

    /// The ports that carry the peer's traffic, the lane's first.
    pub fn ports_to(&self, peer: PeerId) -> String {
        let rails = self.peers.get(peer).into_iter().flatten().filter(|rail| rail.alive);
        rails.map(|rail| self.endpoints[usize::from(rail.endpoint)].port.as_str()).collect::<Vec<_>>().join(" and ")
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
        self.polls = self.polls.wrapping_add(1);
        let all = self.polls.is_multiple_of(IDLE_POLL_PERIOD);
        let mut events = 0;
        for (index, endpoint) in (0..).zip(&mut self.endpoints) {
            if endpoint.in_use || all {
                let mut filter = Filter { sink, endpoint: index, peers: &mut self.peers, stripes: &mut self.stripes };
                let found = endpoint.rdma.poll(&mut filter);
                if found > 0 {
                    endpoint.in_use = true;
                    events += found;
                }
            }
        }
        if self.stripes.has_news() {
            self.finish_parts(sink);
        }
        events
    }
}

/// Keeps from the engine what the other rails can make good.
struct Filter<'a, S> {
    sink: &'a mut S,
    endpoint: u8,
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

    fn peer_failed(&mut self, peer: PeerId, cause: String) {
        let helpers = self.peers.get_mut(peer).into_iter().flat_map(|pairs| &mut pairs[1..]);
        match helpers.into_iter().find(|rail| rail.endpoint == self.endpoint) {
            Some(rail) => {
                rail.alive = false;
                tracing::warn!("{cause}; long messages go on over the other ports");
            }
            None => self.sink.peer_failed(peer, cause),
        }
    }
}
