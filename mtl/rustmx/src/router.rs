//! Opens the transports, and gives each peer one of them as its lane, for good.

use rustmx_shm::Shm;
use rustmx_transport::{
    Exposure, Lane, Loopback, PeerId, PeerName, PeerTable, ReadFailed, ReadToken, Reads, Region, RemoteKey,
    RemoteMemory, SendError, Sink, Stores, Transport, Unreachable,
};

use crate::address::{self, Entry};
use crate::rails::Rails;
use crate::{Error, Settings, ports};

/// Where a process stands in its job.
#[derive(Clone, Debug)]
pub struct Place {
    pub name: PeerName,
    pub node: String,
    pub job_size: usize,
    /// Among the job's ranks on this node.
    pub local_rank: usize,
    /// How many of those there are, or 1 if that is unknown.
    pub local_size: usize,
    pub spans_nodes: bool,
    /// The node has more of the job's ranks than cores.
    pub crowded: bool,
    pub memory_hooks: Option<rustmx_rdma::Hooks>,
    /// Says whether another library has let other processes read this one.
    pub readers_admitted: Option<extern "C" fn() -> bool>,
}

impl Place {
    /// In a job on one node.
    pub fn new(name: PeerName, node: &str, job_size: usize) -> Self {
        Self {
            name,
            node: node.into(),
            job_size,
            local_rank: 0,
            local_size: 1,
            spans_nodes: false,
            crowded: false,
            memory_hooks: None,
            readers_admitted: None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Carrier {
    Loopback,
    Shm,
    /// The index of an endpoint.
    Rdma(u8),
    /// RDMA, on an endpoint that was not settled when we last looked.
    Scouted,
}

pub struct Router {
    pub(crate) lanes: PeerTable<Carrier>,
    loopback: Option<Loopback>,
    shm: Option<Shm>,
    /// Or why there are none.
    pub(crate) rails: Result<Rails, String>,
    /// How the last peer's lane was chosen.
    explanation: String,
}

/// Whether the settings leave this node a way to reach others.
pub fn has_network(settings: &Settings) -> bool {
    // A wrong setting counts, so that opening goes on to report it.
    ports::usable(settings).map_or(true, |ports| ports.is_ok())
}

impl Router {
    pub fn open(settings: &Settings, place: &Place) -> Result<Self, Error> {
        let loopback = settings.allows(Loopback::NAME).then(|| Loopback::new(place.name));
        let shm = settings.allows(Shm::NAME).then(|| Shm::open(place.name, &place.node)).transpose();
        let mut shm = shm.map_err(|error| Error::Unavailable(error.to_string()))?;
        shm.iter_mut().filter(|_| place.crowded).for_each(Shm::share_cores);
        shm.iter_mut().zip(place.readers_admitted).for_each(|(shm, admitted)| shm.respect_grant(admitted));
        let rails = open_rails(settings, place)?;
        if let Err(why) = &rails {
            if !settings.asks_for_rdma() {
                tracing::info!("no RDMA: {why}");
            } else if place.spans_nodes || shm.is_none() {
                return Err(Error::Unavailable(why.clone()));
            } else {
                tracing::warn!("no RDMA, which a job on one node can do without: {why}");
            }
        }
        Ok(Self { lanes: PeerTable::default(), loopback, shm, rails, explanation: String::new() })
    }

    fn choose_lane(
        &mut self,
        peer: (PeerId, PeerName),
        entries: &[Entry],
        refusals: &mut Vec<String>,
    ) -> Option<(Carrier, Lane)> {
        let mut note = |attempt: Result<(Carrier, Lane), String>| attempt.map_err(|why| refusals.push(why)).ok();
        let local = note(
            attempt(Loopback::NAME, self.loopback.as_mut(), peer, entries).map(|route| (Carrier::Loopback, route)),
        )
        .or_else(|| note(attempt(Shm::NAME, self.shm.as_mut(), peer, entries).map(|route| (Carrier::Shm, route))));
        // The network would take minutes to find that a peer has ended.
        if local.is_some() || refusals.last().is_some_and(|why| why.ends_with(Shm::ENDED)) {
            return local;
        }
        let rails = self.rails.as_mut().map_err(|why| why.clone());
        let lane = rails.and_then(|rails| {
            let route = rails.connect(peer.0, peer.1, entries)?;
            Ok((rails.lane(peer.0).map_or(Carrier::Scouted, Carrier::Rdma), route))
        });
        lane.map_err(|why| refusals.push(format!("RDMA: {why}"))).ok()
    }

    #[inline(never)]
    fn send_slowly(&mut self, to: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), SendError> {
        if let (Some(lane @ Carrier::Scouted), Ok(rails)) = (self.lanes.get_mut(to), &mut self.rails) {
            let endpoint = rails.lane(to)?;
            *lane = Carrier::Rdma(endpoint);
            // Behind a pointer, so that the transports' sends are not compiled again for every caller.
            let mut fill = Some(fill);
            return rails.send_first(endpoint, to, len, &mut |space| fill.take().map_or(0, |fill| fill(space)));
        }
        self.loopback.as_mut().ok_or(SendError::PeerFailed)?.send_with(to, len, fill)
    }

    fn rdma_lane(&mut self, peer: PeerId) -> Option<&mut Rails> {
        self.rails.as_mut().ok().filter(|_| matches!(self.lanes.get(peer), Some(Carrier::Rdma(_) | Carrier::Scouted)))
    }
}

fn open_rails(settings: &Settings, place: &Place) -> Result<Result<Rails, String>, Error> {
    let ports = match ports::usable(settings)? {
        Ok(ports) => ports,
        Err(why) => return Ok(Err(why)),
    };
    rustmx_rdma::expect_peers(place.job_size.saturating_sub(1));
    if place.memory_hooks.map(rustmx_rdma::watch_memory_hooks) == Some(false) {
        tracing::warn!(
            "Open MPI's memory hooks do not work here, so registrations cannot be kept: messages under 1 MiB are copied, \
             and longer ones are registered each time. Check that `ompi_info` lists the memory and patcher components"
        );
    }
    let opened = ports::open(ports, settings, place);
    if !opened.endpoints.is_empty() {
        return Ok(Ok(Rails::new(place.name, opened)));
    }
    // A port that is usable but will not open has most likely been given a wrong value.
    let why = opened.absences.join("; ");
    if settings.rdma == Settings::default().rdma && !place.spans_nodes {
        Ok(Err(why))
    } else {
        Err(Error::Unavailable(why))
    }
}

/// Connects through one transport, if both ends have it.
fn attempt(
    title: &str,
    transport: Option<&mut impl Transport>,
    (peer, name): (PeerId, PeerName),
    entries: &[Entry],
) -> Result<Lane, String> {
    let transport = transport.ok_or_else(|| format!("{title}: mtl_rustmx_transports leaves it out"))?;
    let entry = entries.iter().find(|entry| entry.0 == title);
    let (_, address) = entry.ok_or_else(|| format!("{title}: it has not opened this transport"))?;
    transport.connect(peer, name, address).map_err(|reason| format!("{title}: {reason}"))
}

// A key's first byte names its kind of transport, since shm can reach one way and not the other.
const SHM_KEY: u8 = 0;
const RDMA_KEY: u8 = 1;

impl Transport for Router {
    fn address(&self) -> Vec<u8> {
        let loopback = self.loopback.iter().map(|loopback| (Loopback::NAME, loopback.address()));
        let shm = self.shm.iter().map(|shm| (Shm::NAME, shm.address()));
        address::encode(loopback.chain(shm).chain(self.rails.iter().flat_map(Rails::addresses)))
    }

    fn connect(&mut self, peer: PeerId, name: PeerName, address: &[u8]) -> Result<Lane, Unreachable> {
        let mut refusals = Vec::new();
        let chosen = self.choose_lane((peer, name), &address::decode(address)?, &mut refusals);
        let (lane, route) = chosen.ok_or_else(|| Unreachable(refusals.join("; ")))?;
        self.lanes.insert(peer, lane);
        if tracing::enabled!(tracing::Level::INFO) {
            let ports = self.rdma_lane(peer).map(|rails| format!(" on {}", rails.ports_to(peer))).unwrap_or_default();
            let longer = match route.reads {
                _ if route.same_process => "one copy".into(),
                Reads::Never => "pipelined copy".into(),
                Reads::OnStall => "pipelined copy, or single copy if the sender stalls".into(),
                Reads::From(_) if lane == Carrier::Shm => {
                    "single copy if contiguous, since the ranks share cores".into()
                }
                Reads::From(least) => format!("pipelined copy, or RDMA read from {least} bytes if contiguous"),
            };
            let why = if refusals.is_empty() { String::new() } else { format!(" (not {})", refusals.join("; not ")) };
            self.explanation =
                format!("{}{ports}: eager up to {} bytes, then {longer}{why}", route.transport, route.eager_limit);
        }
        Ok(route)
    }

    fn explain(&self) -> &str {
        &self.explanation
    }

    #[inline(always)]
    fn send_with(&mut self, to: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), SendError> {
        match (self.lanes.get(to), &mut self.shm, &mut self.rails) {
            (Some(Carrier::Shm), Some(shm), _) => shm.send_with(to, len, fill),
            (Some(&Carrier::Rdma(endpoint)), _, Ok(rails)) => {
                rails.endpoints[usize::from(endpoint)].rdma.send_with(to, len, fill)
            }
            _ => self.send_slowly(to, len, fill),
        }
    }

    #[inline(always)]
    fn sends_in_line(&mut self, to: PeerId) -> bool {
        // shm has a link only to the peers whose lane it is.
        self.shm.as_mut().is_some_and(|shm| shm.sends_in_line(to))
    }

    #[inline(always)]
    fn send_in_line(&mut self, to: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> bool {
        match &mut self.shm {
            Some(shm) => shm.send_in_line(to, len, fill),
            None => false,
        }
    }

    #[inline]
    fn stores(&mut self, to: PeerId) -> Stores {
        self.shm.as_mut().map_or(Stores::Cached, |shm| shm.stores(to))
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        let mut events = 0;
        if let Some(loopback) = &mut self.loopback {
            events += loopback.poll(sink);
        }
        if let Ok(rails) = &mut self.rails {
            events += rails.poll(sink);
        }
        // Last, so that little stands between its frame and the caller.
        if let Some(shm) = &mut self.shm {
            events += shm.poll(sink);
        }
        events
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(self)
    }

    fn check(&mut self, peer: PeerId) {
        match (self.lanes.get(peer), &mut self.shm, &mut self.rails) {
            (Some(Carrier::Shm), Some(shm), _) => shm.check(peer),
            (Some(Carrier::Rdma(_) | Carrier::Scouted), _, Ok(rails)) => rails.check(peer),
            _ => {}
        }
    }

    fn wake_lanes(&mut self) {
        self.shm.iter_mut().for_each(Shm::wake_lanes);
        self.rails.iter_mut().for_each(Rails::wake_lanes);
    }

    fn flush_peer(&mut self, peer: PeerId) -> bool {
        match (self.lanes.get(peer), &mut self.rails) {
            (Some(&Carrier::Rdma(endpoint)), Ok(rails)) => rails.endpoints[usize::from(endpoint)].rdma.flush_peer(peer),
            _ => true,
        }
    }

    fn flush(&mut self) -> bool {
        let endpoints = self.rails.iter_mut().flat_map(|rails| &mut rails.endpoints);
        endpoints.map(|endpoint| endpoint.rdma.flush()).filter(|flushed| !flushed).count() == 0
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.rails.iter().flat_map(|rails| &rails.endpoints).for_each(|endpoint| endpoint.rdma.counters(report));
    }
}

#[allow(unsafe_code)]
impl RemoteMemory for Router {
    unsafe fn expose(&mut self, reader: PeerId, region: Region) -> Option<(Exposure, RemoteKey)> {
        // SAFETY: the caller's promise.
        let (kind, (exposure, mut key)) = unsafe {
            match self.rdma_lane(reader) {
                Some(rails) => (RDMA_KEY, rails.expose(reader, region)?),
                None => (SHM_KEY, self.shm.as_mut()?.expose(reader, region)?),
            }
        };
        key.insert(0, kind);
        Some((exposure, key))
    }

    fn withdraw(&mut self, reader: PeerId, exposure: Exposure) {
        if let Some(rails) = self.rdma_lane(reader) {
            rails.end_exposure(reader, exposure, |remote, reader, exposure| remote.withdraw(reader, exposure));
        }
    }

    fn revoke(&mut self, reader: PeerId, exposure: Exposure) {
        if let Some(rails) = self.rdma_lane(reader) {
            rails.end_exposure(reader, exposure, |remote, reader, exposure| remote.revoke(reader, exposure));
        }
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
        unsafe {
            match key {
                [SHM_KEY, key @ ..] => self.shm.as_mut().ok_or(ReadFailed)?.read(from, key, offset, into, token),
                [RDMA_KEY, key @ ..] => self.rdma_lane(from).ok_or(ReadFailed)?.read(from, key, offset, into, token),
                _ => Err(ReadFailed),
            }
        }
    }
}
