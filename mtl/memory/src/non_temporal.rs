//! Copies contiguous bytes to lines that no near cache holds, without first fetching those lines.
#![allow(unsafe_code)]

use std::sync::LazyLock;

use rustmx_datatype::{Layout, Plan};

/// With streaming stores, which leave the bytes in memory.
pub fn past_the_caches(from: &[u8], to: &mut [u8]) {
    static BYTES: LazyLock<Plan> =
        LazyLock::new(|| Plan::compile(Layout::new().blocks(0, 1, 1, 0), 1).expect("the simplest layout"));
    // SAFETY: the plan reads as many bytes as it writes.
    unsafe { BYTES.pack_streaming_raw(from.as_ptr(), 0, &mut to[..from.len()]) }
}

/// Into a ring that a far core reads at once.
pub fn for_a_far_core(from: &[u8], to: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if *x86_64::STRING_MOVE_WINS {
        return x86_64::string_move(from, to);
    }
    past_the_caches(from, to);
}

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use super::LazyLock;

    const ZEN_5: u8 = 26;

    /// Zen 5's string move takes whole lines as fast as streaming stores do, and needs no fence after it, which saves a
    /// short frame 300 ns. On Zen 4, `memcpy` to a far core is several times slower than streaming.
    pub static STRING_MOVE_WINS: LazyLock<bool> = LazyLock::new(|| {
        let cpu = raw_cpuid::CpuId::new();
        cpu.get_vendor_info().is_some_and(|vendor| vendor.as_str() == "AuthenticAMD")
            && cpu.get_feature_info().is_some_and(|features| features.family_id() >= ZEN_5)
    });

    /// `memcpy` picks it only for some sizes, and in some versions of glibc.
    pub fn string_move(from: &[u8], to: &mut [u8]) {
        let to = &mut to[..from.len()];
        // SAFETY: both slices hold as many bytes as are moved, and the direction flag is clear in Rust code.
        unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rdi") to.as_mut_ptr() => _,
                inout("rsi") from.as_ptr() => _,
                inout("rcx") from.len() => _,
                options(nostack, preserves_flags),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_copy_writes_just_its_range_at_any_alignment() {
        type Copier = fn(&[u8], &mut [u8]);
        let copies: &[Copier] = &[
            past_the_caches,
            for_a_far_core,
            #[cfg(target_arch = "x86_64")]
            x86_64::string_move,
        ];
        let from: Vec<_> = (0..5000).map(|place| (place % 251) as u8).collect();
        for copy in copies {
            for (start, len) in (0..64).flat_map(|start| [0, 1, 319, 320, 1000, 4097].map(|len| (start, len))) {
                let (mut to, mut expected) = (vec![255; 5000], vec![255; 5000]);
                expected[start..][..len].copy_from_slice(&from[3..][..len]);
                copy(&from[3..][..len], &mut to[start..]);
                assert!(to == expected, "{len} bytes at {start}");
            }
        }
    }
}
