//! `MPI_THREAD_MULTIPLE`.

use std::{
    sync::{
        Barrier,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::Case;
use crate::{
    talk::*,
    wrapper::job::{fortran_handle, with_attached_buffer},
};

pub const CASES: &[Case] = &[
    case!(each_matched_probe_gets_its_own_message).threaded(),
    case!(every_kind_of_request_at_once).threaded(),
    case!(active_requests_are_freed_while_others_progress).threaded(),
    case!(a_send_is_reused_the_moment_another_thread_completes_it).threaded().ranks(1),
    case!(a_receive_is_freed_the_moment_another_thread_ends_it).threaded().ranks(1),
    case!(a_blocked_thread_does_not_block_the_rest).threaded(),
    case!(threads_share_a_type_from_its_first_use).threaded(),
    case!(types_come_and_go_in_every_thread).threaded(),
];

const THREADS: usize = 4;

fn in_threads(body: impl Fn(usize) + Sync) {
    let body = &body;
    thread::scope(|scope| (0..THREADS).for_each(|index| _ = scope.spawn(move || body(index))));
}

fn each_matched_probe_gets_its_own_message() {
    let sizes: Vec<_> = sizes().into_iter().filter(|&size| size < MIB / 2).collect();
    let seen: Vec<_> = (0..scaled(1200)).map(|_| AtomicBool::new(false)).collect();
    let tickets = AtomicUsize::new(0);
    in_threads(|index| {
        for ticket in std::iter::repeat_with(|| tickets.fetch_add(1, Relaxed)).take_while(|&next| next < seen.len()) {
            step!("message {ticket}");
            if rank() == 0 {
                to(1, ticket as i32).put(nth(&sizes, ticket), ticket);
                continue;
            }
            let any = from(ANY_SOURCE, ANY_TAG);
            let (message, probed) = match index % 2 {
                0 => any.mprobe(),
                _ => std::iter::repeat_with(|| any.improbe()).flatten().next().unwrap(),
            };
            let number = probed.tag as usize;
            assert!(!seen[number].swap(true, Relaxed), "message {number} was matched twice");
            thread::yield_now(); // Hold the handle while others match.
            let mut buffer = blank(nth(&sizes, number));
            let expected = Status::of(0, probed.tag, nth(&sizes, number));
            assert_received((message.mrecv(&mut buffer), buffer), expected, number);
        }
    });
}

/// Each thread trades bursts with its twin on the peer, and with itself.
fn every_kind_of_request_at_once() {
    const BURST: usize = 12;
    with_attached_buffer(THREADS * BURST * 8, 64 * MIB, || {
        in_threads(|index| {
            let mut random = Rng::with_seed(index as u64);
            for round in 0..scaled(150) {
                step!("thread {index}, round {round}");
                let route = to(if round % 4 == 3 { rank() } else { peer() }, index as i32);
                let lengths = [(); BURST].map(|()| CLASSES[random.usize(..5)]);
                let seed = |message| (round * BURST + message) * THREADS + index;
                let (mut sends, mut receives) = (Vec::new(), Vec::new());
                for (message, len) in lengths.into_iter().enumerate() {
                    let mode = nth(&[Mode::Standard, Mode::Synchronous, Mode::Buffered], random.usize(..));
                    sends.push(route.start_send(random.bool(), mode, filled(len, seed(message))));
                    receives.push(route.start_receive(random.bool(), blank(len)));
                }
                for (message, receive) in receives.into_iter().enumerate() {
                    let expected = Status::of(route.peer, route.tag, lengths[message]);
                    assert_received(receive.complete(), expected, seed(message));
                }
                sends.iter_mut().for_each(Request::finish);
            }
        });
    });
}

/// One thread frees a request just as another's progress completes it. cm hands a request over without atomics, so
/// it could go back to the free list twice.
fn active_requests_are_freed_while_others_progress() {
    const BURST: usize = 20;
    with_attached_buffer(THREADS * BURST * 8, 8 * MIB, || {
        in_threads(|index| {
            let route = to(peer(), index as i32);
            for round in 0..scaled(250) {
                step!("thread {index}, round {round}");
                // Freed requests leak their buffers, so few are large.
                let len = |message| if message == round % 100 { 70_000 } else { 8 + message };
                for message in 0..BURST {
                    let mode = nth(&[Mode::Standard, Mode::Synchronous, Mode::Buffered], message);
                    drop(route.start_send(message % 2 == 0, mode, filled(len(message), round + message)));
                }
                drop(route.start_receive(round % 2 == 0, blank(len(0))));
                (1..BURST).for_each(|message| route.get(len(message), round + message));
            }
        });
        barrier();
    });
}

/// cm wakes the owner of a send before it has finished with the request. One rank with two spinning threads comes
/// closest to that window: one thread only receives, and the other frees or restarts each send with varying delay.
fn a_send_is_reused_the_moment_another_thread_completes_it() {
    const LEN: usize = 16;
    const STOP: i32 = 2;
    // On a busy machine each round waits for the scheduler, so time bounds the rounds too.
    let deadline = Instant::now() + Duration::from_secs(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut buffer = blank(LEN);
            for tag in [0, 1].into_iter().cycle() {
                let status = from(0, ANY_TAG).recv(&mut buffer);
                if (tag, status.tag) == (0, STOP) {
                    break;
                }
                assert_eq!(status, Status::of(0, tag, LEN));
                buffer.assert_holds(LEN, tag as usize);
            }
        });
        let mut persistent = to(0, 1).send_init(Mode::Synchronous, Layout::strided(LEN, 4, 6).filled(1));
        let mut random = Rng::with_seed(3);
        for round in (0..150_000).take_while(|_| Instant::now() < deadline) {
            step!("round {round}");
            let send = to(0, 0).isend(Mode::Synchronous, filled(LEN, 0));
            if round % 2 == 0 {
                (0..random.u8(..40)).for_each(|_| std::hint::spin_loop());
                drop(send);
            } else {
                assert_eq!(send.complete().0.error, 0);
            }
            persistent.start();
            persistent.finish();
        }
        to(0, STOP).put(0, 0);
    });
}

/// Each receive holds the communicator, whose Fortran handle comes free only if every one was let go exactly once.
fn a_receive_is_freed_the_moment_another_thread_ends_it() {
    let deadline = Instant::now() + Duration::from_secs(2);
    let comm = world().duplicate();
    let handle = fortran_handle(&comm);
    thread::scope(|scope| {
        scope.spawn(|| from(0, 0).get(0, 0));
        let mut random = Rng::with_seed(4);
        for round in (0..150_000).take_while(|_| Instant::now() < deadline) {
            step!("round {round}");
            // One that is too short ends outside the engine's lock.
            let receive = from(0, 1).on(&comm).irecv(blank(if round % 4 == 0 { 4 } else { 8 }));
            to(0, 1).on(&comm).put(8, round);
            (0..random.u8(..40)).for_each(|_| std::hint::spin_loop());
            drop(receive);
        }
        to(0, 0).put(0, 0);
    });
    assert_ne!(fortran_handle(&world().duplicate()), handle);
    drop(comm);
    assert_eq!(fortran_handle(&world().duplicate()), handle);
}

/// Threads wait in blocking calls that only another thread of the same rank can satisfy.
fn a_blocked_thread_does_not_block_the_rest() {
    in_threads(|index| {
        let route = to(rank(), index as i32 / 2);
        for round in 0..scaled(70) {
            let len = nth(&CLASSES, round);
            step!("round {round}, {len} bytes");
            if index % 2 == 0 { route.send(Mode::Synchronous, &filled(len, round)) } else { route.get(len, round) }
        }
    });
}

fn threads_share_a_type_from_its_first_use() {
    let layout = |turn: usize| Layout::strided(nth(&CLASSES[..5], turn), 4, 5 + turn as i32 % 9);
    let layouts: Vec<_> = (0..scaled(200)).map(layout).collect();
    let together = Barrier::new(THREADS);
    in_threads(|index| {
        let route = to(peer(), index as i32);
        for (turn, layout) in layouts.iter().enumerate() {
            step!("type {turn}");
            let (source, buffer) = (layout.filled(turn + index), layout.blank());
            together.wait();
            let mut send = route.isend(Mode::Standard, source);
            let expected = Status::of(peer(), route.tag, layout.size());
            assert_received(route.receive_by(ReceiveCall::Recv, buffer), expected, turn + index);
            send.finish();
        }
    });
}

/// Types are made, used and freed in every thread at once.
fn types_come_and_go_in_every_thread() {
    in_threads(|index| {
        let route = to(peer(), index as i32);
        for turn in 0..scaled(300) {
            step!("thread {index}, type {turn}");
            let layout = Layout::strided(nth(&CLASSES[..4], turn), 4, 5 + (turn + index) as i32 % 9);
            for seed in 0..2 {
                let receive = route.irecv(layout.blank());
                route.send(Mode::Standard, &layout.filled(seed));
                assert_received(receive.complete(), Status::of(peer(), route.tag, layout.size()), seed);
            }
        }
    });
}
