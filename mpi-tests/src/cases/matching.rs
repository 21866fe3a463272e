//! Which receive gets which message, and in what order.

use fastrand::Rng;
use mpi::collective::SystemOperation;

use super::Case;
use crate::{pattern, talk::*, wrapper::job};

pub const CASES: &[Case] = &[
    case!(mixed_sizes_and_wildcards_keep_order),
    case!(order_survives_sequence_wraps),
    case!(deep_queues_keep_order_for_every_pattern),
    case!(wildcards_never_see_internal_traffic).ranks(4),
    case!(tags_reach_the_largest_int),
];

/// Near a power of two up to 1 MiB. On a slow fabric, few are large.
fn random_size(random: &mut Rng) -> usize {
    let largest_power = if random.usize(..100) < scaled(100) { 20 } else { 13 };
    let power = random.usize(0..=largest_power);
    (1 << power) + random.usize(0..3) - 1
}

/// Receives to post for messages with `tags`, each with the index of the message that it must get. With one sender
/// the pairing does not depend on timing: each receive takes the oldest message that it accepts.
fn plan_receives(tags: &[i32], random: &mut Rng) -> Vec<(Route<'static>, usize)> {
    let mut left: Vec<usize> = (0..tags.len()).collect();
    let mut plan = Vec::new();
    while !left.is_empty() {
        let tag = if random.u8(..4) == 0 { ANY_TAG } else { tags[left[random.usize(..left.len())]] };
        let oldest = left.iter().position(|&message| tag == ANY_TAG || tags[message] == tag).unwrap();
        plan.push((from(if random.bool() { 0 } else { ANY_SOURCE }, tag), left.remove(oldest)));
    }
    plan
}

/// Rounds take turns: messages first, receives first, and a race.
fn exchange(round: usize, messages: usize, distinct_tags: i32, size: fn(&mut Rng) -> usize) {
    step!("round {round}, {messages} messages");
    let mut random = Rng::with_seed(round as u64);
    let tags: Vec<_> = (0..messages).map(|_| random.i32(0..distinct_tags)).collect();
    let sizes: Vec<_> = (0..messages).map(|_| size(&mut random)).collect();
    let seed = |message| round * messages + message;
    let plan = if rank() == 1 { plan_receives(&tags, &mut random) } else { Vec::new() };
    let goes_second = [1, 0, -1][round % 3];
    if rank() == goes_second {
        barrier();
    }
    let mut requests: Vec<_> = if rank() == 0 {
        let mut mode = || if random.u8(..4) == 0 { Mode::Synchronous } else { Mode::Standard };
        (0..messages).map(|index| to(1, tags[index]).isend(mode(), filled(sizes[index], seed(index)))).collect()
    } else {
        plan.iter().map(|&(route, message)| route.irecv(blank(sizes[message] + 64))).collect()
    };
    if peer() == goes_second {
        barrier();
    }
    let statuses = Request::wait_all(&mut requests);
    for (index, &(_, message)) in plan.iter().enumerate() {
        assert_eq!(statuses[index], Status::of(0, tags[message], sizes[message]), "receive {index}");
        requests[index].buffer().assert_holds(sizes[message], seed(message));
    }
    barrier();
}

fn mixed_sizes_and_wildcards_keep_order() {
    (0..3 * scaled(4)).for_each(|round| exchange(round, 240, 5, random_size));
}

fn deep_queues_keep_order_for_every_pattern() {
    for round in 0..6 {
        // Few tags make long chains of equal keys, and many make a wide index.
        let distinct_tags = if round < 3 { 7 } else { 100_000 };
        exchange(round, scaled(6000), distinct_tags, |random| random.usize(1..100));
    }
}

/// More messages than twice a 16-bit counter holds, a few of them large.
fn order_survives_sequence_wraps() {
    let size = |index: usize| if index.is_multiple_of(4099) { 70_000 } else { index % 97 };
    for index in 0..scaled(140_000) {
        step!("message {index}");
        if rank() == 0 { to(1, 0).put(size(index), index) } else { from(0, 0).get(size(index), index) }
    }
}

/// Collectives and the acknowledgement of a synchronous send travel on the same communicator as the user's messages.
fn wildcards_never_see_internal_traffic() {
    let (world, ranks) = (world(), world().size());
    for (round, len) in CLASSES.into_iter().enumerate() {
        step!("{len} bytes, probing during a broadcast");
        let root = world.process_at_rank(round as i32 % ranks);
        let mut data = pattern::generate(len, if rank() == root.rank() { round } else { 99 });
        mpi::request::scope(|scope| {
            let mut broadcast = root.immediate_broadcast_into(scope, &mut data[..]);
            while let Err(unfinished) = broadcast.test() {
                assert_nothing_pending(&world);
                broadcast = unfinished;
            }
        });
        pattern::assert_filled(&data, round);

        step!("{len} bytes, collectives under a wildcard receive");
        let trap = from(ANY_SOURCE, ANY_TAG).irecv(blank(len));
        root.broadcast_into(&mut data[..]);
        let mut sum = 0;
        world.all_reduce_into(&rank(), &mut sum, SystemOperation::sum());
        assert_eq!(sum, ranks * (ranks - 1) / 2);
        drop(world.duplicate());
        assert!(!trap.is_complete(), "the wildcard receive took internal traffic");
        barrier();

        step!("{len} bytes, MPI_Ssend under a wildcard receive");
        to((rank() + 1) % ranks, 1).send(Mode::Synchronous, &filled(len, round));
        assert_received(trap.complete(), Status::of((rank() + ranks - 1) % ranks, 1, len), round);
        barrier();
    }
}

/// Tags that differ in one bit never match each other, whichever bit it is.
fn tags_reach_the_largest_int() {
    assert_eq!(job::tag_upper_bound(), i32::MAX);
    let tags: Vec<i32> = (0..31).flat_map(|bit| [1 << bit, i32::MAX ^ (1 << bit)]).chain([0, i32::MAX]).collect();
    for len in [8, 3000, 70_000] {
        step!("{len} bytes");
        let send = |(seed, &tag)| to(peer(), tag).isend(Mode::Standard, filled(len, seed));
        let mut sends: Vec<_> = tags.iter().enumerate().map(send).collect();
        tags.iter().enumerate().rev().for_each(|(seed, &tag)| from(peer(), tag).get(len, seed));
        Request::wait_all(&mut sends);
    }
}
