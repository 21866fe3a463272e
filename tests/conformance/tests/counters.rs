//! What the engine says that it has done.

use rustmx_conformance::{Job, Medium, open_transports, pattern_bytes};
use rustmx_engine::counter_names;
use rustmx_fabric::Transports;

struct Node;

impl Medium for Node {
    type Transport = Transports;

    fn open(ranks: usize) -> Vec<Transports> {
        open_transports("self,shm", ranks)
    }
}

#[test]
fn messages_are_counted_by_transport_and_protocol() {
    let mut job = Job::<Node>::new(2);
    // Without a contiguous buffer, no stall can turn the long message into a read.
    let traffic = [(1, 8, true), (1, 8, true), (1, 5000, true), (1, 100_000, false), (0, 100_000, true)];
    let sends = traffic.map(|(to, len, contiguous)| {
        job.contiguous = contiguous;
        job.send(0, to, 0, &pattern_bytes(len, 0))
    });
    for ((to, len, _), send) in traffic.into_iter().zip(sends) {
        let receive = job.receive(to, 0, 0, len);
        job.expect(receive, 0, 0, &pattern_bytes(len, 0));
        job.wait(send);
    }
    let counters = job.engine(0).counters();
    assert!(counters.iter().all(|(name, _)| counter_names().contains(name)));
    let sent = counters.iter().filter(|(name, value)| *value > 0 && !name.starts_with("peak"));
    assert_eq!(
        sent.map(|(name, value)| format!("{name} {value}")).collect::<Vec<_>>(),
        [
            "shm_eager_messages 3",
            "shm_eager_bytes 5016",
            "shm_pipelined_messages 1",
            "shm_pipelined_bytes 100000",
            "self_direct_messages 1",
            "self_direct_bytes 100000",
        ]
    );
    assert!(counters.contains(&("peak_sends".into(), 2)));
}
