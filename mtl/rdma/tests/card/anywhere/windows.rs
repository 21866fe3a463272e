//! Writes, reads and atomics on windows.

use crate::job::{Job, atomic, kinds_with_reads};
use crate::launch::{IB, ROCE};
use crate::memory::{Mapping, trust_hooks};
use rustmx_transport::AtomicOperation::{self, *};
use rustmx_transport::{Access, Atomics, ReadFailed};

/// Every write and atomic is acknowledged before it lands, and passes the read before it.
const UNRULY: &str = "--device ib --fault late-write=1 --fault overtake=1";

fn result_of(operation: AtomicOperation, old: u64, operand: u64) -> u64 {
    match operation {
        Add => old.wrapping_add(operand),
        And => old & operand,
        Or => old | operand,
        Xor => old ^ operand,
        CompareSwap(expected) if expected != old => old,
        Swap | CompareSwap(_) => operand,
    }
}

/// Each length around the inline limits, and some that take several buffers or a registration.
fn put_and_get() {
    for (kind, owner) in kinds_with_reads().into_iter().flat_map(|kind| [(kind, 0), (kind, 1)]) {
        let [window, source, target] = [1, 2, 3].map(|seed| Mapping::new(3 << 20, seed));
        let mut job = Job::new(kind, 2);
        let (_, key) = job.open_window(owner, window.region().part(3, window.len() - 3)).unwrap();
        job.ranks[0].computing = true;
        let mut cuts = vec![3];
        (1..260).chain([8192, 8193, 300_001, (1 << 20) + 1]).for_each(|len| cuts.push(cuts[cuts.len() - 1] + len));
        let end = cuts[cuts.len() - 1];
        for (access, local) in [(Access::Write as fn(_) -> _, &source), (Access::Read, &target)] {
            for cut in cuts.windows(2) {
                job.start_access((1, owner), &key, cut[0] - 3, access(local.region().part(cut[0], cut[1] - cut[0])))
                    .unwrap();
            }
            job.finish_accesses(1, cuts.len() - 1);
            assert!(window[3..end] == source[3..end] && local[3..end] == source[3..end]);
        }
        for (mapping, seed) in [(&window, 1), (&target, 3)] {
            let before = Mapping::new(mapping.len(), seed);
            assert!(mapping[..3] == before[..3] && mapping[end..] == before[end..]);
        }
        assert_eq!(["bytes_written", "bytes_read"].map(|name| job.ranks[1].counter(name)), [end as u64 - 3; 2]);
    }
}

card_tests! {
    #[on(UNRULY, ROCE, "--device ib,max-msg=4k,no-compact")]
    fn puts_and_gets_finish_with_no_help_from_the_owner() {
        put_and_get();
    }

    #[on(UNRULY)]
    fn puts_and_gets_use_the_cache_where_there_is_one() {
        trust_hooks();
        put_and_get();
    }

    #[on(UNRULY)]
    fn a_put_or_atomic_is_in_memory_once_it_has_finished() {
        for kind in kinds_with_reads() {
            let (window, local) = (Mapping::new(4096, 1), Mapping::new(4096, 2));
            let mut job = Job::new(kind, 2);
            let (_, key) = job.open_window(0, window.region()).unwrap();
            for len in [8, 1000] {
                job.access(&key, 0, Access::Write(local.region().part(0, len)));
                assert!(window[..len] == local[..len]);
            }
            job.access(&key, 0, atomic(Add, 5, local.region().part(0, 8)));
            assert_eq!(window.integer(0, 8), local.integer(0, 8).wrapping_add(5));
        }
    }

    #[on(UNRULY, ROCE, "--device ib,no-masked", "--device ib,pci-atomics --fault overtake=1")]
    fn atomics_take_effect_in_the_order_of_their_calls() {
        for (kind, owner) in kinds_with_reads().into_iter().flat_map(|kind| [(kind, 0), (kind, 1)]) {
            let (window, results) = (Mapping::new(4096, 1), Mapping::new(4096, 2));
            let mut job = Job::new(kind, 2);
            let (_, key) = job.open_window(owner, window.region()).unwrap();
            job.ranks[0].computing = true;
            let is_masked = job.atomics(1, owner, &key) == Atomics::Masked;
            // One integer of each width, and a neighbour that must not change.
            let mut values = [window.integer(0, 8), window.integer(8, 4), window.integer(12, 4)];
            let (mut dice, mut expected) = (fastrand::Rng::with_seed(1), Vec::new());
            for turn in 0..400 {
                let which = if is_masked { dice.usize(..2) } else { 0 };
                let (width, old) = (8 >> which, values[which]);
                let operations = [Add, CompareSwap(old), CompareSwap(old ^ 4), And, Or, Xor, Swap];
                let operation = operations[dice.usize(..if is_masked { operations.len() } else { 3 })];
                let operand = dice.u64(..) >> (32 * which);
                let access = atomic(operation, operand, results.region().part(9 * turn, width));
                job.start_access((1, owner), &key, 8 * which, access).unwrap();
                values[which] = result_of(operation, old, operand) & u64::MAX >> (32 * which);
                expected.push((width, old));
            }
            job.finish_accesses(1, expected.len());
            for (turn, (width, old)) in expected.into_iter().enumerate() {
                assert_eq!(results.integer(9 * turn, width), old, "{turn}");
            }
            assert_eq!([window.integer(0, 8), window.integer(8, 4), window.integer(12, 4)], values);
        }
    }

    #[on(UNRULY)]
    fn every_origin_draws_its_own_tickets_from_one_counter() {
        const EACH: usize = 40;
        for kind in kinds_with_reads() {
            let (window, tickets) = (Mapping::new(4096, 1), Mapping::new(4096, 2));
            let (mut job, first) = (Job::new(kind, 4), window.integer(0, 8));
            let (_, key) = job.open_window(0, window.region()).unwrap();
            for turn in 0..4 * EACH {
                job.start_access((turn % 4, 0), &key, 0, atomic(Add, 1, tickets.region().part(8 * turn, 8))).unwrap();
            }
            (0..4).for_each(|origin| job.finish_accesses(origin, EACH));
            let mut drawn: Vec<_> = (0..4 * EACH).map(|turn| tickets.integer(8 * turn, 8).wrapping_sub(first)).collect();
            drawn.sort_unstable();
            assert!(drawn.into_iter().eq(0..4 * EACH as u64));
        }
    }

    #[on(IB)]
    fn an_access_that_the_card_would_refuse_never_starts() {
        for kind in kinds_with_reads() {
            let (window, local) = (Mapping::new(4096, 1), Mapping::new(4096, 2));
            let mut job = Job::new(kind, 2);
            let (_, key) = job.open_window(0, window.region().part(0, 64)).unwrap();
            let (_, message_key) = job.expose(0, 1, window.region()).unwrap();
            let [write, add] = [Access::Write(local.region().part(0, 8)), atomic(Add, 1, local.region().part(0, 8))];
            let mut refused = vec![(&key[..], 57, write), (&key[1..], 0, write), (&message_key, 0, write), (&key, 4, add)];
            refused.push((&key, 0, atomic(Add, 1, local.region().part(0, 2))));
            refused.extend((!kind.is_mlx5()).then_some((&key[..], 0, atomic(Xor, 1, local.region().part(0, 8)))));
            for (key, offset, access) in refused {
                assert_eq!(job.start_access((1, 0), key, offset, access), Err(ReadFailed));
            }
            job.access(&key, 56, write);
            assert!(window[..56] == Mapping::new(4096, 1)[..56] && window[56..64] == local[..8]);
        }
    }

    #[on("--device ib --allow rkey")]
    fn a_key_ends_with_its_window() {
        for kind in kinds_with_reads() {
            let (window, local) = (Mapping::new(4096, 1), Mapping::new(4096, 2));
            let mut job = Job::new(kind, 2);
            let (exposure, key) = job.open_window(0, window.region()).unwrap();
            rustmx_transport::Transport::window_memory(job.ranks[0].rdma()).unwrap().close(exposure);
            job.start_access((1, 0), &key, 0, Access::Write(local.region())).unwrap();
            job.until(|job| !job.ranks[1].engine.reads.is_empty());
            assert!(job.ranks[1].engine.reads == [(0, Err(ReadFailed))] && *window == *Mapping::new(4096, 1));
        }
    }
}
