//! Frames through the shm transport, with no engine above it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use rustmx_shm::Shm;
use rustmx_transport::{PeerId, PeerName, Polling, ReadFailed, ReadToken, Sink, Transport};

const PEER: PeerId = PeerId(0);
const LENS: [usize; 5] = [20, 48, 268, 4096, 16_384];

struct End {
    shm: Shm,
    bytes: Bytes,
}

struct Bytes(Vec<u8>);

impl Sink for Bytes {
    fn identify(&mut self, _: PeerName) -> PeerId {
        PEER
    }

    fn frame(&mut self, _: PeerId, frame: &[u8]) -> Polling {
        self.0.copy_from_slice(frame);
        Polling::Stop
    }

    fn read_finished(&mut self, _: ReadToken, _: Result<(), ReadFailed>) {
        unreachable!("nothing is read");
    }

    fn peer_failed(&mut self, _: PeerId, cause: String) {
        panic!("{cause}");
    }
}

impl End {
    fn pair(len: usize) -> [Self; 2] {
        let mut ends = [0, 1].map(|name| Shm::open(PeerName(name), "here").unwrap());
        for (end, other) in [(0, 1), (1, 0)] {
            let address = ends[other].address();
            ends[end].connect(PEER, PeerName(other as u64), &address).unwrap();
        }
        ends.map(|shm| Self { shm, bytes: Bytes(vec![7; len]) })
    }

    fn send(&mut self) {
        let bytes = &self.bytes.0;
        let fill = |frame: &mut [u8]| {
            frame.copy_from_slice(bytes);
            bytes.len()
        };
        self.shm.send_with(PEER, bytes.len(), fill).unwrap();
    }

    /// Markers count as events too, so a frame is known by the byte that it overwrites.
    fn received(&mut self) -> bool {
        self.bytes.0[0] = 0;
        self.shm.poll(&mut self.bytes);
        self.bytes.0[0] != 0
    }
}

fn rings(criterion: &mut Criterion) {
    for len in LENS {
        let [mut near, mut far] = End::pair(len);
        criterion.bench_with_input(BenchmarkId::new("one_core", len), &len, |bencher, _| {
            bencher.iter(|| {
                near.send();
                while !far.received() {}
            });
        });

        // Needs two idle cores.
        let over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !over.load(Relaxed) {
                    if far.received() {
                        far.send();
                    }
                }
            });
            criterion.bench_with_input(BenchmarkId::new("round_trip", len), &len, |bencher, _| {
                bencher.iter(|| {
                    near.send();
                    while !near.received() {}
                });
            });
            over.store(true, Relaxed);
        });
    }
}

criterion_group!(name = benches; config = rustmx_benches::quick(); targets = rings);
criterion_main!(benches);
