//! Equal blocks on a regular grid, and the fewest copies that move them.

use smallvec::SmallVec;

use super::driver::{Extent, Pitched};

/// One dimension of a grid: its steps in memory, and in the packed bytes.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub count: usize,
    pub stride: isize,
    pub packed_stride: usize,
}

pub type Axes = SmallVec<[Axis; 4]>;

#[derive(Clone, Debug)]
pub struct Tile {
    pub address: usize,
    /// Where its first block lies in the packed bytes.
    pub packed: usize,
    pub len: usize,
    /// Outermost first.
    pub axes: Axes,
}

/// Asks for one copy between memory and packed bytes. It may refuse any but a single row.
pub type Copier<'a> = &'a mut dyn FnMut(Pitched, Pitched, Extent) -> bool;

fn each_point(axes: &[Axis], address: usize, packed: usize, visit: &mut dyn FnMut(usize, usize)) {
    let Some((axis, rest)) = axes.split_first() else { return visit(address, packed) };
    for index in 0..axis.count {
        let address = address.wrapping_add_signed(axis.stride.wrapping_mul(index as isize));
        each_point(rest, address, packed + index * axis.packed_stride, visit);
    }
}

impl Tile {
    /// Drivers take no negative pitch, so `copy` runs along such an axis from its far end, and the packed blocks lie in
    /// reverse. This turns them round: after a copy from the GPU, or before one to it.
    pub fn turn_reversed(&self, bytes: &mut [u8]) {
        for (place, axis) in self.axes.iter().enumerate().filter(|(_, axis)| axis.stride < 0) {
            each_point(&self.without(&[place]), 0, self.packed, &mut |_, first| {
                for index in 0..axis.count / 2 {
                    let (front, back) = bytes.split_at_mut(first + (axis.count - 1 - index) * axis.packed_stride);
                    front[first + index * axis.packed_stride..][..self.len].swap_with_slice(&mut back[..self.len]);
                }
            });
        }
    }

    pub fn copy(mut self, copier: Copier) {
        for axis in self.axes.iter_mut().filter(|axis| axis.stride < 0) {
            self.address = self.address.wrapping_add_signed(axis.stride.wrapping_mul(axis.count as isize - 1));
            axis.stride = axis.stride.wrapping_neg();
        }
        self.join_axes();
        let chosen = self.best_axes();
        let inner: Axes = chosen.iter().map(|&place| self.axes[place]).collect();
        each_point(&self.without(&chosen), self.address, self.packed, &mut |address, packed| {
            self.copy_along(&inner, address, packed, copier)
        });
    }

    fn without(&self, places: &[usize]) -> Axes {
        self.axes.iter().enumerate().filter(|(place, _)| !places.contains(place)).map(|(_, &axis)| axis).collect()
    }

    /// Makes one of two axes where the outer only carries the inner on, and longer blocks of those that touch.
    fn join_axes(&mut self) {
        for place in (1..self.axes.len()).rev() {
            let (outer, inner) = (self.axes[place - 1], self.axes[place]);
            if inner.stride.checked_mul(inner.count as isize) == Some(outer.stride)
                && inner.packed_stride * inner.count == outer.packed_stride
            {
                self.axes[place - 1] = Axis { count: outer.count * inner.count, ..inner };
                self.axes.remove(place);
            }
        }
        if let Some(&Axis { count, stride, packed_stride }) = self.axes.last()
            && stride as usize == self.len
            && packed_stride == self.len
        {
            self.len *= count;
            self.axes.pop();
        }
    }

    /// The places of up to two axes that one copy can cover, outermost first, with the most blocks between them.
    fn best_axes(&self) -> SmallVec<[usize; 2]> {
        let rows = || (0..self.axes.len()).filter(|&place| self.axes[place].stride as usize >= self.len);
        let stacks = |slices: Axis, rows: Axis| {
            let holds = |step: usize, pitch: usize| step.is_multiple_of(pitch) && step / pitch >= rows.count;
            holds(slices.stride as usize, rows.stride as usize) && holds(slices.packed_stride, rows.packed_stride)
        };
        let pairs = rows().flat_map(|row| (0..row).map(move |slice| [slice, row]));
        let pairs = pairs.filter(|&[slice, row]| stacks(self.axes[slice], self.axes[row])).map(SmallVec::from);
        let choices = rows().map(|row| SmallVec::from_slice(&[row])).chain(pairs);
        choices
            .max_by_key(|places| places.iter().map(|&place| self.axes[place].count).product::<usize>())
            .unwrap_or_default()
    }

    fn copy_along(&self, axes: &[Axis], address: usize, packed: usize, copier: Copier) {
        let (mut memory, mut bytes) =
            [address, packed].map(|address| Pitched { address, pitch: self.len, slice_rows: 1 }).into();
        let mut extent = [self.len, 1, 1];
        if let [.., rows] = axes {
            (memory.pitch, bytes.pitch, extent[1]) = (rows.stride as usize, rows.packed_stride, rows.count);
        }
        if let [slices, _] = axes {
            (memory.slice_rows, bytes.slice_rows) =
                (slices.stride as usize / memory.pitch, slices.packed_stride / bytes.pitch);
            extent[2] = slices.count;
        }
        if !copier(memory, bytes, extent) {
            let (outer, rest) = axes.split_at(1);
            each_point(outer, address, packed, &mut |address, packed| self.copy_along(rest, address, packed, copier));
        }
    }
}
