//! What ranks do in the tests of several hosts, dead peers and busy cores.

use std::{
    env, fs,
    path::Path,
    process::{self, Command},
    time::{Duration, Instant},
};

use super::Case;
use crate::{
    pattern, settings,
    talk::*,
    wrapper::{Window, system},
};

pub const CASES: &[Case] = &[
    case!(every_pair_talks).ranks(4).staged(),
    case!(strangers_are_received_by_wildcard).ranks(4).staged(),
    case!(every_pair_has_last_words).ranks(4).staged(),
    case!(windows_beside_messages).ranks(4).staged(),
    case!(a_peer_dies).ranks(4).staged(),
    case!(a_link_dies).ranks(4).staged(),
    case!(single_copy_under_watch).staged(),
    case!(timed_collectives).ranks(8).staged(),
];

fn every_pair_talks() {
    for (round, len) in CLASSES.into_iter().enumerate() {
        step!("{len} bytes");
        exchange_with_all(len, round);
    }
}

/// Rank 0 learns of each sender from its first frame.
fn strangers_are_received_by_wildcard() {
    let len = |sender: i32| CLASSES[2 * sender as usize];
    if rank() > 0 {
        to(0, rank()).put(len(rank()), rank() as usize);
        return await_signal(0);
    }
    for _ in 1..world().size() {
        let received = from(ANY_SOURCE, ANY_TAG).receive_by(ReceiveCall::Recv, blank(2 * MIB));
        let sender = received.0.tag;
        assert_received(received, Status::of(sender, sender, len(sender)), sender as usize);
    }
    (1..world().size()).for_each(signal);
}

/// Each rank sends to those below it and goes straight into `MPI_Finalize`, some of its requests freed unfinished.
fn every_pair_has_last_words() {
    for (seed, len) in CLASSES.into_iter().rev().enumerate() {
        step!("{len} bytes");
        (rank() + 1..world().size()).rev().for_each(|sender| from(sender, 1).get(len, seed));
        for receiver in 0..rank() {
            match seed % 2 {
                0 => to(receiver, 1).put(len, seed),
                _ => drop(to(receiver, 1).isend(Mode::Standard, filled(len, seed))),
            }
        }
    }
}

fn windows_beside_messages() {
    let ranks = world().size();
    for (round, len) in [8, 70_000, 1_200_000].into_iter().enumerate() {
        step!("a window of {len} bytes");
        let window = Window::over(vec![0; len]);
        let finish = start_ring(&world(), len, round);
        window.put_between_fences((rank() + 1) % ranks, &pattern::generate(len, rank() as usize));
        finish();
        for owner in 0..ranks {
            pattern::assert_filled(&window.get_under_lock(owner, len), ((owner + ranks - 1) % ranks) as usize);
        }
        barrier();
    }
}

/// Where there are two hosts, it shares the second with rank 3.
const VICTIM: i32 = 2;

/// Rank 0 loses the victim, with a wildcard receive pending. `MPI_Finalize` would wait for it, so the test ends the job.
fn lose_a_peer(strike: fn(u32), victim: fn()) {
    exchange_with_all(8, 0);
    let mut pid = process::id();
    world().process_at_rank(VICTIM).broadcast_into(&mut pid);
    barrier();
    match rank() {
        0 => {
            await_signal(VICTIM);
            let (mut named, bystander) = (from(VICTIM, 2).irecv(blank(8)), from(ANY_SOURCE, 3).irecv(blank(MIB)));
            strike(pid);
            step!("sending to a lost peer");
            let start = Instant::now();
            let mut sends = [8, 70_000].map(|len| to(VICTIM, 1).isend(Mode::Synchronous, filled(len, 0)));
            nap_until(|| named.is_complete());
            println!("failed after {} ms", start.elapsed().as_millis());
            let (mut later_send, mut later_receive) =
                (to(VICTIM, 1).isend(Mode::Standard, filled(8, 0)), from(VICTIM, 1).irecv(blank(8)));
            for request in sends.iter_mut().chain([&mut named, &mut later_send, &mut later_receive]) {
                assert_ne!(request.wait().error, 0, "an operation with a lost peer succeeded");
            }
            step!("talking to the living");
            wake_sleeper();
            assert_received(bystander.complete(), Status::of(3, 3, MIB), 7);
            to(3, 4).send(Mode::Synchronous, &filled(MIB, 8));
            println!("the others go on");
        }
        VICTIM => {
            to(0, SIGNAL_TAG).send(Mode::Synchronous, &blank(0));
            victim();
        }
        3 => {
            sleep_outside_mpi();
            to(0, 3).put(MIB, 7);
            from(0, 4).get(MIB, 8);
        }
        _ => {}
    }
    nap_until(|| false);
}

fn a_peer_dies() {
    let await_end = |pid| nap_until(|| !Path::new(&format!("/proc/{pid}")).exists());
    lose_a_peer(await_end, || system::die_by_sigkill());
}

fn a_link_dies() {
    let sever = |pid| {
        // Lets the victim's last send complete first.
        let start = Instant::now();
        nap_until(|| start.elapsed() > Duration::from_millis(300));
        tell_model(&format!("sever {pid}"));
    };
    lose_a_peer(sever, || {});
}

pub(super) fn tell_model(line: &str) {
    let model = env::var("HCA_MODEL").expect("this case needs the software card");
    assert!(Command::new(model).arg("ctl").args(line.split(' ')).status().unwrap().success(), "{line}");
}

/// The receive can finish only by single copy. The sender then leaves its pid in a file, and waits until that is gone.
fn single_copy_under_watch() {
    if rank() == 1 {
        from(0, 1).get(4 * MIB, 0);
        return wake_sleeper();
    }
    let mut send = to(1, 1).isend(Mode::Standard, filled(4 * MIB, 0));
    sleep_outside_mpi();
    send.finish();
    let file = settings::scratch().join("sender");
    fs::write(&file, process::id().to_string()).unwrap();
    nap_until(|| !file.exists());
}

/// Prints nanoseconds for each round of each workload.
fn timed_collectives() {
    let ranks = world().size() as usize;
    let time = |name: &str, rounds: u32, work: &mut dyn FnMut()| {
        step!("{name}");
        (0..rounds / 10).for_each(|_| work());
        barrier();
        let start = Instant::now();
        (0..rounds).for_each(|_| work());
        barrier();
        if rank() == 0 {
            println!("time {name} {}", (start.elapsed() / rounds).as_nanos());
        }
    };
    let sum = mpi::collective::SystemOperation::sum();
    time("allreduce_8B", 1000, &mut || world().all_reduce_into(&1_u64, &mut 0_u64, sum));
    for (name, len, rounds) in [("alltoall_1KiB", KIB, 500), ("alltoall_256KiB", 256 * KIB, 30)] {
        let (out, mut into) = (vec![1_u8; ranks * len], vec![0_u8; ranks * len]);
        time(name, rounds, &mut || world().all_to_all_into(&out[..], &mut into[..]));
    }
}
