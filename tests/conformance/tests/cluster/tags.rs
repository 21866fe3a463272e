//! Matching by the card, beside matching by the engine.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rustmx_conformance::{ANY_SOURCE, ANY_TAG, Job, Op, pattern_bytes};
use rustmx_engine::{Envelope, Mode, Outcome, Pattern};

use crate::model::{cards, counter};
use crate::nodes::{Cluster, Node, job, lane, node, pass};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// The shortest receive that a card is given, and the most that it has.
const LEAST: usize = 8 * KIB;
const LIST: usize = 127;

fn tagged(devices: &[usize]) -> Node<'_> {
    Node { tag_offload: "yes", ..node(devices) }
}

/// Rank 1 has heard from rank 0, and so gives its card the receives that name it.
fn acquainted(devices: [&[usize]; 2]) -> Job<Cluster> {
    let mut job = job(&devices.map(tagged));
    job.run_until_quiet();
    job
}

fn count(job: &mut Job<Cluster>, rank: u32, name: &str) -> usize {
    let counters = job.engine(rank).counters();
    assert!(counters.iter().all(|(name, _)| rustmx_engine::counter_names().contains(name)), "{counters:?}");
    counters.into_iter().find(|(known, _)| known == name).map_or(0, |(_, value)| value as usize)
}

/// Posts a receive on rank 1, and waits for the card to have it.
fn post(job: &mut Job<Cluster>, tag: i32, capacity: usize) -> Op {
    let before = counter("tag_appends");
    let receive = job.receive(1, 0, tag, capacity);
    assert!((0..1000).any(|_| counter("tag_appends") > before), "the card never got the receive");
    receive
}

/// The child ends at once.
#[allow(unsafe_code)]
fn fork() {
    // SAFETY: the child calls only `_exit`.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(0),
            child => assert_eq!(libc::waitpid(child, std::ptr::null_mut(), 0), child),
        }
    }
}

enum Step {
    Send {
        envelope: Envelope,
        len: usize,
        mode: Mode,
        contiguous: bool,
    },
    Receive {
        pattern: Pattern,
        capacity: usize,
        contiguous: bool,
    },
    Probe(Pattern),
    Progress(u32),
    /// Rank 0's other thread takes what has come, and the rank catches up.
    Unattended,
    /// Long enough for a late append.
    Pause,
}

/// Rank 0 receives from itself, from 1 and 2 through the card, and from 3 by shm. No two senders share a tag, and no
/// receive leaves both open, so MPI allows only one outcome, whatever the timing.
fn script(seed: u64) -> Vec<Step> {
    let mut rng = Rng::with_seed(seed);
    let step = |_| {
        let source = [1, 1, 1, 1, 2, 2, 3, 0][rng.usize(..8)];
        // The second context does not fit a card's tag.
        let context = if rng.u8(..12) == 0 { 70_000 } else { 0 };
        let tag = [0, 0, 0, 1, 2, -1][rng.usize(..6)] * 10 + source as i32;
        let pattern = match rng.u8(..12) {
            0 => Pattern { context, source: ANY_SOURCE, tag },
            1 | 2 => Pattern { context, source, tag: ANY_TAG },
            _ => Pattern { context, source, tag },
        };
        let contiguous = rng.u8(..10) > 0;
        match rng.u8(..100) {
            ..28 => {
                let len = [0, 8, 64, 65, 3000, LEAST, LEAST + 1, 32 * KIB, 33 * KIB, 90 * KIB][rng.usize(..10)];
                let mode = if rng.u8(..6) == 0 { Mode::Synchronous } else { Mode::Standard };
                Step::Send { envelope: Envelope { context, source, tag }, len, mode, contiguous }
            }
            28..60 => {
                let capacity = [100, LEAST, 40 * KIB, 100 * KIB, 100 * KIB, 100 * KIB][rng.usize(..6)];
                Step::Receive { pattern, capacity, contiguous }
            }
            60..62 => Step::Probe(pattern),
            62..65 => Step::Unattended,
            65..70 => Step::Pause,
            _ => Step::Progress(rng.u32(..4)),
        }
    };
    (0..500).map(step).collect()
}

/// Returns each receive's outcome, having checked it and its bytes against MPI's rule.
fn play(script: &[Step], tag_offload: &str) -> Vec<Outcome> {
    let on = |devices, beside| Node { tag_offload, beside, job_size: 4, ..node(devices) };
    let mut job = job(&[on(&[0], None), on(&[1], None), on(&[1], None), on(&[0], Some(0))]);
    job.run_until_quiet();
    job.context = 70_000;
    job.open_context(0);
    let (mut messages, mut receives) = (Vec::new(), Vec::new());
    for (seed, step) in script.iter().enumerate() {
        match *step {
            Step::Send { envelope, len, mode, contiguous } => {
                (job.context, job.mode, job.contiguous) = (envelope.context, mode, contiguous);
                let bytes = pattern_bytes(len, seed);
                messages.push((envelope, job.send(envelope.source, 0, envelope.tag, &bytes), bytes));
            }
            Step::Receive { pattern, capacity, contiguous } => {
                (job.context, job.contiguous) = (pattern.context, contiguous);
                receives.push((pattern, job.receive(0, pattern.source, pattern.tag, capacity)));
            }
            Step::Probe(pattern) => _ = job.engine(0).probe(pattern),
            Step::Progress(rank) => (0..20).for_each(|_| _ = job.engine(rank).progress()),
            Step::Unattended => {
                (0..20).for_each(|_| _ = job.engine(0).progress_unattended());
                job.engine(0).catch_up();
            }
            Step::Pause => thread::sleep(Duration::from_millis(1)),
        }
    }
    job.run_until_quiet();
    let check = |(pattern, receive): (Pattern, Op)| {
        let takes =
            |(envelope, ..): &(Envelope, _, _)| envelope.context == pattern.context && pattern.matches(*envelope);
        let Some((envelope, send, bytes)) = messages.iter().position(takes).map(|place| messages.remove(place)) else {
            job.cancel(receive);
            assert_eq!(job.wait(receive), Outcome::Cancelled);
            return Outcome::Cancelled;
        };
        let outcome = job.wait(receive);
        job.expect(receive, envelope.source, envelope.tag, &bytes);
        assert_eq!(job.wait(send), Outcome::Sent);
        outcome
    };
    receives.into_iter().map(check).collect()
}

model_tests! {
    #[on(cards(4))]
    fn a_long_message_arrives_while_its_receiver_makes_no_call() {
        for devices in [[&[0][..], &[1]], [&[0, 1], &[2, 3]]] {
            let (mut job, message) = (acquainted(devices), pattern_bytes(2 * MIB, 0));
            let receive = post(&mut job, ANY_TAG, 3 * MIB);
            let send = job.send(0, 1, 7, &message);
            assert_eq!(job.wait_among(&[0], send), Outcome::Sent);
            job.wait_among(&[1], receive);
            job.expect(receive, 0, 7, &message);
            assert_eq!(count(&mut job, 1, "offloaded_rendezvous"), 1);
            // The receiver's own answer follows the card's, and is no offence.
            pass(&mut job, 1, 0, 8);
        }
        assert_eq!(counter("tag_rendezvous"), 2);
    }

    #[on(cards(2))]
    fn the_card_matches_every_kind_of_message_and_leaves_truncation_to_the_engine() {
        let mut job = acquainted([&[0], &[1]]);
        let lens = [0, 1, 32, 33, 64, 65, 220, 221, 4080, 4081, LEAST, LEAST + 1, 32 * KIB, 40 * KIB, MIB];
        for (seed, len) in lens.into_iter().enumerate() {
            for (mode, capacity) in [(Mode::Standard, LEAST), (Mode::Synchronous, LEAST), (Mode::Standard, MIB)] {
                let (receive, message) = (post(&mut job, -5, capacity), pattern_bytes(len, seed));
                job.mode = mode;
                let send = job.send(0, 1, -5, &message);
                job.expect(receive, 0, -5, &message);
                assert_eq!(job.wait(send), Outcome::Sent);
            }
        }
        assert_eq!([counter("tag_matches"), count(&mut job, 1, "offloaded_matches")], [3 * lens.len(); 2]);
    }

    // With paging, messages from 32 KiB are read.
    #[on("--device odp --device odp --fault late-append=0.3")]
    fn random_traffic_matches_the_same_with_the_card_as_without() {
        for seed in 0..4 {
            let script = script(seed);
            assert_eq!(play(&script, "yes"), play(&script, "no"), "seed {seed}");
        }
        let used = ["tag_matches", "tag_rendezvous", "tag_removals", "faults"].map(counter);
        assert!(used.iter().all(|&count| count >= 5), "{used:?}");
    }

    #[on(cards(2) + "--fault late-append=1")]
    fn a_message_that_overtakes_its_receive_still_gets_it() {
        let mut job = acquainted([&[0], &[1]]);
        for round in 0..20 {
            let messages = [0, 1].map(|seed| pattern_bytes([100, 20_000][round % 2], round + seed));
            let receives = [0, 1].map(|_| job.receive(1, 0, 0, 20_000));
            job.send(0, 1, 0, &messages[0]);
            // The appends land, but must not let the second message take the first receive.
            thread::sleep(Duration::from_millis(5));
            job.send(0, 1, 0, &messages[1]);
            receives.into_iter().zip(&messages).for_each(|(receive, message)| job.expect(receive, 0, 0, message));
        }
        assert!(counter("tag_removals") > 0);
    }

    #[on(cards(2))]
    fn a_receive_waits_for_the_older_ones_that_overlap_it_and_for_room() {
        let mut job = acquainted([&[0], &[1]]);
        let wildcard = job.receive(1, ANY_SOURCE, 0, LEAST);
        let behind: Vec<_> = (0..2 * LIST).map(|_| job.receive(1, 0, 0, LEAST)).collect();
        assert_eq!(count(&mut job, 1, "offloaded_receives"), 0);
        job.send(0, 1, 0, b"first");
        job.expect(wildcard, 0, 0, b"first");
        assert_eq!(count(&mut job, 1, "offloaded_receives"), LIST);
        for (seed, receive) in behind.into_iter().enumerate() {
            job.send(0, 1, 0, &pattern_bytes(100, seed));
            job.expect(receive, 0, 0, &pattern_bytes(100, seed));
        }
        assert_eq!(count(&mut job, 1, "offloaded_receives"), 2 * LIST);
    }

    #[on(cards(2) + "--fault late-append=0.2")]
    fn a_race_of_cancel_and_match_has_one_winner() {
        let (mut job, mut wins) = (acquainted([&[0], &[1]]), [0; 2]);
        for round in 0..60 {
            let message = pattern_bytes([8, 20_000, MIB][round % 3], round);
            let receive = job.receive(1, 0, 0, MIB);
            let send = |job: &mut Job<Cluster>| job.send(0, 1, 0, &message);
            let early = (round % 4 > 0).then(|| send(&mut job));
            thread::sleep(Duration::from_micros([0, 0, 200, 3000][round % 4]));
            job.cancel(receive);
            let send = early.unwrap_or_else(|| send(&mut job));
            let cancelled = job.wait(receive) == Outcome::Cancelled;
            let taker = if cancelled { job.receive(1, 0, 0, MIB) } else { receive };
            job.expect(taker, 0, 0, &message);
            assert_eq!(job.wait(send), Outcome::Sent);
            wins[usize::from(cancelled)] += 1;
        }
        assert!(wins[0] > 0 && wins[1] > 0, "{wins:?}");
    }

    #[on(cards(2) + "--lag-rate 0")]
    fn the_count_of_unexpected_messages_wraps() {
        let mut job = acquainted([&[0], &[1]]);
        // With nothing in the list for more than half the count's range, and then with something.
        for flood in [40_000, 25_000, 500, 500] {
            for _ in 0..flood / 100 {
                let receives: Vec<_> = (0..100).map(|_| (job.send(0, 1, 0, b""), job.receive(1, 0, 0, 0)).1).collect();
                receives.into_iter().for_each(|receive| job.expect(receive, 0, 0, b""));
            }
            let receive = post(&mut job, 1, LEAST);
            job.send(0, 1, 1, b"for the card");
            job.expect(receive, 0, 1, b"for the card");
        }
        assert!(counter("tag_unexpected") > 1 << 16);
        assert_eq!(counter("tag_matches"), 4);
    }

    // The software card passes for a kernel that does not copy pinned pages for a child.
    #[on(cards(2))]
    fn a_message_is_read_again_from_its_old_pages_after_a_fork() {
        let mut job = acquainted([&[0], &[1]]);
        for (len, reads) in [(0, 0), (3000, 1), (20_000, 0), (MIB, 1)] {
            let (receive, message) = (post(&mut job, 0, MIB), pattern_bytes(len, len));
            fork();
            let send = job.send(0, 1, 0, &message);
            assert_eq!(job.wait_among(&[0], send), Outcome::Sent);
            let before = counter("wr_read");
            job.expect(receive, 0, 0, &message);
            assert_eq!(counter("wr_read") - before, reads, "{len}");
        }
    }

    #[on(cards(2) + "--retry-time 100ms")]
    fn the_card_gives_back_the_receives_of_a_dead_sender() {
        let mut job = acquainted([&[0], &[1]]);
        let receives = [0, 1].map(|tag| post(&mut job, tag, 64 * MIB));
        // It dies while the card reads the first.
        let matched = counter("tag_matches");
        job.send(0, 1, 0, &vec![1; 64 * MIB]);
        while counter("tag_matches") == matched {}
        job.kill(0);
        job.send(1, 0, 0, b"anyone there?");
        assert!(matches!(job.wait(receives[0]), Outcome::Failed(_) | Outcome::Received(_)));
        assert!(matches!(job.wait(receives[1]), Outcome::Failed(_)));
    }

    #[on(cards(2))]
    fn ranks_that_disagree_on_offload_cannot_meet_on_rc() {
        let only_rc = |node| Node { transports: "rc_mlx5", ..node };
        let reason = lane(only_rc(node(&[0])), only_rc(tagged(&[1]))).unwrap_err();
        assert!(reason.contains("it uses RC with mtl_rustmx_tag_offload, and this end RC"), "{reason}");
    }
}
