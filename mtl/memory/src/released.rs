//! A log of the address ranges that the process has given up. The caches read it before they look anything up.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A reader that falls further behind forgets everything. That is safe, and rare in a program that also communicates.
const SLOTS: u64 = 1024;
/// No page is smaller than 4 KiB, so the low bits of an address are free to hold the lap on which it was written.
const LAP_BITS: u64 = 0xfff;

struct Log {
    written: AtomicU64,
    /// The first and last page of a range. Each word bears its own lap, so a reader can tell a torn pair.
    slots: [[AtomicU64; 2]; SLOTS as usize],
}

static LOG: Log = Log::new();

/// Reports that these addresses may now mean other pages. It allocates nothing and takes no
/// lock, so it may be called from inside `free` or `munmap`, on any thread.
pub fn memory_released(address: usize, len: usize) {
    LOG.write(address, len);
}

/// Changes with every release, and costs one load.
pub fn count() -> u64 {
    LOG.written.load(Relaxed)
}

impl Log {
    const fn new() -> Self {
        Self { written: AtomicU64::new(0), slots: [const { [const { AtomicU64::new(0) }; 2] }; SLOTS as usize] }
    }

    /// The first lap is 1, since 0 is what an unwritten slot holds.
    fn slot(&self, ticket: u64) -> (&[AtomicU64; 2], u64) {
        (&self.slots[(ticket % SLOTS) as usize], (ticket / SLOTS + 1) & LAP_BITS)
    }

    // Relaxed is enough: whoever reuses the memory has synchronised with the thread that released it.
    fn write(&self, address: usize, len: usize) {
        let Some(extent) = len.checked_sub(1) else { return };
        let (slot, lap) = self.slot(self.written.fetch_add(1, Relaxed));
        for (word, address) in slot.iter().zip([address, address.saturating_add(extent)]) {
            word.store(address as u64 & !LAP_BITS | lap, Relaxed);
        }
    }

    #[inline]
    fn read(&self, cursor: &mut u64) -> Option<Range<usize>> {
        let written = self.written.load(Relaxed);
        if *cursor == written {
            return None;
        }
        let (slot, lap) = self.slot(*cursor);
        let [first, last] = [slot[0].load(Relaxed), slot[1].load(Relaxed)];
        if written - *cursor > SLOTS || first & LAP_BITS != lap || last & LAP_BITS != lap {
            // Overwritten, or still being written.
            *cursor = written;
            return Some(0..usize::MAX);
        }
        *cursor += 1;
        Some((first & !LAP_BITS) as usize..((last | LAP_BITS) as usize).saturating_add(1))
    }
}

pub struct Reader(u64);

impl Reader {
    pub const fn new() -> Self {
        Self(0)
    }

    /// A range that covers the next one released.
    #[inline]
    pub fn next(&mut self) -> Option<Range<usize>> {
        LOG.read(&mut self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_read_in_whole_pages_on_every_lap() {
        let (log, mut cursor) = (Log::new(), 0);
        log.write(0x5000, 0);
        for turn in 0..(SLOTS * (LAP_BITS + 3)) as usize {
            log.write((turn << 12) + 0xfff, 2);
            assert_eq!(log.read(&mut cursor), Some(turn << 12..(turn + 2) << 12));
            assert_eq!(log.read(&mut cursor), None);
        }
        log.write(0x3000, usize::MAX);
        assert_eq!(log.read(&mut cursor), Some(0x3000..usize::MAX));
    }

    #[test]
    fn an_overflow_or_an_unfinished_write_releases_everything() {
        let (log, mut cursor) = (Log::new(), 0);
        (0..=SLOTS).for_each(|_| log.write(0x1000, 1));
        assert_eq!([log.read(&mut cursor), log.read(&mut cursor)], [Some(0..usize::MAX), None]);
        log.written.fetch_add(1, Relaxed);
        assert_eq!([log.read(&mut cursor), log.read(&mut cursor)], [Some(0..usize::MAX), None]);
    }

    #[test]
    fn no_range_is_missed_while_other_threads_write() {
        let log = Log::new();
        std::thread::scope(|threads| {
            for thread in 1..=3_usize {
                let log = &log;
                threads.spawn(move || {
                    let mut cursor = 0;
                    for turn in 0..50_000 {
                        let address = thread << 40 | turn << 12;
                        log.write(address, 1);
                        let seen = std::iter::from_fn(|| log.read(&mut cursor)).filter(|gone| gone.contains(&address));
                        assert!(seen.count() > 0);
                    }
                });
            }
        });
    }
}
