//! Dead peers and dead links, with the card's real time limits. The transports wait theirs out together.

use std::thread;
use std::time::{Duration, Instant};

use rustmx_conformance::{ANY_SOURCE, Job, Op, pattern_bytes};
use rustmx_engine::{Mode, Outcome};

use crate::model::{cards, control};
use crate::nodes::{Cluster, Node, job, node, pass};

/// What becomes of rank 0's peers.
const DIES: u32 = 1;
const LOSES_ITS_PORT: u32 = 2;
const DIES_BEFORE_A_WORD: u32 = 3;
const COMPUTES: u32 = 4;
const LIVES: u32 = 5;
/// With the envelope of a synchronous send, and nothing else on its way.
const DIES_AWAITED: u32 = 6;
const COMPUTES_AWAITED: u32 = 7;

/// Seconds for a peer that has been talked to, and for one that has not: twice the card's limit or the timeout, and
/// more where a thread counts it, for a busy machine.
const LIMITS: [(&str, u64, u64); 3] = [("rc_mlx5", 20, 30), ("dc_mlx5", 20, 20), ("ud_mlx5", 30, 30)];

/// What a wait with nothing outstanding adds.
const PROBE_SECONDS: u64 = 6;

fn await_failure(job: &mut Job<Cluster>, op: Op, deadline: Instant) -> String {
    loop {
        match job.outcome(op) {
            Some(Outcome::Failed(peer)) => return job.engine(0).peers().failure(peer).unwrap().into(),
            outcome => assert!(outcome.is_none() && Instant::now() < deadline, "{op:?} came to {outcome:?}"),
        }
        (0..2000).for_each(|_| _ = job.engine(0).progress());
        thread::sleep(Duration::from_millis(20));
    }
}

fn lose_peers(transports: &str, own_port: usize, [known, unknown]: [u64; 2]) {
    let (shared, own) = ([0], [own_port]);
    let on =
        |rank| Node { transports, peer_timeout: "10", ..node(if rank == LOSES_ITS_PORT { &own } else { &shared }) };
    let mut job = job(&(0..=COMPUTES_AWAITED).map(on).collect::<Vec<_>>());
    for peer in [DIES, LOSES_ITS_PORT, COMPUTES] {
        pass(&mut job, 0, peer, 8);
    }
    pass(&mut job, 0, DIES_AWAITED, 8);
    job.mode = Mode::Synchronous;
    let (orphan, awaited) = (job.send(0, DIES_AWAITED, 3, b"x"), job.receive(0, COMPUTES_AWAITED, 3, 4));
    pass(&mut job, 0, DIES_AWAITED, 8);
    job.mode = Mode::Standard;
    // Lets the last acknowledgement arrive.
    for _ in 0..30 {
        (0..200).for_each(|_| _ = job.engine(0).progress());
        thread::sleep(Duration::from_millis(10));
    }
    job.kill(DIES_AWAITED);
    job.kill(DIES);
    job.kill(DIES_BEFORE_A_WORD);
    control(&format!("port-down mlx5_{own_port}"));

    let start = Instant::now();
    let wildcard = job.receive(0, ANY_SOURCE, 5, 8);
    // More than the busy rank has buffers for.
    let flood: Vec<_> = (0..1500).map(|seed| pattern_bytes(3000, seed)).collect();
    flood.iter().for_each(|message| _ = job.send(0, COMPUTES, 1, message));
    job.mode = Mode::Synchronous;
    let doomed = [(DIES, known), (LOSES_ITS_PORT, known), (DIES_BEFORE_A_WORD, unknown)].map(|(peer, seconds)| {
        (peer, seconds, [job.send(0, peer, 0, b"x"), job.send(0, peer, 0, &[7; 2 << 20]), job.receive(0, peer, 0, 8)])
    });

    let (send, receive) = (job.send(0, LIVES, 2, b"meanwhile"), job.receive(LIVES, 0, 2, 9));
    assert_eq!(job.wait_among(&[0, LIVES], send), Outcome::Sent);
    job.expect(receive, 0, 2, b"meanwhile");
    assert_eq!(job.outcome(doomed[0].2[0]), None, "the living had to wait for the dead");

    for (peer, seconds, ops) in doomed {
        for op in ops {
            let cause = await_failure(&mut job, op, start + Duration::from_secs(seconds));
            let expected = format!("rank {peer} has failed: {transports} on mlx5_0:1: it does not answer");
            assert!(cause.starts_with(&expected), "{cause}");
        }
        eprintln!("{transports}: rank {peer} failed after {:.1?}", start.elapsed());
        let later = job.receive(0, peer, 0, 8);
        await_failure(&mut job, later, Instant::now() + Duration::from_secs(1));
    }

    let cause = await_failure(&mut job, orphan, start + Duration::from_secs(known + 2 * PROBE_SECONDS));
    assert!(cause.starts_with(&format!("rank {DIES_AWAITED} has failed: {transports}")), "{cause}");
    eprintln!("{transports}: rank {DIES_AWAITED} had failed after {:.1?}", start.elapsed());
    job.send(COMPUTES_AWAITED, 0, 3, b"late");
    job.expect(awaited, COMPUTES_AWAITED, 3, b"late");

    // The busy rank has now been silent for longer than any of the dead.
    job.kill(LOSES_ITS_PORT);
    for message in &flood {
        let receive = job.receive(COMPUTES, 0, 1, message.len());
        job.expect(receive, 0, 1, message);
    }
    job.send(LIVES, 0, 5, b"alive");
    job.expect(wildcard, LIVES, 5, b"alive");
}

model_tests! {
    #[on(cards(4))]
    fn the_lost_fail_in_time_while_the_busy_and_the_living_go_on() {
        thread::scope(|scope| {
            for (own_port, (transports, known, unknown)) in (1..).zip(LIMITS) {
                scope.spawn(move || lose_peers(transports, own_port, [known, unknown]));
            }
        });
    }
}
