//! The ring's and the inbox's own source, on loom's memory: every interleaving and every reordering that the orderings allow.
#![allow(unsafe_code)]

#[allow(dead_code)]
#[path = "../src/inbox.rs"]
mod inbox;
#[allow(dead_code)]
#[path = "../src/ring.rs"]
mod ring;

use inbox::Reader;
use loom::thread;
use ring::{Consumer, Kind, Padded, Producer, Ring, Slot, Slots};

mod cell {
    use std::ops::Range;

    use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::AtomicU64;

    /// A cell for each cache line lets loom see any access that is not ordered after the other side's.
    pub struct Bytes<const N: usize>(Vec<UnsafeCell<[u8; 64]>>);
    #[derive(Clone, Copy)]
    pub struct Area<'a>(&'a [UnsafeCell<[u8; 64]>]);

    pub fn prefetch_to_read<T>(_: *const T) {}

    // SAFETY: loom checks every access.
    unsafe impl<const N: usize> Sync for Bytes<N> {}

    impl<const N: usize> Bytes<N> {
        pub fn new() -> Self {
            Self((0..N.div_ceil(64)).map(|_| UnsafeCell::new([0; 64])).collect())
        }

        pub fn area(&self) -> Area<'_> {
            Area(&self.0)
        }
    }

    impl Area<'_> {
        pub fn len(self) -> u32 {
            self.0.len() as u32 * 64
        }

        pub fn address(self, _: usize) -> *const u8 {
            std::ptr::null()
        }

        pub unsafe fn write<R>(self, range: Range<usize>, writer: impl FnOnce(&mut [u8]) -> R) -> R {
            let lines = &self.0[range.start / 64..range.end.div_ceil(64)];
            let mut bytes = vec![0; 64 * lines.len()];
            let result = writer(&mut bytes[range.start % 64..][..range.len()]);
            for (line, part) in lines.iter().zip(bytes.chunks(64)) {
                // SAFETY: loom checks it.
                line.with_mut(|line| unsafe { &mut *line }.copy_from_slice(part));
            }
            result
        }

        pub unsafe fn read<R>(self, range: Range<usize>, reader: impl FnOnce(&[u8]) -> R) -> R {
            let lines = &self.0[range.start / 64..range.end.div_ceil(64)];
            // SAFETY: loom checks it.
            let bytes: Vec<u8> = lines.iter().flat_map(|line| line.with(|line| unsafe { *line })).collect();
            reader(&bytes[range.start % 64..][..range.len()])
        }
    }
}

struct Memory<const SLOTS: usize>(Slots<SLOTS>, cell::Bytes<512>);

impl<const SLOTS: usize> Memory<SLOTS> {
    fn ring(&self) -> Ring<'_, SLOTS> {
        Ring { head: &self.0, data: self.1.area() }
    }
}

/// A ring whose slot and data positions are about to wrap.
fn worn_ring<const SLOTS: usize>() -> std::sync::Arc<Memory<SLOTS>> {
    let (slot, data) = (u32::MAX, 0u32.wrapping_sub(192));
    let position = || Padded(cell::AtomicU64::new(u64::from(data) << 32 | u64::from(slot)));
    let slots = [(); SLOTS].map(|()| Slot {
        stamp: cell::AtomicU64::new(slot.into()),
        sender: cell::AtomicU64::new(0),
        body: cell::Bytes::new(),
    });
    std::sync::Arc::new(Memory(Slots { credit: position(), reserved: position(), slots }, cell::Bytes::new()))
}

fn fill(byte: u8) -> impl FnOnce(&mut [u8]) -> usize {
    move |frame| {
        frame.fill(byte);
        frame.len()
    }
}

fn until<R>(mut attempt: impl FnMut() -> Option<R>) -> R {
    loop {
        match attempt() {
            Some(result) => return result,
            None => thread::yield_now(),
        }
    }
}

fn check(preemptions: usize, test: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(test);
}

#[test]
fn one_producer_reuses_slots_and_data_only_after_their_credit() {
    const LENS: [usize; 6] = [128, 128, 8, 128, 128, 128];
    check(3, || {
        let ring = worn_ring::<2>();
        // SAFETY: the only consumer.
        let mut consumer = unsafe { Consumer::new(ring.ring()) };
        let shared = ring.clone();
        let sender = thread::spawn(move || {
            // SAFETY: the only producer.
            let mut producer = unsafe { Producer::new(shared.ring()) };
            for (byte, len) in (1..).zip(LENS) {
                until(|| producer.push(len, fill(byte)).ok());
            }
        });
        for (byte, len) in (1..).zip(LENS) {
            let next = || consumer.pop_inline(<[u8]>::to_vec).or_else(|| consumer.pop(|frame| frame.bytes.to_vec()));
            assert_eq!(until(next), vec![byte; len]);
        }
        sender.join().unwrap();
    });
}

/// Sends frames of these lengths, filled with the sender's name, and returns those that were taken.
fn send<const SLOTS: usize>(
    memory: &std::sync::Arc<Memory<SLOTS>>,
    sender: u8,
    lens: &'static [usize],
) -> thread::JoinHandle<Vec<Vec<u8>>> {
    let memory = memory.clone();
    // No retries: loom cannot bound two threads that spin, so a refused frame is left out.
    thread::spawn(move || {
        // SAFETY: the ring has no `Producer`.
        let push = |&&len: &&usize| unsafe {
            inbox::push(memory.ring(), (sender.into(), sender.into()), Kind::Frame, len, fill(sender)).is_ok()
        };
        lens.iter().filter(push).map(|&len| vec![sender; len]).collect()
    })
}

/// Two senders race with a reader that looks `early_looks` times before they have finished.
fn race(lens: [&'static [usize]; 2], early_looks: usize) {
    let memory = worn_ring::<2>();
    // SAFETY: the only reader.
    let mut reader = unsafe { Reader::new(memory.ring()) };
    let senders = [send(&memory, 1, lens[0]), send(&memory, 2, lens[1])];
    let mut pop =
        || reader.has_news().then(|| reader.pop(|_| false, |frame| (frame.sender(), frame.bytes.to_vec()))).flatten();
    let mut received: Vec<_> = (0..early_looks).filter_map(|_| pop()).collect();
    let sent = senders.map(|sender| sender.join().unwrap());
    received.extend(std::iter::from_fn(pop));
    assert!(received.len() >= 2);
    for (sender, sent) in (1..).zip(sent) {
        let from_sender = received.iter().filter(|(from, _)| *from == sender).map(|(_, bytes)| bytes.clone());
        assert_eq!(from_sender.collect::<Vec<_>>(), sent);
    }
}

#[test]
fn two_producers_never_share_a_slot_and_each_keeps_its_order() {
    check(2, || race([&[100, 8], &[100, 8]], 2));
}

/// Sender 1 stands in the middle of its frame, so the reader must leap while sender 2 is claiming.
#[test]
fn a_leap_over_a_slow_sender_loses_no_frame_of_a_quick_one() {
    check(3, || {
        let memory = worn_ring::<4>();
        // SAFETY: the only reader.
        let mut reader = unsafe { Reader::new(memory.ring()) };
        let mut pop = || reader.pop(|_| false, |frame| frame.bytes.to_vec());
        let meanwhile = |frame: &mut [u8]| {
            // These leave a free slot, but no room for a long frame.
            assert_eq!(send(&memory, 2, &[100, 100]).join().unwrap(), [pop().unwrap(), pop().unwrap()]);
            let quick = send(&memory, 2, &[8, 128]);
            let mut received: Vec<_> = (0..3).filter_map(|_| pop()).collect();
            let sent = quick.join().unwrap();
            received.extend(std::iter::from_fn(&mut pop));
            assert_eq!(received, sent);
            fill(1)(frame)
        };
        // SAFETY: the ring has no `Producer`.
        unsafe { inbox::push(memory.ring(), (1, 1), Kind::Frame, 128, meanwhile) }.unwrap();
        assert_eq!([pop(), pop()], [Some(vec![1; 128]), None]);
    });
}
