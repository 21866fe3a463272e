//! Dead peers fail, and busy ones do not.

use crate::job::{Job, kinds, port};
use crate::launch::IB;
use crate::memory::Mapping;
use rustmx_rdma::{Service, Settings};
use rustmx_transport::{ReadFailed, SendError};
use std::time::Duration;

/// What becomes of rank 0's peers.
const COMPUTES: usize = 1;
const DIES_UNCONNECTED: usize = 2;
const DIES_CONNECTED: usize = 3;
const DIES_OWING_CREDITS: usize = 4;
const DIES_AWAITED: usize = 5;
const DIES_AWAITED_UNCONNECTED: usize = 6;
const COMPUTES_AWAITED: usize = 7;
const LIVES: usize = 8;

card_tests! {
    #[on(IB)]
    fn a_peer_that_comes_back_with_a_new_transport_fails() {
        for kind in kinds() {
            let (mut job, mut later) = (Job::new(kind, 2), Job::new(kind, 2));
            job.exchange(1, |_| 8);
            job.ranks[1] = later.ranks.remove(1);
            job.until(|job| {
                let _ = job.try_send(1, 0, 8);
                !job.ranks[0].engine.failures.is_empty()
            });
            let failures = &job.ranks[0].engine.failures;
            assert!(matches!(&failures[..], [(1, cause)] if cause.ends_with("opened another")), "{failures:?}");
            assert_eq!(job.ranks[0].engine.received[1], 1);
        }
    }

    // All transports wait out their time limits together. The timeout comes just after the warning.
    #[on(IB)]
    fn the_dead_fail_with_a_cause_while_the_busy_and_the_living_go_on() {
        let (source, target) = (Mapping::new(4096, 1), Mapping::new(4096, 2));
        let prepare = |&kind: &rustmx_rdma::Kind| {
            let settings = Settings { peer_timeout: Some(Duration::from_secs(21)), ..Settings::default() };
            let mut job = Job::with(&[(kind, 0); 9], &settings);
            job.send(0, DIES_AWAITED, 8);
            job.ranks[COMPUTES_AWAITED].computing = true;
            job.send(0, DIES_CONNECTED, 8);
            job.settle();
            let keys = [DIES_CONNECTED, DIES_UNCONNECTED].map(|owner| (owner, job.expose(owner, 0, source.region())));
            for busy in [COMPUTES, DIES_OWING_CREDITS] {
                job.ranks[busy].computing = true;
                job.fill(0, busy, if kind.service() == Service::Ud { 4000 } else { 8 });
            }
            for dead in DIES_UNCONNECTED..=DIES_AWAITED_UNCONNECTED {
                job.lane(0, dead);
                job.ranks[dead].rdma = None;
            }
            for dead in DIES_UNCONNECTED..=DIES_OWING_CREDITS {
                assert_ne!(job.try_send(0, dead, 3000), Err(SendError::PeerFailed));
            }
            for (owner, key) in keys {
                key.inspect(|(_, key)| job.start_read(0, owner, key, 0, target.region()).unwrap());
            }
            job
        };
        let kinds = kinds();
        let mut jobs: Vec<_> = kinds.iter().map(prepare).collect();
        for round in 0.. {
            assert!(round < 10_000, "{:?}", jobs.iter().map(|job| &job.ranks[0].engine.failures).collect::<Vec<_>>());
            for job in &mut jobs {
                let _ = job.try_send(0, COMPUTES, 4000);
                if round % 20 == 0 {
                    (1..=LIVES).for_each(|peer| job.check(0, peer));
                }
                (0..50).for_each(|_| _ = job.poll());
                let engine = &job.ranks[0].engine;
                if engine.silences.iter().any(|(peer, cause)| *peer == DIES_UNCONNECTED && cause.starts_with("rc")) {
                    assert_eq!(engine.reads.len(), 2, "a read waits for a connection only until the warning");
                }
                if round % 100 == 0 {
                    job.send(0, LIVES, 3000);
                    job.until(|job| job.has_delivered(0, LIVES));
                }
            }
            // The busy rank has been so for longer than any of the dead.
            if jobs.iter().all(|job| job.ranks[0].engine.failures.len() >= 5) {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        for (mut job, kind) in jobs.into_iter().zip(kinds) {
            for busy in [COMPUTES, COMPUTES_AWAITED] {
                job.ranks[busy].computing = false;
                job.send(0, busy, 8);
                job.until(|job| job.has_delivered(0, busy));
            }
            job.ranks[0].engine.failures.sort();
            let failures = job.ranks[0].engine.failures.clone();
            assert_eq!(failures.iter().map(|(peer, _)| *peer).collect::<Vec<_>>(), [2, 3, 4, 5, 6], "{failures:?}");
            for (dead, cause) in failures {
                let expected = format!("{} on {}: it does not answer", kind.name(), port(0).name());
                assert!(cause.starts_with(&expected), "{cause}");
                assert_eq!(job.try_send(0, dead, 8), Err(SendError::PeerFailed));
            }
            // Only those are warned of whose death no card has shown.
            let mut silent: Vec<_> = job.ranks[0].engine.silences.iter().map(|(peer, _)| *peer).collect();
            silent.sort();
            let expected: &[usize] = match kind.service() {
                Service::Rc => &[DIES_UNCONNECTED, DIES_AWAITED_UNCONNECTED],
                Service::Dc => &[],
                Service::Ud => &[2, 3, 4, 5, 6],
            };
            assert_eq!(silent, expected, "{kind:?}");
            let reads: Vec<_> = job.ranks[0].engine.reads.iter().map(|(_, result)| *result).collect();
            assert_eq!(reads, if kind.service() == Service::Ud { vec![] } else { vec![Err(ReadFailed); 2] });
        }
    }
}
