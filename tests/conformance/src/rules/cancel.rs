//! Either the cancel wins or the match does.

use rustmx_engine::{Mode, Outcome};

use super::CLASSES;
use crate::{ANY_SOURCE, Job, Medium, pattern_bytes};

fn synchronous_job<M: Medium>() -> Job<M> {
    let mut job = Job::new(2);
    job.mode = Mode::Synchronous;
    job
}

pub fn a_cancelled_receive_takes_nothing<M: Medium>() {
    for depth in [2, 100] {
        let mut job = Job::<M>::new(2);
        let mut receives: Vec<_> = (0..depth).map(|_| job.receive(1, ANY_SOURCE, 0, 1)).collect();
        let kept = receives.remove(depth / 2);
        for receive in receives {
            job.cancel(receive);
            assert_eq!(job.outcome(receive), Some(Outcome::Cancelled));
        }
        job.send(0, 1, 0, b"x");
        job.expect(kept, 0, 0, b"x");
    }
}

pub fn a_matched_receive_is_not_cancelled<M: Medium>() {
    let mut job = Job::<M>::new(2);
    for len in CLASSES {
        let message = pattern_bytes(len, len);
        job.send(0, 1, 0, &message);
        job.run_until_quiet();
        let receive = job.receive(1, 0, 0, len);
        job.cancel(receive);
        job.expect(receive, 0, 0, &message);
    }
}

pub fn an_unmatched_send_is_cancelled<M: Medium>() {
    let mut job = synchronous_job::<M>();
    let cases = CLASSES.map(|len| (Mode::Synchronous, len)).into_iter().chain([(Mode::Standard, 2 << 20)]);
    for ((mode, len), arrived) in cases.flat_map(|case| [(case, false), (case, true)]) {
        job.mode = mode;
        let send = job.send(0, 1, 0, &pattern_bytes(len, 0));
        if arrived {
            job.run_until_quiet();
        }
        job.cancel(send);
        if M::ALONE {
            assert_eq!(job.outcome(send), Some(Outcome::Cancelled), "a send to self is cancelled at once");
        }
        assert_eq!(job.wait(send), Outcome::Cancelled);
        job.send(0, 1, 0, b"next");
        let receive = job.receive(1, 0, 0, 4);
        job.expect(receive, 0, 0, b"next");
    }
}

pub fn a_claimed_send_is_not_cancelled<M: Medium>() {
    let mut job = synchronous_job::<M>();
    for len in CLASSES {
        let message = pattern_bytes(len, len);
        let send = job.send(0, 1, 0, &message);
        job.run_until_quiet();
        let (claimed, _) = job.claim(1, 0, 0).unwrap();
        job.cancel(send);
        job.run_until_quiet();
        let receive = job.receive_claimed(1, claimed, len);
        job.expect(receive, 0, 0, &message);
        assert_eq!(job.wait(send), Outcome::Sent);
    }
}

pub fn a_send_to_a_closed_context_is_cancelled<M: Medium>() {
    let mut job = synchronous_job::<M>();
    let before = job.send(0, 1, 0, b"before");
    job.run_until_quiet();
    job.engine(1).close_context(0);
    let after = job.send(0, 1, 0, b"after");
    job.run_until_quiet();
    for send in [before, after] {
        job.cancel(send);
        assert_eq!(job.wait(send), Outcome::Cancelled);
    }
}

pub fn a_race_of_cancel_and_match_has_one_winner<M: Medium>() {
    let mut job = synchronous_job::<M>();
    for (len, head_start) in CLASSES.into_iter().flat_map(|len| (0..4).map(move |polls| (len, polls))) {
        let message = pattern_bytes(len, head_start);
        let send = job.send(0, 1, 0, &message);
        job.cancel(send);
        for _ in 0..head_start {
            job.engine(1).progress();
        }
        let receive = job.receive(1, 0, 0, len);
        if job.wait(send) == Outcome::Sent {
            job.expect(receive, 0, 0, &message);
        } else {
            job.run_until_quiet();
            job.cancel(receive);
            assert_eq!([job.wait(send), job.wait(receive)], [Outcome::Cancelled; 2]);
        }
    }
}
