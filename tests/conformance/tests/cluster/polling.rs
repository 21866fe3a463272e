//! How soon a poll finds what has arrived at a card.

use std::thread::sleep;
use std::time::Duration;

use rustmx_conformance::Job;

use crate::model::{cards, counter};
use crate::nodes::{Cluster, job, node, pass};

/// How many polls rank 0 takes to find a message from `from` that its card has already received.
fn polls_to_hear(job: &mut Job<Cluster>, from: u32) -> usize {
    let (receive, before) = (job.receive(0, from, 0, 1), counter("completions"));
    job.send(from, 0, 0, b"x");
    while counter("completions") == before {
        sleep(Duration::from_millis(1));
    }
    (1..100).find(|_| job.engine(0).progress() > 0 && job.outcome(receive).is_some()).expect("it is heard")
}

model_tests! {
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
