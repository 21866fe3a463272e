//! Floods, and ranks that are busy outside MPI.

use std::{thread, time::Duration};

use super::Case;
use crate::talk::*;

pub const CASES: &[Case] = &[
    case!(the_last_of_a_flood_is_received_first),
    case!(isend_returns_while_the_receiver_sleeps),
    case!(a_completed_send_needs_no_more_help).own_job(),
    case!(a_large_receive_finishes_while_its_sender_sleeps).only_shm(),
    case!(a_receive_finishes_alone_though_its_offer_took_the_last_slot).only_shm().own_job(),
];

/// Flow control may hold payloads back, but if it holds envelopes back this deadlocks.
fn the_last_of_a_flood_is_received_first() {
    for (count, len) in [(30_000, 8), (20_000, KIB), (3000, 40_000)] {
        let last = scaled(count);
        step!("queueing {last} messages of {len} bytes");
        let send = |index| to(peer(), (index == last).into()).isend(Mode::Standard, filled(len, index));
        let mut sends: Vec<_> = (0..=last).map(send).collect();
        step!("receiving the last of {len} bytes");
        from(peer(), 1).get(len, last);
        step!("draining those of {len} bytes");
        (0..last).for_each(|index| from(peer(), 0).get(len, index));
        Request::wait_all(&mut sends);
    }
}

fn isend_returns_while_the_receiver_sleeps() {
    let (count, len) = (2100 + scaled(10_000), |index| nth(&[8, 200, 3000], index));
    step!("{count} sends to a rank that makes no MPI call");
    if rank() == 0 {
        let send = |index| to(1, 1).isend(Mode::Standard, filled(len(index), index));
        let mut sends: Vec<_> = (0..count).map(send).collect();
        wake_sleeper();
        Request::wait_all(&mut sends);
    } else {
        sleep_outside_mpi();
        (0..count).for_each(|index| from(0, 1).get(len(index), index));
    }
}

/// Neither the first message of a new connection nor the tail of a burst may wait for the sender's next MPI call.
fn a_completed_send_needs_no_more_help() {
    for (count, len) in [(1, 64), (scaled(5000), 64), (scaled(200), 12_000), (2, 1_200_000)] {
        step!("{count} sends of {len} bytes, after which the sender leaves MPI");
        if rank() == 0 {
            (0..count).for_each(|index| to(1, 1).put(len, index));
            sleep_outside_mpi();
        } else {
            thread::sleep(Duration::from_millis(50)); // Lets the queues fill.
            (0..count).for_each(|index| from(0, 1).get(len, index));
            wake_sleeper();
        }
        barrier();
    }
}

fn a_large_receive_finishes_while_its_sender_sleeps() {
    ring(&world(), 8, 0);
    for (seed, posted_first) in [true, false].into_iter().enumerate() {
        step!("posted first: {posted_first}");
        if rank() == 0 {
            await_signal(1);
            let mut send = to(1, 1).isend(Mode::Standard, filled(4 * MIB, seed));
            sleep_outside_mpi();
            send.finish();
            continue;
        }
        let posted = posted_first.then(|| from(0, 1).irecv(blank(4 * MIB)));
        signal(0);
        let receive = posted.unwrap_or_else(|| from(0, 1).mprobe().0.imrecv(blank(4 * MIB)));
        assert_received(receive.complete(), Status::of(0, 1, 4 * MIB), seed);
        wake_sleeper();
    }
}

/// The sender then owes word that the payload has not followed.
fn a_receive_finishes_alone_though_its_offer_took_the_last_slot() {
    // After a conversation of long messages, every slot is free.
    let converse = || {
        for seed in 0..20 {
            for sender in [1, 0] {
                if rank() == sender { to(peer(), 2).put(12 * KIB, seed) } else { from(peer(), 2).get(12 * KIB, seed) }
            }
        }
    };
    let short = || to(1, 0).isend(Mode::Standard, filled(8, 0));
    converse();
    if rank() == 0 {
        step!("counting the slots");
        await_signal(1);
        let mut sends = vec![short()];
        while sends.last().unwrap().is_complete() {
            sends.push(short());
        }
        wake_sleeper();
        Request::wait_all(&mut sends);
        to(1, 3).put(sends.len(), 0);
        converse();
        step!("filling all but one");
        await_signal(1);
        let mut sends: Vec<_> = (2..sends.len()).map(|_| short()).collect();
        sends.push(to(1, 1).isend(Mode::Standard, filled(128 * KIB, 1)));
        sleep_outside_mpi();
        Request::wait_all(&mut sends);
    } else {
        signal(0);
        sleep_outside_mpi();
        let count = from(0, 3).irecv(blank(MIB)).complete().0.bytes;
        (0..count).for_each(|_| from(0, 0).get(8, 0));
        converse();
        let receive = from(0, 1).irecv(blank(128 * KIB));
        signal(0);
        thread::sleep(Duration::from_millis(100));
        assert_received(receive.complete(), Status::of(0, 1, 128 * KIB), 1);
        wake_sleeper();
        (2..count).for_each(|_| from(0, 0).get(8, 0));
    }
}
