//! Receives that the user lets go of early, and those that Open MPI's own callbacks finish.

use mpi::collective::SystemOperation;

use super::Case;
use crate::{talk::*, wrapper::job};

pub const CASES: &[Case] = &[
    case!(a_freed_receive_holds_its_communicator_just_until_it_ends),
    case!(segmented_collectives).ranks(4).staged(),
    case!(a_hundred_short_messages).staged(),
];

/// Open MPI reuses a communicator's Fortran handle as soon as nothing holds it.
fn a_freed_receive_holds_its_communicator_just_until_it_ends() {
    let first_free = job::fortran_handle(&world().duplicate());
    for (len, mode) in [(8, Mode::Standard), (8, Mode::Synchronous), (70_000, Mode::Synchronous)] {
        step!("{len} bytes, {mode:?}");
        let comm = world().duplicate();
        assert_eq!(job::fortran_handle(&comm), first_free);
        if rank() == 1 {
            drop(from(0, 5).on(&comm).irecv(blank(len)));
            drop(comm);
            signal(0);
            await_signal(0);
        } else {
            await_signal(1);
            to(1, 5).on(&comm).send(mode, &filled(len, 0));
            signal(1);
            drop(comm);
        }
        barrier();
    }
    assert_eq!(job::fortran_handle(&world().duplicate()), first_free);
}

/// Under coll/adapt, each segment's callback frees its request and starts the next.
fn segmented_collectives() {
    let world = world();
    for (round, len) in [1, 100, 30_000].into_iter().cycle().take(60).enumerate() {
        step!("round {round}");
        let root = world.process_at_rank(round as i32 % world.size());
        let ours: Vec<u64> = (round as u64..).take(len).collect();
        let mut theirs = if rank() == root.rank() { ours.clone() } else { vec![0; len] };
        root.broadcast_into(&mut theirs[..]);
        assert_eq!(theirs, ours);
        if rank() == root.rank() {
            root.reduce_into_root(&ours[..], &mut theirs[..], SystemOperation::sum());
            assert!(theirs.iter().zip(&ours).all(|(sum, part)| *sum == 4 * part));
        } else {
            root.reduce_into(&ours[..], SystemOperation::sum());
        }
    }
}

fn a_hundred_short_messages() {
    (0..100).for_each(|seed| if rank() == 0 { to(1, 0).put(13, seed) } else { from(0, 0).get(13, seed) });
}
