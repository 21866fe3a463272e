//! Storage for operations in flight, named by handles that go stale instead of dangling.

use std::num::NonZeroU64;

/// A slot and the generation of its tenant. Handles travel on the wire, so any value may come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
// Aligned as its halves are, so that it packs tightly into each peer's record.
#[repr(Rust, packed(4))]
pub struct Handle(NonZeroU64);

impl Handle {
    pub fn from_bits(bits: u64) -> Option<Self> {
        NonZeroU64::new(bits).map(Self)
    }

    pub fn bits(self) -> u64 {
        self.0.get()
    }

    pub fn slot(self) -> u32 {
        self.bits() as u32
    }

    fn new(slot: u32, generation: u32) -> Self {
        // Generations are odd, so the top half is never zero.
        Self(NonZeroU64::new(u64::from(generation | 1) << 32 | u64::from(slot)).expect("an odd generation"))
    }

    /// No other of the slab's last 2^31 tenants has it.
    pub fn generation(self) -> u32 {
        (self.bits() >> 32) as u32
    }
}

/// Tables that grew past this many entries are given back when they empty; smaller ones would only regrow.
pub const KEPT_ENTRIES: usize = 1 << 16;

const NO_SLOT: u32 = u32::MAX;

struct Entry<T> {
    /// The tenant's generation, or else the next free slot.
    mark: u32,
    value: Option<T>,
}

pub struct Slab<T> {
    entries: Vec<Entry<T>>,
    free: u32,
    len: usize,
    generation: u32,
    peak: usize,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), free: NO_SLOT, len: 0, generation: 1, peak: 0 }
    }
}

impl<T> Slab<T> {
    pub fn insert(&mut self, value: T) -> Handle {
        self.insert_and_lend(value).0
    }

    #[inline(always)]
    pub fn insert_and_lend(&mut self, value: T) -> (Handle, &mut T) {
        if self.free as usize >= self.entries.len() {
            self.grow();
        }
        let slot = self.free;
        let entry = &mut self.entries[slot as usize];
        self.generation = self.generation.wrapping_add(2);
        self.free = std::mem::replace(&mut entry.mark, self.generation);
        self.len += 1;
        let handle = Handle::new(slot, self.generation);
        // A free entry holds `None`, and saying so spares the short path its drop code.
        std::mem::forget(entry.value.take());
        (handle, entry.value.insert(value))
    }

    /// The handle that the next `insert` will give.
    pub fn next_handle(&self) -> Handle {
        Handle::new(self.free.min(self.entries.len() as u32), self.generation.wrapping_add(2))
    }

    #[cold]
    fn grow(&mut self) {
        self.free = u32::try_from(self.entries.len()).expect("memory ends before 2^32 operations");
        self.entries.push(Entry { mark: NO_SLOT, value: None });
        self.peak = self.peak.max(self.entries.len());
    }

    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        let entry = self.entries.get_mut(handle.slot() as usize)?;
        entry.value.as_mut().filter(|_| entry.mark == handle.generation())
    }

    #[inline]
    pub fn remove(&mut self, handle: Handle) -> Option<T> {
        self.get_mut(handle)?;
        Some(self.take(handle.slot()))
    }

    /// The tenant of a slot known to have one.
    pub fn at(&mut self, slot: u32) -> (Handle, &mut T) {
        let entry = &mut self.entries[slot as usize];
        (Handle::new(slot, entry.mark), entry.value.as_mut().expect("an occupied slot"))
    }

    /// Empties a slot known to have a tenant.
    #[inline(always)]
    pub fn take(&mut self, slot: u32) -> T {
        let entry = &mut self.entries[slot as usize];
        let value = entry.value.take().expect("an occupied slot");
        entry.mark = std::mem::replace(&mut self.free, slot);
        self.len -= 1;
        value
    }

    /// Lends the tenant of a slot known to have one, and takes it out if `spent` says so.
    #[inline(always)]
    pub fn take_if(&mut self, slot: u32, spent: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let entry = &mut self.entries[slot as usize];
        if !spent(entry.value.as_mut().expect("an occupied slot")) {
            return None;
        }
        entry.mark = std::mem::replace(&mut self.free, slot);
        self.len -= 1;
        entry.value.take()
    }

    /// The handles of the tenants that `picks`, for a caller that goes on to change the slab.
    pub fn handles(&self, picks: impl Fn(&T) -> bool) -> Vec<Handle> {
        self.iter().filter(|(_, value)| picks(value)).map(|(handle, _)| handle).collect()
    }

    /// Gives back what a flood made it take.
    #[inline]
    pub fn trim(&mut self) {
        if self.len == 0 && self.entries.len() > KEPT_ENTRIES {
            (self.entries, self.free) = (Vec::new(), NO_SLOT);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The most that it has held at once.
    pub fn peak(&self) -> usize {
        self.peak
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        (0..)
            .zip(&self.entries)
            .filter_map(|(slot, entry)| Some((Handle::new(slot, entry.mark), entry.value.as_ref()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_handle_misses_the_next_tenant() {
        let mut slab = Slab::default();
        let old = slab.insert("old");
        assert_eq!(slab.remove(old), Some("old"));
        let new = slab.insert("new");
        assert_eq!(new.slot(), old.slot());
        assert_eq!(slab.remove(old), None);
        assert_eq!(slab.remove(new), Some("new"));
    }

    #[test]
    fn a_large_slab_is_given_back_and_its_handles_stay_stale() {
        let mut slab = Slab::default();
        let handles: Vec<_> = (0..=KEPT_ENTRIES).map(|value| slab.insert(value)).collect();
        for &handle in &handles {
            slab.remove(handle).unwrap();
        }
        slab.trim();
        assert_eq!(slab.entries.capacity(), 0);
        slab.insert(7);
        assert_eq!(slab.get_mut(handles[0]), None);
    }

    #[test]
    fn handles_work_across_the_generation_wrap() {
        let mut slab = Slab { generation: u32::MAX - 2, ..Slab::default() };
        let handles = [1, 2, 3].map(|value| slab.insert(value));
        assert_eq!(handles.map(|handle| slab.remove(handle)), [Some(1), Some(2), Some(3)]);
    }
}
