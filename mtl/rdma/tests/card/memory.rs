//! Mappings that tests can replace and protect, a count of allocations, and a ban on system calls.

use rustmx_transport::Region;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

pub struct Mapping(Region);

impl Mapping {
    /// Filled with bytes that depend on `seed`.
    pub fn new(len: usize, seed: u64) -> Self {
        let mut mapping = Self(map(Region { address: 0, len }, 0));
        fastrand::Rng::with_seed(seed).fill(&mut mapping);
        mapping
    }

    pub fn region(&self) -> Region {
        self.0
    }

    /// Puts new pages at the same addresses, and tells nobody.
    pub fn replace(&mut self, seed: u64) {
        map(self.0, libc::MAP_FIXED);
        fastrand::Rng::with_seed(seed).fill(self);
    }

    /// Does what every provider does with the memory that it allocates for a ring.
    pub fn lend_to_a_provider(&self) {
        // SAFETY: the function has this type, and changes nothing that this process sees.
        unsafe {
            let verbs = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY);
            let hide: extern "C" fn(*mut u8, usize) -> i32 =
                std::mem::transmute(libc::dlsym(verbs, c"ibv_dontfork_range".as_ptr()));
            assert_eq!(hide(self.0.as_ptr(), self.0.len), 0);
        }
    }

    /// The integer of 4 or 8 bytes at `offset`.
    pub fn integer(&self, offset: usize, width: usize) -> u64 {
        let bytes = &self[offset..][..width];
        bytes.try_into().map_or_else(|_| u32::from_ne_bytes(bytes.try_into().unwrap()).into(), u64::from_ne_bytes)
    }

    pub fn is_mapped(&self) -> bool {
        // SAFETY: this advice changes nothing.
        unsafe { libc::madvise(self.0.as_ptr().cast(), self.0.len, libc::MADV_NORMAL) == 0 }
    }

    pub fn forbid_writes(&self) {
        // SAFETY: the mapping is ours, and the test writes to it no more.
        assert_eq!(unsafe { libc::mprotect(self.0.as_ptr().cast(), self.0.len, libc::PROT_READ) }, 0);
    }
}

fn map(at: Region, flags: i32) -> Region {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a fixed address is that of a mapping which the caller has borrowed exclusively.
    let start = unsafe { libc::mmap(at.as_ptr().cast(), at.len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    Region::new(start.cast(), at.len)
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is ours.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len) }
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is ours.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr(), self.0.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        rustmx_rdma::memory_released(self.0.address, self.0.len);
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.0.len) };
    }
}

/// Runs `check` in a forked child, and says whether it passed there.
pub fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
    let mut status = 0;
    // SAFETY: the child runs only the check, and glibc's allocator works after a fork.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((!check()).into()),
            child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
        }
    }
    status == 0
}

/// A system call by this thread during `work` ends the process with SIGSYS. Linux offers that only on x86-64.
pub fn without_system_calls<T>(work: impl FnOnce() -> T) -> T {
    const PR_SET_SYSCALL_USER_DISPATCH: i32 = 59;
    static BLOCKED: AtomicBool = AtomicBool::new(false);
    if cfg!(target_arch = "x86_64") {
        // SAFETY: the selector is static, and holds 0 or 1.
        assert_eq!(unsafe { libc::prctl(PR_SET_SYSCALL_USER_DISPATCH, 1_u64, 0_u64, 0_u64, BLOCKED.as_ptr()) }, 0);
    }
    BLOCKED.store(true, SeqCst);
    let result = work();
    BLOCKED.store(false, SeqCst);
    result
}

thread_local!(pub static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

/// The tests report their own releases.
#[allow(unsafe_code)]
pub fn trust_hooks() {
    extern "C" fn always() -> bool {
        true
    }
    // SAFETY: as above.
    rustmx_rdma::watch_memory_hooks(unsafe { rustmx_rdma::Hooks::new(always) });
}
