//! Which receive gets which message.

use rustmx_engine::Status;

use super::CLASSES;
use crate::{ANY_SOURCE, ANY_TAG, Job, Medium, pattern_bytes};

fn posted_order_decides<M: Medium>(first: (u32, i32), second: (u32, i32)) {
    let mut job = Job::<M>::new(2);
    let receives = [first, second].map(|(source, tag)| job.receive(1, source, tag, 9));
    job.send(0, 1, 5, b"first");
    job.send(0, 1, 5, b"second");
    job.expect(receives[0], 0, 5, b"first");
    job.expect(receives[1], 0, 5, b"second");
}

pub fn wildcard_posted_first_wins<M: Medium>() {
    for wildcard in [(ANY_SOURCE, 5), (0, ANY_TAG), (ANY_SOURCE, ANY_TAG)] {
        posted_order_decides::<M>(wildcard, (0, 5));
    }
}

pub fn exact_posted_first_wins<M: Medium>() {
    posted_order_decides::<M>((0, 5), (ANY_SOURCE, ANY_TAG));
}

pub fn messages_of_all_sizes_keep_their_order<M: Medium>() {
    let mut job = Job::<M>::new(2);
    let lens = CLASSES.iter().rev().chain(&CLASSES);
    let messages: Vec<_> = lens.enumerate().map(|(seed, &len)| pattern_bytes(len, seed)).collect();
    for (tag, message) in (0..).zip(&messages) {
        job.send(0, 1, tag, message);
    }
    for (tag, message) in (0..).zip(&messages) {
        let receive = job.receive(1, ANY_SOURCE, ANY_TAG, message.len());
        job.expect(receive, 0, tag, message);
    }
}

pub fn any_tag_skips_negative_tags<M: Medium>() {
    let mut job = Job::<M>::new(2);
    let posted = job.receive(1, 0, ANY_TAG, 9);
    job.send(0, 1, -17, b"internal");
    job.run_until_quiet();
    assert_eq!((job.outcome(posted), job.probe(1, ANY_SOURCE, ANY_TAG)), (None, None));
    job.send(0, 1, 0, b"user");
    job.expect(posted, 0, 0, b"user");
    let internal = job.receive(1, ANY_SOURCE, -17, 9);
    job.expect(internal, 0, -17, b"internal");
}

pub fn tags_have_all_32_bits<M: Medium>() {
    let mut job = Job::<M>::new(2);
    let tags = [i32::MAX, i32::MAX >> 8, 1 << 23, 0, -i32::MAX, -2];
    for tag in tags {
        job.send(0, 1, tag, &tag.to_le_bytes());
    }
    for tag in tags.into_iter().rev() {
        let receive = job.receive(1, 0, tag, 4);
        job.expect(receive, 0, tag, &tag.to_le_bytes());
    }
}

pub fn contexts_do_not_mix<M: Medium>() {
    let mut job = Job::<M>::new(2);
    let contexts = [1, 257, 65_537];
    for context in contexts {
        job.context = context;
        job.send(0, 1, 0, &context.to_le_bytes());
    }
    for context in contexts.into_iter().rev() {
        job.context = context;
        let receive = job.receive(1, ANY_SOURCE, ANY_TAG, 4);
        job.expect(receive, 0, 0, &context.to_le_bytes());
    }
}

pub fn deep_queues_keep_their_order<M: Medium>() {
    const TAGS: i32 = 200;
    for receives_first in [true, false] {
        let mut job = Job::<M>::new(2);
        let send_all = |job: &mut Job<M>| {
            for (copy, tag) in (0..2).flat_map(|copy| (0..TAGS).rev().map(move |tag| (copy, tag))) {
                job.send(0, 1, tag, &[copy]);
            }
            job.run_until_quiet();
        };
        if !receives_first {
            send_all(&mut job);
        }
        // Two receives for each tag, the wildcard first for odd tags and second for even ones.
        let wanted: Vec<_> = (0..TAGS).flat_map(|tag| [(0, tag), (1, tag)]).collect();
        let source = |copy, tag| if (i32::from(copy) + tag) % 2 == 1 { ANY_SOURCE } else { 0 };
        let receives: Vec<_> = wanted.iter().map(|&(copy, tag)| job.receive(1, source(copy, tag), tag, 1)).collect();
        if receives_first {
            send_all(&mut job);
        }
        for (receive, (copy, tag)) in receives.into_iter().zip(wanted) {
            job.expect(receive, 0, tag, &[copy]);
        }
    }
}

pub fn a_reused_context_starts_empty<M: Medium>() {
    let mut job = Job::<M>::new(2);
    job.send(0, 1, 0, b"arrives before the close");
    job.run_until_quiet();
    job.engine(1).close_context(0);
    job.send(0, 1, 0, &pattern_bytes(3000, 0));
    job.run_until_quiet();
    job.open_context(1);
    job.send(0, 1, 0, b"new");
    let receive = job.receive(1, 0, 0, 3000);
    job.expect(receive, 0, 0, b"new");
}

pub fn a_probe_leaves_the_message<M: Medium>() {
    let mut job = Job::<M>::new(2);
    for len in CLASSES {
        let message = pattern_bytes(len, len);
        job.send(0, 1, 3, &message);
        job.run_until_quiet();
        assert_eq!(job.probe(1, 0, 4), None);
        assert_eq!(job.probe(1, ANY_SOURCE, ANY_TAG), Some(Status { source: 0, tag: 3, len }));
        let receive = job.receive(1, 0, 3, len);
        job.expect(receive, 0, 3, &message);
    }
}

pub fn a_claim_hides_the_message<M: Medium>() {
    let mut job = Job::<M>::new(2);
    for len in CLASSES {
        let message = pattern_bytes(len, len);
        job.send(0, 1, 3, &message);
        job.send(0, 1, 3, b"next");
        job.run_until_quiet();
        let (claimed, status) = job.claim(1, 0, ANY_TAG).unwrap();
        assert_eq!(status, Status { source: 0, tag: 3, len });
        let next = job.receive(1, 0, 3, 4);
        job.expect(next, 0, 3, b"next");
        let receive = job.receive_claimed(1, claimed, len);
        job.expect(receive, 0, 3, &message);
    }
}
