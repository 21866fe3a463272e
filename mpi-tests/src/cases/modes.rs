//! Every send and receive call, at every size, to a peer and to self.

use super::Case;
use crate::{talk::*, wrapper::job::with_attached_buffer};

pub const CASES: &[Case] = &[
    case!(every_size_arrives_whole),
    case!(every_small_size_arrives_whole),
    case!(every_send_call_meets_every_receive_call),
    case!(sends_to_self).ranks(1),
    case!(persistent_requests_send_current_data),
    case!(bsend_init_restarts_before_the_last_is_received),
    case!(startall_mixes_kinds),
    case!(buffered_sends_reuse_their_room),
];

const MODES: [Mode; 4] = [Mode::Standard, Mode::Synchronous, Mode::Buffered, Mode::Ready];

fn every_size_arrives_whole() {
    for (turn, len) in sizes().into_iter().enumerate() {
        step!("{len} bytes, posted first");
        let receive = from(peer(), 1).irecv(blank(len + 1));
        barrier();
        to(peer(), 1).put(len, 2 * turn + rank() as usize);
        assert_received(receive.complete(), Status::of(peer(), 1, len), 2 * turn + peer() as usize);

        step!("{len} bytes, arrived first");
        let mut send = to(peer(), 2).isend(nth(&MODES[..2], turn), filled(len, turn));
        assert_eq!(from(peer(), 2).probe(), Status::of(peer(), 2, len));
        let received = from(peer(), 2).receive_by(nth(&RECEIVE_CALLS, turn), blank(len));
        assert_received(received, Status::of(peer(), 2, len), turn);
        send.finish();
    }
}

/// Headers move the limits of slots and packets off the powers of two.
fn every_small_size_arrives_whole() {
    let below_powers = (9..=16).flat_map(|power| (1 << power) - scaled(80)..1 << power);
    for len in (0..=300).chain(below_powers) {
        step!("{len} bytes");
        ring(&world(), len, len);
    }
}

fn every_send_call_meets_every_receive_call() {
    let calls = MODES.into_iter().flat_map(|mode| SEND_CALLS.map(|send| (mode, send)));
    let pairs = calls.flat_map(|(mode, send)| RECEIVE_CALLS.map(|receive| (mode, send, receive)));
    let trials = pairs.flat_map(|pair| CLASSES.map(|len| (pair, len)));
    for (seed, ((mode, send, receive), len)) in trials.enumerate().filter(|trial| sampled(trial.0)) {
        step!("{len} bytes, {send:?} {mode:?} to {receive:?}");
        if rank() == 0 {
            await_signal(1);
            with_attached_buffer(1, len, || to(1, 1).send_by(send, mode, filled(len, seed)));
        } else if mode == Mode::Ready {
            let request = from(0, 1).start_receive(receive == ReceiveCall::RecvInit, blank(len));
            signal(0);
            assert_received(request.complete(), Status::of(0, 1, len), seed);
        } else {
            signal(0);
            assert_received(from(0, 1).receive_by(receive, blank(len)), Status::of(0, 1, len), seed);
        }
    }
}

fn sends_to_self() {
    let alone = SimpleCommunicator::self_comm();
    for (turn, len) in sizes().into_iter().enumerate() {
        let expected = Status::of(0, 1, len);
        step!("{len} bytes, send first");
        let mut send = to(0, 1).isend(Mode::Synchronous, filled(len, turn));
        assert!(!send.is_complete(), "MPI_Issend to self completed with no receive");
        assert_nothing_pending(&alone);
        assert_received(from(ANY_SOURCE, 1).receive_by(nth(&RECEIVE_CALLS, turn), blank(len)), expected, turn);
        send.finish();

        step!("{len} bytes, receive first");
        let receive = from(0, ANY_TAG).on(&alone).irecv(blank(len));
        with_attached_buffer(1, len, || to(0, 1).on(&alone).send(nth(&MODES, turn), &filled(len, turn)));
        assert_received(receive.complete(), expected, turn);

        step!("{len} bytes, MPI_Sendrecv_replace");
        let mut buffer = filled(len, turn);
        assert_received((to(0, 1).sendrecv_replace(&mut buffer), buffer), expected, turn);
    }
}

fn contiguous_and_strided() -> impl Iterator<Item = Layout> {
    CLASSES.into_iter().flat_map(|len| [Layout::bytes(len), Layout::strided(len, 4, 7)])
}

fn persistent_requests_send_current_data() {
    for (mode, layout) in MODES.into_iter().flat_map(|mode| contiguous_and_strided().map(move |layout| (mode, layout)))
    {
        let (len, starts) = (layout.size(), 1 + scaled(3));
        with_attached_buffer(starts, starts * len, || {
            let mut request = match rank() {
                0 => to(1, 1).send_init(mode, layout.blank()),
                _ => from(ANY_SOURCE, 1).recv_init(layout.blank()),
            };
            for start in 0..starts {
                step!("{mode:?}, {len} bytes in {}, start {start}", layout.footprint());
                if rank() == 0 {
                    request.fill(start);
                    await_signal(1);
                    request.start();
                    request.finish();
                } else {
                    request.clear();
                    request.start();
                    signal(0);
                    assert_eq!(request.wait(), Status::of(0, 1, len));
                }
                request.buffer().assert_holds(len, start);
            }
        });
    }
}

/// Left alone, cm resends the first data, and takes the byte size for the count. Elements wider than a byte show that.
fn bsend_init_restarts_before_the_last_is_received() {
    const STARTS: usize = 5;
    let words = CLASSES.map(|len| Datatype::of::<u64>().times(len / 8));
    for layout in words.into_iter().chain(contiguous_and_strided()) {
        let len = layout.size();
        step!("{len} bytes in {}", layout.footprint());
        if rank() == 1 {
            await_signal(0);
            (0..STARTS).for_each(|start| from(0, 1).get(len, start));
            continue;
        }
        with_attached_buffer(STARTS, STARTS * len, || {
            let mut request = to(1, 1).send_init(Mode::Buffered, layout.blank());
            for start in 0..STARTS {
                request.fill(start);
                request.start();
                request.finish();
            }
            request.clear();
            signal(1);
        });
    }
}

/// One `MPI_Startall` holds receives and sends of three modes. Each kind takes a turn at the head of the array, where
/// it decides whose start function Open MPI calls.
fn startall_mixes_kinds() {
    const KINDS: usize = 6;
    for len in CLASSES {
        with_attached_buffer(KINDS, KINDS * len, || {
            let route = |kind: usize| to(peer(), kind as i32 % 3);
            let create = |kind| match kind {
                0..3 => route(kind).send_init(MODES[kind], blank(len)),
                _ => route(kind).recv_init(blank(len)),
            };
            let mut requests: Vec<_> = (0..KINDS).map(create).collect();
            for round in 0..KINDS {
                step!("{len} bytes, round {round}");
                let kind = |index| (index + round) % KINDS;
                let seed = |index| 3 * round + kind(index) % 3;
                for (index, request) in requests.iter_mut().enumerate() {
                    if kind(index) < 3 { request.fill(seed(index)) } else { request.clear() }
                }
                Request::start_all(&mut requests);
                for (index, status) in Request::wait_all(&mut requests).into_iter().enumerate() {
                    assert!(kind(index) < 3 || status == Status::of(peer(), route(kind(index)).tag, len), "{status:?}");
                    requests[index].buffer().assert_holds(len, seed(index));
                }
                requests.rotate_left(1);
            }
        });
    }
}

/// The attached buffer holds only a few messages, so each must give its room back.
fn buffered_sends_reuse_their_room() {
    for len in CLASSES {
        with_attached_buffer(4, 4 * len, || {
            for round in 0..8 + scaled(24) {
                step!("{len} bytes, round {round}");
                to(peer(), 1).send_by(nth(&SEND_CALLS, round), Mode::Buffered, filled(len, round));
                from(peer(), 1).get(len, round);
                barrier();
            }
        });
    }
}
