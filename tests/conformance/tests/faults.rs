//! Peers that end, cannot be reached, or talk nonsense.

use rustmx_conformance::network::{End, Shared};
use rustmx_conformance::{ANY_SOURCE, Job, Medium, Op, open_transports, pattern_bytes};
use rustmx_engine::{Options, Outcome};
use rustmx_fabric::Transports;

struct Node;

impl Medium for Node {
    type Transport = Transports;

    fn open(ranks: usize) -> Vec<Transports> {
        open_transports("self,shm", ranks)
    }
}

struct Simulated;

impl Medium for Simulated {
    type Transport = End;

    fn open(ranks: usize) -> Vec<End> {
        Shared::new(0).ends(ranks)
    }
}

fn cause<M: Medium>(job: &mut Job<M>, rank: u32, op: Op) -> String {
    let Outcome::Failed(peer) = job.wait(op) else { panic!("{op:?} did not fail") };
    job.engine(rank).peers().failure(peer).unwrap().into()
}

#[test]
fn a_peer_that_ends_fails_only_what_waits_for_it() {
    let mut job = Job::<Node>::new(3);
    job.send(1, 0, 1, b"last words");
    job.send(1, 0, 2, &pattern_bytes(1 << 20, 0));
    let send = job.send(0, 1, 0, &pattern_bytes(1 << 20, 1));
    let (named, wildcard) = (job.receive(0, 1, 0, 8), job.receive(0, ANY_SOURCE, 0, 8));
    job.run_until_quiet();
    job.kill(1);

    assert!(cause(&mut job, 0, send).starts_with("rank 1 has failed: its process has ended"));
    let (later_receive, offered, later_send) =
        (job.receive(0, 1, 0, 8), job.receive(0, 1, 2, 1 << 20), job.send(0, 1, 0, b"x"));
    for op in [named, later_receive, offered, later_send] {
        assert!(cause(&mut job, 0, op).starts_with("rank 1"));
    }
    let whole = job.receive(0, 1, 1, 16);
    job.expect(whole, 1, 1, b"last words");
    job.send(2, 0, 0, b"alive");
    job.expect(wildcard, 2, 0, b"alive");
}

#[test]
fn an_unreachable_peer_is_named_with_the_reason_to_both_sides() {
    let mut job = Job::<Node>::on(open_transports("self", 2), Options::default());
    let (send, receive) = (job.send(0, 1, 0, b"x"), job.receive(1, 0, 0, 1));
    let sentence = cause(&mut job, 0, send);
    assert!(sentence.starts_with("rank 1 is unreachable") && sentence.contains("mtl_rustmx_transports"), "{sentence}");
    assert!(cause(&mut job, 1, receive).starts_with("rank 0 is unreachable"));
}

#[test]
fn a_receiver_finishes_alone_while_its_sender_computes() {
    let mut job = Job::<Node>::new(2);
    let message = pattern_bytes(4 << 20, 0);
    let (send, receive) = (job.send(0, 1, 0, &message), job.receive(1, 0, 0, message.len()));
    job.wait_among(&[1], receive);
    job.expect(receive, 0, 0, &message);
    assert_eq!(job.wait_among(&[0], send), Outcome::Sent);
}

#[test]
fn a_receiver_finishes_alone_though_it_has_trusted_a_lead_that_found_no_room() {
    let mut job = Job::<Node>::new(2);
    for _ in 0..20 {
        let (receive, _) = (job.receive(1, 0, 0, 1), job.send(0, 1, 0, b"x"));
        job.expect(receive, 0, 0, b"x");
    }
    let bytes = pattern_bytes(256 << 10, 1);
    let receive = job.receive(1, 0, 1, bytes.len());
    // These leave room in the pool for part of the lead.
    (0..18).for_each(|_| _ = job.send(0, 1, 2, &bytes[..64 << 10]));
    let send = job.send(0, 1, 1, &bytes);
    job.wait_among(&[1], receive);
    job.expect(receive, 0, 1, &bytes);
    assert_eq!(job.wait(send), Outcome::Sent);
}

#[test]
fn idle_senders_give_their_rings_to_busy_ones_without_reordering() {
    const SENDERS: u32 = 9;
    let mut job = Job::<Node>::new(SENDERS as usize + 1);
    for (round, sender) in (0..3).flat_map(|round| (1..=SENDERS).map(move |sender| (round, sender))) {
        for number in 0..40 {
            job.send(sender, 0, 0, &[round, number]);
            // The sender leaves its ring here, with frames still in it, once the receiver has none to spare.
            for _ in 0..if number == 30 { 140_000 } else { 0 } {
                job.engine(sender).progress();
            }
        }
        for number in 0..40 {
            let receive = job.receive(0, sender, 0, 2);
            job.expect(receive, sender, 0, &[round, number]);
        }
    }
}

/// Real frames, damaged, reach further into the engine than noise does.
#[test]
fn damaged_frames_harm_only_their_senders_traffic() {
    let mut failures = 0;
    for seed in 0..400 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let network = Shared::new(seed);
        network.lock().delivered = Some(Vec::new());
        let mut job = Job::<Simulated>::on(network.ends(3), Options::default());
        let message = pattern_bytes(6000, 0);
        let bystander = job.receive(0, 2, 77, message.len());
        job.send(2, 0, 77, &message);
        for len in [8, 190, 1500, 6000] {
            for (from, to) in [(0, 1), (1, 0)] {
                job.send(from, to, 0, &message[..len]);
                job.receive(to, from, 0, len);
            }
        }
        for _ in 0..60 {
            job.engine(rng.u32(..3)).progress();
            let mut network = network.lock();
            let seen = network
                .delivered
                .iter()
                .flatten()
                .filter(|frame| frame.0 == 0 && !frame.2.is_empty())
                .collect::<Vec<_>>();
            let Some(mut frame) = rng.choice(seen).map(|frame| frame.2.clone()).filter(|_| rng.u8(..6) == 0) else {
                continue;
            };
            let place = rng.usize(..frame.len().min(36));
            // Not the top of the context, which only costs a table, nor into the bystander's envelope.
            frame[place] = if place == 0 {
                rng.u8(..14)
            } else if place == 3 {
                0
            } else {
                rng.u8(..77)
            };
            frame.truncate(if rng.u8(..4) == 0 { rng.usize(..frame.len()) } else { usize::MAX });
            if frame.get(8) != Some(&77) {
                network.inject(1, 0, frame);
            }
        }
        job.expect(bystander, 2, 77, &message);
        let sender = job.engine(0).peer(rustmx_transport::PeerName(1));
        failures += usize::from(
            job.engine(0).peers().failure(sender).is_some_and(|sentence| sentence.starts_with("rank 1 sent")),
        );
    }
    assert!(failures > 100, "only {failures} runs noticed the damage");
}

#[test]
fn messages_sent_whole_outlive_their_sender() {
    let mut job = Job::<Node>::new(2);
    let messages = [8, 30_000].map(|len| pattern_bytes(len, len));
    for message in &messages {
        let send = job.send(1, 0, 0, message);
        assert_eq!(job.outcome(send), Some(Outcome::Sent));
    }
    job.kill(1);
    let reply = job.send(0, 1, 0, b"too late");
    assert!(matches!(job.outcome(reply), Some(Outcome::Failed(_))));
    for message in &messages {
        let receive = job.receive(0, 1, 0, message.len());
        job.expect(receive, 1, 0, message);
    }
}

#[test]
fn a_probe_learns_that_its_source_has_ended() {
    let mut job = Job::<Node>::new(2);
    job.kill(1);
    let (pattern, start) = (job.pattern(1, 0), std::time::Instant::now());
    while job.engine(0).failed_source(pattern).is_none() {
        assert_eq!(job.probe(0, 1, 0), None);
        assert!(start.elapsed().as_secs() < 60, "the probe would hang");
        job.engine(0).progress();
    }
}
