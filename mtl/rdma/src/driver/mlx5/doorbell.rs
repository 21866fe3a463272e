//! The register that tells the card of a new WQE, and can carry the WQE itself (BlueFlame).

use super::barrier;
use crate::driver::DoorbellUser;
use rustmx_verbs_sys::abi::MLX5_SEND_WQE_BB;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

/// The widest store that every processor has. `memcpy` may store twice or out of order, which the card forbids.
#[cfg(target_arch = "x86_64")]
type Word = std::arch::x86_64::__m128i;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Word = u64;

/// libmlx5 gives one register to several QPs of a context, which must then alternate between its halves.
pub struct Doorbell {
    start: usize,
    half: usize,
    /// The longest WQE that may be written whole.
    blocks: usize,
    next: AtomicUsize,
}

impl Doorbell {
    pub fn at(register: *mut u8, half: usize, user: DoorbellUser) -> Arc<Self> {
        static IN_USE: Mutex<Vec<Weak<Doorbell>>> = Mutex::new(Vec::new());
        let start = register.expose_provenance();
        let mut in_use = crate::lock(&IN_USE);
        in_use.retain(|doorbell| doorbell.strong_count() > 0);
        in_use.iter().filter_map(Weak::upgrade).find(|doorbell| doorbell.start == start).unwrap_or_else(|| {
            // Two threads can share a register only by single stores.
            let blocks = if user == DoorbellUser::Background { 0 } else { half / MLX5_SEND_WQE_BB };
            let doorbell = Arc::new(Self { start, half, blocks, next: AtomicUsize::new(start) });
            in_use.push(Arc::downgrade(&doorbell));
            doorbell
        })
    }

    /// Announces the WQE in these WQEBBs, after its doorbell record has been written.
    ///
    /// # Safety
    /// A QP that uses the register must be alive, and the WQEBBs must be in its ring.
    #[inline(always)]
    pub unsafe fn ring(&self, wqebbs: &[*mut u8]) {
        let next = self.next.load(Relaxed);
        let register = std::ptr::with_exposed_provenance_mut::<u8>(next);
        barrier::around_register();
        // SAFETY: the half holds `self.blocks` WQEBBs, and both it and the ring are aligned to a WQEBB.
        unsafe {
            if wqebbs.len() <= self.blocks {
                for (index, &wqebb) in wqebbs.iter().enumerate() {
                    copy_block(wqebb, register.add(index * MLX5_SEND_WQE_BB));
                }
            } else {
                copy_start(wqebbs[0], register);
            }
        }
        barrier::around_register();
        self.next.store(next ^ self.half, Relaxed);
    }
}

/// Few cards lack BlueFlame, and few WQEs are too long for it.
///
/// # Safety
/// As for [`copy_block`].
#[cold]
#[inline]
unsafe fn copy_start(from: *const u8, to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { to.cast::<u64>().write_volatile(from.cast::<u64>().read()) }
}

/// # Safety
/// Each must point at a whole, aligned WQEBB.
#[cfg(not(target_arch = "aarch64"))]
#[inline]
unsafe fn copy_block(from: *const u8, to: *mut u8) {
    for word in 0..MLX5_SEND_WQE_BB / size_of::<Word>() {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<Word>().add(word).write_volatile(from.cast::<Word>().add(word).read()) }
    }
}

/// One store, because many Arm cores do not combine several, and the card then fetches the WQE itself.
///
/// # Safety
/// Each must point at a whole, aligned WQEBB.
#[cfg(target_arch = "aarch64")]
#[inline]
unsafe fn copy_block(from: *const u8, to: *mut u8) {
    // SAFETY: the caller's promise. The intrinsics are not volatile, so the compiler could split or drop their store.
    unsafe {
        std::arch::asm!(
            "ld4 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{from}]",
            "st4 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{to}]",
            from = in(reg) from,
            to = in(reg) to,
            out("v0") _, out("v1") _, out("v2") _, out("v3") _,
            options(nostack, preserves_flags),
        )
    }
}
