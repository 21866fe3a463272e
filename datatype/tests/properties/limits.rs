//! Huge layouts, refused layouts, and the size of plans.

use fastrand::Rng;
use rustmx_datatype::{Error, Layout, MAX_DEPTH, Plan};

use crate::guarded::Guarded;
use crate::model::Model;
use crate::{Checker, kernels, plans};

/// "A few words".
const SMALL_PLAN: usize = 512;

fn blocks(offset: isize, len: usize, count: usize, stride: isize) -> Layout {
    Layout::new().blocks(offset, len, count, stride).clone()
}

fn repeat(count: usize, stride: isize, body: Layout) -> Layout {
    let mut layout = Layout::new();
    layout.repeat(count, stride, body);
    layout
}

#[test]
fn plans_can_be_shared_between_threads() {
    let plan = std::sync::Arc::new(Plan::compile(&blocks(0, 8, 2, 16), 32).unwrap());
    assert_eq!(std::thread::spawn(move || plan.size()).join().unwrap(), 16);
}

#[test]
fn a_vector_of_five_billion_blocks_is_small_and_seeks_at_once() {
    const COUNT: usize = 5_000_000_000;
    for plan in plans(&blocks(0, 2, COUNT, 3), 1) {
        assert_eq!(plan.size(), 2 * COUNT);
        assert!(plan.footprint() < SMALL_PLAN);
        let (last_blocks, mut out) = (*b"ab.cd.ef", [0; 5]);
        // SAFETY: the base is placed so that the last three blocks are `last_blocks`.
        unsafe { plan.pack_raw(last_blocks.as_ptr().wrapping_sub(3 * (COUNT - 3)), 2 * COUNT - 5, &mut out) };
        assert_eq!(&out, b"bcdef");
    }
}

#[test]
fn long_runs_add_nothing_to_a_plan() {
    for plan in plans(blocks(0, 1 << 40, 1, 0).blocks(1 << 41, 8, 1, 0).blocks(1 << 42, 1 << 20, 1, 0), 0) {
        assert!(plan.footprint() < SMALL_PLAN, "{plan:?}");
    }
}

#[test]
fn picks_may_lie_further_apart_than_32_bits_reach() {
    let mut memory = Guarded::new(5 << 30);
    let memory = memory.against_guard(5 << 30, true);
    let mut layout = Layout::new();
    let offset = |index: usize| index % 3 * (9 << 28) + index * index;
    for index in 0..200 {
        layout.blocks(offset(index) as isize, 1, 1, 0);
        memory[offset(index)] = index as u8;
    }
    for plan in plans(&layout, 0) {
        let mut out = [0; 200];
        plan.pack(memory, 0, 0, &mut out).unwrap();
        assert!(out.into_iter().eq(0..200));
    }
}

#[test]
fn patterns_in_index_lists_become_loops() {
    let (mut column, mut face, mut particles) = (Model::default(), Model::default(), Model::default());
    for index in 0..4096 {
        column.blocks(index * 24, 8, 1, 0);
        face.blocks(index / 64 * 6000 + index % 64 * 80, 16, 1, 0);
        particles.blocks(index * 64, 24, 1, 0).blocks(index * 64 + 48, 4, 1, 0).blocks(index * 64 + 56, 8, 1, 0);
    }
    for model in [column, face, particles] {
        for plan in Checker::new(4).check_random_ranges(&model, 8) {
            assert!(plan.footprint() < SMALL_PLAN, "{plan:?}");
        }
    }
}

#[test]
fn adjacent_runs_and_nests_merge() {
    let halves = blocks(0, 4, 3, 4).blocks(12, 0, 9, 1).blocks(12, 4, 1, 0).clone();
    let nest = repeat(1000, 8000, repeat(10, 800, blocks(0, 8, 10, 80)));
    for (layout, extent, kernel) in [(repeat(1000, 16, halves), 16_000, "Contiguous"), (nest, 8_000_000, "Records")] {
        plans(&layout, extent).iter().for_each(|plan| assert_eq!(kernels(plan), [kernel]));
    }
}

#[test]
fn picks_that_come_in_pairs_become_one_table_of_four_bytes_each() {
    let (mut rng, mut layout, mut offset) = (Rng::with_seed(5), Layout::new(), 0);
    for _ in 0..1000 {
        let stride = 8 * rng.isize(2..10);
        layout.blocks(offset, 8, 2, stride);
        offset += stride + 8 * rng.isize(2..10);
    }
    for plan in plans(&layout, offset) {
        assert!((8000..8000 + SMALL_PLAN).contains(&plan.footprint()), "{}", plan.footprint());
    }
}

#[test]
fn nesting_works_up_to_the_limit_and_is_refused_past_it() {
    let nest = |depth| (0..depth).fold(blocks(0, 1, 1, 0), |body, _| repeat(2, 1, body));
    let (memory, mut out) = (Vec::from_iter(0..=MAX_DEPTH as u8), [0; 100]);
    for plan in plans(&nest(MAX_DEPTH), 0) {
        let position = plan.size() - out.len();
        plan.pack(&memory, 0, position, &mut out).unwrap();
        assert!((position..).zip(out).all(|(byte, value)| byte.count_ones() == value.into()));
    }
    for depth in [MAX_DEPTH + 1, 1_000_000] {
        assert_eq!(Plan::compile(&nest(depth), 0).unwrap_err(), Error::TooDeep);
    }
}

#[test]
fn overflow_is_refused() {
    for layout in [
        blocks(0, usize::MAX, 1, 0),
        blocks(0, 1 << 32, 1 << 31, 0),
        blocks(isize::MAX, 1, 1, 0),
        blocks(0, 1, 3, isize::MAX),
        blocks(-2, 1, 2, isize::MIN),
        blocks(isize::MIN, 1, 1, 0).blocks(0, 1, 1, 0).clone(),
        blocks(0, 1 << 62, 1, 0).blocks(0, 1 << 62, 1, 0).clone(),
        repeat(1 << 32, 0, blocks(0, 1, 1 << 32, 0)),
    ] {
        assert_eq!(Plan::compile(&layout, 1).unwrap_err(), Error::Overflow, "{layout:?}");
    }
}

/// Tests run with overflow checks, so this finds any arithmetic that `Error::Overflow` does not cover.
#[test]
fn extreme_figures_never_panic() {
    fn figure(rng: &mut Rng) -> isize {
        let near = [0, 2, 2, 2, 20, 1 << 31, -1 << 31, 1 << 62, -1 << 62, isize::MAX][rng.usize(..10)];
        near.wrapping_add(rng.isize(-2..=2))
    }
    fn extreme(rng: &mut Rng, depth: usize) -> Layout {
        let mut layout = Layout::new();
        for _ in 0..rng.usize(1..4) {
            let count = if rng.bool() { 1 } else { figure(rng) as usize };
            match rng.usize(..3) {
                0 if depth > 0 => layout.repeat(count, figure(rng), extreme(rng, depth - 1)),
                _ => layout.blocks(figure(rng), figure(rng) as usize, count, figure(rng)),
            };
        }
        layout
    }
    let (mut rng, mut memory, mut compiled) = (Rng::with_seed(6), Guarded::new(1), 0);
    for _ in 0..200_000 {
        if let Ok(plan) = Plan::compile(&extreme(&mut rng, 2), figure(&mut rng)) {
            let (origin, position) = (figure(&mut rng) as usize, figure(&mut rng) as usize);
            _ = plan.unpack(memory.against_guard(64, rng.bool()), origin, position, &[0; 3]);
            assert!(plan.footprint() < 1 << 14);
            compiled += 1;
        }
    }
    assert!(compiled > 10_000);
}
