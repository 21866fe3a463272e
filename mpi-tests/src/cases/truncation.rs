//! A message too long for its receive: `MPI_ERR_TRUNCATE`, the bytes that fit and none beyond, a sender that
//! completes, and a channel that still works.

use mpi::ffi::MPI_ERR_TRUNCATE;

use super::Case;
use crate::talk::*;

pub const CASES: &[Case] = &[
    case!(at_every_size),
    case!(in_every_receive_call),
    case!(of_strided_layouts),
    case!(inside_an_element),
    case!(of_sends_to_self).ranks(1),
];

#[derive(Clone, Copy, Debug)]
enum Receive {
    PostedFirst { persistent: bool },
    AfterArrival(ReceiveCall),
}

fn every_receive() -> Vec<Receive> {
    let posted = [false, true].map(|persistent| Receive::PostedFirst { persistent });
    posted.into_iter().chain(RECEIVE_CALLS.map(Receive::AfterArrival)).collect()
}

/// Sends `sent` from the first rank to the last, which offers `room` of the `count` elements of its buffer.
fn overflow(sent: &Layout, (element, count): (&Datatype, usize), room: usize, receive: Receive, turn: usize) {
    let (len, fits, last) = (sent.size(), room * element.size(), world().size() - 1);
    let mode = nth(&[Mode::Standard, Mode::Standard, Mode::Synchronous], turn / 7);
    step!("{len} bytes into {fits}, {mode:?}, {receive:?}");
    let mut buffer = (rank() == last).then(|| element.times(count).blank().shortened(room));
    let posted = match receive {
        Receive::PostedFirst { persistent } => buffer.take().map(|buffer| from(0, 4).start_receive(persistent, buffer)),
        Receive::AfterArrival(_) => None,
    };
    barrier();
    let follower = len.min(70_000);
    let send = || [to(last, 4).isend(mode, sent.filled(turn)), to(last, 4).isend(mode, filled(follower, turn + 1))];
    let sends = (rank() == 0).then(send);
    if rank() == last {
        let (status, buffer) = match receive {
            Receive::PostedFirst { .. } => posted.unwrap().complete(),
            Receive::AfterArrival(call) => {
                from(0, 4).probe();
                from(0, 4).receive_by(call, buffer.unwrap())
            }
        };
        assert_eq!((status.error, status.source, status.tag, status.cancelled), (MPI_ERR_TRUNCATE, 0, 4, false));
        buffer.assert_holds(fits, turn);
        from(0, 4).get(follower, turn + 1);
        barrier();
        buffer.assert_holds(fits, turn); // Late fragments must not land either.
    } else {
        barrier();
    }
    sends.into_iter().flatten().for_each(|mut send| send.finish());
}

fn overflow_bytes(len: usize, room: usize, receive: Receive, turn: usize) {
    overflow(&Layout::bytes(len), (&Datatype::byte(), len), room, receive, turn);
}

fn at_every_size() {
    let trials = sizes().into_iter().skip(1).flat_map(|len| [len - 1, len / 2, 0].map(|room| (len, room)));
    for (turn, (len, room)) in trials.enumerate() {
        overflow_bytes(len, room, Receive::PostedFirst { persistent: false }, turn);
        overflow_bytes(len, room, nth(&every_receive()[1..], turn + turn / 6), turn);
    }
}

/// Calls `trial` with a length, a receive and a turn, for each size class and each way to receive.
fn for_each_class_and_receive(trial: impl Fn(usize, Receive, usize)) {
    let trials = CLASSES.into_iter().flat_map(|len| every_receive().into_iter().map(move |receive| (len, receive)));
    for (turn, (len, receive)) in trials.enumerate().filter(|trial| sampled(trial.0)) {
        trial(len, receive, turn);
    }
}

fn in_every_receive_call() {
    for_each_class_and_receive(|len, receive, turn| {
        for (offset, room) in [len - 1, len / 3, 1].into_iter().enumerate() {
            overflow_bytes(len, room, receive, turn + 7 * offset);
        }
    });
}

fn of_strided_layouts() {
    let spaced = Datatype::byte().contiguous(4).resized(0, 7);
    for_each_class_and_receive(|len, receive, turn| {
        let (strided, count) = (Layout::strided(len, 8, 13), len / 4);
        overflow(&Layout::bytes(len), (&spaced, count), count - 1, receive, turn);
        overflow(&strided, (&spaced, count), count / 2, receive, turn);
        overflow(&strided, (&Datatype::byte(), len), len / 2, receive, turn);
    });
}

/// The receive ends in the middle of one of the sender's doubles.
fn inside_an_element() {
    let spaced = Datatype::byte().contiguous(3).resized(0, 5);
    for_each_class_and_receive(|len, receive, turn| {
        let doubles = Datatype::of::<f64>().vector(len / 8, 1, 2).times(1);
        overflow(&doubles, (&Datatype::byte(), len), len - 3, receive, turn);
        overflow(&doubles, (&spaced, len / 3 + 1), (len / 6) | 1, receive, turn);
    });
}

fn of_sends_to_self() {
    in_every_receive_call();
    of_strided_layouts();
    inside_an_element();
}
