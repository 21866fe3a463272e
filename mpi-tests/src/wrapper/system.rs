//! Process calls that the standard library lacks.

use std::{env::consts::ARCH, io, os::fd::AsRawFd};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Exits without running destructors, which could wait for other ranks.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(code) }
}

pub fn die_by_sigkill() -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!("SIGKILL was ignored")
}

/// Makes single copy fail in every thread of this process, as container runtimes do.
pub fn deny_single_copy() {
    let calls = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev].map(|call| (call, Vec::new()));
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let filter = SeccompFilter::new(calls.into(), SeccompAction::Allow, refuse, ARCH.try_into().unwrap()).unwrap();
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter).unwrap()).unwrap();
    // SAFETY: both lists are empty.
    let copied = unsafe { libc::process_vm_readv(libc::getpid(), std::ptr::null(), 0, std::ptr::null(), 0, 0) };
    assert!(copied < 0, "the seccomp filter has no effect");
}

/// Runs `body` while a forked child lives, which makes this process's pages copy-on-write.
pub fn with_forked_child<T>(body: impl FnOnce() -> T) -> T {
    let (gate, keeper) = io::pipe().unwrap();
    // SAFETY: the child makes only async-signal-safe calls.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::close(keeper.as_raw_fd());
            libc::_exit(libc::read(gate.as_raw_fd(), [0_u8].as_mut_ptr().cast(), 1) as i32);
        }
        child
    };
    assert!(child > 0, "fork: {}", io::Error::last_os_error());
    let result = body();
    drop(keeper);
    let mut status = -1;
    // SAFETY: it writes `status`.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the forked child ended badly");
    result
}

/// The bytes that `malloc` has handed out and not had back, whatever it keeps in reserve.
pub fn heap_in_use() -> usize {
    // SAFETY: it has no preconditions.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}
