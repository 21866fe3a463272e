//! Loss, floods, contention and failures that only the model can stage.

use crate::job::{Job, kinds, kinds_with_reads};
use crate::launch::{IB, card_counter, control};
use crate::memory::Mapping;
use crate::memory::trust_hooks;
use rustmx_rdma::{Kind, Service};
use rustmx_transport::{PeerId, ReadFailed, SendError, Transport};

const LOSSY: &str = "--device roce --fault ud-loss=20% --fault ud-duplicate=10% --fault ud-reorder=10%";

card_tests! {
    #[on(LOSSY)]
    fn datagrams_and_offers_to_connect_survive_a_lossy_network() {
        for kind in kinds().into_iter().filter(|kind| kind.service() != Service::Dc) {
            let mut job = Job::new(kind, 4);
            job.exchange(150, |number| 1 + number * 37 % 1200);
            assert!(kind.service() == Service::Rc || job.ranks.iter().all(|rank| rank.counter("retransmissions") > 0));
        }
    }

    #[on(IB)]
    fn a_connection_is_made_whichever_offer_is_lost() {
        for lost in 1..=3 {
            let mut job = Job::new(Kind::RcMlx5, 2);
            let faults = card_counter("faults");
            control(&format!("fault ud-loss@{lost}"));
            (0..2).for_each(|from| job.send(from, 1 - from, 8));
            job.settle();
            assert_eq!(card_counter("faults"), faults + 1);
        }
    }

    #[on(IB)]
    fn a_lost_last_datagram_is_resent_while_its_sender_computes() {
        for kind in [Kind::UdMlx5, Kind::UdVerbs] {
            let mut job = Job::new(kind, 2);
            job.exchange(1, |_| 8);
            control("fault ud-loss=1");
            let faults = card_counter("faults");
            job.send(0, 1, 2000);
            job.ranks[0].computing = true;
            job.until(|_| card_counter("faults") > faults);
            control("fault ud-loss=0");
            job.until(|job| job.has_delivered(0, 1));
            assert!(job.ranks[0].counter("retransmissions") > 0);
        }
    }

    #[on(IB)]
    fn credits_keep_three_floods_from_an_empty_queue_and_six_survive_it() {
        for kind in kinds_with_reads() {
            let mut job = Job::new(kind, 7);
            job.ranks[0].computing = true;
            let before = card_counter("rnr_naks");
            (1..4).for_each(|from| job.fill(from, 0, 100));
            assert_eq!(card_counter("rnr_naks"), before);
            (4..7).for_each(|from| job.fill(from, 0, 100));
            job.until(|_| card_counter("rnr_naks") > before + 100);
            job.ranks[0].computing = false;
            (1..7).for_each(|from| job.send(from, 0, 100));
            job.settle();
        }
    }

    #[on("--device ib --fault rnr=10%")]
    fn order_holds_when_more_peers_than_initiators_take_turns() {
        let mut job = Job::new(Kind::DcMlx5, 11);
        job.exchange(140, |number| 1 + number * 37 % 400);
        assert!(job.ranks.iter().all(|rank| rank.counter("initiator_waits") > 0));
    }

    #[on(IB)]
    fn peers_that_never_pause_give_up_their_initiators_after_a_quota() {
        let mut job = Job::new(Kind::DcMlx5, 10);
        control("pause");
        (1..9).for_each(|to| job.send(0, to, 8));
        assert_eq!(job.try_send(0, 9, 8), Err(SendError::Full));
        for to in 1..9 {
            while job.try_send(0, to, 8).is_ok() {}
            assert_eq!(job.ranks[0].sent[to], 32);
        }
        control("resume");
        job.until(|job| {
            (1..9).for_each(|to| while job.try_send(0, to, 8).is_ok() {});
            job.try_send(0, 9, 8).is_ok()
        });
        job.settle();
    }

    #[on("--device ib --retry-time 20ms")]
    fn an_initiator_that_failed_with_one_peer_serves_the_others() {
        let mut job = Job::new(Kind::DcMlx5, 14);
        (1..11).for_each(|dead| job.ranks[dead].rdma = None);
        job.until(|job| {
            (1..14).for_each(|to| (0..3).for_each(|_| _ = job.try_send(0, to, 600)));
            job.ranks[0].engine.failures.len() == 10
        });
        (0..600).for_each(|round| job.send(0, 11 + round % 3, 600));
        job.until(|job| (11..14).all(|to| job.has_delivered(0, to)) && job.ranks[0].rdma().flush());
        assert!(job.ranks[0].engine.failures.iter().all(|(peer, _)| *peer < 11));
        assert_eq!(card_counter("qp_resets"), 10);
    }

    #[on("--device ib --device ib --retry-time 50ms")]
    fn a_port_that_goes_down_fails_its_reads_and_is_named() {
        let (source, target) = (Mapping::new(1 << 20, 1), Mapping::new(1 << 20, 2));
        for kind in kinds_with_reads() {
            let mut job = Job::of(&[(kind, 0), (kind, 1)]);
            job.transfer(source.region(), target.region());
            let (_, key) = job.expose(0, 1, source.region()).unwrap();
            control("port-down mlx5_1");
            for piece in 0..400 {
                job.start_read(1, 0, &key, 0, target.region().part(piece * 1000, 1000)).unwrap();
            }
            job.until(|job| job.ranks[1].engine.reads.len() == 400 && !job.ranks[1].engine.failures.is_empty());
            let engine = &job.ranks[1].engine;
            assert!(engine.reads.iter().all(|(_, result)| result.is_err()));
            let [(0, cause)] = &engine.failures[..] else { panic!("{:?}", engine.failures) };
            assert!(cause.contains("mlx5_1:1") && cause.ends_with("this port is down"), "{cause}");
            assert_eq!(job.start_read(1, 0, &key, 0, target.region()), Err(ReadFailed));
            control("port-up mlx5_1");
        }
    }

    #[on("--device ib --memlock 20m")]
    fn past_the_memory_limit_idle_registrations_make_way_and_then_reads_are_declined() {
        trust_hooks();
        let memory = Mapping::new(24 << 20, 1);
        let mut job = Job::new(Kind::RcMlx5, 2);
        for part in 0..4 {
            let (exposure, _) = job.expose(0, 1, memory.region().part(part * (6 << 20), 6 << 20)).unwrap();
            job.ranks[0].rdma().remote_memory().unwrap().withdraw(PeerId(1), exposure);
        }
        assert!(job.expose(0, 1, memory.region()).is_none());
        let (_, key) = job.expose(0, 1, memory.region().part(0, 6 << 20)).unwrap();
        assert_eq!(job.start_read(1, 0, &key, 0, memory.region().part(6 << 20, 6 << 20)), Err(ReadFailed));
        assert_eq!(job.ranks.iter().map(|rank| rank.counter("registration_failures")).collect::<Vec<_>>(), [1, 1]);
        job.exchange(20, |_| 8000);
    }
}
