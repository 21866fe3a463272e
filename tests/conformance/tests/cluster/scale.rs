//! What one rank spends in jobs of up to 100,000. `--nocapture` prints the figures.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustmx_conformance::{Names, TestBuffer};
use rustmx_engine::{Engine, Envelope, Mode, Options, Outcome, Pattern};
use rustmx_fabric::{Directory, Transports};
use rustmx_transport::{Lane, PeerId, PeerName, SendError, Sink, Transport, Unreachable};

use crate::heap;
use crate::model::counter;
use crate::nodes::{Node, job, node, pass};

const JOB_SIZES: [usize; 3] = [1000, 10_000, 100_000];
const CARDS: &str = "--device ib --device ib,no-dc";
const SERVICES: [(&str, &[usize]); 2] = [("DC", &[0]), ("UD", &[1])];
/// A name that shows where in an address the name is.
const TEMPLATE: u64 = 0x1122_3344_5566_7788;
/// The manual's limit for a peer that has been used, counting the tables' room to grow.
const MOST_PER_USED_PEER: isize = 128;

/// Makes every rank's address from one real one, as if each had a node to itself.
struct Multitude {
    template: Vec<u8>,
    look_ups: Arc<AtomicUsize>,
}

impl Directory for Multitude {
    fn address(&mut self, name: PeerName) -> Result<Vec<u8>, Unreachable> {
        self.look_ups.fetch_add(1, Relaxed);
        let mut address = self.template.clone();
        for at in (8..=address.len() - 8).filter(|&at| self.template[at..at + 8] == TEMPLATE.to_le_bytes()) {
            address[at..at + 8].copy_from_slice(&name.0.to_le_bytes());
            // The fabric's own entry comes first, and has only the name.
            if at < 20 {
                continue;
            }
            // An RDMA address has its token before its name, and UD tells peers apart by their tokens.
            address[at - 8..at - 4].copy_from_slice(&(name.0 as u32).to_le_bytes());
            // Its LID comes before those. There are 49,151 of them.
            address[at - 20..at - 18].copy_from_slice(&(1 + (name.0 % 0xbfff) as u16).to_le_bytes());
        }
        Ok(address)
    }

    fn describe(&mut self, name: PeerName) -> String {
        format!("rank {}", name.0)
    }
}

/// Connects for real, but drops frames, since nobody is there to answer them.
struct Muted(Transports);

impl Transport for Muted {
    fn address(&self) -> Vec<u8> {
        self.0.address()
    }

    fn connect(&mut self, peer: PeerId, name: PeerName, address: &[u8]) -> Result<Lane, Unreachable> {
        self.0.connect(peer, name, address)
    }

    fn send_with(&mut self, _: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), SendError> {
        fill(&mut vec![0; len]);
        Ok(())
    }

    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        self.0.poll(sink)
    }
}

fn start(node: Node, template: Vec<u8>) -> (Engine<Muted, TestBuffer>, Arc<AtomicUsize>) {
    let look_ups = Arc::new(AtomicUsize::new(0));
    let directory = Box::new(Multitude { template, look_ups: look_ups.clone() });
    let mut engine = Engine::new(Muted(node.open(0)), directory, Options::default());
    engine.open_context(0, Box::new(rustmx_conformance::World { rank: 0, size: 0 }));
    (0..10_000).for_each(|_| _ = engine.progress());
    (engine, look_ups)
}

fn on_the_card() -> [usize; 2] {
    ["qps", "registered_bytes"].map(counter)
}

/// Each rank sends to those that are `distances` ahead of it, and hears from them. Then all idle.
fn talk(ranks: &mut [Engine<Transports, TestBuffer>], distances: std::ops::Range<usize>) {
    let (size, start) = (ranks.len(), Instant::now());
    for distance in distances {
        for (rank, engine) in ranks.iter_mut().enumerate() {
            for other in [rank + distance, rank + size - distance].map(|other| (other % size) as u32) {
                let peer = engine.peer(PeerName(other.into()));
                engine.receive(Pattern { context: 0, source: other, tag: 0 }, TestBuffer::blank(0, 5000, true));
                engine.send(
                    peer,
                    Envelope { context: 0, source: rank as u32, tag: 0 },
                    Mode::Synchronous,
                    TestBuffer::blank(0, 5000, true),
                );
            }
        }
        let mut unfinished = 4 * size;
        while unfinished > 0 {
            assert!(start.elapsed() < Duration::from_secs(120), "no end in sight");
            for engine in &mut *ranks {
                engine.progress();
                while let Some(completion) = engine.next_completion() {
                    assert!(matches!(completion.outcome, Outcome::Sent | Outcome::Received(_)));
                    unfinished -= 1;
                }
            }
            std::thread::yield_now();
        }
    }
    // A UD peer rests within 3 s of its last packet.
    for _ in 0..400 {
        ranks.iter_mut().for_each(|engine| (0..20).for_each(|_| _ = engine.progress()));
        sleep(Duration::from_millis(10));
    }
}

model_tests! {
    #[on(CARDS)]
    fn a_peer_that_is_never_used_costs_nothing() {
        for (service, devices) in SERVICES {
            // The first opening also loads the libraries.
            drop(start(Node { job_size: JOB_SIZES[0], ..node(devices) }, Vec::new()));
            let costs = JOB_SIZES.map(|job_size| {
                let before = heap::held();
                let (_engine, look_ups) = start(Node { job_size, ..node(devices) }, Vec::new());
                assert_eq!(look_ups.load(Relaxed), 0);
                (heap::held() - before, on_the_card())
            });
            let (heap, [pairs, registered]) = costs[0];
            eprintln!("{service}: at start, {heap} bytes of heap, {pairs} queue pairs and {registered} bytes registered");
            // A few hundred bytes depend on when the transport's thread starts. A bit for each peer would be 12,000.
            assert!(costs.iter().all(|cost| cost.0 <= heap + 1000 && cost.1 == costs[0].1), "{costs:?}");
        }
    }

    #[on(CARDS)]
    fn a_peer_used_once_costs_a_few_table_entries() {
        for ((service, devices), job_size) in SERVICES.into_iter().flat_map(|kind| JOB_SIZES.map(|size| (kind, size))) {
            let node = Node { job_size, ..node(devices) };
            let (mut engine, look_ups) = start(node, node.open(TEMPLATE).address());
            let (card, before) = (on_the_card(), heap::held());
            for rank in 1..job_size as u64 {
                let peer = engine.peer(PeerName(rank));
                engine.send(peer, Envelope { context: 0, source: 0, tag: 0 }, Mode::Standard, TestBuffer::blank(0, 8, true));
                assert_eq!(engine.next_completion().map(|completion| completion.outcome), Some(Outcome::Sent));
            }
            let each = (heap::held() - before) / job_size as isize;
            eprintln!("{service}: {each} bytes for each used peer of {job_size}");
            assert_eq!((look_ups.load(Relaxed), on_the_card()), (job_size - 1, card));
            assert!(each <= MOST_PER_USED_PEER);
        }
    }

    #[on(CARDS)]
    fn a_peer_that_has_gone_idle_after_real_traffic_costs_no_more() {
        const RANKS: usize = 29;
        for (service, devices) in SERVICES {
            let open_transports: Vec<_> = (0..RANKS as u64).map(|rank| Node { job_size: 100_000, ..node(devices) }.open(rank)).collect();
            let names = Names(Arc::new(open_transports.iter().map(Transport::address).collect()));
            let engine = |transports| Engine::new(transports, Box::new(names.clone()), Options::default());
            let mut ranks: Vec<_> = open_transports.into_iter().map(engine).collect();
            ranks.iter_mut().for_each(|engine| engine.open_context(0, Box::new(rustmx_conformance::World { rank: 0, size: 0 })));
            // Eight peers, one for each DC initiator, bring up what any number of them need only once.
            talk(&mut ranks, 1..5);
            let before = heap::held();
            talk(&mut ranks, 5..RANKS / 2 + 1);
            let each = (heap::held() - before) / (RANKS * (RANKS - 9)) as isize;
            eprintln!("{service}: {each} bytes for each peer that has gone idle");
            assert!(each <= MOST_PER_USED_PEER);
        }
    }

    // More peers than DC has initiators.
    #[on(CARDS)]
    fn traffic_in_a_large_job_adds_no_queue_pair_and_no_buffer() {
        for (_, devices) in SERVICES {
            let mut job = job(&[Node { job_size: 100_000, ..node(devices) }; 13]);
            let before = on_the_card();
            for peer in 1..13 {
                pass(&mut job, 0, peer, 100_000);
                pass(&mut job, peer, 0, 8);
            }
            assert_eq!(on_the_card(), before);
        }
    }
}
