//! Where a message's bytes lie, in a form that gives any range of them as a few tiles.

use std::ops::Range;

use super::tile::{Axes, Axis, Tile};

/// Repeats of a body, each `stride` after the last.
#[derive(Debug)]
struct Node {
    /// Where its packed bytes start within its sequence.
    start: usize,
    stride: isize,
    body: Body,
}

#[derive(Debug)]
enum Body {
    Block { offset: isize, len: usize },
    Sequence(Sequence),
}

#[derive(Debug, Default)]
struct Sequence {
    nodes: Vec<Node>,
    size: usize,
}

/// Elements without end.
#[derive(Debug)]
pub struct Shape {
    root: Node,
    reverses: bool,
}

/// Takes one element's description, in packed order. Offsets count from the element, or from a loop's current pass.
#[derive(Default)]
pub struct ShapeBuilder {
    current: Sequence,
    /// Each open loop's count and stride, and the sequence that it interrupts. One of a single pass interrupts none, so
    /// each level of the tree at least doubles the size, which bounds its depth.
    open: Vec<Option<(usize, isize, Sequence)>>,
    reverses: bool,
}

impl Body {
    fn size(&self) -> usize {
        match self {
            Self::Block { len, .. } => *len,
            Self::Sequence(sequence) => sequence.size,
        }
    }
}

impl ShapeBuilder {
    pub fn blocks(&mut self, offset: isize, len: usize, count: usize, stride: isize) {
        self.add(count, stride, Body::Block { offset, len });
    }

    pub fn open_loop(&mut self, count: usize, stride: isize) {
        self.open.push((count != 1).then(|| (count, stride, std::mem::take(&mut self.current))));
    }

    pub fn close_loop(&mut self) {
        if let Some((count, stride, outer)) = self.open.pop().flatten() {
            let body = std::mem::replace(&mut self.current, outer);
            self.add(count, stride, Body::Sequence(body));
        }
    }

    /// The elements lie `extent` apart.
    pub fn finish(self, extent: isize) -> Shape {
        let root = Node { start: 0, stride: extent, body: Body::Sequence(self.current) };
        Shape { root, reverses: self.reverses || extent < 0 }
    }

    fn add(&mut self, count: usize, stride: isize, body: Body) {
        let (start, size) = (self.current.size, count * body.size());
        if size > 0 {
            self.current.nodes.push(Node { start, stride, body });
            self.current.size += size;
            self.reverses |= stride < 0;
        }
    }
}

impl Shape {
    /// Visits the tiles of a range of the message. Their packed places count from its start.
    pub(crate) fn tiles(&self, base: usize, range: Range<usize>, visit: &mut dyn FnMut(Tile)) {
        self.root.tiles(base, 0, range, &mut Axes::new(), visit);
    }

    /// See [`Tile::turn_reversed`]. The bytes are those from `position` on.
    pub(crate) fn turn_reversed(&self, position: usize, bytes: &mut [u8]) {
        if self.reverses {
            self.tiles(0, position..position + bytes.len(), &mut |tile| tile.turn_reversed(bytes));
        }
    }
}

impl Node {
    /// `range` counts from the node's own start, and its first byte goes to `packed`. It is the end of one pass, then
    /// whole passes, which make an axis, and then the start of another.
    fn tiles(
        &self,
        origin: usize,
        mut packed: usize,
        mut range: Range<usize>,
        axes: &mut Axes,
        visit: &mut dyn FnMut(Tile),
    ) {
        let size = self.body.size();
        while !range.is_empty() {
            let (pass, skipped) = (range.start / size, range.start % size);
            let count = if skipped == 0 { (range.len() / size).max(1) } else { 1 };
            let part = skipped..size.min(skipped + range.len());
            let origin = origin.wrapping_add_signed(self.stride.wrapping_mul(pass as isize));
            let (depth, len) = (axes.len(), count * part.len());
            axes.extend((count > 1).then_some(Axis { count, stride: self.stride, packed_stride: size }));
            match &self.body {
                Body::Block { offset, .. } => {
                    let address = origin.wrapping_add_signed(*offset).wrapping_add(skipped);
                    visit(Tile { address, packed, len: part.len(), axes: axes.clone() });
                }
                Body::Sequence(sequence) => sequence.tiles(origin, packed, part, axes, visit),
            }
            axes.truncate(depth);
            packed += len;
            range.start += len;
        }
    }
}

impl Sequence {
    fn tiles(&self, origin: usize, packed: usize, range: Range<usize>, axes: &mut Axes, visit: &mut dyn FnMut(Tile)) {
        let first = self.nodes.partition_point(|node| node.start <= range.start) - 1;
        for (place, node) in self.nodes.iter().enumerate().skip(first).take_while(|(_, node)| node.start < range.end) {
            let start = range.start.max(node.start);
            let end = range.end.min(self.nodes.get(place + 1).map_or(self.size, |next| next.start));
            node.tiles(origin, packed + start - range.start, start - node.start..end - node.start, axes, visit);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Describes a random sequence, and returns the offset of each of its packed bytes.
    fn describe(dice: &mut fastrand::Rng, builder: &mut ShapeBuilder, depth: usize) -> Vec<isize> {
        let mut offsets = Vec::new();
        for _ in 0..dice.usize(1..3) {
            let (count, stride) = (dice.usize(..5), dice.choice([-96, -24, -4, 0, 2, 4, 8, 24, 32, 96, 384]).unwrap());
            let body = if depth > 0 && dice.bool() {
                builder.open_loop(count, stride);
                let body = describe(dice, builder, depth - 1);
                builder.close_loop();
                body
            } else {
                let (offset, len) = (dice.isize(-20..20), dice.choice([0, 1, 4, 4, 8]).unwrap());
                builder.blocks(offset, len, count, stride);
                (offset..offset + len as isize).collect()
            };
            offsets.extend((0..count as isize).flat_map(|pass| body.iter().map(move |offset| offset + pass * stride)));
        }
        offsets
    }

    fn byte_at(address: usize) -> u8 {
        (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u8
    }

    /// Packs with a driver that takes up to so many dimensions, and counts its copies.
    fn pack(shape: &Shape, range: Range<usize>, dimensions: usize) -> (Vec<u8>, usize) {
        let (mut out, mut copies) = (vec![0; range.len()], 0);
        shape.tiles(0, range.clone(), &mut |tile| {
            tile.copy(&mut |memory, packed, extent @ [width, height, depth]| {
                if extent[dimensions..].iter().any(|&count| count > 1) {
                    return false;
                }
                assert!(
                    [memory, packed]
                        .iter()
                        .all(|side| side.pitch >= width && (depth == 1 || side.slice_rows >= height))
                );
                for (y, z) in (0..height).flat_map(|y| (0..depth).map(move |z| (y, z))) {
                    let [from, to] =
                        [memory, packed].map(|it| it.address.wrapping_add((z * it.slice_rows + y) * it.pitch));
                    (0..width).for_each(|x| out[to + x] = byte_at(from.wrapping_add(x)));
                }
                copies += 1;
                true
            })
        });
        shape.turn_reversed(range.start, &mut out);
        (out, copies)
    }

    #[test]
    fn any_range_of_any_shape_packs_as_its_list_of_bytes_says() {
        for seed in 0..3000 {
            let (mut dice, mut builder) = (fastrand::Rng::with_seed(seed), ShapeBuilder::default());
            let (element, extent) = (describe(&mut dice, &mut builder, 3), dice.choice([-384, 8, 96, 1536]).unwrap());
            let offsets = (0..4).flat_map(|pass| element.iter().map(move |offset| offset + pass * extent));
            let message: Vec<_> = offsets.map(|offset| byte_at(offset as usize)).collect();
            let (shape, start) = (builder.finish(extent), dice.usize(..=message.len()));
            for range in [0..message.len(), start..dice.usize(start..=message.len())] {
                assert_eq!(pack(&shape, range.clone(), dice.usize(1..=3)).0, message[range], "seed {seed}");
            }
        }
    }

    #[test]
    fn a_face_of_a_cube_is_one_copy_and_records_are_one_for_each_field() {
        let mut face = ShapeBuilder::default();
        face.open_loop(64, 66 * 66 * 8);
        face.blocks(0, 8, 64, 66 * 8);
        face.close_loop();
        assert_eq!(pack(&face.finish(0), 0..64 * 64 * 8, 3).1, 1);
        let mut record = ShapeBuilder::default();
        record.blocks(0, 3, 1, 0);
        record.blocks(8, 8, 1, 0);
        assert_eq!(pack(&record.finish(-24), 0..11_000, 3).1, 2);
    }
}
