//! Floods, budgets and ranks that go off to compute.

use rustmx_engine::{Options, Outcome};

use crate::{ANY_SOURCE, Job, Medium, pattern_bytes};

fn frugal_job<M: Medium>() -> Job<M> {
    Job::with_options(2, Options { unexpected_limit: 64 << 10, ..Options::default() })
}

pub fn the_last_of_a_flood_is_received_first<M: Medium>() {
    const COUNT: usize = 3000;
    let mut job = frugal_job::<M>();
    let message = |number| pattern_bytes([8, 190, 5000][number % 3], number);
    for number in 0..COUNT {
        job.send(0, 1, i32::from(number == COUNT - 1), &message(number));
    }
    for number in [COUNT - 1].into_iter().chain(0..COUNT - 1) {
        let tag = i32::from(number == COUNT - 1);
        let receive = job.receive(1, 0, tag, 5000);
        job.expect(receive, 0, tag, &message(number));
    }
}

/// With megabytes still to come, fragments take other stores, which need whole lines.
pub fn long_messages_arrive_whole_past_the_caches<M: Medium>() {
    let mut job = Job::<M>::new(2);
    let messages = [1, 63, 64, 333].map(|odd| pattern_bytes((3 << 19) + odd, odd));
    // The first receive is too short, and the others too long.
    let receives = [(3 << 19) - 7, 2 << 20, 2 << 20, 2 << 20].map(|room| job.receive(1, 0, 0, room));
    messages.iter().for_each(|message| _ = job.send(0, 1, 0, message));
    for (receive, message) in receives.into_iter().zip(&messages) {
        job.expect(receive, 0, 0, message);
    }
}

pub fn senders_hold_payloads_past_the_budget<M: Medium>() {
    const COUNT: usize = 500;
    let mut job = frugal_job::<M>();
    let message = pattern_bytes(190, 0);
    let completes_alone = |job: &mut Job<M>, tag, bytes: &[u8]| {
        job.run_until_quiet();
        let send = job.send(0, 1, tag, bytes);
        job.run_until_quiet();
        job.outcome(send) == Some(Outcome::Sent)
    };
    for _ in 0..COUNT {
        job.send(0, 1, 0, &message);
    }
    assert!(!completes_alone(&mut job, 0, &message), "the payload stays with its sender");
    assert!(completes_alone(&mut job, 1, &message[..64]), "a short one is always eager");
    for _ in 0..=COUNT {
        let receive = job.receive(1, 0, 0, message.len());
        job.expect(receive, 0, 0, &message);
    }
    assert!(completes_alone(&mut job, 0, &message), "the sender resumes");
}

pub fn a_completed_send_needs_no_more_help<M: Medium>() {
    for burst in [1, 1000] {
        let mut job = Job::<M>::new(2);
        let sends: Vec<_> = (0..burst).map(|number| job.send(0, 1, 0, &pattern_bytes(64, number))).collect();
        for send in sends {
            job.wait(send);
        }
        for number in 0..burst {
            let receive = job.receive(1, 0, 0, 64);
            job.wait_among(&[1], receive);
            job.expect(receive, 0, 0, &pattern_bytes(64, number));
        }
    }
}

/// More senders than shm has rings, or DC has initiators.
pub fn many_senders_each_keep_their_order<M: Medium>() {
    const SENDERS: u32 = 11;
    let mut job = Job::<M>::new(SENDERS as usize + 1);
    let message =
        |sender: u32, number: usize| pattern_bytes([8, 100, 9000][number % 3], sender as usize * 1000 + number);
    for (number, sender) in (0..60).flat_map(|number| (1..=SENDERS).map(move |sender| (number, sender))) {
        job.send(sender, 0, sender as i32, &message(sender, number));
        job.send(0, sender, 0, &message(0, number));
    }
    for (sender, number) in (1..=SENDERS).flat_map(|sender| (0..60).map(move |number| (sender, number))) {
        let (gathered, scattered) = (job.receive(0, ANY_SOURCE, sender as i32, 9000), job.receive(sender, 0, 0, 9000));
        job.expect(gathered, sender, sender as i32, &message(sender, number));
        // One engine alone has all the scattered messages in one queue.
        let number = if M::ALONE { ((sender - 1) as usize * 60 + number) / SENDERS as usize } else { number };
        job.expect(scattered, 0, 0, &message(0, number));
    }
}
