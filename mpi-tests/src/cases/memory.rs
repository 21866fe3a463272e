//! Buffers whose pages change, forks, denied single copy, and the cost of unexpected messages.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use super::Case;
use crate::{
    settings,
    talk::*,
    wrapper::{Pages, Remap, system},
};

pub const CASES: &[Case] = &[
    case!(remapped_buffers_carry_new_data),
    case!(a_fork_between_sends_carries_new_data),
    case!(children_come_and_go_during_transfers),
    case!(unexpected_messages_cost_little_more_than_their_size).own_job(),
    case!(a_million_sends_wait_at_the_budget).staged(),
    case!(every_size_each_way).staged(),
    case!(single_copy_denied_from_the_start).staged().before_init(system::deny_single_copy),
    case!(single_copy_denied_later).staged(),
];

/// Large enough for zero copy on any transport.
const LEN: usize = 2 * MIB;

/// Sends the buffer to the peer with new contents, then receives into it, so that both directions meet stale pages.
fn there_and_back(buffer: &mut Buffer, seed: usize) {
    for sender in 0..2 {
        let seed = 2 * seed + sender as usize;
        buffer.clear();
        if rank() == sender {
            buffer.fill(seed);
            to(peer(), 1).send(Mode::Standard, buffer);
        } else {
            assert_eq!(from(peer(), 1).recv(buffer), Status::of(peer(), 1, LEN));
        }
        buffer.assert_holds(LEN, seed);
    }
}

fn remapped_buffers_carry_new_data() {
    use Remap::*;
    let layout = Layout::bytes(LEN);
    let mut buffer = layout.in_pages(Pages::new(layout.footprint()));
    there_and_back(&mut buffer, 0);
    let remaps = [UnmapThenMap, MapOver, MoveAway, MoveOnto, DontNeed, MapOverPart].repeat(scaled(3));
    for (turn, how) in remaps.into_iter().enumerate() {
        step!("{how:?}");
        let mut pages = buffer.into_pages();
        pages.remap(how);
        buffer = layout.in_pages(pages);
        there_and_back(&mut buffer, 1 + turn);
    }
}

fn a_fork_between_sends_carries_new_data() {
    let mut buffer = blank(LEN);
    for round in 0..scaled(3) {
        step!("round {round}");
        there_and_back(&mut buffer, 3 * round);
        system::with_forked_child(|| there_and_back(&mut buffer, 3 * round + 1));
        there_and_back(&mut buffer, 3 * round + 2);
    }
}

fn children_come_and_go_during_transfers() {
    for len in CLASSES {
        step!("{len} bytes, a shell command");
        let finish = start_ring(&world(), len, 0);
        assert_eq!(Command::new("sh").args(["-c", "exit 7"]).status().unwrap().code(), Some(7));
        finish();

        step!("{len} bytes, a forked child");
        let finish = start_ring(&world(), len, 1);
        system::with_forked_child(|| {
            // Writes to the heap beside the pending buffers, which copies their first and last pages.
            ring(&world().duplicate(), len, 2);
            finish();
        });
    }
}

fn unexpected_messages_cost_little_more_than_their_size() {
    let count = scaled(50_000);
    if rank() == 0 {
        let mut sends: Vec<_> = (0..count).map(|seed| to(1, 1).isend(Mode::Standard, filled(KIB, seed))).collect();
        signal(1);
        Request::wait_all(&mut sends);
        return;
    }
    let before = memory("VmHWM");
    await_signal(0);
    // The allowance covers transport buffers that are touched for the first time.
    let growth = (memory("VmHWM") - before).saturating_sub(16 * MIB);
    assert!(growth < count * 2 * KIB, "each message of 1 KiB costs {} bytes", growth / count);
    (0..count).for_each(|seed| from(0, 1).get(KIB, seed));
}

/// The receiver makes progress, but takes nothing until the sender has warned that it waits.
fn a_million_sends_wait_at_the_budget() {
    const COUNT: usize = 1_000_000;
    let at_rest = memory("VmRSS");
    let mut buffer = blank(KIB);
    if rank() == 1 {
        let output = settings::scratch().join(settings::OUTPUT_FILE);
        nap_until(|| fs::read_to_string(&output).unwrap().contains("mtl_rustmx_unexpected_limit"));
        // Long enough for a warning that repeats to do so.
        let warned = Instant::now();
        nap_until(|| warned.elapsed() > Duration::from_millis(1200));
    }
    // Lies above the flood in the heap, which then cannot simply shrink.
    let _later = std::hint::black_box(vec![1u8; 100 * KIB]);
    step!("the flood");
    for seed in 0..COUNT {
        if rank() == 0 {
            buffer.fill(seed);
            to(1, 1).send(Mode::Standard, &buffer);
        } else {
            assert_eq!(from(0, 1).recv(&mut buffer), Status::of(0, 1, KIB));
            buffer.assert_holds(KIB, seed);
        }
    }
    barrier();
    let [peak, kept] = [memory("VmHWM"), memory("VmRSS").saturating_sub(at_rest)].map(|bytes| bytes / MIB);
    println!("rank {} grew to {peak} MiB and kept {kept}", rank());
    assert!(peak < 400 && kept < 32);
}

/// The traffic for jobs in unusual surroundings. A sender that pauses tempts the receiver into single copy, and both
/// ranks keep a buffer at the same address, so that a copy from the wrong process finds something to read.
fn every_size_each_way() {
    for (round, len) in sizes().into_iter().enumerate() {
        step!("{len} bytes");
        ring(&world(), len, round);
    }
    for sender in 0..2 {
        step!("rank {sender} pauses after MPI_Isend");
        let layout = Layout::bytes(4 * MIB);
        let mut source = layout.in_pages(Pages::at_agreed_address(layout.footprint()));
        source.fill(rank() as usize);
        barrier();
        if rank() == sender {
            let mut send = to(peer(), 1).isend(Mode::Standard, source);
            std::thread::sleep(Duration::from_millis(100));
            send.finish();
        } else {
            from(sender, 1).get(4 * MIB, sender as usize);
        }
    }
}

fn single_copy_denied_from_the_start() {
    every_size_each_way();
}

fn single_copy_denied_later() {
    every_size_each_way();
    system::deny_single_copy();
    every_size_each_way();
}
