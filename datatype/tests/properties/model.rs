//! The reference, which lists every byte's offset, and random layouts to hold against it.

use fastrand::Rng;
use rustmx_datatype::Layout;

/// A layout, and the offset of each of its packed bytes.
#[derive(Clone, Default)]
pub struct Model {
    pub layout: Layout,
    pub offsets: Vec<isize>,
}

impl Model {
    pub fn blocks(&mut self, offset: isize, len: usize, count: usize, stride: isize) -> &mut Self {
        self.layout.blocks(offset, len, count, stride);
        for block in 0..count as isize {
            self.offsets.extend((0..len as isize).map(|byte| offset + block * stride + byte));
        }
        self
    }

    pub fn repeat(&mut self, count: usize, stride: isize, body: Model) -> &mut Self {
        for pass in 0..count as isize {
            self.offsets.extend(body.offsets.iter().map(|offset| offset + pass * stride));
        }
        self.layout.repeat(count, stride, body.layout);
        self
    }

    /// The offset of byte `position` of a message.
    pub fn offset(&self, extent: isize, position: usize) -> isize {
        self.offsets[position % self.offsets.len()] + (position / self.offsets.len()) as isize * extent
    }

    fn end(&self) -> isize {
        self.offsets.last().map_or(0, |last| last + 1)
    }

    /// A distance between copies: often one that lets loops merge, sometimes backwards or overlapping.
    pub fn random_stride(&self, rng: &mut Rng) -> isize {
        let (low, high) = (self.offsets.iter().min(), self.offsets.iter().max());
        random_stride(rng, high.zip(low).map_or(0, |(high, low)| high + 1 - low))
    }

    pub fn random(rng: &mut Rng, depth: usize) -> Model {
        let mut model = Model::default();
        for _ in 0..[0, 1, 1, 1, 1, 1, 2, 2, 3, 3, 5, 8][rng.usize(..12)] {
            let offset = model.end() + random_gap(rng);
            match rng.u8(..10) {
                0..3 => _ = model.blocks(offset, random_len(rng), 1, rng.isize(-9..9)),
                3..5 => {
                    let len = random_len(rng);
                    model.blocks(offset, len, random_count(rng, len), random_stride(rng, len as isize));
                }
                5 => model.index_list(rng, offset),
                6 => model.spelt_out_repeat(rng, offset),
                _ if depth == 0 => {}
                _ => {
                    let body = Model::random(rng, depth - 1);
                    model.repeat(random_count(rng, body.offsets.len()), body.random_stride(rng), body);
                }
            }
        }
        model
    }

    fn index_list(&mut self, rng: &mut Rng, mut offset: isize) {
        let (unit, most_units, spread) = (random_len(rng), rng.usize(1..4), rng.isize(1..4));
        let ragged = rng.u8(..4) == 0;
        for _ in 0..random_count(rng, unit) {
            let len = if ragged { random_len(rng) } else { unit * rng.usize(1..=most_units) };
            self.blocks(offset, len, 1, 0);
            offset += len as isize + random_gap(rng) * spread;
        }
    }

    /// A pattern written out entry by entry, which may stop short or hold one flaw.
    fn spelt_out_repeat(&mut self, rng: &mut Rng, mut offset: isize) {
        let entry = |rng: &mut Rng| (rng.usize(1..20), [1, 1, 1, 2, 20][rng.usize(..5)], random_gap(rng));
        let pattern: Vec<_> = (0..rng.usize(1..5)).map(|_| entry(rng)).collect();
        let flaw = rng.usize(..200);
        for (index, &(mut len, mut count, mut gap)) in pattern.iter().cycle().take(rng.usize(..150)).enumerate() {
            let mut stride = 24;
            // Each flaw but the last leaves the next entry where the pattern wants it.
            match rng.u8(..4) {
                _ if index != flaw => {}
                0 => (len, gap) = (len + 1, gap - 1),
                1 => (count, gap) = (count + 1, gap - stride),
                2 => (stride, gap) = (stride + 1, gap + 1 - count as isize),
                _ => gap += 1,
            }
            self.blocks(offset, len, count, stride);
            offset += (count as isize - 1) * stride + len as isize + gap;
        }
    }
}

fn random_len(rng: &mut Rng) -> usize {
    match rng.u8(..20) {
        0..8 => 1 << rng.u8(..5),
        8..15 => rng.usize(..34),
        15..19 => rng.usize(..300),
        _ => rng.usize(..2000),
    }
}

/// Few enough copies of `size` bytes that nests stay small.
fn random_count(rng: &mut Rng, size: usize) -> usize {
    let most = [3, 20, 200][rng.usize(..3)];
    rng.usize(..=most).min(8000 / size.max(1) + 1)
}

fn random_gap(rng: &mut Rng) -> isize {
    match rng.u8(..12) {
        0..3 => 0,
        3..9 => rng.isize(1..12),
        9..11 => rng.isize(12..150),
        _ => rng.isize(-100..0),
    }
}

fn random_stride(rng: &mut Rng, span: isize) -> isize {
    let stride = if rng.u8(..10) == 0 { rng.isize(0..=span) } else { span + random_gap(rng) };
    if rng.u8(..6) == 0 { -stride } else { stride }
}
