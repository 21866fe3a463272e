//! A bounded cache of what is slow to make for an allocation. It goes by the allocation's id, so it never gives what was
//! made for earlier memory at the same address.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cuda::Allocation;

/// Far more than the buffers of a halo exchange, and few enough to search one by one.
const MOST_ENTRIES: usize = 128;

/// The address space that an allocation lies in, and whom the value serves.
pub type Scope = [u64; 3];

struct Entry<V> {
    scope: Scope,
    allocation: Allocation,
    value: Arc<V>,
    used: Instant,
}

/// Least recently used first. A value outlives its entry for as long as a transfer holds it.
pub struct Kept<V>(Vec<Entry<V>>);

impl<V> Kept<V> {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// Before it makes a value, it drops those of freed memory at the same addresses, and enough others to keep within
    /// `most_bytes`. So a longer allocation than that is kept alone.
    pub fn get(
        &mut self,
        scope: Scope,
        allocation: &Allocation,
        most_bytes: usize,
        make: impl FnOnce() -> V,
    ) -> Arc<V> {
        let value = match self.0.iter().rposition(|entry| entry.scope == scope && entry.allocation == *allocation) {
            Some(place) => self.0.remove(place).value,
            None => {
                let range = &allocation.range;
                let overlaps = |other: &Allocation| other.range.start < range.end && range.start < other.range.end;
                self.0.retain(|entry| entry.scope != scope || !overlaps(&entry.allocation));
                let bytes = |all: &[Entry<V>]| {
                    all.iter().fold(range.len(), |sum, it| sum.saturating_add(it.allocation.range.len()))
                };
                while !self.0.is_empty() && (self.0.len() >= MOST_ENTRIES || bytes(&self.0) > most_bytes) {
                    self.0.remove(0);
                }
                Arc::new(make())
            }
        };
        self.0.push(Entry { scope, allocation: allocation.clone(), value: value.clone(), used: Instant::now() });
        value
    }

    pub fn drop_idle(&mut self, longest: Duration) {
        self.0.retain(|entry| entry.used.elapsed() < longest);
    }

    pub fn drop_if(&mut self, unwanted: impl Fn(Scope, &Arc<V>) -> bool) {
        self.0.retain(|entry| !unwanted(entry.scope, &entry.value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(kept: &mut Kept<u64>, owner: u64, id: u64, range: std::ops::Range<usize>, value: u64) -> u64 {
        *kept.get([owner, 0, 0], &Allocation { id, range }, 1000, || value)
    }

    #[test]
    fn a_reused_address_gets_a_new_value_and_ends_only_its_owners_old_one() {
        let mut kept = Kept::new();
        assert_eq!(
            [get(&mut kept, 1, 7, 0..10, 1), get(&mut kept, 2, 7, 0..10, 2), get(&mut kept, 1, 7, 0..10, 3)],
            [1, 2, 1]
        );
        assert_eq!(
            [get(&mut kept, 1, 8, 0..10, 4), get(&mut kept, 1, 9, 9..20, 5), get(&mut kept, 2, 7, 0..10, 6)],
            [4, 5, 2]
        );
        assert_eq!(kept.0.len(), 2);
    }

    #[test]
    fn it_is_bounded_in_number_and_in_bytes_but_keeps_the_newest() {
        for (len, expected) in [(1, MOST_ENTRIES), (300, 3), (5000, 1)] {
            let mut kept = Kept::new();
            (0..500).for_each(|id| _ = get(&mut kept, 0, id as u64, id * len..(id + 1) * len, 1));
            assert_eq!((kept.0.len(), get(&mut kept, 0, 499, 499 * len..500 * len, 2)), (expected, 1));
        }
    }
}
