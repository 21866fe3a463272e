//! Fork on a kernel that shares pinned pages with the child (before Linux 5.12).
//!
//! There the parent's next store moves it to a new page, and leaves the old one to the device and the child. libibverbs
//! would hide pinned pages from the child, which then lacks whatever lies beside a buffer, even its own stack. We hide
//! nothing. Instead the child moves to copies of the pages in use, so that neither it nor the device can harm the other.
//! A source then keeps its bytes. A target's are lost, which its lease reports, and no older registration is reused.

use crate::process::{self, Process};
use std::cell::Cell;
use std::hint::black_box;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::{MutexGuard, Once};

thread_local! {
    /// The lock is held across a fork. Without a destructor, this works even in a thread that is ending.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Process>>>> = const { Cell::new(None) };
}

pub fn watch() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the handlers may run on any thread, and the C library removes them if this code is unloaded.
    INSTALLED.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
}

extern "C" fn before() {
    HELD.set(Some(ManuallyDrop::new(process::lock())));
}

extern "C" fn in_parent() {
    let Some(mut process) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    process.forks += 1;
    for (_, open) in process.devices.iter_mut().filter(|(_, open)| !open.device.copies_on_fork()) {
        open.table.forget(&(0..usize::MAX));
    }
}

extern "C" fn in_child() {
    let Some(process) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    let shared = process.devices.iter().filter(|(_, open)| !open.device.copies_on_fork());
    let pinned = merged(shared.flat_map(|(_, open)| open.table.pages_in_use()).collect());
    if pinned.is_empty() {
        return;
    }
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    for mapping in String::from_utf8_lossy(&maps).lines().filter_map(private_data) {
        let first = pinned.partition_point(|pages| pages.end <= mapping.start);
        for pages in pinned[first..].iter().take_while(|pages| pages.start < mapping.end) {
            step_aside_and_copy(pages.start.max(mapping.start), pages.end.min(mapping.end));
        }
    }
}

/// In order, and without overlaps.
fn merged(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let joins = next.start <= kept.end;
        if joins {
            kept.end = kept.end.max(next.end);
        }
        joins
    });
    ranges
}

/// The addresses in a line of `/proc/self/maps`, if a store to them would copy a page.
fn private_data(line: &str) -> Option<Range<usize>> {
    let (start, end) = line.split_once(" rw-p ")?.0.split_once('-')?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}

/// The pages may hold this very stack, so it descends until the frames that will change lie below them.
#[inline(never)]
fn step_aside_and_copy(start: usize, end: usize) {
    let step = [0_u8; 512];
    if (start..end + step.len()).contains(&black_box(&step).as_ptr().addr()) {
        step_aside_and_copy(start, end);
    } else {
        copy_in_place(start, end - start);
    }
    black_box(&step);
}

#[inline(never)]
fn copy_in_place(start: usize, len: usize) {
    let access = (libc::PROT_READ | libc::PROT_WRITE) as usize;
    let anonymous = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as usize;
    let onto = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
    // SAFETY: the pages are readable, and the child has one thread, whose frames lie elsewhere, so every byte keeps its
    // value. These are bare system calls, since a memory hook may want a lock that a thread of the parent held.
    unsafe {
        let copy = libc::syscall(libc::SYS_mmap, 0_usize, len, access, anonymous, -1_isize, 0_usize);
        if copy == -1 {
            return;
        }
        libc::memcpy(with_exposed_provenance_mut(copy as usize), with_exposed_provenance(start), len);
        if libc::syscall(libc::SYS_mremap, copy, len, len, onto, start) == -1 {
            libc::syscall(libc::SYS_munmap, copy, len);
        }
    }
}
