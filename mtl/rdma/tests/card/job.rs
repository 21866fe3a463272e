//! Several ranks in one thread, which send each other frames whose every byte is checked.

use rustmx_rdma::{Glance, Kind, Port, Rdma, Service, Settings, ports};
use rustmx_transport::{
    Access, Atomic, AtomicOperation, Atomics, Exposure, Lane, PeerId, PeerName, Polling, ReadFailed, ReadToken, Region,
    RemoteKey, SendError, Sink, Transport,
};
use std::time::{Duration, Instant};

const MOST_RANKS: usize = 80;

/// As Open MPI names processes: a job in the top half. Every rank here is of another job.
pub fn name(rank: usize) -> PeerName {
    PeerName((rank as u64 + 7) << 32 | rank as u64)
}

fn id(rank: usize) -> PeerId {
    PeerId(rank as u32)
}

pub fn port(index: usize) -> Port {
    ports(&Settings::default()).unwrap().swap_remove(index)
}

/// All five on the model, and on a real card those that it has.
pub fn kinds() -> Vec<Kind> {
    let port = port(0);
    let kinds: Vec<_> = Kind::ALL.into_iter().filter(|&kind| port.supports(kind).is_ok()).collect();
    assert!(kinds.len() >= if crate::launch::is_real() { 2 } else { 5 }, "{kinds:?}");
    kinds
}

pub fn kinds_with_reads() -> Vec<Kind> {
    kinds().into_iter().filter(|kind| kind.service() != Service::Ud).collect()
}

/// A frame's bytes depend on its stream, and on the sum of its number and its length.
fn content(from: usize, to: usize, number: usize) -> fastrand::Rng {
    fastrand::Rng::with_seed((number * MOST_RANKS * MOST_RANKS + from * MOST_RANKS + to) as u64)
}

pub struct Engine {
    rank: usize,
    pub received: [usize; MOST_RANKS],
    pub reads: Vec<(u64, Result<(), ReadFailed>)>,
    pub failures: Vec<(usize, String)>,
    pub silences: Vec<(usize, String)>,
    expected: Vec<u8>,
}

impl Sink for Engine {
    fn identify(&mut self, sender: PeerName) -> PeerId {
        assert_eq!(sender, name(sender.0 as u32 as usize));
        PeerId(sender.0 as u32)
    }

    fn frame(&mut self, from: PeerId, frame: &[u8]) -> Polling {
        let number = self.received[from.index()];
        self.expected.resize(frame.len(), 0);
        content(from.index(), self.rank, number + frame.len()).fill(&mut self.expected);
        assert!(frame == self.expected, "frame {number} from {from:?} to {} is wrong", self.rank);
        assert!(self.failures.iter().all(|(failed, _)| *failed != from.index()));
        self.received[from.index()] += 1;
        if number.is_multiple_of(5) { Polling::Stop } else { Polling::Continue }
    }

    fn read_finished(&mut self, token: ReadToken, result: Result<(), ReadFailed>) {
        self.reads.push((token.0, result));
    }

    fn peer_failed(&mut self, peer: PeerId, cause: String) {
        self.failures.push((peer.index(), cause));
    }

    fn peer_silent(&mut self, peer: PeerId, cause: String) {
        self.silences.push((peer.index(), cause));
    }
}

pub struct Rank {
    /// `None` once it has closed.
    pub rdma: Option<Rdma>,
    pub engine: Engine,
    pub sent: [usize; MOST_RANKS],
    /// It does not poll.
    pub computing: bool,
    address: Vec<u8>,
    lanes: [Option<Lane>; MOST_RANKS],
}

impl Rank {
    pub fn rdma(&mut self) -> &mut Rdma {
        self.rdma.as_mut().unwrap()
    }

    /// Odd ranks are polled as the busiest transport of a process is, and even ones as its others are.
    fn poll(&mut self) -> usize {
        let Some(rdma) = &mut self.rdma else { return 0 };
        match if self.engine.rank % 2 == 1 { rdma.glance(&mut self.engine) } else { Glance::More(0) } {
            Glance::Nothing => 0,
            Glance::Frame => 1,
            Glance::More(frames) => frames + rdma.poll(&mut self.engine),
        }
    }

    pub fn counter(&self, wanted: &str) -> u64 {
        let mut found = None;
        self.rdma.as_ref().unwrap().counters(&mut |name, value| found = found.or((name == wanted).then_some(value)));
        found.expect(wanted)
    }
}

pub struct Job {
    pub ranks: Vec<Rank>,
}

impl Job {
    pub fn new(kind: Kind, size: usize) -> Self {
        Self::of(&vec![(kind, 0); size])
    }

    /// Takes each rank's transport and the index of its port.
    pub fn of(ranks: &[(Kind, usize)]) -> Self {
        Self::with(ranks, &Settings::default())
    }

    pub fn with(ranks: &[(Kind, usize)], settings: &Settings) -> Self {
        println!("{:?} and {} more", ranks[0], ranks.len() - 1);
        let ports = ports(settings).unwrap();
        let open = |(rank, &(kind, port)): (usize, &(Kind, usize))| {
            let rdma = Rdma::open(kind, &ports[port], name(rank), settings).unwrap();
            let address = rdma.address();
            let engine = Engine {
                rank,
                received: [0; MOST_RANKS],
                reads: vec![],
                failures: vec![],
                silences: vec![],
                expected: vec![],
            };
            Rank {
                rdma: Some(rdma),
                engine,
                sent: [0; MOST_RANKS],
                computing: false,
                address,
                lanes: [None; MOST_RANKS],
            }
        };
        Self { ranks: ranks.iter().enumerate().map(open).collect() }
    }

    /// Connects on first use.
    pub fn lane(&mut self, from: usize, to: usize) -> Lane {
        if self.ranks[from].lanes[to].is_none() {
            let address = self.ranks[to].address.clone();
            self.ranks[from].lanes[to] = Some(self.ranks[from].rdma().connect(id(to), name(to), &address).unwrap());
        }
        self.ranks[from].lanes[to].unwrap()
    }

    /// Sends `len` bytes, or the longest frame if that is shorter. Every third asks for more room than it uses.
    pub fn try_send(&mut self, from: usize, to: usize, len: usize) -> Result<(), SendError> {
        let limit = self.lane(from, to).frame_limit as usize;
        let (rank, len) = (&mut self.ranks[from], len.min(limit));
        let number = rank.sent[to];
        let max_len = if number % 3 == 2 { (len + 30).min(limit) } else { len };
        let mut filled = false;
        let result = rank.rdma().send_with(id(to), max_len, |space| {
            assert_eq!(space.len(), max_len);
            content(from, to, number + len).fill(&mut space[..len]);
            filled = true;
            len
        });
        assert_eq!(filled, result.is_ok());
        rank.sent[to] += usize::from(filled);
        result
    }

    pub fn send(&mut self, from: usize, to: usize, len: usize) {
        self.until(|job| match job.try_send(from, to, len) {
            Err(SendError::PeerFailed) => panic!("{from} to {to}: {:?}", job.ranks[from].engine.failures),
            result => result.is_ok(),
        });
    }

    /// Sends until the transport has had no room for a while.
    pub fn fill(&mut self, from: usize, to: usize, len: usize) {
        self.send(from, to, len);
        let mut accepted = Instant::now();
        self.until(|job| {
            while job.try_send(from, to, len).is_ok() {
                accepted = Instant::now();
            }
            accepted.elapsed() > Duration::from_millis(100)
        });
    }

    pub fn poll(&mut self) -> usize {
        let awake = self.ranks.iter_mut().filter(|rank| !rank.computing);
        awake.map(Rank::poll).sum()
    }

    /// As the engine does once a second while `waiter` waits for `peer`.
    pub fn check(&mut self, waiter: usize, peer: usize) {
        self.lane(waiter, peer);
        self.ranks[waiter].rdma().check(id(peer));
    }

    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            if self.poll() == 0 {
                assert!(start.elapsed() < Duration::from_secs(90), "no end in sight");
                // The card may need this very core.
                std::thread::sleep(Duration::from_micros(20));
            }
        }
    }

    pub fn has_delivered(&self, from: usize, to: usize) -> bool {
        self.ranks[to].engine.received[from] == self.ranks[from].sent[to]
    }

    /// Waits until all that was sent has arrived and every rank knows so.
    #[track_caller]
    pub fn settle(&mut self) {
        let size = self.ranks.len();
        self.until(|job| {
            job.ranks.iter().for_each(|rank| assert_eq!(rank.engine.failures, []));
            (0..size * size).all(|pair| job.has_delivered(pair / size, pair % size))
                && job.ranks.iter_mut().all(|rank| rank.rdma().flush())
        });
    }

    /// Every rank sends to every rank, itself too, all at once. `len` takes a frame's number.
    pub fn exchange(&mut self, frames: usize, len: impl Fn(usize) -> usize) {
        let size = self.ranks.len();
        self.until(|job| {
            let mut done = true;
            for (from, to) in (0..size * size).map(|pair| (pair / size, pair % size)) {
                while job.ranks[from].sent[to] < frames && job.try_send(from, to, len(job.ranks[from].sent[to])).is_ok()
                {
                }
                assert_eq!(job.ranks[from].engine.failures, []);
                done &= job.ranks[from].sent[to] == frames;
            }
            done
        });
        self.settle();
    }
}

pub fn atomic(operation: AtomicOperation, operand: u64, result: Region) -> Access {
    Access::Atomic(Atomic { operation, operand, result })
}

#[allow(unsafe_code)]
impl Job {
    pub fn expose(&mut self, owner: usize, reader: usize, region: Region) -> Option<(Exposure, RemoteKey)> {
        self.lane(owner, reader);
        // SAFETY: tests keep their mappings until they withdraw them, or close.
        unsafe { self.ranks[owner].rdma().remote_memory()?.expose(id(reader), region) }
    }

    pub fn start_read(
        &mut self,
        reader: usize,
        owner: usize,
        key: &[u8],
        offset: usize,
        into: Region,
    ) -> Result<(), ReadFailed> {
        self.lane(reader, owner);
        // SAFETY: tests keep their mappings, and look at them only once the read has finished.
        unsafe {
            self.ranks[reader].rdma().remote_memory().unwrap().read(
                id(owner),
                key,
                offset,
                into,
                ReadToken(into.address as u64),
            )
        }
    }

    pub fn open_window(&mut self, owner: usize, region: Region) -> Option<(Exposure, RemoteKey)> {
        // SAFETY: tests keep their mappings until they close them.
        unsafe { self.ranks[owner].rdma().window_memory()?.open(region) }
    }

    pub fn atomics(&mut self, origin: usize, owner: usize, key: &[u8]) -> Atomics {
        self.lane(origin, owner);
        self.ranks[origin].rdma().window_memory().unwrap().atomics(id(owner), key)
    }

    pub fn start_access(
        &mut self,
        (origin, owner): (usize, usize),
        key: &[u8],
        offset: usize,
        access: Access,
    ) -> Result<(), ReadFailed> {
        self.lane(origin, owner);
        // SAFETY: tests keep their mappings, and look at them only once the access has finished.
        unsafe {
            self.ranks[origin].rdma().window_memory().unwrap().access(
                id(owner),
                key,
                offset,
                access,
                ReadToken(offset as u64),
            )
        }
    }

    /// Waits until `count` of the origin's accesses have succeeded.
    #[track_caller]
    pub fn finish_accesses(&mut self, origin: usize, count: usize) {
        self.until(|job| job.ranks[origin].engine.reads.len() >= count);
        let reads = std::mem::take(&mut self.ranks[origin].engine.reads);
        assert!(reads.len() == count && reads.iter().all(|(_, result)| result.is_ok()), "{reads:?}");
    }

    /// Has rank 1 access rank 0's window.
    #[track_caller]
    pub fn access(&mut self, key: &[u8], offset: usize, access: Access) {
        self.start_access((1, 0), key, offset, access).unwrap();
        self.finish_accesses(1, 1);
    }

    /// Has rank 1 read all of rank 0's `from`.
    pub fn transfer(&mut self, from: Region, into: Region) {
        let (exposure, key) = self.expose(0, 1, from).unwrap();
        self.start_read(1, 0, &key, 0, into).unwrap();
        self.until(|job| !job.ranks[1].engine.reads.is_empty());
        assert_eq!(std::mem::take(&mut self.ranks[1].engine.reads), [(into.address as u64, Ok(()))]);
        self.ranks[0].rdma().remote_memory().unwrap().withdraw(id(1), exposure);
    }
}
