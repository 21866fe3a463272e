//! What the card is asked to do, by its own counters.

use crate::job::{Job, kinds, kinds_with_reads};
use crate::launch::{IB, ROCE, card_counter, control};
use crate::memory::trust_hooks;
use crate::memory::{ALLOCATIONS, Mapping, without_system_calls};
use rustmx_rdma::Kind;
use rustmx_transport::{Reads, Transport};
use std::time::{Duration, Instant};

fn growth<const N: usize>(names: [&str; N], work: impl FnOnce()) -> [u64; N] {
    let before = names.map(card_counter);
    work();
    std::array::from_fn(|index| card_counter(names[index]) - before[index])
}

fn ping_pong(job: &mut Job, messages: u64, len: fn(usize) -> usize) {
    for round in 0..messages as usize {
        job.try_send(round % 2, 1 - round % 2, len(round)).expect("a short message never waits");
        while !job.has_delivered(round % 2, 1 - round % 2) {
            control("step");
            job.poll();
        }
    }
}

card_tests! {
    #[on(IB, ROCE)]
    fn sixteen_mib_move_by_one_read_and_a_second_time_register_nothing() {
        trust_hooks();
        const LEN: usize = 16 << 20;
        for kind in kinds_with_reads() {
            let (mut source, target) = (Mapping::new(LEN, 1), Mapping::new(LEN, 2));
            let mut job = Job::new(kind, 2);
            job.exchange(1, |_| 8);
            assert!(matches!(job.lane(1, 0).reads, Reads::From(from) if from <= 1 << 20));
            for registrations in [2, 0] {
                source.reverse();
                let names = ["registrations", "wr_read", "rx_bytes"];
                let [registered, reads, bytes] = growth(names, || job.transfer(source.region(), target.region()));
                assert_eq!([registered, reads], [registrations, 1]);
                // The rest is at most a repeated offer to connect.
                assert!((LEN..LEN + 1000).contains(&(bytes as usize)) && *target == *source);
            }
        }
    }

    #[on("--device ib,max-msg=1m")]
    fn a_read_is_split_at_the_message_limit() {
        let (source, target) = (Mapping::new((3 << 20) + 1, 1), Mapping::new((3 << 20) + 1, 2));
        let mut job = Job::new(Kind::DcMlx5, 2);
        assert_eq!(growth(["wr_read"], || job.transfer(source.region(), target.region())), [4]);
        assert!(*target == *source);
    }

    #[on("--device ib --lag-rate 0")]
    fn a_short_rc_message_is_one_request_one_doorbell_and_seldom_a_send_completion() {
        const MESSAGES: u64 = 2048;
        let mut job = Job::new(Kind::RcMlx5, 2);
        job.exchange(1, |_| 20);
        control("pause");
        let names = ["rc_requests", "doorbells", "blueflame_checked", "scattered_to_cqe", "completions"];
        let [requests, doorbells, blueflame, scattered, completions] = growth(names, || ping_pong(&mut job, MESSAGES, |_| 20));
        assert_eq!([requests, doorbells, blueflame, scattered], [MESSAGES; 4]);
        assert!((1..=MESSAGES / 32).contains(&(completions - MESSAGES)), "{completions}");
    }

    #[on("--device ib --lag-rate 0")]
    fn a_short_rc_message_needs_no_system_call_and_no_wait_for_the_card() {
        let mut job = Job::new(Kind::RcMlx5, 2);
        job.exchange(1, |_| 20);
        control("pause");
        for (from, to) in [(0, 1), (1, 0)].repeat(8) {
            // The card stands still meanwhile.
            assert!(without_system_calls(|| (0..40).all(|_| job.try_send(from, to, 20).is_ok())));
            while !job.has_delivered(from, to) {
                control("step");
                without_system_calls(|| job.poll());
            }
        }
    }

    #[on("--device ib --lag-rate 0")]
    fn initiators_that_are_kept_seldom_signal_and_still_pass_to_others() {
        let mut job = Job::new(Kind::DcMlx5, 18);
        ping_pong(&mut job, 100, |_| 20);
        let [completions] = growth(["completions"], || ping_pong(&mut job, 640, |_| 20));
        assert!(completions - 640 <= 640 / 16, "{completions}");
        for to in 1..18 {
            (0..40).for_each(|_| job.send(0, to, 20));
        }
        assert!(card_counter("wr_nop") > 0);
        job.settle();
    }

    #[on("--device ib --lag-rate 0")]
    fn keepalives_go_only_to_the_silent_and_take_nothing_from_a_rank_that_computes() {
        let requests = |work: &mut dyn FnMut()| growth(["wr_send", "wr_read", "wr_nop"], work);
        let idle = |job: &mut Job| {
            let start = Instant::now();
            job.until(|_| start.elapsed() > Duration::from_millis(300));
        };
        for kind in kinds_with_reads() {
            let mut job = Job::new(kind, 2);
            job.exchange(1, |_| 20);
            idle(&mut job);
            assert_eq!(requests(&mut || idle(&mut job)), [0; 3], "an idle job sends nothing");
            let [_, keepalives, _] = requests(&mut || {
                for _ in 0..10 {
                    (0..4).for_each(|_| job.check(0, 1));
                    ping_pong(&mut job, 2, |_| 20);
                }
            });
            assert_eq!(keepalives, 0);

            // More keepalives than the peer has buffers, or we credits: an hour's worth.
            job.ranks[1].computing = true;
            let before = card_counter("wr_read");
            let [sends, ..] = requests(&mut || {
                job.until(|job| {
                    (0..5).for_each(|_| job.check(0, 1));
                    card_counter("wr_read") >= before + 720
                });
            });
            assert_eq!((sends, card_counter("rnr_naks")), (0, 0));
            (0..100).for_each(|_| job.send(0, 1, 20));
            job.until(|job| job.ranks[0].rdma().flush());
            job.ranks[1].computing = false;
            job.settle();
        }
    }

    #[on("--device ib --lag-rate 0")]
    fn connections_that_fell_silent_do_not_slow_a_busy_one() {
        let mut job = Job::new(Kind::RcMlx5, 72);
        (1..72).rev().for_each(|to| job.send(0, to, 20));
        job.send(1, 0, 20);
        job.until(|job| (1..72).all(|to| job.has_delivered(0, to)) && job.has_delivered(1, 0));
        job.ranks[2..].iter_mut().for_each(|rank| rank.computing = true);
        (0..20_000).for_each(|_| _ = job.poll());
        let [completions] = growth(["completions"], || ping_pong(&mut job, 640, |_| 20));
        assert!(completions - 640 <= 640 / 8, "{completions}");
    }

    #[on("--device ib --lag-rate 0")]
    fn a_short_dc_message_arrives_inside_its_completion() {
        let mut job = Job::new(Kind::DcMlx5, 2);
        job.exchange(1, |_| 20);
        let counts = growth(["dc_requests", "scattered_to_cqe"], || ping_pong(&mut job, 300, |_| 20));
        assert_eq!(counts, [300; 2]);
    }

    // The model compares a BlueFlame write with the ring only if it comes alone.
    #[on("--device ib --lag-rate 0")]
    fn blueflame_writes_of_every_length_match_the_ring_across_its_end() {
        for kind in [Kind::RcMlx5, Kind::DcMlx5, Kind::UdMlx5] {
            let mut job = Job::new(kind, 2);
            job.exchange(1, |_| 20);
            let [compared] = growth(["blueflame_checked"], || ping_pong(&mut job, 1500, |round| 1 + round * 7 % 251));
            assert!(compared > 1000, "{compared}");
        }
    }

    #[on("--device ib --lag-rate 0")]
    fn short_messages_allocate_nothing() {
        for kind in kinds() {
            let mut job = Job::new(kind, 2);
            job.exchange(300, |_| 20);
            let before = ALLOCATIONS.get();
            for round in 0..500 {
                job.send(round % 2, 1 - round % 2, 20);
                job.until(|job| job.has_delivered(round % 2, 1 - round % 2));
            }
            assert_eq!(ALLOCATIONS.get(), before);
        }
    }

    #[on(IB)]
    fn queue_pairs_are_made_only_for_peers_in_use_and_all_is_given_back() {
        for (kind, at_start, for_a_pair) in [(Kind::RcMlx5, 1, 2), (Kind::DcMlx5, 9, 0), (Kind::UdMlx5, 1, 0)] {
            let mut job = Job::new(kind, 4);
            (0..4).for_each(|to| _ = job.lane(0, to));
            assert_eq!(card_counter("qps"), 4 * at_start);
            assert!(card_counter("registered_bytes") < 4 * (7 << 20));
            // The calls cross.
            let _ = (job.try_send(0, 1, 8), job.try_send(1, 0, 8));
            (0..2).for_each(|from| job.send(from, 1 - from, 8000));
            assert_eq!(card_counter("qps"), 4 * at_start + for_a_pair);
            drop(job);
            assert_eq!(["qps", "registered_bytes", "srq_slots_lost"].map(card_counter), [0; 3]);
        }
    }
}
