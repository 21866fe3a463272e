//! The cache on a device that only counts. The tests run in turn, since the hooks and the limit are the process's.

use rustmx_memory::*;
use serial_test::serial;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};

const MIB: usize = 1 << 20;
const LIMIT: usize = 8 * MIB;

static LOCKED: AtomicUsize = AtomicUsize::new(0);

struct Pinned(usize, u32);

fn pin(len: usize) -> io::Result<Pinned> {
    static NEXT_KEY: AtomicU32 = AtomicU32::new(0);
    if LOCKED.load(SeqCst) + len > LIMIT {
        return Err(io::Error::from_raw_os_error(libc::ENOMEM));
    }
    LOCKED.fetch_add(len, SeqCst);
    Ok(Pinned(len, NEXT_KEY.fetch_add(1, SeqCst)))
}

impl Drop for Pinned {
    fn drop(&mut self) {
        LOCKED.fetch_sub(self.0, SeqCst);
    }
}

impl Registration for Pinned {
    fn keys(&self) -> Keys {
        Keys { local: self.1, remote: self.1 }
    }
}

struct Card(usize);

/// The only card whose kernel copies pinned pages.
const MODERN: Card = Card(9);

impl Device for Card {
    fn identity(&self) -> usize {
        self.0
    }

    fn register(&self, pages: Range<usize>, _: bool) -> io::Result<Box<dyn Registration>> {
        Ok(Box::new(pin(pages.len())?))
    }

    fn copies_on_fork(&self) -> bool {
        self.0 == MODERN.0
    }
}

/// The keys of a transfer of `len` MiB at `start` MiB, which ends at once.
fn transfer(cache: &mut Cache, start: usize, len: usize) -> Keys {
    let lease = cache.acquire(start * MIB, len * MIB, Purpose::Source, 0).unwrap();
    assert!(cache.release(lease.id));
    lease.keys
}

#[test]
#[serial]
fn caches_of_one_device_share_registrations_and_the_last_frees_them() {
    trust_hooks();
    let [mut first, mut second, mut other] = [0, 0, 1].map(|device| Cache::open(Card(device)));
    let keys = transfer(&mut first, 1, 2);
    assert_ne!(transfer(&mut other, 1, 2), keys);
    first.acquire(5 * MIB, MIB, Purpose::Source, 0).unwrap();
    drop((first, other));
    assert_eq!((transfer(&mut second, 2, 1), LOCKED.load(SeqCst)), (keys, 2 * MIB));
    drop(second);
    assert_eq!(LOCKED.load(SeqCst), 0);
}

#[test]
#[serial]
fn idle_registrations_of_any_device_make_way() {
    trust_hooks();
    let [mut one, mut other] = [0, 1].map(|device| Cache::open(Card(device)));
    transfer(&mut one, 1, 6);
    transfer(&mut other, 1, 6);
    assert!(!transfers_hold_memory() && pin(3 * MIB).is_err());
    assert!(with_room(|| pin(3 * MIB)).is_ok());
}

#[test]
#[serial]
fn transfers_leave_the_reserve_to_queues() {
    let mut cache = Cache::open(Card(0));
    let mut lease = |len| cache.acquire(MIB, len * MIB, Purpose::Target, 2 * MIB);
    assert!(lease(7).is_err() && lease(6).is_ok() && transfers_hold_memory());
    let queues = [with_room(|| pin(MIB)).unwrap(), with_room(|| pin(MIB)).unwrap()];
    assert!(with_room(|| pin(MIB)).is_err());
    drop(queues);
    assert!(cache.acquire(20 * MIB, MIB, Purpose::Target, 2 * MIB).is_err());
    assert!(cache.acquire(20 * MIB, 2 * MIB, Purpose::Target, 0).is_ok());
}

#[test]
#[serial]
fn nothing_is_reused_once_the_hooks_fail_nor_after_they_are_back() {
    static WORKING: AtomicBool = AtomicBool::new(true);
    extern "C" fn working() -> bool {
        WORKING.load(SeqCst)
    }
    let mut cache = Cache::open(Card(0));
    // The failure is found by a transfer, and then by a new session.
    for by_session in [false, true] {
        assert!(watch_memory_hooks(hooks(working)));
        let idle = transfer(&mut cache, 1, 1);
        assert_eq!(transfer(&mut cache, 1, 1), idle);
        let busy = cache.acquire(3 * MIB, MIB, Purpose::Source, 0).unwrap();
        WORKING.store(false, SeqCst);
        assert!(!by_session || !watch_memory_hooks(hooks(working)));
        assert_ne!(transfer(&mut cache, 1, 1), idle);
        WORKING.store(true, SeqCst);
        assert_ne!(transfer(&mut cache, 3, 1), busy.keys);
        cache.release(busy.id);
        assert_eq!(LOCKED.load(SeqCst), 0);
    }
}

/// Whether `check` holds in a forked child.
#[allow(unsafe_code)]
fn in_child(check: impl FnOnce() -> bool) -> bool {
    let mut status = 0;
    // SAFETY: the child runs only the check.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((!check()).into()),
            child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
        }
    }
    status == 0
}

/// Whether this process alone maps the page, by bit 56 of its entry in the page map.
fn is_exclusive(address: usize) -> bool {
    use std::os::unix::fs::FileExt;
    let (map, mut entry) = (std::fs::File::open("/proc/self/pagemap").unwrap(), [0; 8]);
    map.read_exact_at(&mut entry, (address / page_size() * 8) as u64).unwrap();
    u64::from_ne_bytes(entry) >> 56 & 1 == 1
}

#[test]
#[serial]
fn a_child_gets_copies_of_the_pages_in_use_even_of_its_stack() {
    trust_hooks();
    let (stack, heap) = (std::hint::black_box([7_u8; 300_000]), vec![7_u8; 300_000]);
    for (device, spared) in [(Card(0), false), (MODERN, true)] {
        let mut cache = Cache::open(device);
        let idle = transfer(&mut cache, 1, 1);
        for buffer in [&stack[..], &heap[..]] {
            // Some way below the stack's buffer too, where the fork itself will run.
            let below = if buffer.as_ptr() == stack.as_ptr() { 20_000 } else { 0 };
            let start = buffer.as_ptr().expose_provenance();
            let lease = cache.acquire(start - below, buffer.len() + below, Purpose::Target, 0).unwrap();
            assert!(in_child(|| buffer.iter().all(|&byte| byte == 7) && is_exclusive(start + 150_000) != spared));
            assert_eq!(cache.release(lease.id), spared);
        }
        assert_eq!(transfer(&mut cache, 1, 1) == idle, spared);
    }
}

/// The tests report their own releases.
fn trust_hooks() {
    extern "C" fn always() -> bool {
        true
    }
    watch_memory_hooks(hooks(always));
}

#[allow(unsafe_code)]
fn hooks(work: extern "C" fn() -> bool) -> rustmx_memory::Hooks {
    // SAFETY: the device here is a mock, which touches no page.
    unsafe { rustmx_memory::Hooks::new(work) }
}
