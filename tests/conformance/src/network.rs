//! A seeded network in memory, as awkward as the `Transport` trait allows: it answers "full" at random, delivers
//! late, interleaves senders, and delays and fails reads. It panics if an engine breaks the trait's rules.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use rustmx_transport::{
    Exposure, Lane, PeerId, PeerName, PeerTable, ReadFailed, ReadToken, Reads, Region, RemoteKey, RemoteMemory,
    SendError, Sink, Stores, Transport, Unreachable,
};

pub struct Network {
    rng: fastrand::Rng,
    lane: Lane,
    /// By receiver, then sender.
    lanes: BTreeMap<(u32, u32), VecDeque<Vec<u8>>>,
    exposed: BTreeMap<u64, Region>,
    exposures: u64,
    /// Each frame handed to an engine: receiver, sender, bytes. Kept only once `Some`.
    pub delivered: Option<Vec<(u32, u32, Vec<u8>)>>,
    pub bytes_read: usize,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Network>>);

impl Shared {
    /// Its limits are tiny, so that short messages take every protocol.
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let lane = Lane {
            transport: "simulated",
            frame_limit: rng.u32(256..1024),
            min_piece: rng.u32(64..300),
            eager_limit: rng.u32(200..2000),
            lead: rng.u32(..3) * 900,
            reads: [Reads::Never, Reads::OnStall, Reads::From(0), Reads::From(3000)][seed as usize % 4],
            same_process: false,
        };
        let (lanes, exposed) = Default::default();
        Self(Arc::new(Mutex::new(Network { rng, lane, lanes, exposed, exposures: 0, delivered: None, bytes_read: 0 })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Network> {
        self.0.lock().unwrap()
    }

    pub fn ends(&self, ranks: usize) -> Vec<End> {
        (0..ranks as u32)
            .map(|rank| End { network: self.clone(), rank, ranks: PeerTable::default(), reads: Vec::new() })
            .collect()
    }
}

impl Network {
    pub fn inject(&mut self, from: u32, to: u32, frame: Vec<u8>) {
        self.lanes.entry((to, from)).or_default().push_back(frame);
    }

    pub fn exposures(&self) -> usize {
        self.exposed.len()
    }

    fn sometimes(&mut self, one_in: u32) -> bool {
        self.rng.u32(..one_in) == 0
    }
}

struct Read {
    exposure: u64,
    offset: usize,
    into: Region,
    token: ReadToken,
}

pub struct End {
    network: Shared,
    rank: u32,
    ranks: PeerTable<u32>,
    reads: Vec<Read>,
}

impl Read {
    fn perform(&self, network: &mut Network) -> Result<(), ReadFailed> {
        let source = network.exposed.get(&self.exposure).filter(|source| self.offset + self.into.len <= source.len);
        let source = source.map(|source| source.part(self.offset, self.into.len)).filter(|_| !network.sometimes(5));
        // SAFETY: `read` was lent the target until now, and the source is still exposed.
        unsafe {
            match source {
                Some(source) => self.into.as_ptr().copy_from(source.as_ptr(), source.len),
                None => self.into.as_ptr().write_bytes(0xee, self.into.len),
            }
        }
        network.bytes_read += source.ok_or(ReadFailed)?.len;
        Ok(())
    }
}

impl Transport for End {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, peer: PeerId, name: PeerName, _: &[u8]) -> Result<Lane, Unreachable> {
        assert!(self.ranks.get(peer).is_none(), "connected twice");
        self.ranks.insert(peer, name.0 as u32);
        Ok(self.network.lock().lane)
    }

    fn send_with(&mut self, to: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), SendError> {
        let mut network = self.network.lock();
        assert!((1..=network.lane.frame_limit as usize).contains(&len), "a frame of {len} bytes");
        let to = *self.ranks.get(to).expect("a send before connect");
        if network.sometimes(4) || network.lanes.get(&(to, self.rank)).is_some_and(|lane| lane.len() >= 16) {
            return Err(SendError::Full);
        }
        let mut frame = vec![0xdd; len];
        let written = fill(&mut frame);
        assert!((1..=len).contains(&written));
        frame.truncate(written);
        network.inject(self.rank, to, frame);
        Ok(())
    }

    fn pace(&mut self, _: PeerId) -> rustmx_transport::Pace {
        let mut network = self.network.lock();
        let stores = if network.sometimes(2) { Stores::Streaming } else { Stores::Cached };
        let (gathers, first_step) = (network.rng.bool(), network.rng.bool().then_some(64));
        rustmx_transport::Pace { stores, frame_cost: network.rng.u32(..200), gathers, first_step }
    }

    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        let network = &mut *self.network.lock();
        let mut events = 0;
        for _ in 0..network.rng.u32(..6) {
            let lanes = network.lanes.range_mut((self.rank, 0)..=(self.rank, u32::MAX));
            let busy: Vec<_> = lanes.filter(|(_, lane)| !lane.is_empty()).collect();
            let Some((&(to, from), lane)) = network.rng.choice(busy) else { break };
            let frame = lane.pop_front().expect("a busy lane");
            let peer = sink.identify(PeerName(from.into()));
            sink.frame(peer, &frame);
            network.delivered.iter_mut().for_each(|log| log.push((to, from, frame.clone())));
            events += 1;
        }
        if !self.reads.is_empty() && network.sometimes(3) {
            let read = self.reads.swap_remove(network.rng.usize(..self.reads.len()));
            sink.read_finished(read.token, read.perform(network));
            events += 1;
        }
        events
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(self)
    }
}

impl RemoteMemory for End {
    fn revoke(&mut self, reader: PeerId, exposure: Exposure) {
        self.withdraw(reader, exposure);
    }

    unsafe fn expose(&mut self, _: PeerId, region: Region) -> Option<(Exposure, RemoteKey)> {
        let mut network = self.network.lock();
        if network.sometimes(5) {
            return None;
        }
        network.exposures += 1;
        let exposure = network.exposures;
        network.exposed.insert(exposure, region);
        Some((Exposure(exposure), RemoteKey::from_slice(&exposure.to_le_bytes())))
    }

    fn withdraw(&mut self, _: PeerId, exposure: Exposure) {
        self.network.lock().exposed.remove(&exposure.0).expect("withdrawn once");
    }

    unsafe fn read(
        &mut self,
        from: PeerId,
        key: &[u8],
        offset: usize,
        into: Region,
        token: ReadToken,
    ) -> Result<(), ReadFailed> {
        assert!(into.len > 0 && self.ranks.get(from).is_some());
        let exposure = u64::from_le_bytes(key.try_into().map_err(|_| ReadFailed)?);
        if self.network.lock().sometimes(8) {
            return Err(ReadFailed);
        }
        self.reads.push(Read { exposure, offset, into, token });
        Ok(())
    }
}
