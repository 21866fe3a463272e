//! Random traffic from several threads, for as long as asked.

use std::{
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{Case, cluster::tell_model};
use crate::{
    settings,
    talk::*,
    wrapper::{job, system},
};

pub const CASES: &[Case] = &[case!(random_traffic).ranks(4).threaded().staged()];

const THREADS: usize = 3;
/// Messages of one thread in one round, among all ranks. Enough to fill windows and queues now and then.
const MESSAGES: usize = 200;
/// What is watched, and how much it may grow from the second quarter of the run to the last. Free lists still grow a
/// little after a record burst, and `malloc` keeps tens of megabytes of freed buffers resident.
const GAUGES: [(&str, usize); 2] = [("heap", MIB), ("resident memory", 48 * MIB)];

/// From 8 bytes up, by powers of two. They are made once, since cm before Open MPI 4.1.7 leaks each type that is sent.
static STRIDED: LazyLock<Vec<Layout>> =
    LazyLock::new(|| (3..=21).map(|bits| Layout::strided(1 << bits, 8, 24)).collect());

struct Message {
    sender: i32,
    receiver: i32,
    tag: i32,
    layouts: [Layout; 2],
    seed: usize,
}

/// Every rank draws the same messages.
fn draw(random: &mut Rng, ranks: i32) -> Message {
    let most = if random.u8(..20) == 0 { 21 } else { 15 };
    let bits = random.u32(3..=most);
    let len = random.usize(1..=1 << bits);
    let layouts = match random.u8(..8) {
        0 => [STRIDED[bits as usize - 3].clone(), Layout::bytes(1 << bits)],
        1 => [Layout::bytes(1 << bits), STRIDED[bits as usize - 3].clone()],
        _ => [Layout::bytes(len), Layout::bytes(len)],
    };
    let (sender, receiver) = (random.i32(0..ranks), random.i32(0..ranks));
    Message { sender, receiver, tag: random.i32(0..3), layouts, seed: random.usize(..1 << 30) }
}

/// Some receives are posted before the sends and some after, so that messages come both expected and not.
fn round(comm: &SimpleCommunicator, seed: u64) {
    let mut random = Rng::with_seed(seed);
    let messages: Vec<_> = (0..MESSAGES).map(|_| draw(&mut random, comm.size())).collect();
    let incoming: Vec<_> = messages.iter().filter(|message| message.receiver == comm.rank()).collect();
    let (early, late) = incoming.split_at(random.usize(..=incoming.len()));
    // A sender's messages match in order, so a wildcard tag changes nothing.
    let route = |message: &Message| from(message.sender, nth(&[message.tag, ANY_TAG], message.seed)).on(comm);
    let check = |message: &Message, received| {
        assert_received(received, Status::of(message.sender, message.tag, message.layouts[0].size()), message.seed);
    };

    let post = |message: &&Message| route(message).start_receive(random.bool(), message.layouts[1].blank());
    let receives: Vec<_> = early.iter().map(post).collect();
    let start = |message: &Message| {
        let mode = if random.u8(..4) == 0 { Mode::Synchronous } else { Mode::Standard };
        to(message.receiver, message.tag).on(comm).start_send(
            random.bool(),
            mode,
            message.layouts[0].filled(message.seed),
        )
    };
    let mut sends: Vec<_> = messages.iter().filter(|message| message.sender == comm.rank()).map(start).collect();
    for message in late {
        check(message, route(message).receive_by(nth(&RECEIVE_CALLS, random.usize(..)), message.layouts[1].blank()));
    }
    early.iter().zip(receives).for_each(|(message, receive)| check(message, receive.complete()));
    sends.iter_mut().for_each(Request::finish);
}

fn random_traffic() {
    let length = Duration::from_secs(settings::soak_seconds());
    // Registrations may fail only once the transports have their own buffers.
    barrier();
    if rank() == 0 {
        tell_model("fault reg-fail=20%");
    }
    let (start, mut in_use) = (Instant::now(), Vec::new());
    loop {
        let epoch = in_use.len();
        step!("epoch {epoch}");
        thread::scope(|scope| {
            for index in 0..THREADS {
                let comm = job::Movable::new(world().duplicate());
                scope.spawn(move || round(&comm.take(), (epoch * THREADS + index) as u64));
            }
        });
        in_use.push([system::heap_in_use(), memory("VmRSS")]);
        // The comparison below needs a few epochs in each quarter.
        let mut goes_on = start.elapsed() < length || epoch < 15;
        world().process_at_rank(0).broadcast_into(&mut goes_on);
        if !goes_on {
            break;
        }
    }
    // Traffic makes the figure swing, but a leak lifts even its troughs above the earlier peaks.
    let quarter = in_use.len() / 4;
    if rank() == 0 {
        println!("soak: {} messages", in_use.len() * THREADS * MESSAGES);
    }
    for (gauge, (name, slack)) in GAUGES.into_iter().enumerate() {
        let before = in_use[quarter..2 * quarter].iter().map(|sample| sample[gauge]).max().unwrap();
        let after = in_use[3 * quarter..].iter().map(|sample| sample[gauge]).min().unwrap();
        println!("soak: rank {}'s {name} went from {} to {} KiB", rank(), before / KIB, after / KIB);
        assert!(after <= before + slack, "the {name} has grown");
    }
}
