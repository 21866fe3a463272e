//! How soon a poll finds what has arrived at a card.

use std::thread::sleep;
use std::time::Duration;

use rustmx_conformance::Job;
use rustmx_transport::{PeerId, PeerName, Polling, ReadFailed, ReadToken, Sink, Transport};

use crate::model::{cards, counter};
use crate::nodes::{Cluster, Node, job, node, pass};

/// How many polls rank 0 takes to find a message from `from` that its card has already received.
fn polls_to_hear(job: &mut Job<Cluster>, from: u32) -> usize {
    let (receive, before) = (job.receive(0, from, 0, 1), counter("completions"));
    job.send(from, 0, 0, b"x");
    while counter("completions") == before {
        sleep(Duration::from_millis(1));
    }
    (1..100).find(|_| job.engine(0).progress() > 0 && job.outcome(receive).is_some()).expect("it is heard")
}

/// Counts frames from the one peer.
struct Frames(usize);

impl Sink for Frames {
    fn identify(&mut self, _: PeerName) -> PeerId {
        PeerId(0)
    }

    fn frame(&mut self, _: PeerId, _: &[u8]) -> Polling {
        self.0 += 1;
        Polling::Stop
    }

    fn read_finished(&mut self, _: ReadToken, _: Result<(), ReadFailed>) {}

    fn peer_failed(&mut self, _: PeerId, cause: String) {
        panic!("{cause}");
    }
}

model_tests! {
    // The endpoint goes quiet at the 32,768th poll, so the counts end just before, on and after that one.
    #[on(cards(2) + "--lag-rate 0")]
    fn a_woken_poll_hears_a_card_however_long_it_has_been_quiet() {
        for (transports, polls) in ["dc_mlx5", "ud_mlx5"].into_iter().flat_map(|kind| [100, 32_760, 40_001].map(|polls| (kind, polls))) {
            let [mut sender, mut receiver] = [0, 1].map(|rank| Node { transports, ..node(&[rank]) }.open(rank as u64));
            sender.connect(PeerId(0), PeerName(1), &receiver.address()).unwrap();
            receiver.connect(PeerId(0), PeerName(0), &sender.address()).unwrap();
            let mut frames = Frames(0);
            (0..polls).for_each(|_| _ = receiver.poll(&mut frames));
            while sender.send_with(PeerId(0), 1, |_| 1).is_err() {
                sender.poll(&mut frames);
            }
            while !sender.flush() {
                sender.poll(&mut frames);
            }
            receiver.wake_lanes();
            while receiver.poll(&mut frames) > 0 {}
            assert_eq!(frames.0, 1, "{transports}, after {polls} polls");
        }
    }

    #[on(cards(1) + "--lag-rate 0")]
    fn a_busy_card_is_heard_at_once_and_a_quiet_one_within_sixteen_polls() {
        let mut job = job(&[node(&[0]); 2]);
        pass(&mut job, 1, 0, 8);
        // Lets the connection's last offers pass.
        sleep(Duration::from_millis(300));
        let mut delays = Vec::new();
        for extra in 0..4 {
            (0..40_000 + extra).for_each(|_| _ = job.engine(0).progress());
            delays.push(polls_to_hear(&mut job, 1));
            (0..10_000).for_each(|_| _ = job.engine(0).progress());
            assert_eq!(polls_to_hear(&mut job, 1), 1);
        }
        assert!(matches!(delays.iter().max(), Some(2..=16)), "{delays:?}");
    }
}
