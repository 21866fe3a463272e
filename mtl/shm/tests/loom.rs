//! The ring's and the inbox's own source, on loom's memory: every interleaving and every reordering that the orderings allow.
#![allow(unsafe_code)]

#[allow(dead_code)]
#[path = "../src/inbox.rs"]
mod inbox;
#[allow(dead_code)]
#[path = "../src/pair.rs"]
mod pair;
#[allow(dead_code)]
#[path = "../src/pool.rs"]
mod pool;
#[allow(dead_code)]
#[path = "../src/ring/mod.rs"]
mod ring;
#[allow(dead_code)]
#[path = "../src/slots.rs"]
mod slots;

use inbox::Reader;
use loom::thread;
use ring::{Consumer, Producer, Ring};
use slots::{Inbox, Kind, Padded, Slot, Slots};

mod cell {
    use std::ops::Range;

    use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::AtomicU64;

    /// A cell for each cache line lets loom see any access that is not ordered after the other side's.
    pub struct Bytes<const N: usize>(Vec<UnsafeCell<[u8; 64]>>);
    #[derive(Clone, Copy)]
    pub struct Area<'a>(&'a [UnsafeCell<[u8; 64]>]);

    pub fn prefetch_to_read<T>(_: *const T) {}
    pub fn prefetch_to_write<T>(_: *const T) {}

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
    fn ring(&self) -> Inbox<'_, SLOTS> {
        Inbox { head: &self.0, data: self.1.area() }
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

fn check(preemptions: usize, test: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(test);
}

fn fill_parts(byte: u8) -> impl FnOnce(&mut [u8], &mut [u8]) -> usize {
    move |header, body| {
        header.fill(byte);
        fill(byte)(body)
    }
}

/// Two rings about to wrap, and a pool of eight units of which only two are free.
struct Rings {
    credits: [cell::AtomicU64; 2],
    slots: [[ring::Slot; 2]; 2],
    holders: [cell::AtomicU64; 1],
    next: cell::AtomicU64,
    data: cell::Bytes<256>,
}

impl Rings {
    fn new() -> std::sync::Arc<Self> {
        let word = cell::AtomicU64::new;
        let slot = |()| ring::Slot {
            stamp: word(u32::MAX.into()),
            first_touch: 0.into(),
            body: cell::Bytes::new(),
            second_touch: 0.into(),
        };
        let (credits, slots) = ([(); 2].map(|()| word(u32::MAX.into())), [[(); 2].map(slot), [(); 2].map(slot)]);
        Self { credits, slots, holders: [word(u64::MAX << 16)], next: word(0), data: cell::Bytes::new() }.into()
    }

    fn pool(&self) -> pool::Pool<'_> {
        pool::Pool { holders: &self.holders, next: &self.next, data: self.data.area(), unit: 128 }
    }

    fn ring(&self, index: usize) -> Ring<'_> {
        Ring::new(&self.credits[index], &self.slots[index], self.pool())
    }
}

#[test]
fn one_producer_reuses_slots_and_units_only_after_they_are_read() {
    // No retries, since a search of the pool has too many steps for loom to bound a loop of them.
    check(3, || {
        let rings = Rings::new();
        // SAFETY: the only consumer.
        let mut consumer = unsafe { Consumer::new(rings.ring(0)) };
        let shared = rings.clone();
        let sender = thread::spawn(move || {
            let pair = pair::Pair::new(0, shared.pool());
            // SAFETY: the only producer.
            let mut producer = unsafe { Producer::new(shared.ring(0), &pair, 1, 1) };
            let frames = (1..).zip([132, 120, 8, 132, 100]);
            let sent = frames.filter(|&(byte, len)| producer.push::<u32>(len - 4, fill_parts(byte)).is_ok());
            sent.map(|(byte, len)| vec![byte; len]).collect::<Vec<_>>()
        });
        let mut pop = || {
            consumer.pop_inline(<[u8]>::to_vec).or_else(|| consumer.pop_pooled(|header, body| [header, body].concat()))
        };
        let mut received: Vec<_> = (0..3).filter_map(|_| pop()).collect();
        let sent = sender.join().unwrap();
        received.extend(std::iter::from_fn(pop));
        assert!(received == sent && sent.len() >= 2);
    });
}

#[test]
fn a_growing_frame_is_read_only_as_far_as_it_has_been_written() {
    check(3, || {
        let rings = Rings::new();
        // SAFETY: the only consumer.
        let mut consumer = unsafe { Consumer::new(rings.ring(0)) };
        let shared = rings.clone();
        let sender = thread::spawn(move || {
            let pair = pair::Pair::new(0, shared.pool());
            // SAFETY: the only producer.
            let mut producer = unsafe { Producer::new(shared.ring(0), &pair, 1, 2) };
            let mut push = |byte| {
                producer.push_growing([byte; 16], 256, 64, None, |offset, room, _| room.fill(byte + offset as u8))
            };
            [1, 2].map(|byte| (byte, push(byte).unwrap_or(0)))
        });
        let mut received: Vec<u8> = Vec::new();
        let mut read = || consumer.read_growing(192, 0, |_, bytes| received.extend(bytes));
        (0..2).for_each(|_| _ = read());
        let sent = sender.join().unwrap();
        while read() > 0 {}
        let expected =
            sent.map(|(byte, len)| [0, 64, 64, 192].map(|offset| [byte + offset; 64]).concat()[..len].to_vec());
        assert!(received == expected.concat() && sent[0].1 == 256);
    });
}

#[test]
fn two_rings_never_share_a_unit() {
    check(2, || {
        let rings = Rings::new();
        // SAFETY: the only consumers.
        let mut consumers = [0, 1].map(|index| unsafe { Consumer::new(rings.ring(index)) });
        let senders = [1, 2].map(|holder: u8| {
            let rings = rings.clone();
            thread::spawn(move || {
                let pair = pair::Pair::new(0, rings.pool());
                // SAFETY: the only producer.
                let mut producer = unsafe { Producer::new(rings.ring(usize::from(holder) - 1), &pair, holder, 1) };
                (0..2).filter(|_| producer.push::<()>(128, fill_parts(holder)).is_ok()).count()
            })
        });
        let mut pop = |index: usize| consumers[index].pop_pooled(|_, frame| assert_eq!(frame, [index as u8 + 1; 128]));
        let early = (0..2).filter_map(|_| pop(0)).count();
        let sent = senders.map(|sender| sender.join().unwrap());
        let late = [0, 1].map(|index| std::iter::from_fn(|| pop(index)).count());
        assert_eq!([early + late[0], late[1]], sent);
        assert!(sent[0] + sent[1] >= 2);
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
        let push = |&&len: &&usize| {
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
        inbox::push(memory.ring(), (1, 1), Kind::Frame, 128, meanwhile).unwrap();
        assert_eq!([pop(), pop()], [Some(vec![1; 128]), None]);
    });
}
