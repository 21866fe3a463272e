//! The ring's own source, on loom's memory: every interleaving and every reordering that the orderings allow.
#![allow(unsafe_code)]

#[allow(dead_code)]
#[path = "../src/ring.rs"]
mod ring;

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

struct Memory(Slots<2>, cell::Bytes<512>);

impl Memory {
    fn ring(&self) -> Ring<'_, 2> {
        Ring { head: &self.0, data: self.1.area() }
    }
}

/// A ring whose slot and data positions are about to wrap.
fn worn_ring() -> std::sync::Arc<Memory> {
    let (slot, data) = (u32::MAX, 0u32.wrapping_sub(192));
    let position = || Padded(cell::AtomicU64::new(u64::from(data) << 32 | u64::from(slot)));
    let slots = [slot, slot - 1].map(|stamp| Slot {
        stamp: cell::AtomicU64::new(stamp.into()),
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
        let ring = worn_ring();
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

#[test]
fn two_producers_never_share_a_slot_and_each_keeps_its_order() {
    check(2, || {
        let ring = worn_ring();
        // SAFETY: the only consumer.
        let mut consumer = unsafe { Consumer::new(ring.ring()) };
        let senders = [1u8, 2].map(|sender| {
            let ring = ring.clone();
            // No retries: loom cannot bound two threads that spin, so a refused frame is left out.
            thread::spawn(move || {
                // SAFETY: the ring has no `Producer`.
                let push = |&len: &usize| unsafe {
                    ring.ring().push_shared((sender.into(), 7), Kind::Frame, len, fill(sender))
                };
                [100, 8].into_iter().filter(|len| push(len).is_ok()).map(|len| vec![sender; len]).collect::<Vec<_>>()
            })
        });
        let mut pop = || consumer.pop(|frame| (frame.sender(), frame.bytes.to_vec()));
        let mut received: Vec<_> = [pop(), pop()].into_iter().flatten().collect();
        let sent = senders.map(|sender| sender.join().unwrap());
        received.extend(std::iter::from_fn(pop));
        assert!(received.len() >= 2);
        for (sender, sent) in (1..).zip(sent) {
            let from_sender = received.iter().filter(|(from, _)| *from == sender).map(|(_, bytes)| bytes.clone());
            assert_eq!(from_sender.collect::<Vec<_>>(), sent);
        }
    });
}
