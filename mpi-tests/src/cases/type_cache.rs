//! Whatever rustmx remembers about a type must stay right as types come and go.

use super::Case;
use crate::{pattern, talk::*};

pub const CASES: &[Case] = &[
    case!(types_freed_in_flight),
    case!(a_reused_handle_means_the_new_layout),
    case!(a_duplicate_outlives_its_original),
    case!(tens_of_thousands_of_live_types),
];

/// Swaps `layout` with the peer, the other end being contiguous, often enough for it to be remembered.
fn use_repeatedly(layout: &Layout, seed: usize) {
    let len = layout.size();
    for turn in 0..2 {
        let mut send = to(peer(), 1).isend(Mode::Standard, filled(len, seed + turn));
        let received = from(peer(), 1).receive_by(ReceiveCall::Recv, layout.blank());
        assert_received(received, Status::of(peer(), 1, len), seed + turn);
        send.finish();
        // Blocking, because cm before 4.1.7 never destroys a type that `MPI_Isend` has used.
        let receive = from(peer(), 2).irecv(blank(len));
        to(peer(), 2).send(Mode::Standard, &layout.filled(seed + turn));
        assert_received(receive.complete(), Status::of(peer(), 2, len), seed + turn);
    }
}

/// Each side frees its type before any data moves, then fills the heap that it lived in with other types.
fn types_freed_in_flight() {
    for (turn, len) in CLASSES.into_iter().flat_map(|len| [len; 8]).enumerate() {
        let (first, persistent, used_before) = (turn as i32 % 2, turn & 2 > 0, turn & 4 > 0);
        step!("{len} bytes, rank {first} first, persistent: {persistent}, used before: {used_before}");
        let layout = if rank() == 0 { Layout::strided(len, 4, 9) } else { Layout::strided(len, 8, 13) };
        let expected = layout.filled(turn).memory().to_vec();
        if used_before {
            use_repeatedly(&layout, 0);
        }
        if rank() != first {
            await_signal(first);
        }
        let mut request = match rank() {
            0 => to(1, 5).start_send(persistent, Mode::Synchronous, layout.filled(turn)),
            _ => from(0, 5).start_receive(persistent, layout.blank()),
        };
        drop(layout);
        request.release_type();
        let _litter: Vec<_> = (1..16).map(|index| Layout::strided(3 + index, 1, 2 + index as i32)).collect();
        if rank() == first {
            signal(peer());
        }
        request.finish();
        pattern::assert_same(request.buffer().memory(), &expected);
    }
}

/// The allocator hands a freed type's address to the next, which here has the same size and another stride.
fn a_reused_handle_means_the_new_layout() {
    for turn in 0..scaled(1000) {
        step!("type {turn}");
        use_repeatedly(&Layout::strided(nth(&[48, 48, 6000, 6000], turn), 4, 5 + turn as i32 % 7), turn);
    }
}

fn a_duplicate_outlives_its_original() {
    for len in CLASSES {
        step!("{len} bytes");
        let original = Datatype::of::<i32>().vector(len / 8, 1, 3);
        use_repeatedly(&original.times(2), 1);
        let derived = [original.dup(), original.resized(0, original.extent() + 20), original.hvector(1, 1, 0)];
        drop(original);
        derived.iter().for_each(|datatype| use_repeatedly(&datatype.times(2), 2));
    }
}

/// More than a bounded cache keeps. One transfer stays pending throughout, so its plan must not be evicted.
fn tens_of_thousands_of_live_types() {
    let held = Layout::strided(70_000, 4, 6);
    use_repeatedly(&held, 0);
    let receive = from(peer(), 8).irecv(held.blank());
    let mut send = to(peer(), 9).isend(Mode::Synchronous, held.filled(9));
    let layout = |index: usize| Layout::strided(4 * (2 + index % 13), 4, 5 + index as i32 % 101);
    let layouts: Vec<_> = (0..scaled(40_000)).map(layout).collect();
    for (index, layout) in layouts.iter().enumerate().chain(layouts.iter().enumerate().step_by(16)) {
        step!("type {index}");
        use_repeatedly(layout, index);
    }
    step!("the pending transfers");
    to(peer(), 8).put(70_000, 8);
    assert_received(receive.complete(), Status::of(peer(), 8, 70_000), 8);
    from(peer(), 9).get(70_000, 9);
    send.finish();
}
