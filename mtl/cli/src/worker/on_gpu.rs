//! An end whose buffers are on a GPU. The public endpoint takes only vectors, so this drives the engine itself.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustmx_engine::{Completion, Engine, Envelope, Group, Mode, Outcome, Pattern};
use rustmx_fabric::{Directory, Place, Transports, node_name};
use rustmx_memory::gpu::{self, Backend, Cuda};
use rustmx_transport::{PeerId, PeerName, Unreachable};

use super::gpu_buffer::{Allocated, Held};
use super::messenger::Messenger;
use crate::settings::Choices;

const CONTEXT: u32 = 0;
/// As the public endpoint has them.
const SPINS: u32 = 256;
const DROP_PATIENCE: Duration = Duration::from_secs(2);

pub struct OnGpu {
    engine: Engine<Transports, Held>,
    cuda: &'static Cuda,
    place: gpu::Place,
    name: PeerName,
    roster: Roster,
    peers: [Option<PeerId>; 2],
    requests: u64,
    ended: HashMap<u64, Completion<Held>>,
}

/// Each known end's address. A name is a rank under 32 random bits.
#[derive(Clone, Default)]
struct Roster(Arc<Mutex<HashMap<PeerName, Vec<u8>>>>);

impl Directory for Roster {
    fn address(&mut self, name: PeerName) -> Result<Vec<u8>, Unreachable> {
        self.0
            .lock()
            .expect("no panic holds it")
            .get(&name)
            .cloned()
            .ok_or(Unreachable("its address is unknown".into()))
    }

    fn describe(&mut self, name: PeerName) -> String {
        format!("rank {}", name.0 as u32)
    }
}

impl Group for Roster {
    fn source(&self, rank: u32) -> Option<PeerName> {
        self.0.lock().expect("no panic holds it").keys().copied().find(|name| name.0 as u32 == rank)
    }
}

impl OnGpu {
    fn hold(&mut self, memory: Allocated) -> Held {
        self.requests += 1;
        Held::new(self.requests, memory, self.place)
    }
}

impl Messenger for OnGpu {
    type Buffer = Allocated;
    type Request = u64;

    fn open(choices: &Choices, rank: u32) -> Result<Self> {
        let settings = choices.parse()?;
        let chosen = Cuda::load().and_then(|cuda| Ok((cuda, cuda.use_device(rank as usize)?)));
        let (cuda, place) = chosen.context("--gpu needs an NVIDIA GPU and its driver")?;
        gpu::start(Backend::Cuda(cuda), settings.gpu);
        let name = PeerName(u64::from(fastrand::u32(..)) << 32 | u64::from(rank));
        let job = Place { local_rank: rank as usize, spans_nodes: true, ..Place::new(name, &node_name(), 2) };
        let roster = Roster::default();
        let mut engine =
            Engine::new(Transports::open(&settings.fabric, &job)?, Box::new(roster.clone()), settings.engine);
        engine.open_context(CONTEXT, Box::new(roster.clone()));
        Ok(Self { engine, cuda, place, name, roster, peers: [None; 2], requests: 0, ended: HashMap::new() })
    }

    fn address(&self) -> Vec<u8> {
        [self.name.0.to_le_bytes().into(), self.engine.address()].concat()
    }

    fn add_peer(&mut self, address: &[u8]) -> Result<u32> {
        let (name, address) = address.split_first_chunk().context("an address is cut short")?;
        let name = PeerName(u64::from_le_bytes(*name));
        self.roster.0.lock().expect("no panic holds it").insert(name, address.into());
        *self.peers.get_mut(name.0 as u32 as usize).context("an address is of neither rank")? =
            Some(self.engine.peer(name));
        Ok(name.0 as u32)
    }

    fn transport(&self, rank: u32) -> Option<&'static str> {
        Some(self.engine.peers().lane(self.peers[rank as usize]?)?.transport)
    }

    fn progress(&mut self) -> bool {
        let events = self.engine.progress();
        self.ended
            .extend(std::iter::from_fn(|| self.engine.next_completion()).map(|ended| (ended.buffer.request, ended)));
        events > 0
    }

    fn counters(&self) -> Vec<(String, u64)> {
        self.engine.counters()
    }

    fn buffer_of(&self, bytes: Vec<u8>) -> Result<Allocated> {
        Ok(Some(gpu::Owned::new(self.cuda, &bytes)?))
    }

    fn bytes_of(&self, buffer: Allocated) -> Result<Vec<u8>> {
        Ok(buffer.map(|owned| owned.content()).transpose()?.unwrap_or_default())
    }

    fn send(&mut self, to: u32, tag: u32, synchronous: bool, buffer: Allocated) -> u64 {
        let envelope = Envelope { context: CONTEXT, source: self.name.0 as u32, tag: tag as i32 };
        let (mode, held) = (if synchronous { Mode::Synchronous } else { Mode::Standard }, self.hold(buffer));
        self.engine.send(self.peers[to as usize].expect("it was connected"), envelope, mode, held);
        self.requests
    }

    fn receive(&mut self, from: u32, tag: u32, buffer: Allocated) -> u64 {
        let held = self.hold(buffer);
        self.engine.receive(Pattern { context: CONTEXT, source: from, tag: tag as i32 }, held);
        self.requests
    }

    fn wait(&mut self, request: u64) -> Result<(Allocated, usize)> {
        let mut spins = SPINS;
        let Completion { buffer, outcome } = loop {
            if let Some(ended) = self.ended.remove(&request) {
                break ended;
            }
            match (self.progress(), spins) {
                (true, _) => spins = SPINS,
                (false, 0) => std::thread::yield_now(),
                (false, _) => spins -= 1,
            }
        };
        match outcome {
            Outcome::Received(status) => Ok((buffer.finish(), status.len)),
            Outcome::Sent | Outcome::Cancelled => Ok((buffer.finish(), 0)),
            Outcome::Failed(peer) => bail!("{}", self.engine.peers().failure(peer).unwrap_or("the peer has failed")),
        }
    }
}

impl Drop for OnGpu {
    fn drop(&mut self) {
        let start = Instant::now();
        while !self.engine.flush() && start.elapsed() < DROP_PATIENCE {
            std::thread::yield_now();
        }
        gpu::stop();
    }
}
