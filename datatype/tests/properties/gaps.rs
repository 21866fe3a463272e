//! Gaps belong to someone else. Comparing bytes cannot catch a kernel that reads a gap, or writes back what it read.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};
use std::{ptr, thread};

use rustmx_datatype::Layout;

use crate::guarded::{Guarded, page};
use crate::model::Model;
use crate::plans;

/// A shape for each kernel, with its extent.
fn shapes() -> Vec<(Model, isize)> {
    let list = |count, len: fn(usize) -> usize, gap: fn(usize) -> usize| {
        let (mut model, mut offset) = (Model::default(), 0);
        for index in 0..count {
            model.blocks(offset, len(index), 1, 0);
            offset += (len(index) + gap(index)) as isize;
        }
        (model, offset)
    };
    vec![
        list(1, |_| 1, |_| 1),
        list(1, |_| 8, |_| 16),
        list(1, |_| 21, |_| 1),
        list(3, |index| [24, 4, 8][index], |index| [24, 4, 0][index]),
        list(30, |_| 8, |index| 8 + index * index % 7 * 8),
        list(30, |index| 1 + index * index % 23, |index| 1 + index % 3),
    ]
}

#[test]
fn a_thread_that_owns_the_gaps_loses_no_update() {
    const PASSES: usize = 3000;
    for (model, extent) in shapes() {
        let elements = (512 / extent as usize).max(1);
        let message = vec![0xFF; elements * model.offsets.len()];
        for plan in plans(&model.layout, extent) {
            let memory: Vec<_> = (0..elements as isize * extent).map(|_| AtomicU8::new(0)).collect();
            let in_gap = |index: &usize| !model.offsets.contains(&(*index as isize % extent));
            let gaps: Vec<_> = (0..memory.len()).filter(in_gap).map(|index| &memory[index]).collect();
            let unpacked = AtomicUsize::new(0);
            thread::scope(|scope| {
                let owner = scope.spawn(|| {
                    let (mut value, mut passes) = (0u8, 0);
                    while passes < PASSES || unpacked.load(Relaxed) < PASSES {
                        let next = value.wrapping_add(1);
                        gaps.iter().for_each(|gap| assert_eq!(gap.swap(next, Relaxed), value, "{plan:?}"));
                        (value, passes) = (next, passes + 1);
                    }
                });
                while !owner.is_finished() {
                    // SAFETY: the elements lie in `memory`, and the other thread uses only their gaps.
                    unsafe { plan.unpack_raw(memory.as_ptr().cast_mut().cast(), 0, &message) };
                    unpacked.fetch_add(1, Relaxed);
                }
            });
        }
    }
}

/// As with `MPI_BOTTOM`: the base is null, offsets are addresses, and what lies between them is not mapped.
#[test]
fn gaps_may_be_pages_that_fault() {
    const ISLANDS: usize = 3;
    let mut memory = Guarded::new(2 * ISLANDS * page());
    (0..ISLANDS)
        .for_each(|island| memory.protect((2 * island + 1) * page()..(2 * island + 2) * page(), libc::PROT_NONE));
    for (model, _) in shapes() {
        // On each island, the shape ends at the last byte and a block starts at the first.
        let mut layout = Layout::new();
        for island in 0..ISLANDS {
            let start = (memory.start().expose_provenance() + 2 * island * page()) as isize;
            let shift = start + page() as isize - model.offsets.last().unwrap() - 1;
            layout.blocks(start, 1 + island, 1, 0);
            model.offsets.iter().for_each(|offset| _ = layout.blocks(shift + offset, 1, 1, 0));
        }
        for (seed, plan) in (0..).zip(plans(&layout, 0)) {
            let mut message = vec![0; plan.size()];
            let mut back = message.clone();
            fastrand::Rng::with_seed(seed).fill(&mut message);
            // SAFETY: every block lies on an island.
            unsafe {
                plan.unpack_raw(ptr::null_mut(), 0, &message);
                plan.pack_raw(ptr::null(), 0, &mut back);
                assert_eq!(*memory.start(), message[0]);
            }
            assert_eq!(back, message);
        }
    }
}
