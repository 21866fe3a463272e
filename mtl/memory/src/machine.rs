//! What this machine's caches hold, and how fast each kernel copies. It is measured once, in about a millisecond.

use std::fmt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use libc::{_SC_LEVEL2_CACHE_SIZE, _SC_LEVEL3_CACHE_SIZE, c_int};

use crate::kernel::Kernel;

/// For a processor that does not tell.
const USUAL_PRIVATE_CACHE: usize = 1 << 20;
/// Keeps the measuring short.
const LONGEST_TRIAL: usize = 2 << 20;
/// As long as the pieces that transports copy.
const PIECE: usize = 16 << 10;
/// The best of these counts, since others meet page faults and interrupts.
const TRIALS: usize = 12;
/// In percent. memcpy's string move gains more between cores than on one, so another kernel must win by this much.
const MARGIN: u32 = 10;

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub private_cache: usize,
    /// Of the last cache, what a core can count on.
    pub cache_share: usize,
    pub(crate) kernel: Kernel,
    bytes_per_microsecond: u64,
}

pub fn machine() -> &'static Machine {
    static MACHINE: LazyLock<Machine> = LazyLock::new(Machine::measure);
    &MACHINE
}

#[allow(unsafe_code)]
fn cache_size(level: c_int) -> Option<usize> {
    // SAFETY: takes no pointer.
    usize::try_from(unsafe { libc::sysconf(level) }).ok().filter(|&size| size > 0)
}

impl Machine {
    fn measure() -> Self {
        let private_cache = cache_size(_SC_LEVEL2_CACHE_SIZE).unwrap_or(USUAL_PRIVATE_CACHE);
        // Some processors report the sum of several last caches, each shared by eight cores or more.
        let share = cache_size(_SC_LEVEL3_CACHE_SIZE).unwrap_or(0) / 8;
        let cache_share = share.clamp(2 * private_cache, 8 * private_cache);
        // Like a message, it comes from a near cache and goes to lines that have left that cache.
        let (from, mut to) = (vec![1; PIECE], vec![0; (2 * private_cache).min(LONGEST_TRIAL)]);
        let mut times: Vec<_> = Kernel::available().map(|kernel| (Duration::MAX, kernel)).collect();
        for _ in 0..TRIALS {
            for (least, kernel) in &mut times {
                let start = Instant::now();
                to.chunks_exact_mut(PIECE).for_each(|to| kernel.copy(&from, std::hint::black_box(to)));
                *least = start.elapsed().min(*least);
            }
        }
        let better =
            |best: (Duration, _), next: (Duration, _)| if next.0 * (100 + MARGIN) < best.0 * 100 { next } else { best };
        let (time, kernel) = times.into_iter().reduce(better).expect("memcpy is always there, and first");
        let bytes_per_microsecond = (to.len() as u128 * 1000 / time.as_nanos().max(1)) as u64;
        Self { private_cache, cache_share, kernel, bytes_per_microsecond }
    }

    /// How much a core copies in a short time.
    pub fn bytes_in(&self, time: Duration) -> u32 {
        (time.as_nanos() as u64 * self.bytes_per_microsecond / 1000) as u32
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (private, share) = (self.private_cache >> 10, self.cache_share >> 10);
        let (kernel, rate) = (self.kernel.name(), self.bytes_per_microsecond as f64 / 1000.0);
        write!(
            f,
            "measured: a core has {private} KiB of cache to itself, and copies fastest by {kernel}, at {rate:.1} GB/s; "
        )?;
        write!(f, "data over {share} KiB is written past the caches")
    }
}
