//! Plans against a naive reference, on every kernel, between guard pages.
#![allow(unsafe_code)]

mod gaps;
mod guarded;
mod limits;
mod model;

use std::collections::BTreeMap;

use fastrand::Rng;
use guarded::Guarded;
use model::Model;
use rustmx_datatype::{Error, Layout, Plan};

/// The plan for this processor, and the portable one.
fn plans(layout: &Layout, extent: isize) -> [Plan; 2] {
    [Plan::compile(layout, extent).unwrap(), Plan::compile_portable(layout, extent).unwrap()]
}

/// Which kernels a plan holds, by the names in its debug form.
fn kernels(plan: &Plan) -> Vec<&'static str> {
    let text = format!("{plan:?}");
    let names = ["Contiguous", "Records", "Windows", "Gather", "Runs", "Sequence", "Loop "];
    names.into_iter().filter(|name| text.contains(name)).map(str::trim).collect()
}

fn has_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512vbmi2");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

struct Checker {
    memory: Guarded,
    packed: Guarded,
    rng: Rng,
}

impl Checker {
    /// Wider ranges are cut short, to keep the tests quick.
    const WIDEST: usize = 1 << 17;

    fn new(seed: u64) -> Self {
        Self { memory: Guarded::new(Self::WIDEST), packed: Guarded::new(Self::WIDEST), rng: Rng::with_seed(seed) }
    }

    /// Copies a range each way. Its own lowest and highest bytes take turns against a guard page, and so do those of
    /// the packed slice, so even a byte of the same element is out of bounds.
    fn check(&mut self, model: &Model, extent: isize, plans: &[Plan], position: usize, len: usize) {
        let (mut low, mut high) = (isize::MAX, isize::MIN);
        let fits = |offset: &isize| {
            let wider = (low.min(*offset), high.max(offset + 1));
            (wider.0.abs_diff(wider.1) <= Self::WIDEST).then(|| (low, high) = wider).is_some()
        };
        let offsets: Vec<_> =
            (position..position + len).map(|byte| model.offset(extent, byte)).take_while(fits).collect();
        let places: Vec<_> = offsets.iter().map(|offset| offset.abs_diff(low)).collect();
        let mut image = vec![0; low.abs_diff(high)];
        self.rng.fill(&mut image);
        let message: Vec<_> = places.iter().map(|&place| image[place]).collect();
        // Every byte of the range starts out wrong, and overlapping blocks agree on the right value.
        let mut before_unpack = image.clone();
        places.iter().for_each(|&place| before_unpack[place] = !image[place]);

        for (plan, at_start) in plans.iter().flat_map(|plan| [(plan, true), (plan, false)]) {
            let context = || format!("{position}+{len}, extent {extent}, {:?}\n{plan:?}", model.layout);
            let memory = self.memory.against_guard(image.len(), at_start);
            // Slack before the slice gives it every alignment at both ends.
            let slack = if self.rng.bool() { self.rng.usize(..64) } else { 0 };
            let framed = self.packed.against_guard(message.len() + 2 * slack, at_start);
            let inner = slack..slack + message.len();
            memory.copy_from_slice(&image);
            for pack in [Plan::pack_raw, Plan::pack_streaming_raw] {
                framed.fill(0xA5);
                // SAFETY: the range's bytes span exactly `memory`.
                unsafe { pack(plan, memory.as_ptr().wrapping_offset(-low), position, &mut framed[inner.clone()]) };
                assert!(framed[inner.clone()] == message, "wrong bytes packed: {}", context());
                assert!(framed[..slack].iter().chain(&framed[inner.end..]).all(|&byte| byte == 0xA5), "{}", context());
            }
            assert!(*memory == image, "packing wrote to memory: {}", context());
            memory.copy_from_slice(&before_unpack);
            // SAFETY: as above.
            unsafe { plan.unpack_raw(memory.as_mut_ptr().wrapping_offset(-low), position, &framed[inner]) };
            assert!(*memory == image, "wrong bytes unpacked: {}", context());
        }
    }

    fn check_random_ranges(&mut self, model: &Model, extent: isize) -> [Plan; 2] {
        let (plans, size) = (plans(&model.layout, extent), model.offsets.len());
        assert!(plans.iter().all(|plan| plan.size() == size));
        if size > 0 {
            self.check(model, extent, &plans, 0, (2 * size).min(20_000));
            for (furthest, longest) in [(size, 9), (3 * size, 200), (3 * size, 6000), (1 << 36, 3000)] {
                let (position, len) = (self.rng.usize(..furthest), self.rng.usize(1..longest));
                self.check(model, extent, &plans, position, len);
            }
        }
        plans
    }
}

#[test]
fn random_nested_layouts_agree_with_the_reference_on_every_kernel() {
    let mut checker = Checker::new(1);
    let mut uses = [BTreeMap::new(), BTreeMap::new()];
    for seed in 0..6000 {
        let mut rng = Rng::with_seed(seed);
        let model = Model::random(&mut rng, seed as usize % 4);
        let plans = checker.check_random_ranges(&model, model.random_stride(&mut rng));
        for (plan, uses) in plans.iter().zip(&mut uses) {
            kernels(plan).into_iter().for_each(|kernel| *uses.entry(kernel).or_insert(0) += 1);
        }
    }
    assert_eq!(uses.each_ref().map(BTreeMap::len), [6 + usize::from(has_avx512()), 6], "{uses:?}");
    assert!(uses.iter().flat_map(BTreeMap::values).all(|&count| count >= 50), "{uses:?}");
}

#[test]
fn every_block_length_is_right_when_strided_and_when_picked() {
    let mut checker = Checker::new(2);
    for len in 1..=300 {
        for stride in [len + 1, 2 * len, len + 70, -len] {
            checker.check_random_ranges(Model::default().blocks(-3, len as usize, 1, 0), stride);
        }
        let mut picks = Model::default();
        (0..23)
            .for_each(|index| _ = picks.blocks((index * index * 7 + index * 3) % 101 * (len + 64), len as usize, 1, 0));
        checker.check_random_ranges(&picks, 5);
    }
}

#[test]
fn every_range_of_a_few_structs_is_right() {
    let mut checker = Checker::new(3);
    let particle = [(0, 24), (48, 4), (56, 8)];
    let bytes = [(0, 1), (2, 3), (7, 1)];
    let wide = [(0, 3), (5, 3), (9, 5), (20, 3), (62, 5), (70, 3), (75, 1), (80, 3)];
    for (fields, extent) in [(&particle[..], 64), (&bytes, 9), (&wide, 90)] {
        let mut model = Model::default();
        fields.iter().for_each(|&(offset, len)| _ = model.blocks(offset, len, 1, 0));
        let plans = plans(&model.layout, extent);
        for position in 0..80 {
            (1..80).for_each(|len| checker.check(&model, extent, &plans, position, len));
        }
    }
}

#[test]
fn checked_copies_accept_exactly_the_ranges_whose_elements_fit() {
    let mut memory = Guarded::new(1 << 22);
    for seed in 0..1000 {
        let mut rng = Rng::with_seed(seed);
        let model = Model::random(&mut rng, 1);
        let (extent, size) = (model.random_stride(&mut rng), model.offsets.len());
        let plan = Plan::compile(&model.layout, extent).unwrap();
        if size == 0 {
            assert_eq!(plan.pack(&[0], 0, 0, &mut []), Ok(()));
            assert_eq!(plan.pack(&[0], 0, 0, &mut [0]), Err(Error::OutOfBounds));
            continue;
        }
        let (position, len) = (rng.usize(..size), rng.usize(1..=size));
        let touched = (0..(position + len).next_multiple_of(size)).map(|byte| model.offset(extent, byte));
        let (low, high) = (touched.clone().min().unwrap().min(0), touched.max().unwrap() + 1);
        let memory = memory.against_guard(high.abs_diff(low), rng.bool());
        let (origin, mut packed) = (low.unsigned_abs(), vec![0; len]);
        rng.fill(memory);
        let expected: Vec<_> =
            (position..position + len).map(|byte| memory[model.offset(extent, byte).abs_diff(low)]).collect();
        assert_eq!(plan.pack(memory, origin, position, &mut packed), Ok(()));
        assert_eq!(packed, expected);
        memory.fill(0);
        assert_eq!(plan.unpack(memory, origin, position, &expected), Ok(()));
        assert!((0..len).all(|byte| memory[model.offset(extent, position + byte).abs_diff(low)] == expected[byte]));

        assert_eq!(plan.pack(&memory[1..], origin, position, &mut packed), Err(Error::OutOfBounds));
        assert_eq!(plan.unpack(memory, origin + 1, position, &packed), Err(Error::OutOfBounds));
        assert_eq!(plan.unpack(memory, origin, usize::MAX, &packed), Err(Error::OutOfBounds));
        if origin > 0 {
            assert_eq!(plan.pack(memory, origin - 1, position, &mut packed), Err(Error::OutOfBounds));
        }
    }
}
