//! The vocabulary of the cases: checked sends and receives, signals, and the sizes worth trying.

use std::{fs, thread, time::Duration};

pub use mpi::{topology::SimpleCommunicator, traits::*};

use crate::settings;
pub use crate::wrapper::{ANY_SOURCE, ANY_TAG, Buffer, Datatype, Layout, Mode, Request, Route, Status, from, to};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// One size for each kind of protocol, from inline to zero copy. All are multiples of 8.
pub const CLASSES: [usize; 7] = [8, 200, 3000, 12_000, 70_000, 600_000, 1_200_000];
/// No case uses it for data.
pub const SIGNAL_TAG: i32 = 30_000_000;

/// Sizes on both sides of every power of two up to 4 MiB. A slow fabric gets fewer of the large ones.
pub fn sizes() -> Vec<usize> {
    let mut sizes: Vec<_> = (0..=22).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]).collect();
    sizes.retain(|&size| size <= (4 * MIB + 1) / settings::scale().pow(2) || size == 64 * KIB + 1 || size == MIB + 1);
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

/// A repeat count, made smaller for a slow fabric.
pub fn scaled(count: usize) -> usize {
    count.div_ceil(settings::scale())
}

/// Whether to run this one of many combinations. A slow fabric gets a random sample, the same on every rank.
pub fn sampled(index: usize) -> bool {
    fastrand::Rng::with_seed(index as u64).usize(..settings::scale()) == 0
}

/// The item whose turn it is.
pub fn nth<T: Copy>(items: &[T], turn: usize) -> T {
    items[turn % items.len()]
}

pub fn world() -> SimpleCommunicator {
    SimpleCommunicator::world()
}

pub fn rank() -> i32 {
    world().rank()
}

/// The other rank of two.
pub fn peer() -> i32 {
    1 - rank()
}

pub fn barrier() {
    world().barrier();
}

pub fn filled(len: usize, seed: usize) -> Buffer {
    Layout::bytes(len).filled(seed)
}

pub fn blank(len: usize) -> Buffer {
    Layout::bytes(len).blank()
}

pub fn signal(peer: i32) {
    to(peer, SIGNAL_TAG).put(0, 0);
}

pub fn await_signal(peer: i32) {
    from(peer, SIGNAL_TAG).get(0, 0);
}

/// Wakes the rank that is in `sleep_outside_mpi`.
pub fn wake_sleeper() {
    fs::write(settings::scratch().join("rustmx-wake"), "").unwrap();
}

/// Makes no MPI call until another rank wakes this one. If that rank needs our help first, the watchdog says so.
pub fn sleep_outside_mpi() {
    while fs::remove_file(settings::scratch().join("rustmx-wake")).is_err() {
        thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn assert_nothing_pending(comm: &impl Communicator) {
    assert_eq!(from(ANY_SOURCE, ANY_TAG).on(comm).iprobe(), None, "a wildcard probe saw a message that nobody sent");
}

/// Checks a receive: its status, the pattern of `seed` in its buffer, and nothing written elsewhere.
#[track_caller]
pub fn assert_received((status, buffer): (Status, Buffer), expected: Status, seed: usize) {
    assert_eq!(status, expected);
    buffer.assert_holds(expected.bytes, seed);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SendCall {
    Blocking,
    Immediate,
    Persistent,
}

pub const SEND_CALLS: [SendCall; 3] = [SendCall::Blocking, SendCall::Immediate, SendCall::Persistent];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReceiveCall {
    Recv,
    Irecv,
    RecvInit,
    Mrecv,
    Imrecv,
}

pub const RECEIVE_CALLS: [ReceiveCall; 5] =
    [ReceiveCall::Recv, ReceiveCall::Irecv, ReceiveCall::RecvInit, ReceiveCall::Mrecv, ReceiveCall::Imrecv];

impl Route<'_> {
    /// Sends `len` bytes of the pattern of `seed`.
    #[track_caller]
    pub fn put(self, len: usize, seed: usize) {
        let mut buffer = filled(len, seed);
        self.send(Mode::Standard, &buffer);
        buffer.assert_holds(len, seed);
        buffer.clear(); // A send that completed too early now delivers blanks.
        std::hint::black_box(buffer);
    }

    /// Receives and checks what `put` sent, in a buffer with room to spare.
    #[track_caller]
    pub fn get(self, len: usize, seed: usize) {
        let received = self.receive_by(ReceiveCall::Recv, blank(len + 9));
        assert_received(received, Status::of(self.peer, self.tag, len), seed);
    }

    /// Starts a send, as a persistent request or a plain one.
    pub fn start_send(self, persistent: bool, mode: Mode, buffer: Buffer) -> Request {
        if persistent { started(self.send_init(mode, buffer)) } else { self.isend(mode, buffer) }
    }

    pub fn start_receive(self, persistent: bool, buffer: Buffer) -> Request {
        if persistent { started(self.recv_init(buffer)) } else { self.irecv(buffer) }
    }

    /// Sends to completion, then wipes the buffer.
    pub fn send_by(self, call: SendCall, mode: Mode, mut buffer: Buffer) {
        if call == SendCall::Blocking {
            self.send(mode, &buffer);
            buffer.clear();
            std::hint::black_box(buffer);
        } else {
            let mut request = self.start_send(call == SendCall::Persistent, mode, buffer);
            request.finish();
            request.clear();
        }
    }

    pub fn receive_by(self, call: ReceiveCall, mut buffer: Buffer) -> (Status, Buffer) {
        match call {
            ReceiveCall::Recv => (self.recv(&mut buffer), buffer),
            ReceiveCall::Irecv => self.irecv(buffer).complete(),
            ReceiveCall::RecvInit => self.start_receive(true, buffer).complete(),
            ReceiveCall::Mrecv => (self.mprobe().0.mrecv(&mut buffer), buffer),
            ReceiveCall::Imrecv => self.mprobe().0.imrecv(buffer).complete(),
        }
    }
}

fn started(mut request: Request) -> Request {
    request.start();
    request
}

/// Starts passing `len` bytes to the next rank of `comm`. What it returns waits and checks, and may outlive `comm`.
pub fn start_ring(comm: &SimpleCommunicator, len: usize, round: usize) -> impl FnOnce() + use<> {
    let (rank, size) = (comm.rank(), comm.size());
    let previous = (rank + size - 1) % size;
    let seed = move |sender: i32| round * size as usize + sender as usize;
    let mut send = to((rank + 1) % size, 0).on(comm).isend(Mode::Standard, filled(len, seed(rank)));
    let receive = from(nth(&[previous, ANY_SOURCE], round), 0).on(comm).irecv(blank(len));
    move || {
        assert_received(receive.complete(), Status::of(previous, 0, len), seed(previous));
        send.finish();
    }
}

pub fn ring(comm: &SimpleCommunicator, len: usize, round: usize) {
    start_ring(comm, len, round)();
}

/// Trades a checked message of `len` bytes with every rank, this one included.
pub fn exchange_with_all(len: usize, round: usize) {
    let ranks = world().size();
    let seed = |sender: i32, receiver: i32| ((round as i32 * ranks + sender) * ranks + receiver) as usize;
    let send = |other| to(other, 1).isend(Mode::Standard, filled(len, seed(rank(), other)));
    let mut sends: Vec<_> = (0..ranks).map(|distance| send((rank() + distance) % ranks)).collect();
    let receives: Vec<_> = (0..ranks).map(|other| from(other, 1).irecv(blank(len))).collect();
    for (other, receive) in (0..).zip(receives) {
        assert_received(receive.complete(), Status::of(other, 1, len), seed(other, rank()));
    }
    Request::wait_all(&mut sends);
}

/// A figure of `/proc/self/status` in bytes: `VmRSS` is the memory in use, and `VmHWM` its peak.
pub fn memory(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB
}

/// Makes progress with little use of the processor, for what takes seconds to happen.
pub fn nap_until(mut done: impl FnMut() -> bool) {
    while !done() {
        (0..200).for_each(|_| assert_eq!(from(ANY_SOURCE, SIGNAL_TAG + 1).iprobe(), None));
        thread::sleep(Duration::from_millis(5));
    }
}
