//! Many communicators, reused ids, intercommunicators and spawned ranks.

use std::{env, process::Command};

use mpi::topology::{Color, InterCommunicator, MergeOrder};

use super::Case;
use crate::{talk::*, wrapper::job};

pub const CASES: &[Case] = &[
    case!(thousands_keep_their_messages_apart),
    case!(a_reused_id_forgets_unreceived_messages),
    case!(a_reused_id_forgets_messages_sent_after_the_free),
    case!(freed_with_transfers_pending),
    case!(freed_between_a_matched_probe_and_its_receive),
    case!(persistent_requests_outlive_their_communicator_and_type),
    case!(ranks_follow_the_communicator).ranks(4),
    case!(intercommunicators_name_the_remote_group).ranks(4),
    case!(spawned_ranks_are_reached).own_job(),
];

fn thousands_keep_their_messages_apart() {
    let duplicate = |index| {
        step!("duplicate {index}");
        world().duplicate()
    };
    let comms: Vec<_> = (0..scaled(5000)).map(duplicate).collect();
    step!("one message on each");
    let send = |(seed, comm)| to(peer(), 0).on(comm).isend(Mode::Standard, filled(24, seed));
    let mut sends: Vec<_> = comms.iter().enumerate().map(send).collect();
    for (seed, comm) in comms.iter().enumerate().rev() {
        let received = from(ANY_SOURCE, ANY_TAG).on(comm).receive_by(ReceiveCall::Recv, blank(24));
        assert_received(received, Status::of(peer(), 0, 24), seed);
    }
    Request::wait_all(&mut sends);
}

/// It relies on a send of up to 64 bytes being eager.
fn a_reused_id_forgets_unreceived_messages() {
    for round in 0..scaled(300) {
        step!("round {round}");
        let comm = world().duplicate();
        assert_nothing_pending(&comm);
        comm.barrier();
        ring(&comm, nth(&CLASSES[..5], round), round);
        // Now and then, enough of them for the queue to be indexed.
        let abandoned = if round % 10 == 0 { 200 } else { 1 };
        (0..abandoned).rev().for_each(|tag| to(peer(), tag).on(&comm).put(64, 0));
        from(peer(), 0).on(&comm).probe();
    }
}

/// The receiver has let go of the id when the messages come. The synchronous one can still be cancelled.
fn a_reused_id_forgets_messages_sent_after_the_free() {
    for round in 0..scaled(50) {
        step!("round {round}");
        let comm = world().duplicate();
        ring(&comm, 8, round);
        if rank() == 0 {
            await_signal(1);
            to(1, 0).on(&comm).put(64, 0);
            let mut send = to(1, 0).on(&comm).isend(Mode::Synchronous, filled(nth(&CLASSES, round), 0));
            send.cancel();
            assert!(send.wait().cancelled, "a send that nobody can receive was not cancelled");
        } else {
            drop(comm);
            signal(0);
        }
        barrier();
    }
}

fn freed_between_a_matched_probe_and_its_receive() {
    for len in CLASSES {
        step!("{len} bytes");
        let comm = world().duplicate();
        let mut send = to(peer(), 1).on(&comm).isend(Mode::Synchronous, filled(len, len));
        let (message, status) = from(peer(), 1).on(&comm).mprobe();
        drop(comm);
        ring(&world().duplicate(), len, 0);
        assert_received(message.imrecv(blank(len)).complete(), status, len);
        send.finish();
    }
}

fn persistent_requests_outlive_their_communicator_and_type() {
    for mode in [Mode::Standard, Mode::Synchronous, Mode::Buffered] {
        for len in CLASSES {
            step!("{len} bytes, {mode:?}");
            let comm = world().duplicate();
            let receive = from(peer(), 1).on(&comm).recv_init(blank(len));
            let mut send = to(peer(), 1).on(&comm).send_init(mode, Layout::strided(len, 4, 9).filled(len));
            send.release_type();
            drop(comm);
            let _successors = (world().duplicate(), Layout::strided(len, 4, 5));
            let mut requests = [receive, send];
            job::with_attached_buffer(2, 2 * len, || {
                for _ in 0..2 {
                    requests[0].clear();
                    Request::start_all(&mut requests);
                    requests.iter_mut().for_each(Request::finish);
                    requests[0].buffer().assert_holds(len, len);
                }
            });
        }
    }
}

fn freed_with_transfers_pending() {
    for (round, len) in CLASSES.into_iter().chain(CLASSES).enumerate() {
        step!("{len} bytes");
        let finish = start_ring(&world().duplicate(), len, round);
        ring(&world().duplicate(), len, round + 100);
        finish();
    }
}

fn ranks_follow_the_communicator() {
    for groups in [1, 2] {
        let reversed = world().split_by_color_with_key(Color::with_value(rank() % groups), -rank()).unwrap();
        rings(&reversed);
    }
}

fn rings(comm: &SimpleCommunicator) {
    for (round, len) in CLASSES.into_iter().enumerate() {
        step!("a ring of {} ranks, {len} bytes", comm.size());
        ring(comm, len, round);
    }
}

/// Everyone sends to every remote rank, including the one with its own number.
fn talk_across(inter: &InterCommunicator, high: bool) {
    let seed = |high, sender: i32, receiver: i32| 100 * usize::from(high) + (10 * sender + receiver) as usize;
    for (turn, len) in CLASSES.into_iter().enumerate() {
        step!("{len} bytes across");
        let (tag, mode) = (turn as i32, nth(&[Mode::Standard, Mode::Synchronous], turn));
        let send = |remote| to(remote, tag).on(inter).isend(mode, filled(len, seed(high, inter.rank(), remote)));
        let mut sends: Vec<_> = (0..inter.remote_size()).map(send).collect();
        let mut missing: Vec<_> = (0..inter.remote_size()).collect();
        while let Some(&next) = missing.last() {
            let route = from(if turn % 3 == 0 { next } else { ANY_SOURCE }, tag).on(inter);
            let received = route.receive_by(nth(&RECEIVE_CALLS, turn), blank(len));
            let source = received.0.source;
            missing.remove(missing.binary_search(&source).expect("a wrong or repeated remote rank"));
            assert_received(received, Status::of(source, tag, len), seed(!high, source, inter.rank()));
        }
        Request::wait_all(&mut sends);
    }
    step!("merging");
    rings(&inter.merge(if high { MergeOrder::High } else { MergeOrder::Low }));
}

/// The groups are world ranks {2} and {3, 1, 0}: unequal, and not in the world's order.
fn intercommunicators_name_the_remote_group() {
    let high = rank() != 2;
    let group = world().split_by_color_with_key(Color::with_value(high.into()), -rank()).unwrap();
    talk_across(&job::intercommunicator(&group, if high { 2 } else { 3 }), high);
}

/// Peers that did not exist at `MPI_Init`, twice, with rank numbers that collide with ours.
fn spawned_ranks_are_reached() {
    let world = world();
    if let Some(parent) = world.parent() {
        return talk_across(&parent, true);
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(env::args().skip(1));
    for children in [2, 1] {
        step!("spawning {children}");
        let inter = world.process_at_rank(0).spawn(&command, children).expect("MPI_Comm_spawn failed");
        talk_across(&inter, false);
        step!("disconnecting {children}");
        drop(inter);
        ring(&world, 70_000, 0);
    }
}
