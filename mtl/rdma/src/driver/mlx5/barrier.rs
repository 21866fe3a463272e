//! Ordering between this processor and the card. Rust's fences order processors only.

macro_rules! barriers {
    ($($(#[$doc:meta])* $name:ident: $x86_64:literal, $aarch64:literal;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() {
            // SAFETY: a barrier changes no register or memory. Even an empty one stops the compiler from reordering.
            #[cfg(target_arch = "x86_64")]
            unsafe { std::arch::asm!($x86_64, options(nostack, preserves_flags)) };
            // SAFETY: as above.
            #[cfg(target_arch = "aarch64")]
            unsafe { std::arch::asm!($aarch64, options(nostack, preserves_flags)) };
            #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
            unreachable!("`Port::supports` refuses the mlx5 transports on this processor");
        }
    )*};
}

barriers! {
    /// The card sees a WQE before the doorbell record that announces it.
    before_record: "", "dmb oshst";
    /// Ordinary stores land before a write to the card's register, and that write leaves the
    /// write-combining buffer before any that another core may make next.
    around_register: "sfence", "dsb st";
    /// The rest of a CQE, and its buffer, are read after its owner bit.
    after_owner: "", "dmb oshld";
    /// We have finished reading buffers, and linking them, before the card may fill them again.
    before_refill: "", "dmb osh";
}
