//! The inbox's own source, on memory that can stop or kill a sender before each of its atomic operations.
#![allow(unsafe_code)]

#[allow(dead_code)]
#[path = "../src/inbox.rs"]
mod inbox;
#[allow(unused)]
#[path = "../src/cell.rs"]
mod real_cell;
#[allow(dead_code)]
#[path = "../src/slots.rs"]
mod slots;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use inbox::Reader;
use slots::{Inbox, Kind, Slots};

mod cell {
    use std::cell::Cell;
    use std::sync::atomic::{self, Ordering};

    pub use crate::real_cell::{Area, Bytes, prefetch_to_read};

    type Interruption = (usize, Box<dyn FnOnce()>);

    thread_local! {
        /// Runs after this many more steps.
        pub static INTERRUPTION: Cell<Option<Interruption>> = const { Cell::new(None) };
    }

    pub fn step() {
        match INTERRUPTION.take() {
            Some((0, interruption)) => interruption(),
            pending => INTERRUPTION.set(pending.map(|(steps, interruption)| (steps - 1, interruption))),
        }
    }

    pub struct AtomicU64(atomic::AtomicU64);

    impl AtomicU64 {
        pub fn load(&self, order: Ordering) -> u64 {
            step();
            self.0.load(order)
        }

        pub fn store(&self, value: u64, order: Ordering) {
            step();
            self.0.store(value, order);
        }

        pub fn compare_exchange(&self, old: u64, new: u64, success: Ordering, failure: Ordering) -> Result<u64, u64> {
            step();
            self.0.compare_exchange(old, new, success, failure)
        }
    }
}

const SLOTS: usize = 16;
const DATA: usize = 4096;
const LENS: [usize; 5] = [8, 500, 48, 49, 200];
const HEALTHY: u32 = 1000;
/// More than a sender takes that meets nobody.
const STEPS: usize = 12;

/// An inbox, and what its senders know that they have put in it.
struct World {
    ring: Inbox<'static, SLOTS>,
    reader: RefCell<Reader<'static, SLOTS>>,
    dead: RefCell<HashSet<u32>>,
    unread: RefCell<HashMap<u32, VecDeque<Vec<u8>>>>,
    serial: std::cell::Cell<u8>,
}

impl World {
    /// Its positions are about to wrap.
    fn new() -> Rc<Self> {
        // SAFETY: zeroed memory is an empty ring.
        let memory: &(Slots<SLOTS>, cell::Bytes<DATA>) = Box::leak(Box::new(unsafe { std::mem::zeroed() }));
        let ring = Inbox { head: &memory.0, data: memory.1.area() };
        let start = slots::Position { slot: u32::MAX - 20, data: 0u32.wrapping_sub(6400) };
        let order = std::sync::atomic::Ordering::Relaxed;
        ring.set_credit(start);
        ring.head.reserved.0.store(start.bits(), order);
        ring.head.slots.iter().for_each(|slot| slot.stamp.store(start.slot.into(), order));
        // SAFETY: the only reader.
        let reader = RefCell::new(unsafe { Reader::new(ring) });
        Rc::new(Self { ring, reader, dead: RefCell::default(), unread: RefCell::default(), serial: 0.into() })
    }

    fn send(&self, sender: u32, len: usize) -> bool {
        let byte = self.serial.replace(self.serial.get().wrapping_add(1));
        let fill = |frame: &mut [u8]| {
            frame[..len / 2].fill(byte);
            cell::step();
            frame[len / 2..].fill(byte);
            len
        };
        let sent = inbox::push(self.ring, (sender.into(), sender), Kind::Frame, len, fill).is_ok();
        self.unread.borrow_mut().entry(sender).or_default().extend(sent.then(|| vec![byte; len]));
        sent
    }

    /// One poll, which must deliver all that has been sent.
    fn poll(&self) {
        let (mut reader, mut unread) = (self.reader.borrow_mut(), self.unread.borrow_mut());
        let is_dead = |claimant| self.dead.borrow().contains(&claimant);
        let mut check = |frame: slots::Popped| {
            let expected = unread.get_mut(&(frame.sender() as u32)).and_then(VecDeque::pop_front);
            assert_eq!(Some(frame.bytes), expected.as_deref());
        };
        if reader.has_news() {
            while reader.pop(is_dead, &mut check).is_some() {}
        }
        assert!(unread.values().all(VecDeque::is_empty), "a poll left frames behind");
    }

    /// Many laps of frames from a healthy sender, which waits for one poll at most.
    fn traffic(&self, burst: usize) {
        for (index, len) in LENS.into_iter().cycle().take(10 * SLOTS).enumerate() {
            if !self.send(HEALTHY, len) {
                self.poll();
                assert!(self.send(HEALTHY, len), "a poll made no room");
            }
            if index % burst == 0 {
                self.poll();
            }
        }
        self.poll();
    }

    fn send_interrupted(&self, sender: u32, len: usize, steps: usize, interruption: impl FnOnce() + 'static) -> bool {
        cell::INTERRUPTION.set(Some((steps, Box::new(interruption))));
        let sent = self.send(sender, len);
        let missed = cell::INTERRUPTION.take().is_some();
        assert!(missed || steps < STEPS - 1 || !sent || sender != 1, "the last steps are not covered");
        sent
    }

    fn kill_after(&self, sender: u32, len: usize, steps: usize) {
        let killed = || self.send_interrupted(sender, len, steps, || resume_unwind(Box::new("killed")));
        if let Err(cause) = catch_unwind(AssertUnwindSafe(killed)) {
            assert_eq!(cause.downcast_ref(), Some(&"killed"));
        }
        self.dead.borrow_mut().insert(sender);
    }

    /// No slot and no data is lost for good: all but the credit that waits for its batch is there for a burst.
    fn assert_whole(&self) {
        self.reader.borrow_mut().forget_dead(|claimant| self.dead.borrow().contains(&claimant));
        for (len, least) in [(8, SLOTS * 3 / 4), (512, DATA / 512 - 2)] {
            self.poll();
            assert!((0..SLOTS).take_while(|_| self.send(HEALTHY, len)).count() >= least);
        }
        self.poll();
    }
}

fn each_case(test: impl Fn(Rc<World>, usize, usize, usize)) {
    for steps in 0..STEPS {
        for len in [8, 1000] {
            for burst in [1, 3, 1000] {
                for lead in 0..SLOTS + 5 {
                    let world = World::new();
                    for len in LENS.into_iter().cycle().take(lead) {
                        assert!(world.send(1, len));
                        world.poll();
                    }
                    test(world, len, steps, burst);
                }
            }
        }
    }
}

#[test]
fn a_sender_killed_at_any_step_holds_up_nobody() {
    each_case(|world, len, steps, burst| {
        world.kill_after(1, len, steps);
        world.traffic(burst);
        world.assert_whole();
    });
}

#[test]
fn more_senders_killed_in_a_row_than_there_are_slots_hold_up_nobody() {
    each_case(|world, len, steps, burst| {
        for sender in 2..2 + 2 * SLOTS as u32 {
            world.kill_after(sender, len, (steps + sender as usize % burst) % STEPS);
        }
        world.traffic(burst);
        world.assert_whole();
    });
}

#[test]
fn a_sender_stopped_at_any_step_holds_up_nobody_and_keeps_its_order() {
    each_case(|world, len, steps, burst| {
        let meanwhile = world.clone();
        assert!(world.send(1, 8));
        assert!(world.send_interrupted(1, len, steps, move || meanwhile.traffic(burst)));
        world.send(1, 8);
        world.traffic(burst);
        world.assert_whole();
    });
}

#[test]
fn two_stopped_senders_and_a_dead_one_hold_up_nobody() {
    for second_steps in 0..STEPS {
        each_case(|world, len, steps, burst| {
            let (outer, inner) = (world.clone(), world.clone());
            world.send_interrupted(2, len, steps, move || {
                outer.kill_after(3, 200, second_steps);
                outer.send(HEALTHY, 100);
                outer.send_interrupted(4, 300, second_steps, move || inner.traffic(burst));
            });
            world.poll();
            world.assert_whole();
        });
    }
}
