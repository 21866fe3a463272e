//! Registrations beside the queues: both draw on the limit on locked memory, and both must survive a fork.

use crate::job::{Job, kinds_with_reads};
use crate::launch::{IB, card_counter};
use crate::memory::trust_hooks;
use crate::memory::{Mapping, holds_in_child};
use rustmx_rdma::{Kind, expect_peers};
use rustmx_transport::{Exposure, PeerId, ReadFailed, SendError, Transport};

const LEN: usize = 256 << 10;
const PAGE: usize = 4096;

/// Has rank 0 expose ever shorter parts of `memory`, until not a page more can be pinned.
fn use_up_the_limit(job: &mut Job, memory: &Mapping) -> Vec<Exposure> {
    let (mut exposures, mut offset) = (Vec::new(), 0);
    for len in [16 * LEN, LEN, PAGE] {
        while let Some((exposure, _)) = job.expose(0, 1, memory.region().part(offset, len)) {
            exposures.push(exposure);
            offset += len;
        }
    }
    assert!(offset > LEN);
    exposures
}

card_tests! {
    #[on("--device ib --device ib --memlock 32m")]
    fn idle_registrations_make_way_for_the_queues_of_any_port() {
        trust_hooks();
        let memory = Mapping::new(32 << 20, 1);
        for kind in [Kind::RcMlx5, Kind::RcVerbs] {
            let mut job = Job::of(&[(kind, 0), (kind, 0), (kind, 1), (kind, 1)]);
            for exposure in use_up_the_limit(&mut job, &memory) {
                job.ranks[0].rdma().remote_memory().unwrap().withdraw(PeerId(1), exposure);
            }
            job.send(2, 3, 100);
            job.exchange(3, |_| 100);
        }
    }

    #[on("--device ib --memlock 32m")]
    fn transfers_leave_room_for_the_peers_that_are_expected() {
        expect_peers(7);
        let memory = Mapping::new(32 << 20, 1);
        let mut job = Job::new(Kind::RcMlx5, 4);
        use_up_the_limit(&mut job, &memory);
        // Both ends of each connection are in this process.
        (1..4).for_each(|peer| job.send(0, peer, 100));
        job.settle();
    }

    #[on("--device ib --memlock 32m")]
    fn a_connection_that_finds_no_room_waits_for_transfers_to_end() {
        let memory = Mapping::new(32 << 20, 1);
        let mut job = Job::new(Kind::RcMlx5, 2);
        let mut exposures = use_up_the_limit(&mut job, &memory);
        job.until(|job| {
            assert_eq!(job.try_send(0, 1, 100), Err(SendError::Full));
            job.ranks[0].counter("retransmissions") > 1
        });
        job.ranks[0].rdma().remote_memory().unwrap().withdraw(PeerId(1), exposures.swap_remove(0));
        job.exchange(3, |_| 100);
    }

    #[on(IB)]
    fn a_child_has_every_page_of_a_transfer_under_way() {
        trust_hooks();
        for kind in kinds_with_reads() {
            let (source, target) = (Mapping::new(LEN, 1), Mapping::new(LEN, 2));
            let expected = source.to_vec();
            let mut job = Job::new(kind, 2);
            let (_, key) = job.expose(0, 1, source.region().part(100, LEN - 200)).unwrap();
            job.start_read(1, 0, &key, 0, target.region().part(100, LEN - 200)).unwrap();
            assert!(holds_in_child(|| *source == expected && target[..100] == Mapping::new(LEN, 2)[..100]));
            // The card may have written to pages that the parent has left.
            job.until(|job| !job.ranks[1].engine.reads.is_empty());
            assert_eq!(job.ranks[1].engine.reads.pop().unwrap().1, Err(ReadFailed));
            job.transfer(source.region(), target.region());
            assert!(*target == expected);
        }
    }

    #[on(IB)]
    fn a_ring_in_pages_that_are_still_registered_is_kept_from_children() {
        trust_hooks();
        let memory = Mapping::new(LEN, 1);
        let mut job = Job::new(Kind::RcVerbs, 2);
        let registered = card_counter("registered_bytes");
        let (exposure, _) = job.expose(0, 1, memory.region()).unwrap();
        job.ranks[0].rdma().remote_memory().unwrap().withdraw(PeerId(1), exposure);
        assert_eq!(card_counter("registered_bytes"), registered + LEN as u64);
        memory.lend_to_a_provider();
        assert!(holds_in_child(|| !memory.is_mapped()));
        // The fork has ended the registration.
        assert_eq!(card_counter("registered_bytes"), registered);
        assert!(holds_in_child(|| !memory.is_mapped()));
    }
}
