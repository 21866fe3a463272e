//! Peers that are slow, stopped or dead hold up nobody else.

use crate::job::{Job, kinds, kinds_with_reads};
use crate::launch::{IB, card_counter, control};
use crate::memory::Mapping;
use crate::memory::trust_hooks;
use rustmx_rdma::{Kind, Service};
use rustmx_transport::{PeerId, Transport};

/// Rank 0 is under test, and these four fill the receive queues of its slow peers.
const FLOODERS: std::ops::Range<usize> = 1..5;
const PROMPT: usize = 5;
const FIRST_SLOW: usize = 6;

/// A job in which rank 0 has sent frames of `len` bytes to `slow` peers that take none, until it can send no more.
fn congested(kind: Kind, slow: usize, len: usize) -> Job {
    let mut job = Job::new(kind, FIRST_SLOW + slow);
    let slow = FIRST_SLOW..FIRST_SLOW + slow;
    job.ranks[slow.clone()].iter_mut().for_each(|rank| rank.computing = true);
    for from in FLOODERS {
        slow.clone().for_each(|to| (0..126).for_each(|_| job.send(from, to, 8)));
    }
    job.until(|job| job.ranks[FLOODERS].iter_mut().all(|rank| rank.rdma().flush()));
    // Each is given a frame, so none waits for what an earlier one holds.
    for to in slow {
        job.send(0, to, len);
        for _ in 0..8 {
            while job.try_send(0, to, len).is_ok() {}
            control("step");
            job.poll();
        }
    }
    job
}

/// Rank 0 talks to the prompt peer. Then it computes, and the slow ones get all that it had sent.
fn pass_and_recover(mut job: Job, len: usize) -> Job {
    (0..200).for_each(|_| job.send(0, PROMPT, len));
    job.until(|job| job.has_delivered(0, PROMPT) && job.ranks[0].rdma().flush_peer(PeerId(PROMPT as u32)));
    let size = job.ranks.len();
    assert!((FIRST_SLOW..size).any(|to| !job.ranks[0].rdma().flush_peer(PeerId(to as u32))));
    (0..size).for_each(|rank| job.ranks[rank].computing = rank == 0);
    job.until(|job| (FIRST_SLOW..size).all(|to| job.has_delivered(0, to)));
    job.ranks[0].computing = false;
    (FIRST_SLOW..size).for_each(|to| job.send(0, to, len));
    job.settle();
    job
}

card_tests! {
    #[on(IB)]
    fn a_flush_of_one_peer_waits_for_its_frames_alone() {
        for kind in kinds() {
            let mut job = Job::new(kind, 4);
            job.exchange(40, |_| 8);
            job.ranks[3].rdma = None;
            control("pause");
            [1, 3].into_iter().for_each(|to| job.send(0, to, 8));
            let flushed = |job: &mut Job| [1, 2, 3].map(|peer| job.ranks[0].rdma().flush_peer(PeerId(peer)));
            assert_eq!(flushed(&mut job), [false, true, false]);
            control("resume");
            job.until(|job| flushed(job)[0]);
            assert_eq!(flushed(&mut job), [true, true, false]);
            job.ranks[0].rdma = None;
            job.until(|job| job.has_delivered(0, 1));
        }
    }

    #[on("--device ib --lag-rate 0")]
    fn slow_peers_cannot_hold_every_initiator_or_send_buffer_and_what_they_took_comes_back() {
        for kind in kinds_with_reads() {
            let alone = Job::new(kind, 1);
            let registered = card_counter("registered_bytes");
            drop(alone);
            let mut job = pass_and_recover(congested(kind, 28, 3000), 3000);
            let size = job.ranks.len() as u64;
            let queue_pairs = if kind.service() == Service::Dc { 9 * size } else { size + 2 * (5 * 28 + 1) };
            assert!(job.ranks[0].counter("extra_send_buffers") > 0);
            job.until(|_| ["qps", "registered_bytes"].map(card_counter) == [queue_pairs, size * registered]);
        }
    }

    #[on("--device ib --lag-rate 0")]
    fn slow_peers_cannot_hold_every_place_of_the_completion_queue() {
        for kind in [Kind::RcMlx5, Kind::DcMlx5] {
            pass_and_recover(congested(kind, 72, 8), 8);
        }
    }

    #[on("--device ib --retry-time 1s")]
    fn dead_peers_that_hold_extra_initiators_fail_alone() {
        let mut job = Job::new(Kind::DcMlx5, 42);
        (2..42).for_each(|dead| job.ranks[dead].rdma = None);
        job.until(|job| {
            (1..42).for_each(|to| _ = job.try_send(0, to, 600));
            job.ranks[0].engine.failures.len() == 40
        });
        assert!(job.ranks[0].counter("extra_initiators") > 0);
        job.until(|job| job.has_delivered(0, 1) && card_counter("qps") == 2 * 9);
        assert!(job.ranks[0].engine.failures.iter().all(|(peer, _)| *peer >= 2));
    }

    #[on("--device ib --lag-rate 0")]
    fn reads_that_wait_for_a_slow_peer_do_not_delay_those_of_another() {
        trust_hooks();
        let (source, target) = (Mapping::new(4096, 1), Mapping::new(4096, 2));
        for kind in [Kind::RcMlx5, Kind::DcMlx5] {
            let mut job = congested(kind, 1, 8);
            job.send(0, PROMPT, 8);
            job.until(|job| job.has_delivered(0, PROMPT));
            control("pause");
            for (owner, reads) in [(FIRST_SLOW, 40_000), (PROMPT, 1000)] {
                let (_, key) = job.expose(owner, 0, source.region()).unwrap();
                (0..reads).for_each(|_| job.start_read(0, owner, &key, 0, target.region()).unwrap());
            }
            for polls in 0.. {
                assert!(polls < 1000, "only {} reads have finished", job.ranks[0].engine.reads.len());
                control("step");
                job.poll();
                if job.ranks[0].engine.reads.len() == 1000 {
                    break;
                }
            }
            control("resume");
        }
    }

    #[on("--device ib --lag-rate 0")]
    fn a_rank_that_many_send_to_gets_more_receive_buffers() {
        for kind in kinds_with_reads() {
            let mut job = Job::new(kind, 35);
            (1..35).for_each(|from| job.send(from, 0, 300));
            job.settle();
            (0..1000).for_each(|_| _ = job.poll());
            let before = card_counter("rnr_naks");
            // Enough to use every buffer twice, and few enough that no sender needs credits from a rank that computes.
            for _ in 0..4 {
                job.ranks[0].computing = true;
                (1..35).for_each(|from| (0..31).for_each(|_| job.send(from, 0, 300)));
                job.until(|job| job.ranks[1..].iter_mut().all(|rank| rank.rdma().flush()));
                job.ranks[0].computing = false;
                job.settle();
            }
            assert_eq!(card_counter("rnr_naks"), before);
        }
    }

    #[on(IB)]
    fn more_creditors_than_one_round_retries_all_get_their_credits() {
        let mut job = Job::new(Kind::DcMlx5, 41);
        job.until(|job| {
            (1..41).for_each(|from| while job.ranks[from].sent[0] < 300 && job.try_send(from, 0, 8).is_ok() {});
            job.ranks[1..].iter().all(|rank| rank.sent[0] == 300)
        });
        job.settle();
    }
}
