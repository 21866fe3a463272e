//! Opens the transports, and gives each peer one of them as its lane, for good.

use rustmx_shm::Shm;
use rustmx_transport::{
    Exposure, Loopback, PeerId, PeerName, PeerTable, ReadFailed, ReadToken, Region, RemoteKey, Route, SendError, Sink,
    Transport, Unreachable,
};

use crate::address::{self, Entry};
use crate::{Error, Settings};

/// Where a process stands in its job.
#[derive(Clone, Debug)]
pub struct Place {
    pub name: PeerName,
    pub node: String,
    pub job_size: usize,
}

impl Place {
    pub fn new(name: PeerName, node: &str, job_size: usize) -> Self {
        Self { name, node: node.into(), job_size }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Lane {
    Loopback,
    Shm,
}

pub struct Router {
    lanes: PeerTable<Lane>,
    loopback: Option<Loopback>,
    shm: Option<Shm>,
}

impl Router {
    pub fn open(settings: &Settings, place: &Place) -> Result<Self, Error> {
        let loopback = settings.allows(Loopback::NAME).then(|| Loopback::new(place.name));
        let shm = settings.allows(Shm::NAME).then(|| Shm::open(place.name, &place.node)).transpose();
        let shm = shm.map_err(|error| Error::Unavailable(error.to_string()))?;
        Ok(Self { lanes: PeerTable::default(), loopback, shm })
    }
}

/// Connects through one transport, if both ends have it.
fn attempt(
    (title, transport): (&str, Option<&mut impl Transport>),
    (peer, name): (PeerId, PeerName),
    entries: &[Entry],
) -> Result<Route, String> {
    let transport = transport.ok_or_else(|| format!("{title}: mtl_rustmx_transports leaves it out"))?;
    let entry = entries.iter().find(|entry| entry.0 == title);
    let (_, address) = entry.ok_or_else(|| format!("{title}: it has not opened this transport"))?;
    transport.connect(peer, name, address).map_err(|reason| format!("{title}: {reason}"))
}

impl Transport for Router {
    fn address(&self) -> Vec<u8> {
        let loopback = self.loopback.iter().map(|loopback| (Loopback::NAME, loopback.address()));
        address::encode(loopback.chain(self.shm.iter().map(|shm| (Shm::NAME, shm.address()))))
    }

    fn connect(&mut self, peer: PeerId, name: PeerName, address: &[u8]) -> Result<Route, Unreachable> {
        let entries = address::decode(address)?;
        let mut refusals = Vec::new();
        for lane in [Lane::Loopback, Lane::Shm] {
            let attempt = match lane {
                Lane::Loopback => attempt((Loopback::NAME, self.loopback.as_mut()), (peer, name), &entries),
                Lane::Shm => attempt((Shm::NAME, self.shm.as_mut()), (peer, name), &entries),
            };
            match attempt {
                Ok(route) => {
                    self.lanes.insert(peer, lane);
                    return Ok(route);
                }
                Err(refusal) => refusals.push(refusal),
            }
        }
        Err(Unreachable(refusals.join("; ")))
    }

    #[inline(always)]
    fn send_with(&mut self, to: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), SendError> {
        match (self.lanes.get(to).copied(), self) {
            (Some(Lane::Shm), Self { shm: Some(shm), .. }) => shm.send_with(to, len, fill),
            (Some(Lane::Loopback), Self { loopback: Some(loopback), .. }) => loopback.send_with(to, len, fill),
            _ => Err(SendError::PeerFailed),
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        self.loopback.as_mut().map_or(0, |loopback| loopback.poll(sink))
            + self.shm.as_mut().map_or(0, |shm| shm.poll(sink))
    }

    #[allow(unsafe_code)]
    unsafe fn expose(&mut self, reader: PeerId, region: Region) -> Option<(Exposure, RemoteKey)> {
        // SAFETY: the caller's promise.
        unsafe { self.shm.as_mut()?.expose(reader, region) }
    }

    #[allow(unsafe_code)]
    unsafe fn read(
        &mut self,
        from: PeerId,
        key: &[u8],
        offset: usize,
        into: Region,
        token: ReadToken,
    ) -> Result<(), ReadFailed> {
        // SAFETY: the caller's promise.
        unsafe { self.shm.as_mut().ok_or(ReadFailed)?.read(from, key, offset, into, token) }
    }

    fn check(&mut self, peer: PeerId) {
        if let Some(shm) = &mut self.shm {
            shm.check(peer);
        }
    }
}
