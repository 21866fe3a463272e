//! The datatype kernels beside `memcpy`, on common shapes and their neighbours.
//!
//! A message is copied in pieces that start and end inside blocks, as a transport does it.

use std::hint::black_box;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};
use std::thread;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use rustmx_datatype::{Layout, Plan};

/// Packed bytes in each message, so that all shapes' times compare with the one `memcpy`.
const MESSAGE: usize = 128 << 10;
/// About what a ring carries in a frame, and a multiple of no block length.
const PIECE: usize = (16 << 10) - 3;
/// Holds the sparsest shape.
const MEMORY: usize = 16 << 20;

struct Shape {
    name: String,
    layout: Layout,
    extent: usize,
}

fn strided(len: usize, stride: usize) -> Shape {
    let (mut layout, count) = (Layout::new(), MESSAGE.div_ceil(len));
    layout.blocks(0, len, count, stride as isize);
    Shape { name: format!("strided/{len}_of_{stride}"), layout, extent: (count - 1) * stride + len }
}

/// A face, `depth` doubles deep, of a cube whose edge is `inner` and a halo of two.
fn face(inner: usize, depth: usize) -> Shape {
    let (mut layout, mut plane, edge) = (Layout::new(), Layout::new(), inner + 2);
    plane.blocks(0, 8 * depth, inner, 8 * edge as isize);
    layout.repeat(inner, (8 * edge * edge) as isize, plane);
    Shape { name: format!("face/{inner}x{inner}x{depth}"), layout, extent: 8 * edge.pow(3) }
}

/// An array of structs, with each field as its offset and length.
fn structs(name: &str, fields: &[(isize, usize)], extent: usize) -> Shape {
    let mut layout = Layout::new();
    fields.iter().for_each(|&(offset, len)| _ = layout.blocks(offset, len, 1, 0));
    Shape { name: format!("structs/{name}"), layout, extent }
}

/// An index list, where `pick` gives each block's length and the gap after it.
fn picks(name: &str, mut pick: impl FnMut(&mut fastrand::Rng) -> (usize, usize)) -> Shape {
    let (mut rng, mut layout, mut extent, mut size) = (fastrand::Rng::with_seed(1), Layout::new(), 0, 0);
    while size < MESSAGE {
        let (len, gap) = pick(&mut rng);
        layout.blocks(extent as isize, len, 1, 0);
        (extent, size) = (extent + len + gap, size + len);
    }
    Shape { name: format!("picks/{name}"), layout, extent }
}

fn particles() -> Shape {
    structs("particle", &[(0, 24), (48, 4), (56, 8)], 64)
}

fn gather(len: usize) -> Shape {
    picks(&len.to_string(), |rng| (len, len * rng.usize(1..9)))
}

fn shapes() -> Vec<Shape> {
    let strides = [(1, 2), (2, 6), (3, 4), (4, 8), (4, 12), (7, 24), (8, 16), (8, 24), (8, 32), (8, 72), (9, 24)];
    let longer = [(12, 16), (16, 48), (24, 64), (40, 64), (64, 128), (100, 160), (256, 320), (257, 320), (1000, 1500)];
    let mut shapes: Vec<_> = strides.into_iter().chain(longer).map(|(len, stride)| strided(len, stride)).collect();
    let many_fields = |count: isize| Vec::from_iter((0..count).map(|index| (index * 16, 4 + index as usize % 3 * 4)));
    let mut field = (0..3).cycle();
    shapes.extend([
        face(64, 1),
        face(64, 2),
        face(64, 3),
        face(8, 2),
        particles(),
        structs("particle_of_72", &[(0, 24), (48, 4), (64, 8)], 72),
        structs("particle_of_200", &[(0, 24), (96, 4), (160, 8)], 200),
        structs("int_and_double", &[(0, 4), (8, 8)], 24),
        structs("odd_bytes", &[(0, 1), (2, 3), (8, 5), (15, 2), (20, 7)], 29),
        structs("16_fields", &many_fields(16), 256),
        structs("33_fields", &many_fields(33), 528),
        structs("long_fields", &[(0, 200), (208, 4), (216, 100)], 320),
        gather(4),
        gather(8),
        gather(12),
        gather(24),
        picks("8_half_of_all", |rng| (8 * rng.usize(1..4), 8 * rng.usize(1..4))),
        picks("1_to_40", |rng| (rng.usize(1..=40), rng.usize(1..=40))),
        picks("8_to_400", |rng| (8 * rng.usize(1..=50), 8 * rng.usize(1..=50))),
        picks("particles", |rng| [(24, 24), (4, 4), (8, 64 * rng.usize(1..4))][field.next().unwrap()]),
    ]);
    shapes
}

fn pieces() -> impl Iterator<Item = (usize, usize)> {
    (0..MESSAGE).step_by(PIECE).map(|position| (position, PIECE.min(MESSAGE - position)))
}

fn messages(criterion: &mut Criterion) {
    let (mut memory, mut piece) = (vec![1; MEMORY], vec![2; PIECE]);
    let mut group = criterion.benchmark_group("message");
    group.throughput(Throughput::Bytes(MESSAGE as u64));
    group.bench_function("memcpy", |bencher| {
        bencher
            .iter(|| pieces().for_each(|(at, len)| black_box(&mut piece)[..len].copy_from_slice(&memory[at..][..len])));
    });
    for Shape { name, layout, extent } in shapes() {
        let best = Plan::compile(&layout, extent as isize).unwrap();
        let portable = Plan::compile_portable(&layout, extent as isize).unwrap();
        for (kernels, plan) in [("best", best), ("portable", portable)] {
            group.bench_function(format!("{name}/pack/{kernels}"), |bencher| {
                bencher.iter(|| pieces().for_each(|(at, len)| plan.pack(&memory, 0, at, &mut piece[..len]).unwrap()));
            });
            group.bench_function(format!("{name}/unpack/{kernels}"), |bencher| {
                bencher.iter(|| pieces().for_each(|(at, len)| plan.unpack(&mut memory, 0, at, &piece[..len]).unwrap()));
            });
        }
    }
}

/// Spins, since a sleep would take longer than a message. `None` once the other side has gone.
fn next_piece(pieces: &Receiver<Vec<u8>>) -> Option<Vec<u8>> {
    loop {
        match pieces.try_recv() {
            Err(TryRecvError::Empty) => thread::yield_now(),
            other => return other.ok(),
        }
    }
}

fn unpack_until_closed(plan: &Plan, memory: &mut [u8], filled: Receiver<Vec<u8>>, emptied: SyncSender<Vec<u8>>) {
    for (at, len) in std::iter::repeat_with(pieces).flatten() {
        let Some(piece) = next_piece(&filled) else { return };
        plan.unpack(memory, 0, at, &piece[..len]).unwrap();
        emptied.send(piece).unwrap();
    }
}

/// One thread packs into a ring while another unpacks from it, so the lines' travel counts too.
#[allow(unsafe_code)]
fn rings(criterion: &mut Criterion) {
    const SLOTS: usize = 16;
    type Pack = unsafe fn(&Plan, *const u8, usize, &mut [u8]);
    let (memory, mut destination) = (vec![1; MEMORY], vec![1; MEMORY]);
    let mut group = criterion.benchmark_group("ring");
    group.throughput(Throughput::Bytes(MESSAGE as u64));
    let contiguous = structs("no_gaps", &[(0, 8)], 8);
    for Shape { name, layout, extent } in [contiguous, strided(8, 24), face(64, 2), particles(), gather(8)] {
        let plan = Plan::compile(&layout, extent as isize).unwrap();
        plan.pack(&memory, 0, 0, &mut vec![0; MESSAGE]).unwrap();
        for (stores, pack) in [("ordinary", Plan::pack_raw as Pack), ("streaming", Plan::pack_streaming_raw)] {
            group.bench_function(format!("{name}/{stores}"), |bencher| {
                let ((fill, filled), (empty, emptied)) = (sync_channel(SLOTS), sync_channel(SLOTS));
                (0..SLOTS).for_each(|_| empty.send(vec![2; PIECE]).unwrap());
                let send = |fill: &SyncSender<_>| {
                    for (at, len) in pieces() {
                        let mut piece = next_piece(&emptied).unwrap();
                        // SAFETY: the checked `pack` above showed that the whole message lies in `memory`.
                        unsafe { pack(&plan, memory.as_ptr(), at, &mut piece[..len]) };
                        fill.send(piece).unwrap();
                    }
                };
                thread::scope(|scope| {
                    scope.spawn(|| unpack_until_closed(&plan, &mut destination, filled, empty));
                    // The other thread is running, and has read every slot, before the clock starts.
                    (0..SLOTS).for_each(|_| send(&fill));
                    bencher.iter(|| send(&fill));
                    drop(fill);
                });
            });
        }
    }
}

/// What a small message pays: a compilation on the type's first use, and a call's fixed cost each time.
fn fixed_costs(criterion: &mut Criterion) {
    let (memory, mut out) = (vec![1; MEMORY], [0; 72]);
    for Shape { name, layout, extent } in [strided(8, 24), face(64, 2), particles(), gather(8)] {
        let compile = || Plan::compile(black_box(&layout), extent as isize).unwrap();
        criterion.bench_function(&format!("compile/{name}"), |bencher| bencher.iter(compile));
        let plan = compile();
        for (place, position) in [("start", 0), ("middle", MESSAGE / 2 + 1)] {
            criterion.bench_function(&format!("72_bytes/{name}/{place}"), |bencher| {
                bencher.iter(|| plan.pack(&memory, 0, black_box(position), black_box(&mut out)).unwrap());
            });
        }
    }
}

criterion_group!(name = benches; config = rustmx_benches::quick(); targets = messages, rings, fixed_costs);
criterion_main!(benches);
