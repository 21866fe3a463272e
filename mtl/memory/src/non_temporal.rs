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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_copy_writes_just_its_range_at_any_alignment() {
        let from: Vec<_> = (0..5000).map(|place| (place % 251) as u8).collect();
        {
            for (start, len) in (0..64).flat_map(|start| [0, 1, 319, 320, 1000, 4097].map(|len| (start, len))) {
                let (mut to, mut expected) = (vec![255; 5000], vec![255; 5000]);
                expected[start..][..len].copy_from_slice(&from[3..][..len]);
                past_the_caches(&from[3..][..len], &mut to[start..]);
                assert!(to == expected, "{len} bytes at {start}");
            }
        }
    }
}
