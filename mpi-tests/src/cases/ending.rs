//! How jobs end. No barrier follows these cases.

use std::{thread, time::Duration};

use super::Case;
use crate::talk::*;

pub const CASES: &[Case] = &[
    case!(freed_sends_outlive_their_senders_finalize).own_job(),
    case!(freed_receives_are_pending_at_finalize).own_job(),
    case!(no_traffic).staged(),
    case!(last_words).ranks(3).staged(),
    case!(one_message_to_self).ranks(1).staged(),
    case!(a_long_wait_for_the_wrong_tag).staged(),
];

/// The sender frees its requests and finalizes, and the receiver turns up late (MPI 3.1, section 8.7).
fn freed_sends_outlive_their_senders_finalize() {
    if rank() == 0 {
        thread::sleep(Duration::from_millis(300));
    }
    let small = (0..scaled(600)).map(|index| nth(&CLASSES[..3], index));
    for (seed, len) in small.chain(CLASSES).enumerate() {
        step!("message {seed}, {len} bytes");
        if rank() == 0 { from(1, 1).get(len, seed) } else { drop(to(0, 1).isend(Mode::Standard, filled(len, seed))) }
    }
}

/// The receiver frees its requests and their types, and finalizes. One of each size is matched, and one never is.
fn freed_receives_are_pending_at_finalize() {
    for (seed, len) in CLASSES.into_iter().enumerate() {
        step!("{len} bytes");
        if rank() == 0 {
            from(1, 1).irecv(Layout::strided(len, 4, 9).blank()).release_type();
            free_a_receive_that_never_ends(len);
            await_signal(1);
        } else {
            to(0, 1).send(Mode::Synchronous, &filled(len, seed));
            signal(0);
        }
    }
}

/// `open-mpi.supp` names this function, since the receive holds its type to the last.
#[inline(never)]
fn free_a_receive_that_never_ends(len: usize) {
    from(1, 2).irecv(Layout::strided(len, 4, 9).blank()).release_type();
}

fn no_traffic() {}

/// Each rank goes into `MPI_Finalize` straight from a transfer, with acknowledgements still on their way.
fn last_words() {
    for (seed, len) in CLASSES.into_iter().rev().enumerate() {
        step!("{len} bytes");
        match rank() {
            0 => [1, 2].into_iter().for_each(|sender| from(sender, 1).get(len, seed)),
            1 => to(0, 1).put(len, seed),
            _ => to(0, 1).send(Mode::Synchronous, &filled(len, seed)),
        }
    }
}

fn one_message_to_self() {
    ring(&world(), 70_000, 0);
}

fn a_long_wait_for_the_wrong_tag() {
    if rank() == 0 {
        to(1, 4711).put(8, 0);
        thread::sleep(Duration::from_millis(2500));
        to(1, 4712).put(8, 1);
    } else {
        from(0, 4712).get(8, 1);
        from(0, 4711).get(8, 0);
    }
}
