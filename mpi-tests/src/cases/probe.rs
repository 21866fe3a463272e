//! Probes and matched probes.

use std::time::{Duration, Instant};

use super::Case;
use crate::talk::*;

pub const CASES: &[Case] = &[
    case!(no_probe_completes_a_synchronous_send),
    case!(matched_messages_are_received_in_any_order),
    case!(statuses_may_be_ignored),
    case!(a_probe_clears_the_cancelled_flag),
];

fn no_probe_completes_a_synchronous_send() {
    for (len, matched) in [0].into_iter().chain(CLASSES).flat_map(|len| [(len, false), (len, true)]) {
        step!("{len} bytes, matched: {matched}");
        if rank() == 0 {
            let mut send = to(1, 5).isend(Mode::Synchronous, filled(len, len));
            await_signal(1);
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(10) {
                assert!(!send.is_complete(), "MPI_Issend completed although its message was only probed");
            }
            signal(1);
            send.finish();
            continue;
        }
        let (route, expected, mut buffer) = (from(0, 5), Status::of(0, 5, len), blank(len));
        assert_eq!(route.probe(), expected);
        let message = matched.then(|| route.mprobe());
        assert_eq!(route.iprobe(), (!matched).then_some(expected));
        signal(0);
        await_signal(0);
        let status = match message {
            Some((message, _)) => message.mrecv(&mut buffer),
            None => route.recv(&mut buffer),
        };
        assert_received((status, buffer), expected, len);
    }
}

/// Polling `MPI_Improbe` alone must make progress, and a matched message is hidden from a later wildcard receive.
fn matched_messages_are_received_in_any_order() {
    let sizes = || CLASSES.into_iter().chain(CLASSES).enumerate();
    let send = |(seed, len)| to(peer(), 1).isend(nth(&[Mode::Standard, Mode::Synchronous], seed), filled(len, seed));
    let mut sends: Vec<_> = sizes().map(send).collect();
    step!("matching");
    let poll = |_| std::iter::repeat_with(|| from(ANY_SOURCE, ANY_TAG).improbe()).flatten().next().unwrap();
    let messages: Vec<_> = sizes().map(poll).collect();
    let mut trap = from(ANY_SOURCE, ANY_TAG).irecv(blank(8));
    for ((seed, len), (message, probed)) in sizes().collect::<Vec<_>>().into_iter().zip(messages).rev() {
        step!("receiving {len} bytes into a strided buffer");
        assert_eq!(probed, Status::of(peer(), 1, len));
        let mut buffer = Layout::strided(len, 8, 11).blank();
        let received = match seed % 3 {
            0 => message.imrecv(buffer).complete(),
            _ => (message.mrecv(&mut buffer), buffer),
        };
        assert_received(received, probed, seed);
    }
    Request::wait_all(&mut sends);
    trap.cancel();
    assert!(trap.wait().cancelled, "a wildcard receive took a matched message");
}

fn statuses_may_be_ignored() {
    for len in CLASSES {
        step!("{len} bytes");
        let mut send = to(peer(), 1).isend(Mode::Synchronous, filled(len, len));
        let mut buffer = blank(len);
        from(ANY_SOURCE, 1).probe_and_receive_without_status(&mut buffer);
        buffer.assert_holds(len, len);
        send.finish();
    }
}

fn a_probe_clears_the_cancelled_flag() {
    let mut send = to(peer(), 3).isend(Mode::Standard, filled(8, 0));
    assert_eq!(from(peer(), 3).probe_into_cancelled_status(), Status::of(peer(), 3, 8));
    from(peer(), 3).get(8, 0);
    send.finish();
}
