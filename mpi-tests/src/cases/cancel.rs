//! `MPI_Cancel`. A race with the match has exactly one winner.

use fastrand::Rng;

use super::Case;
use crate::{talk::*, wrapper::job::with_attached_buffer};

pub const CASES: &[Case] = &[
    case!(a_receive_races_its_message),
    case!(receives_leave_the_middle_of_a_deep_queue),
    case!(an_unmatched_send_to_self).ranks(1),
    case!(an_unmatched_send_to_a_peer),
    case!(a_send_races_its_receive),
    case!(a_send_that_a_probe_matched_is_delivered),
    case!(inactive_requests_are_unharmed),
    case!(completed_requests_are_unharmed),
];

/// Sends that cannot complete before they are matched: synchronous ones, and one too large to go eagerly.
fn waiting_sends() -> impl Iterator<Item = (Mode, usize, bool)> {
    let sends = [0].into_iter().chain(CLASSES).map(|len| (Mode::Synchronous, len)).chain([(Mode::Standard, 2 * MIB)]);
    sends.flat_map(|(mode, len)| [(mode, len, false), (mode, len, true)])
}

/// Mostly small, where a race is closest.
fn race_size(random: &mut Rng) -> usize {
    let classes = if random.u8(..4) == 0 { CLASSES.len() } else { 4 };
    CLASSES[random.usize(..classes)]
}

fn a_receive_races_its_message() {
    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Message {
        NotSent,
        Arrived,
        OnItsWay,
    }
    let mut random = Rng::with_seed(7);
    for trial in 0..scaled(800) {
        let message = nth(&[Message::NotSent, Message::Arrived, Message::OnItsWay, Message::OnItsWay], trial);
        let (len, polls, persistent, any) = (race_size(&mut random), random.u8(..12), random.bool(), random.bool());
        step!("trial {trial}: {len} bytes, {message:?}, persistent: {persistent}");
        if rank() == 0 {
            await_signal(1);
            to(1, 3).put(len, trial);
            continue;
        }
        if message == Message::Arrived {
            signal(0);
            from(0, 3).probe();
        }
        let mut request = from(if any { ANY_SOURCE } else { 0 }, 3).start_receive(persistent, blank(len));
        if message == Message::OnItsWay {
            signal(0);
        }
        let completed = (0..polls).any(|_| request.is_complete());
        request.cancel();
        let mut status = request.wait();
        assert!(!(completed && status.cancelled), "a completed receive was cancelled");
        if message == Message::NotSent {
            assert!(status.cancelled, "a receive with no message in sight was not cancelled");
            signal(0);
        }
        if status.cancelled {
            request.buffer().assert_holds(0, 0);
            if persistent {
                request.start()
            } else {
                request = from(0, 3).irecv(blank(len))
            }
            status = request.wait();
        }
        assert_eq!(status, Status::of(0, 3, len));
        request.buffer().assert_holds(len, trial);
    }
}

fn receives_leave_the_middle_of_a_deep_queue() {
    let patterns = [from(peer(), 1), from(ANY_SOURCE, 1), from(peer(), ANY_TAG), from(ANY_SOURCE, ANY_TAG)];
    let mut requests: Vec<_> = (0..scaled(3000)).map(|index| nth(&patterns, index).irecv(blank(8))).collect();
    let mut random = Rng::with_seed(1);
    step!("cancelling");
    requests.retain_mut(|request| {
        let keep = random.bool();
        if !keep {
            request.cancel();
            assert!(request.wait().cancelled);
        }
        keep
    });
    barrier();
    step!("filling the rest, in order");
    (0..requests.len()).for_each(|seed| to(peer(), 1).put(8, seed));
    for (seed, request) in requests.into_iter().enumerate() {
        assert_received(request.complete(), Status::of(peer(), 1, 8), seed);
    }
}

/// Cancels a send between two others of the same tag, and returns those and a successor of the cancelled one.
fn cancel_between_two(route: Route, (mode, len, persistent): (Mode, usize, bool)) -> [Request; 3] {
    let before = route.isend(Mode::Synchronous, filled(8, 1));
    let mut doomed = route.start_send(persistent, mode, filled(len, 9));
    let after = route.isend(Mode::Synchronous, filled(8, 2));
    doomed.cancel();
    let status = doomed.wait();
    assert!(status.cancelled && status.error == 0, "an unmatched send ended with {status:?}");
    doomed.fill(3);
    if persistent {
        doomed.start()
    } else {
        doomed = route.isend(mode, filled(len, 3))
    }
    [before, after, doomed]
}

fn get_the_survivors(route: Route, len: usize) {
    route.get(8, 1);
    route.get(8, 2);
    route.get(len, 3);
    assert_eq!(route.iprobe(), None);
}

fn an_unmatched_send_to_self() {
    for send in waiting_sends() {
        step!("{send:?}");
        let mut survivors = cancel_between_two(to(0, 1), send);
        get_the_survivors(from(0, 1), send.1);
        survivors.iter_mut().for_each(Request::finish);
    }
}

fn an_unmatched_send_to_a_peer() {
    for send in waiting_sends() {
        step!("{send:?}");
        if rank() == 0 {
            let mut survivors = cancel_between_two(to(1, 1), send);
            signal(1);
            survivors.iter_mut().for_each(Request::finish);
        } else {
            await_signal(0);
            get_the_survivors(from(0, 1), send.1);
        }
        barrier();
    }
}

/// A second message follows. The receive gets that one if, and only if, the first was cancelled.
fn a_send_races_its_receive() {
    let mut random = Rng::with_seed(11);
    with_attached_buffer(4, 8 * MIB, || {
        for trial in 0..scaled(800) {
            let mode = nth(&[Mode::Synchronous, Mode::Synchronous, Mode::Standard, Mode::Buffered], trial);
            let (len, persistent, polls) = (race_size(&mut random), random.bool(), [random.u8(..6), random.u8(..6)]);
            step!("trial {trial}: {len} bytes, {mode:?}, persistent: {persistent}");
            let buffer = if rank() == 0 { filled(len, trial) } else { blank(len) };
            barrier();
            let dawdle = || (0..polls[rank() as usize]).for_each(|_| _ = from(peer(), 99).iprobe());
            if rank() == 0 {
                let mut send = to(1, 1).start_send(persistent, mode, buffer);
                dawdle();
                send.cancel();
                let mut cancelled = send.wait().cancelled;
                send.clear();
                to(1, 1).put(0, 0);
                world().this_process().broadcast_into(&mut cancelled);
                continue;
            }
            dawdle();
            let first = from(0, 1).receive_by(nth(&RECEIVE_CALLS, trial), buffer);
            let delivered = first.0.bytes > 0;
            assert_received(first, Status::of(0, 1, if delivered { len } else { 0 }), trial);
            if delivered {
                from(0, 1).get(0, 0);
            }
            let mut cancelled = false;
            world().process_at_rank(0).broadcast_into(&mut cancelled);
            assert_ne!(cancelled, delivered, "exactly one of the cancel and the receive must win");
        }
    });
}

fn a_send_that_a_probe_matched_is_delivered() {
    for (mode, len, persistent) in waiting_sends() {
        step!("{len} bytes, {mode:?}, persistent: {persistent}");
        let mut send = to(peer(), 1).start_send(persistent, mode, filled(len, len));
        let (message, status) = from(peer(), 1).mprobe();
        barrier();
        send.cancel();
        barrier();
        assert_received(message.imrecv(blank(len)).complete(), status, len);
        send.finish();
    }
}

/// Before the first start, the MTL's part of a request holds whatever its last user left.
fn inactive_requests_are_unharmed() {
    for (mode, len) in
        [Mode::Standard, Mode::Synchronous, Mode::Buffered].into_iter().flat_map(|mode| [(mode, 8), (mode, 70_000)])
    {
        with_attached_buffer(3, 3 * len, || {
            let mut requests = [from(peer(), 1).recv_init(blank(len)), to(peer(), 1).send_init(mode, blank(len))];
            for round in 0..3 {
                step!("{len} bytes, {mode:?}, round {round}");
                let bystander = from(peer(), 2).irecv(blank(8));
                requests.iter_mut().for_each(Request::cancel);
                requests[1].fill(round);
                Request::start_all(&mut requests);
                requests.iter_mut().for_each(Request::finish);
                requests[0].buffer().assert_holds(len, round);
                barrier();
                to(peer(), 2).put(8, round);
                assert_received(bystander.complete(), Status::of(peer(), 2, 8), round);
            }
        });
    }
}

/// By the time of the cancel, other requests have taken whatever slots the completed ones had.
fn completed_requests_are_unharmed() {
    for (len, mode) in CLASSES.into_iter().flat_map(|len| [(len, Mode::Standard), (len, Mode::Synchronous)]) {
        step!("{len} bytes, {mode:?}");
        let mut done = [from(peer(), 1).irecv(blank(len)), to(peer(), 1).isend(mode, filled(len, 1))];
        while !done.iter().all(Request::is_complete) {}
        let mut later = [from(peer(), 2).irecv(blank(len)), to(peer(), 3).isend(Mode::Synchronous, filled(len, 3))];
        done.iter_mut().for_each(Request::cancel);
        done.iter_mut().for_each(Request::finish);
        done[0].buffer().assert_holds(len, 1);
        barrier();
        to(peer(), 2).put(len, 2);
        from(peer(), 3).get(len, 3);
        later.iter_mut().for_each(Request::finish);
        later[0].buffer().assert_holds(len, 2);
    }
}
