//! What arrives, and when its send completes.

use rustmx_engine::{Mode, Outcome};

use super::CLASSES;
use crate::{Job, Medium, pattern_bytes};

/// Sends `len` bytes into `capacity`. The bits of `way` choose the mode, the two layouts, and who comes first.
fn transfer<M: Medium>(job: &mut Job<M>, len: usize, capacity: usize, way: usize) {
    let bit = |number: usize| way >> number & 1 == 1;
    let message = pattern_bytes(len, len + way);
    let post = |job: &mut Job<M>| {
        job.contiguous = bit(0);
        job.receive(1, 0, 7, capacity)
    };
    let early = bit(1).then(|| post(job));
    (job.contiguous, job.mode) = (bit(2), if bit(3) { Mode::Synchronous } else { Mode::Standard });
    let send = job.send(0, 1, 7, &message);
    let receive = early.unwrap_or_else(|| {
        job.run_until_quiet();
        post(job)
    });
    job.expect(receive, 0, 7, &message);
    assert_eq!(job.wait(send), Outcome::Sent);
}

pub fn every_size_arrives_whole<M: Medium>() {
    let mut job = Job::<M>::new(2);
    let near_powers = (7..=20).flat_map(|power| [-29, -12, -11, -1, 0, 1].map(|step| ((1 << power) + step) as usize));
    for (count, len) in (0..260).chain(near_powers).enumerate() {
        transfer(&mut job, len, len + 9, count);
        transfer(&mut job, len, len, 0b0111);
    }
}

pub fn truncation_keeps_what_fits_and_the_lane<M: Medium>() {
    let mut job = Job::<M>::new(2);
    for len in CLASSES.into_iter().skip(1) {
        for way in 0..16 {
            transfer(&mut job, len, [len - 1, len / 2 + 3, 0][way % 3], way);
        }
        transfer(&mut job, len, len, 0b0101);
    }
}

pub fn a_synchronous_send_waits_for_its_receive<M: Medium>() {
    let mut job = Job::<M>::new(2);
    job.mode = Mode::Synchronous;
    for len in CLASSES {
        let message = pattern_bytes(len, len);
        let send = job.send(0, 1, 0, &message);
        job.run_until_quiet();
        let (claimed, _) = job.claim(1, 0, 0).unwrap();
        job.run_until_quiet();
        assert_eq!(job.outcome(send), None);
        let receive = job.receive_claimed(1, claimed, len);
        assert_eq!(job.wait(send), Outcome::Sent);
        job.expect(receive, 0, 0, &message);
    }
}
