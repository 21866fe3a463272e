//! A compiled layout.

use crate::layout::Entry;
use crate::{Error, Layout, MAX_DEPTH};

/// A layout ready to copy.
#[derive(Debug)]
pub struct Plan {
    entries: Vec<Entry>,
    size: usize,
    extent: isize,
}

fn size_of_all(entries: &[Entry]) -> Option<usize> {
    entries.iter().try_fold(0usize, |sum, entry| {
        sum.checked_add(match entry {
            Entry::Blocks { len, count, .. } => len.checked_mul(*count)?,
            Entry::Repeat { count, body, .. } => size_of_all(body)?.checked_mul(*count)?,
        })
    })
}

/// Visits the runs of the `left` bytes that follow the first `skip`.
fn walk(entries: &[Entry], at: isize, skip: &mut usize, left: &mut usize, visit: &mut impl FnMut(isize, usize)) {
    for entry in entries {
        let (each, count, stride) = match entry {
            Entry::Blocks { len, count, stride, .. } => (*len, *count, *stride),
            Entry::Repeat { count, stride, body } => (size_of_all(body).unwrap_or(0), *count, *stride),
        };
        if *skip >= each * count {
            *skip -= each * count;
            continue;
        }
        let first = *skip / each;
        *skip %= each;
        for index in first..count {
            if *left == 0 {
                return;
            }
            let at = at.wrapping_add(stride.wrapping_mul(index as isize));
            match entry {
                Entry::Blocks { offset, .. } => {
                    let len = (each - *skip).min(*left);
                    visit(at.wrapping_add(*offset).wrapping_add(*skip as isize), len);
                    (*skip, *left) = (0, *left - len);
                }
                Entry::Repeat { body, .. } => walk(body, at, skip, left, visit),
            }
        }
    }
}

impl Plan {
    /// Compiles `layout`, whose elements lie `extent` bytes apart.
    pub fn compile(layout: &Layout, extent: isize) -> Result<Plan, Error> {
        if layout.depth > MAX_DEPTH {
            return Err(Error::TooDeep);
        }
        let size = size_of_all(&layout.entries).ok_or(Error::Overflow)?;
        Ok(Plan { entries: layout.entries.clone(), size, extent })
    }

    /// Packed bytes per element.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The heap bytes that this plan holds.
    pub fn footprint(&self) -> usize {
        size_of_val(self.entries.as_slice())
    }

    fn runs(&self, position: usize, mut left: usize, mut visit: impl FnMut(isize, usize)) {
        let Some(mut element) = position.checked_div(self.size) else { return };
        let mut skip = position % self.size;
        while left > 0 {
            walk(&self.entries, self.extent.wrapping_mul(element as isize), &mut skip, &mut left, &mut visit);
            element += 1;
        }
    }

    /// Fills `out` with the message's bytes from `position` on.
    ///
    /// # Safety
    /// Those bytes must be readable at their offsets from `base`.
    pub unsafe fn pack_raw(&self, base: *const u8, position: usize, out: &mut [u8]) {
        let mut to = out.as_mut_ptr();
        // SAFETY: the caller vouches for the layout's bytes, and the runs add up to `out`.
        self.runs(position, out.len(), |offset, len| unsafe {
            to.copy_from_nonoverlapping(base.wrapping_offset(offset), len);
            to = to.add(len);
        });
    }

    /// Stores `bytes` as the message's bytes from `position` on.
    ///
    /// # Safety
    /// Those bytes must be writable at their offsets from `base`.
    pub unsafe fn unpack_raw(&self, base: *mut u8, position: usize, bytes: &[u8]) {
        let mut from = bytes.as_ptr();
        // SAFETY: the caller vouches for the layout's bytes, and the runs add up to `bytes`.
        self.runs(position, bytes.len(), |offset, len| unsafe {
            from.copy_to_nonoverlapping(base.wrapping_offset(offset), len);
            from = from.add(len);
        });
    }
}
