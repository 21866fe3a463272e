//! What this machine's caches hold, and how fast each kernel copies. It is measured once, in a few milliseconds.

use std::fmt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use libc::{_SC_LEVEL2_CACHE_SIZE, _SC_LEVEL3_CACHE_SIZE, c_int};

use crate::kernel::{Kernel, evict};
use crate::non_temporal::past_the_caches;

/// For a processor that does not tell.
const USUAL_PRIVATE_CACHE: usize = 1 << 20;
/// Keeps the measuring short.
const LONGEST_TRIAL: usize = 2 << 20;
/// As long as the pieces that transports copy.
const PIECE: usize = 16 << 10;
/// Lines that no cache holds stand for those of a far core. Evicting them is slow, so there are few.
const FAR_TRIAL: usize = 2 * PIECE;
/// The best of these counts, since others meet page faults and interrupts.
const TRIALS: usize = 8;
/// In percent. A string move gains more between cores than on one, so a later kernel must win by this much.
const MARGIN: u128 = 20;
/// Likewise, since non-temporal stores make their reader wait for memory.
const STREAMING_MARGIN: u128 = 25;

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub private_cache: usize,
    /// Of the last cache, what a core can count on.
    pub cache_share: usize,
    pub(crate) kernel: Kernel,
    /// Non-temporal stores beat the kernel at writing to far lines.
    pub streams_far: bool,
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
        // Like a message, it comes from a near cache. It goes to lines that have left that cache, or that are far away.
        let (from, mut to) = (vec![1; PIECE], vec![0; (2 * private_cache).min(LONGEST_TRIAL)]);
        let mut time = |copy: &dyn Fn(&[u8], &mut [u8]), is_far: bool| {
            let to = if is_far { &mut to[..FAR_TRIAL] } else { &mut to[..] };
            if is_far {
                evict(to);
            }
            let start = Instant::now();
            to.chunks_exact_mut(PIECE).for_each(|to| copy(&from, std::hint::black_box(to)));
            start.elapsed().as_nanos().max(1)
        };
        let mut trials: Vec<_> = Kernel::available().map(|kernel| (kernel, [u128::MAX; 2])).collect();
        let mut streamed = u128::MAX;
        for _ in 0..TRIALS {
            for (kernel, times) in &mut trials {
                for (least, is_far) in times.iter_mut().zip([false, true]) {
                    *least = time(&|from, to| kernel.copy(from, to), is_far).min(*least);
                }
            }
            streamed = time(&past_the_caches, true).min(streamed);
        }
        let cost = |(_, [near, far]): (Kernel, [u128; 2])| near * far;
        let better = |best, next| if cost(next) * (100 + MARGIN) < cost(best) * 100 { next } else { best };
        let (kernel, [near, far]) = trials.into_iter().reduce(better).expect("memcpy is always there");
        let bytes_per_microsecond = (to.len() as u128 * 1000 / near) as u64;
        let streams_far = streamed * (100 + STREAMING_MARGIN) < far * 100;
        Self { private_cache, cache_share, kernel, streams_far, bytes_per_microsecond }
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
        write!(
            f,
            "data over {share} KiB{} is written past the caches",
            if self.streams_far { ", or for a far core," } else { "" }
        )
    }
}
