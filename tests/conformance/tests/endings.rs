//! Ranks that leave the library, end cleanly, or lose a member of a collective.

use rustmx_conformance::{ANY_SOURCE, Job, Medium, Op, open_transports, pattern_bytes};
use rustmx_engine::{Mode, Outcome};
use rustmx_fabric::Transports;
use rustmx_transport::PeerName;

const BARRIER: i32 = -16;

struct Node;

impl Medium for Node {
    type Transport = Transports;

    fn open(ranks: usize) -> Vec<Transports> {
        open_transports("self,shm", ranks)
    }
}

fn assert_failed(job: &mut Job<Node>, op: Op) {
    assert!(matches!(job.wait(op), Outcome::Failed(_)), "{op:?}");
}

/// Rank 1 says goodbye to everybody while rank 0 makes progress, and ends.
fn part(job: &mut Job<Node>) {
    job.engine(1).peer(PeerName(0));
    let mut parting = job.engine(1).start_parting(|name| name != PeerName(1));
    while !job.engine(1).part(&mut parting) {
        job.engine(0).progress();
    }
    job.kill(1);
}

#[test]
fn an_answer_that_found_no_room_leaves_unattended() {
    let mut job = Job::<Node>::new(2);
    job.mode = Mode::Synchronous;
    let send = job.send(0, 1, 1, b"asks");
    job.mode = Mode::Standard;
    (0..2000).for_each(|_| _ = job.send(1, 0, 0, b"flood"));
    let receive = job.receive(1, 0, 1, 4);
    job.wait_among(&[1], receive);
    assert!(job.engine(1).owes());

    let waiting = job.receive(1, 0, 2, 5);
    job.send(0, 1, 2, b"later");
    while job.outcome(send).is_none() {
        job.engine(0).progress();
        job.engine(1).progress_unattended();
    }
    assert!(!job.engine(1).owes() && job.outcome(waiting).is_none());
    job.engine(1).catch_up();
    assert!(job.outcome(waiting).is_some());
    job.expect(waiting, 0, 2, b"later");
}

#[test]
fn a_parting_rank_delivers_what_nobody_waited_for() {
    let mut job = Job::<Node>::new(2);
    job.contiguous = false;
    let message = pattern_bytes(3 << 20, 0);
    let (send, receive) = (job.send(1, 0, 0, &message), job.receive(0, 1, 0, message.len()));
    job.detach(send);
    part(&mut job);
    job.expect(receive, 1, 0, &message);
}

#[test]
fn what_waits_for_a_rank_that_has_left_can_be_cancelled() {
    let mut job = Job::<Node>::new(2);
    job.mode = Mode::Synchronous;
    let (earlier, receive) = (job.send(0, 1, 0, b"x"), job.receive(0, 1, 0, 1));
    part(&mut job);
    job.engine(0).drain();
    for op in [earlier, receive, job.send(0, 1, 0, b"y")] {
        assert_eq!(job.outcome(op), None);
        job.cancel(op);
        assert_eq!(job.outcome(op), Some(Outcome::Cancelled));
    }
}

#[test]
fn a_collective_that_fails_on_one_rank_fails_on_those_that_wait_for_it() {
    let mut job = Job::<Node>::new(4);
    job.kill(3);
    let long = pattern_bytes(1 << 20, 0);
    let second_hand = [job.receive(1, 0, BARRIER, 0), job.send(2, 0, BARRIER - 1, &long)];
    let (user, first_hand) = (job.receive(1, 0, 0, 2), job.receive(0, ANY_SOURCE, BARRIER, 0));
    for op in second_hand.into_iter().chain([first_hand]) {
        assert_failed(&mut job, op);
    }
    let later = job.send(1, 2, BARRIER, b"");
    assert_failed(&mut job, later);
    job.send(0, 1, 0, b"ok");
    job.expect(user, 0, 0, b"ok");
}

#[test]
fn a_wildcard_fails_only_when_no_source_is_left() {
    let mut job = Job::<Node>::new(3);
    job.kill(1);
    let (named, first, second) =
        (job.receive(0, 1, 0, 1), job.receive(0, ANY_SOURCE, 0, 1), job.receive(0, ANY_SOURCE, 0, 1));
    assert_failed(&mut job, named);
    job.send(2, 0, 0, b"x");
    job.expect(first, 2, 0, b"x");
    job.kill(2);
    assert_failed(&mut job, second);
}
