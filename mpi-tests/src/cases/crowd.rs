//! More senders than a rank has private rings, and what they cost in shared memory.

use std::fs;

use super::Case;
use crate::{talk::*, wrapper::system};

const RANKS: usize = 12;

pub const CASES: &[Case] = &[
    case!(all_to_all).ranks(RANKS),
    case!(many_to_one_keeps_each_senders_order).ranks(RANKS),
    case!(shared_memory_is_small_and_private).ranks(RANKS).only_shm().own_job(),
    case!(all_to_all_on_32_ranks).ranks(32).staged(),
    case!(killed_mid_transfer).ranks(4).only_shm().staged(),
];

fn all_to_all() {
    let sizes = CLASSES[..5].iter().flat_map(|&len| vec![len; scaled(10)]).chain([600_000]);
    for (round, len) in sizes.enumerate() {
        step!("round {round}, {len} bytes");
        exchange_with_all(len, round);
    }
}

fn all_to_all_on_32_ranks() {
    for (round, len) in CLASSES[..5].iter().enumerate() {
        step!("{len} bytes");
        exchange_with_all(*len, round);
    }
}

/// Every sender gets busy, the busiest changing by phase, so that they move between the inbox and private rings.
fn many_to_one_keeps_each_senders_order() {
    let len = |index: usize| if index % 400 == 399 { 200_000 } else { nth(&[8, 0, 40, 200, 8, 3000, 64], index) };
    for phase in 0..3 {
        step!("phase {phase}");
        let count = |sender: usize| scaled(if sender % 3 == phase { 3000 } else { 300 });
        let seed = |sender: usize, index| index * RANKS + sender;
        if let sender @ 1.. = rank() as usize {
            (0..count(sender)).for_each(|index| to(0, index as i32).put(len(index), seed(sender, index)));
        } else {
            let mut next = [0; RANKS];
            for _ in 0..(1..RANKS).map(count).sum() {
                let (message, Status { source, bytes, .. }) = from(ANY_SOURCE, ANY_TAG).mprobe();
                let index = next[source as usize];
                let expected = Status::of(source, index as i32, len(index));
                assert_received(message.imrecv(blank(bytes)).complete(), expected, seed(source as usize, index));
                next[source as usize] += 1;
            }
        }
        barrier();
    }
}

/// The mode and size of each System V segment. The launcher gives the job an IPC namespace of its own.
fn segments() -> Vec<(u32, usize)> {
    let table = fs::read_to_string("/proc/sysvipc/shm").unwrap();
    let parse = |line: &str| {
        let columns: Vec<_> = line.split_whitespace().collect();
        (u32::from_str_radix(columns[2], 8).unwrap() & 0o777, columns[3].parse().unwrap())
    };
    let segments: Vec<_> = table.lines().skip(1).map(parse).collect();
    assert!(!segments.is_empty(), "shm should be using System V segments");
    segments
}

fn shared_memory_is_small_and_private() {
    all_to_all();
    barrier();
    let segments = segments();
    assert!(segments.iter().all(|&(mode, _)| mode == 0o600), "modes and sizes: {segments:?}");
    let total: usize = segments.iter().map(|&(_, size)| size).sum();
    assert!(total <= RANKS * 2 * MIB, "{RANKS} ranks hold {total} bytes");
    barrier();
}

fn killed_mid_transfer() {
    all_to_all();
    let _unfinished = start_ring(&world(), 4 * MIB, 0);
    println!("dying with {} segments", segments().len());
    barrier();
    system::die_by_sigkill();
}
