//! The ways to copy a long run of bytes through the caches. Which is faster differs between processors.
#![allow(unsafe_code)]

/// Below this, the C library's own loop is as good as any.
pub const SHORTEST: usize = 2048;

#[derive(Clone, Copy, Debug)]
pub struct Kernel(Kind);

/// Private, so that only `available` makes one.
#[derive(Clone, Copy, Debug)]
enum Kind {
    /// On many processors it writes whole lines without fetching them. The C library uses it only on some of those.
    #[cfg(target_arch = "x86_64")]
    StringMove,
    Memcpy,
    #[cfg(target_arch = "x86_64")]
    Avx2,
}

impl Kernel {
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let kinds =
            [Some(Kind::StringMove), Some(Kind::Memcpy), is_x86_feature_detected!("avx2").then_some(Kind::Avx2)];
        #[cfg(not(target_arch = "x86_64"))]
        let kinds = [Some(Kind::Memcpy)];
        kinds.into_iter().flatten().map(Self)
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::StringMove => "a string move",
            Kind::Memcpy => "memcpy",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => "an AVX2 loop",
        }
    }

    /// `to.copy_from_slice(from)`, for at least 128 bytes.
    #[inline]
    pub fn copy(self, from: &[u8], to: &mut [u8]) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::StringMove => string_move(from, to),
            Kind::Memcpy => to.copy_from_slice(from),
            // SAFETY: `available` has found the feature.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => unsafe { avx2(from, to) },
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn string_move(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: it copies between the two slices, forwards as the ABI promises.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rdi") to.as_mut_ptr() => _,
            inout("rsi") from.as_ptr() => _,
            inout("rcx") to.len() => _,
            options(nostack, preserves_flags),
        );
    }
}

/// Drives `bytes` out of every cache, where that can be done.
pub fn evict(bytes: &[u8]) {
    // SAFETY: every x86-64 has these, and the lines are mapped.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        bytes.chunks(64).for_each(|line| std::arch::x86_64::_mm_clflush(line.as_ptr()));
        std::arch::x86_64::_mm_mfence();
    }
    std::hint::black_box(bytes);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn avx2(from: &[u8], to: &mut [u8]) {
    const STEP: usize = 128;
    fn step(from: Option<&[u8; STEP]>, to: Option<&mut [u8; STEP]>) {
        *to.expect("a long run") = *from.expect("a long run");
    }

    assert_eq!(from.len(), to.len());
    // The two ends overlap the middle, whose stores then never straddle two lines.
    let head = to.as_ptr().addr().wrapping_neg() % 64;
    if head > 0 {
        step(from.first_chunk(), to.first_chunk_mut());
    }
    let (steps, rest) = from[head..].as_chunks::<STEP>();
    for (from, to) in steps.iter().zip(to[head..].as_chunks_mut().0) {
        *to = *from;
        // SAFETY: it does nothing, but keeps the compiler from turning the loop back into a call of memcpy.
        unsafe { std::arch::asm!("", options(nostack, preserves_flags)) };
    }
    if !rest.is_empty() {
        step(from.last_chunk(), to.last_chunk_mut());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_copies_exactly_its_bytes_at_every_alignment() {
        let from: Vec<u8> = (0..2 * SHORTEST).map(|index| (index % 251) as u8 + 1).collect();
        for (kernel, start) in Kernel::available().flat_map(|kernel| (0..64).map(move |start| (kernel, start))) {
            for len in SHORTEST..SHORTEST + 130 {
                let mut to = vec![0; from.len()];
                kernel.copy(&from[3..][..len], &mut to[start..][..len]);
                assert!(to == [&vec![0; start], &from[3..][..len], &vec![0; from.len() - start - len]].concat());
            }
        }
    }
}
