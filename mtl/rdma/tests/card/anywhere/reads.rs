//! Remote reads and the registration cache.

use crate::job::{Job, kinds_with_reads};
use crate::launch::{IB, ROCE};
use crate::memory::trust_hooks;
use crate::memory::{Mapping, holds_in_child};
use rustmx_rdma::{Kind, memory_released};
use rustmx_transport::{PeerId, ReadFailed, Reads, Transport};

const LEN: usize = 256 << 10;

fn cache_use(job: &Job) -> [u64; 2] {
    ["cache_hits", "cache_misses"].map(|name| job.ranks[0].counter(name))
}

card_tests! {
    #[on(IB, ROCE, "--device ib,max-msg=16k")]
    fn many_reads_finish_with_no_frame_sent_and_no_help_from_the_owner() {
        for kind in kinds_with_reads() {
            let (source, target) = (Mapping::new(4 << 20, 1), Mapping::new(4 << 20, 2));
            let mut job = Job::new(kind, 2);
            let (_, key) = job.expose(0, 1, source.region().part(3, source.len() - 3)).unwrap();
            job.ranks[0].computing = true;
            // More than a send queue holds: 299 short ones, and one of all the rest.
            let cuts: Vec<_> = (0..300).map(|cut| 3 + cut * (cut + 1) / 2).chain([source.len()]).collect();
            for cut in cuts.windows(2) {
                job.start_read(1, 0, &key, cut[0] - 3, target.region().part(cut[0], cut[1] - cut[0])).unwrap();
            }
            job.until(|job| job.ranks[1].engine.reads.len() == 300);
            assert!(job.ranks[1].engine.reads.iter().all(|(_, result)| result.is_ok()));
            assert!(target[3..] == source[3..] && target[..3] == Mapping::new(8, 2)[..3]);
            assert_eq!(job.ranks[1].counter("bytes_read"), source.len() as u64 - 3);
        }
    }

    #[on(IB)]
    fn a_read_outside_its_key_is_refused_and_harms_nothing() {
        for kind in kinds_with_reads() {
            let (source, target) = (Mapping::new(LEN, 1), Mapping::new(LEN, 2));
            let mut job = Job::new(kind, 2);
            let (_, key) = job.expose(0, 1, source.region()).unwrap();
            for (key, offset) in [(&key[..], 1), (&key[..], usize::MAX), (&key[1..], 0), (&[], 0)] {
                assert_eq!(job.start_read(1, 0, key, offset, target.region()), Err(ReadFailed));
            }
            job.transfer(source.region(), target.region());
            assert!(*target == *source);
        }
    }

    #[on(IB)]
    fn memory_that_cannot_be_written_can_be_exposed() {
        trust_hooks();
        let (source, target) = (Mapping::new(LEN, 1), Mapping::new(LEN, 2));
        source.forbid_writes();
        Job::new(Kind::RcVerbs, 2).transfer(source.region(), target.region());
        assert!(*target == *source);
    }

    #[on(IB)]
    fn without_hooks_no_registration_is_reused() {
        for kind in kinds_with_reads() {
            let (mut source, mut target) = (Mapping::new(LEN, 1), Mapping::new(LEN, 2));
            let mut job = Job::new(kind, 2);
            assert_eq!(job.lane(0, 1).reads, Reads::From(1 << 20));
            for seed in 3..6 {
                job.transfer(source.region(), target.region());
                assert!(*target == *source);
                source.replace(seed);
                target.replace(0);
            }
            assert_eq!(cache_use(&job), [0, 3]);
        }
    }

    #[on(IB)]
    fn released_memory_is_registered_again_and_other_memory_is_not() {
        trust_hooks();
        for kind in kinds_with_reads() {
            let (mut source, mut target) = (Mapping::new(LEN, 1), Mapping::new(LEN, 2));
            let mut job = Job::new(kind, 2);
            job.transfer(source.region(), target.region());
            memory_released(source.region().address + LEN, 4096);
            job.transfer(source.region().part(100, 5000), target.region().part(100, 5000));
            assert_eq!(cache_use(&job), [1, 1]);

            // One byte of each is enough; so is a log that has overflowed since.
            for (seed, noise) in [(3, 0), (4, 5000)] {
                for mapping in [&mut source, &mut target] {
                    memory_released(mapping.region().address + LEN - 1, 1);
                    mapping.replace(seed + mapping.region().address as u64);
                }
                (0..noise).for_each(|_| memory_released(4096, 1));
                job.transfer(source.region(), target.region());
                assert!(*target == *source);
            }
            assert_eq!(cache_use(&job), [1, 3]);
        }
    }

    #[on(IB)]
    fn the_cache_drops_what_was_used_longest_ago() {
        trust_hooks();
        const SPAN: usize = 64 << 10;
        let memory = Mapping::new(300 * SPAN, 1);
        let mut job = Job::new(Kind::RcVerbs, 2);
        for span in (0..300).chain([299, 44, 43]) {
            let (exposure, _) = job.expose(0, 1, memory.region().part(span * SPAN, 1)).unwrap();
            job.ranks[0].rdma().remote_memory().unwrap().withdraw(PeerId(1), exposure);
        }
        assert_eq!(cache_use(&job), [2, 301]);
    }

    #[on(IB)]
    fn a_revoked_key_is_not_kept() {
        trust_hooks();
        let memory = Mapping::new(LEN, 1);
        for kind in kinds_with_reads() {
            let mut job = Job::new(kind, 2);
            let (exposure, revoked) = job.expose(0, 1, memory.region()).unwrap();
            job.ranks[0].rdma().remote_memory().unwrap().revoke(PeerId(1), exposure);
            assert_ne!(job.expose(0, 1, memory.region()).unwrap().1, revoked);
            assert_eq!(cache_use(&job), [0, 2]);
        }
    }

    #[on(IB)]
    fn a_fork_harms_neither_parent_nor_child() {
        trust_hooks();
        for kind in kinds_with_reads() {
            let (mut source, mut target) = (Mapping::new(LEN, 1), Mapping::new(LEN, 2));
            let mut job = Job::new(kind, 2);
            job.transfer(source.region(), target.region());
            assert!(holds_in_child(|| {
                job.ranks.clear();
                *target == *source
            }));
            source.fill(7);
            target.fill(8);
            job.transfer(source.region(), target.region());
            assert!(target.iter().all(|&byte| byte == 7));
            job.exchange(10, |_| 500);
        }
    }
}
