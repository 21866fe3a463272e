//! Where an operation's bytes lie in its target's window, and how they are cut into pieces.

use std::ops::Range;

use smallvec::SmallVec;
use zerocopy::little_endian::{I64, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// One step of a datatype's description, in bytes.
#[derive(Clone, Copy, Debug)]
pub enum Entry {
    Blocks { offset: isize, len: usize, count: usize, stride: isize },
    Loop { count: usize, stride: isize },
    EndLoop,
}

/// `count` blocks of `len` bytes, the first at `offset` in the window.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Segment {
    offset: I64,
    stride: I64,
    len: U32,
    count: U32,
}

pub type Segments = SmallVec<[Segment; 1]>;

/// The most bytes in one piece, so that a segment's numbers fit.
pub const LONGEST_PIECE: usize = 1 << 30;

impl Segment {
    pub fn run(offset: isize, len: usize) -> Self {
        Self { offset: (offset as i64).into(), stride: 0.into(), len: (len as u32).into(), count: 1.into() }
    }

    pub fn len(&self) -> usize {
        self.len.get() as usize
    }

    pub fn size(&self) -> usize {
        self.len() * self.count.get() as usize
    }

    /// Each block's offset.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = usize> + use<> {
        let (offset, stride) = (self.offset.get(), self.stride.get());
        (0..self.count.get()).map(move |index| offset.wrapping_add(stride.wrapping_mul(index.into())) as usize)
    }

    /// From its lowest byte to past its highest, unless that is no range of addresses.
    pub fn hull(&self) -> Option<Range<usize>> {
        let first = self.offset.get();
        let last = first.checked_add(self.stride.get().checked_mul(self.count.get().checked_sub(1)?.into())?)?;
        Some(first.min(last).try_into().ok()?..usize::try_from(first.max(last)).ok()?.checked_add(self.len())?)
    }

    /// Takes in a single block that goes on in step with it.
    fn absorb(&mut self, next: &Self) -> bool {
        let (count, distance) = (self.count.get(), next.offset.get().wrapping_sub(self.offset.get()));
        if next.count != 1 {
            return false;
        } else if count == 1 && distance == self.len() as i64 {
            self.len += next.len;
        } else if next.len == self.len && (count == 1 || distance == self.stride.get().wrapping_mul(count.into())) {
            (self.stride, self.count) = (if count == 1 { distance.into() } else { self.stride }, (count + 1).into());
        } else {
            return false;
        }
        true
    }
}

pub struct Shape {
    /// Packed.
    pub len: usize,
    /// From the displacement, its lowest byte and the one past its highest.
    pub span: Range<i128>,
    /// One element's, and the distance to the next. Empty if the span is all of it.
    pub entries: Vec<Entry>,
    pub extent: isize,
}

/// Walks a shape from its start.
#[derive(Clone, Default)]
pub struct Cursor {
    /// Packed bytes behind it.
    pub position: usize,
    entry: usize,
    block: usize,
    inside_block: usize,
    /// What the current entry's offsets count from.
    origin: isize,
    /// Each open loop's entry, and the passes that it has finished.
    loops: Vec<(usize, usize)>,
}

impl Shape {
    pub fn contiguous(first: isize, len: usize) -> Self {
        Self { len, span: first as i128..first as i128 + len as i128, entries: Vec::new(), extent: 0 }
    }

    /// The next piece of a shape at `start`: at most `bytes`, in whole elements, and at most three segments over `most`.
    #[inline]
    pub(crate) fn cut(&self, start: isize, cursor: &mut Cursor, bytes: usize, element: usize, most: usize) -> Segments {
        let left = self.len - cursor.position;
        let len = if left <= bytes { left } else { (bytes / element).max(1) * element };
        if self.entries.is_empty() {
            let offset = start.wrapping_add(self.span.start as isize).wrapping_add_unsigned(cursor.position);
            cursor.position += len;
            return Segments::from_buf([Segment::run(offset, len)]);
        }
        self.cut_scattered(start, cursor, len, element, most)
    }

    fn cut_scattered(&self, start: isize, cursor: &mut Cursor, len: usize, element: usize, most: usize) -> Segments {
        let (mut segments, mut end) = (Segments::new(), cursor.position + len);
        while cursor.position < end {
            let Some(&Entry::Blocks { offset, len, count, stride }) = self.entries.get(cursor.entry) else {
                self.turn(cursor);
                continue;
            };
            let (room, block) = (end - cursor.position, stride.wrapping_mul(cursor.block as isize));
            let first = start.wrapping_add(cursor.origin).wrapping_add(offset).wrapping_add(block);
            let whole = if cursor.inside_block == 0 { (room / len.max(1)).min(count - cursor.block) } else { 0 };
            let segment = if len == 0 || count == 0 {
                cursor.entry += 1;
                continue;
            } else if whole > 0 {
                cursor.block += whole;
                Segment { stride: (stride as i64).into(), count: (whole as u32).into(), ..Segment::run(first, len) }
            } else {
                let part =
                    Segment::run(first.wrapping_add_unsigned(cursor.inside_block), room.min(len - cursor.inside_block));
                cursor.inside_block = (cursor.inside_block + part.len()) % len;
                cursor.block += usize::from(cursor.inside_block == 0);
                part
            };
            if cursor.block == count {
                (cursor.entry, cursor.block) = (cursor.entry + 1, 0);
            }
            cursor.position += segment.size();
            if !segments.last_mut().is_some_and(|last| last.absorb(&segment)) {
                segments.push(segment);
            }
            if segments.len() >= most {
                end = end.min(cursor.position.next_multiple_of(element));
            }
        }
        segments
    }

    /// Steps over the start or the end of a loop, or on to the next element.
    fn turn(&self, cursor: &mut Cursor) {
        match self.entries.get(cursor.entry) {
            None => (cursor.origin, cursor.entry) = (cursor.origin.wrapping_add(self.extent), 0),
            Some(Entry::Loop { count: 0, .. }) => {
                let mut depth = 0;
                let closes = |entry: &Entry| {
                    depth +=
                        i32::from(matches!(entry, Entry::Loop { .. })) - i32::from(matches!(entry, Entry::EndLoop));
                    depth == 0
                };
                cursor.entry += 1 + self.entries[cursor.entry..].iter().position(closes).expect("a loop has an end");
            }
            Some(Entry::Loop { .. }) => {
                cursor.loops.push((cursor.entry, 0));
                cursor.entry += 1;
            }
            Some(_) => {
                let (opening, passes) = cursor.loops.pop().expect("a loop has a start");
                let Entry::Loop { count, stride } = self.entries[opening] else { unreachable!("it opened a loop") };
                if passes + 1 < count {
                    cursor.loops.push((opening, passes + 1));
                    (cursor.origin, cursor.entry) = (cursor.origin.wrapping_add(stride), opening + 1);
                } else {
                    cursor.origin = cursor.origin.wrapping_sub(stride.wrapping_mul(passes as isize));
                    cursor.entry += 1;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Appends entries, and returns the offset of each of their bytes.
    fn describe(rng: &mut Rng, depth: u8, element: usize, entries: &mut Vec<Entry>) -> Vec<isize> {
        let mut bytes = Vec::new();
        for _ in 0..rng.u8(1..4) {
            let (count, stride) = (rng.usize(..5), rng.isize(-9..30));
            let inner = if depth > 0 && rng.bool() {
                entries.push(Entry::Loop { count, stride });
                let inner = describe(rng, depth - 1, element, entries);
                entries.push(Entry::EndLoop);
                inner
            } else {
                let (offset, len) = (rng.isize(-20..20), element * rng.usize(..4));
                entries.push(Entry::Blocks { offset, len, count, stride });
                (offset..offset + len as isize).collect()
            };
            bytes.extend((0..count as isize).flat_map(|pass| inner.iter().map(move |byte| byte + pass * stride)));
        }
        bytes
    }

    #[test]
    fn pieces_name_every_byte_in_order_within_their_limits() {
        for seed in 0..2000 {
            let (mut rng, mut entries) = (Rng::with_seed(seed), Vec::new());
            let (element, extent, start) = (rng.usize(1..7), rng.isize(-50..50), 10_000);
            let one = describe(&mut rng, 2, element, &mut entries);
            let expected: Vec<_> =
                (0..3).flat_map(|index| one.iter().map(move |byte| (start + byte + index * extent) as usize)).collect();
            let shape = Shape { len: expected.len(), span: 0..0, entries, extent };
            let (mut cursor, mut found) = (Cursor::default(), Vec::new());
            while cursor.position < shape.len {
                let (bytes, most) = (rng.usize(element..100), rng.usize(1..5));
                let piece = shape.cut(start, &mut cursor, bytes, element, most);
                let len: usize = piece.iter().map(Segment::size).sum();
                assert!(len <= bytes && len.is_multiple_of(element) && piece.len() <= most + 3, "seed {seed}");
                for segment in &piece {
                    let bytes: Vec<_> = segment.blocks().flat_map(|block| block..block + segment.len()).collect();
                    assert_eq!(segment.hull(), Some(*bytes.iter().min().unwrap()..bytes.iter().max().unwrap() + 1));
                    found.extend(bytes);
                }
            }
            assert_eq!(found, expected, "seed {seed}");
        }
    }
}
