//! Hands the heap's free pages back to the system.
#![allow(unsafe_code)]

/// glibc does so unasked only at the heap's top, so one live block above a flood's would keep them all.
pub fn release_free_pages() {
    // SAFETY: it touches only blocks that are free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
