//! The register that tells the card of a new request, and can carry the request itself (BlueFlame).

use super::barrier;
use crate::driver::Ringer;
use rustmx_verbs_sys::abi::MLX5_SEND_WQE_BB;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// The widest store that needs no optional instruction. `memcpy` may store twice or out of order, which the card forbids.
#[cfg(target_arch = "x86_64")]
type Word = std::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Word = u64;

/// libmlx5 gives one register to several queue pairs of a context, which must then take turns between its halves.
pub struct Doorbell {
    start: usize,
    half: usize,
    /// The longest request that may be written whole.
    blocks: usize,
    next: AtomicUsize,
}

impl Doorbell {
    pub fn at(register: *mut u8, half: usize, ringer: Ringer) -> Arc<Self> {
        static IN_USE: Mutex<Vec<Weak<Doorbell>>> = Mutex::new(Vec::new());
        let start = register.expose_provenance();
        let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.retain(|doorbell| doorbell.strong_count() > 0);
        in_use.iter().filter_map(Weak::upgrade).find(|doorbell| doorbell.start == start).unwrap_or_else(|| {
            // Two threads can share a register only by single stores.
            let blocks = if ringer == Ringer::Background { 0 } else { half / MLX5_SEND_WQE_BB };
            let doorbell = Arc::new(Self { start, half, blocks, next: AtomicUsize::new(start) });
            in_use.push(Arc::downgrade(&doorbell));
            doorbell
        })
    }

    /// Announces a request of `blocks`, after its doorbell record has been written.
    ///
    /// # Safety
    /// A queue pair that uses the register must be alive, and `block` must give each block of its request.
    #[inline(always)]
    pub unsafe fn ring(&self, blocks: usize, block: impl Fn(usize) -> *const u8) {
        const WORDS: usize = MLX5_SEND_WQE_BB / size_of::<Word>();
        let next = self.next.load(Relaxed);
        let register = std::ptr::with_exposed_provenance_mut::<Word>(next);
        barrier::around_register();
        // SAFETY: the half holds `self.blocks` blocks, and both it and the ring are aligned to a block.
        unsafe {
            let copy = |index| {
                for word in 0..WORDS {
                    register.add(index * WORDS + word).write_volatile(block(index).cast::<Word>().add(word).read());
                }
            };
            if blocks <= self.blocks {
                copy(0);
                (1..blocks).for_each(copy);
            } else {
                register.cast::<u64>().write_volatile(block(0).cast::<u64>().read());
            }
        }
        barrier::around_register();
        self.next.store(next ^ self.half, Relaxed);
    }
}
