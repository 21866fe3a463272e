//! What windows ask of the card, and what they do when it cannot give it.

use crate::job::{Job, atomic, kinds_with_reads};
use crate::launch::{IB, card_counter, control};
use crate::memory::{Mapping, trust_hooks};
use rustmx_rdma::{Kind, expect_peers};
use rustmx_transport::{Access, AtomicOperation, Atomics, ReadFailed, Transport};

card_tests! {
    #[on(IB)]
    fn only_the_bytes_of_an_open_window_can_be_changed() {
        let (memory, local) = (Mapping::new(4 << 20, 1), Mapping::new(4 << 20, 2));
        for kind in kinds_with_reads() {
            let mut job = Job::new(kind, 2);
            job.transfer(memory.region(), local.region());
            let (exposure, key) = job.open_window(0, memory.region().part(5, 3 << 20)).unwrap();
            job.access(&key, 0, Access::Write(local.region().part(0, 2 << 20)));
            assert_eq!(card_counter("remotely_writable_bytes"), 3 << 20);
            job.ranks[0].rdma().window_memory().unwrap().close(exposure);
            assert_eq!(card_counter("remotely_writable_bytes"), 0);
        }
    }

    #[on(IB)]
    fn short_puts_go_inline_and_share_one_flush() {
        let (window, local) = (Mapping::new(4096, 1), Mapping::new(4096, 2));
        for (kind, longest) in [(Kind::RcMlx5, 220), (Kind::DcMlx5, 204), (Kind::RcVerbs, 236)] {
            let mut job = Job::new(kind, 2);
            let (_, key) = job.open_window(0, window.region()).unwrap();
            job.access(&key, 0, Access::Read(local.region()));
            job.settle();
            let counts = || ["wr_write", "wr_read"].map(card_counter);
            let (before, inline) = (counts(), card_counter("inline_bytes"));
            (0..10).for_each(|_| job.start_access((1, 0), &key, 0, Access::Write(local.region().part(0, longest))).unwrap());
            job.finish_accesses(1, 10);
            assert_eq!(counts(), [before[0] + 10, before[1] + 1]);
            assert!(card_counter("inline_bytes") >= inline + 10 * longest as u64);
        }
    }

    #[on("--device ib --device ib,no-masked --device ib,no-atomics --device ib,pci-atomics")]
    fn atomics_are_those_that_both_cards_and_our_driver_have() {
        use {Atomics::*, Kind::*};
        let window = Mapping::new(4096, 1);
        for (owner, origin, expected) in [
            ((DcMlx5, 0), (DcMlx5, 0), Masked),
            ((RcVerbs, 0), (RcMlx5, 0), Masked),
            ((RcMlx5, 0), (RcVerbs, 0), Standard),
            ((RcMlx5, 1), (RcMlx5, 0), Standard),
            ((DcMlx5, 0), (DcMlx5, 1), Standard),
            ((RcMlx5, 3), (RcMlx5, 0), Standard),
            ((DcMlx5, 2), (DcMlx5, 0), None),
            ((RcMlx5, 0), (RcMlx5, 2), None),
        ] {
            let mut job = Job::of(&[owner, origin]);
            let (_, key) = job.open_window(0, window.region().part(0, 8)).unwrap();
            assert_eq!(job.atomics(1, 0, &key), expected, "{owner:?}, {origin:?}");
            job.access(&key, 0, Access::Write(window.region().part(8, 8)));
        }
    }

    #[on("--device ib --memlock 24m")]
    fn what_cannot_be_pinned_is_copied_or_left_to_frames() {
        trust_hooks();
        expect_peers(200);
        let (window, local) = (Mapping::new(12 << 20, 1), Mapping::new(8 << 20, 2));
        let mut job = Job::new(Kind::RcMlx5, 2);
        // It would fit, but for the connections that are still to come.
        assert!(job.open_window(0, window.region().part(0, 10 << 20)).is_none());
        let (_, key) = job.open_window(0, window.region().part(0, 8 << 20)).unwrap();
        job.access(&key, 0, Access::Write(local.region()));
        assert!(window[..8 << 20] == *local && job.ranks[1].counter("registration_failures") == 1);
    }

    #[on("--device ib --retry-time 20ms")]
    fn each_access_to_a_dead_peer_fails_once() {
        let (window, local) = (Mapping::new(2 << 20, 1), Mapping::new(2 << 20, 2));
        for kind in kinds_with_reads() {
            let mut job = Job::new(kind, 2);
            let (_, key) = job.open_window(0, window.region()).unwrap();
            job.access(&key, 0, Access::Read(local.region().part(0, 8)));
            control("sever self");
            let [short, long] = [8, 1 << 20 | 8].map(|len| local.region().part(0, len));
            let accesses = [Access::Write(short), Access::Read(short), atomic(AtomicOperation::Add, 1, short), Access::Write(long)];
            (0..400).for_each(|turn| job.start_access((1, 0), &key, 8 * turn, accesses[turn % 4]).unwrap());
            job.until(|job| job.ranks[1].engine.reads.len() >= 400);
            let mut reads = std::mem::take(&mut job.ranks[1].engine.reads);
            reads.sort_by_key(|(token, _)| *token);
            assert!(reads.into_iter().eq((0..400).map(|turn| (8 * turn, Err(ReadFailed)))));
            assert_eq!(job.start_access((1, 0), &key, 0, accesses[0]), Err(ReadFailed));
            control("rejoin self");
        }
    }
}
