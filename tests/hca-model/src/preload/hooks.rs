//! The libc functions through which libibverbs reaches the kernel.
//!
//! `open` and `ioctl` are variadic in C. On x86-64 and AArch64 Linux an optional integer travels where a fixed one does.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_ulong, c_void};
use std::os::unix::ffi::OsStrExt;

use rustix::io::Errno;

use super::link;
use crate::abi::{MODEL_VERBS_IOCTL, ib_uverbs_ioctl_hdr};
use crate::message::{DEVICE_MAJOR, FIRST_DEVICE_MINOR};

/// Calls the definition that ours hides, which `$find` looks up on first use.
macro_rules! hidden {
    ($find:expr, fn($($value:ident: $kind:ty),*) -> $result:ty) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        static FOUND: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
        // SAFETY: the symbol has this signature, and gets the arguments that our own caller vouched for.
        unsafe {
            if FOUND.load(Relaxed).is_null() {
                FOUND.store($find, Relaxed);
            }
            let function: Option<unsafe extern "C" fn($($kind),*) -> $result> = std::mem::transmute(FOUND.load(Relaxed));
            function.expect("a function that the card model wraps is missing")($($value),*)
        }
    }};
}
pub(super) use hidden;

/// Defines each name as a C function. In the body, `$next` calls libc's function of that name.
macro_rules! hook {
    ($($name:ident)+, $arguments:tt -> $result:ty, |$next:ident| $body:expr) => {
        $(hook!(@one $name, $arguments -> $result, |$next| $body);)+
    };
    (@one $name:ident, ($($value:ident: $kind:ty),*) -> $result:ty, |$next:ident| $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($value: $kind),*) -> $result {
            let $next = |$($value: $kind),*| hidden!(
                libc::dlsym(libc::RTLD_NEXT, concat!(stringify!($name), "\0").as_ptr().cast()),
                fn($($value: $kind),*) -> $result
            );
            $body
        }
    };
}

fn fail(error: Errno) -> c_int {
    // SAFETY: errno is this thread's own.
    unsafe { *libc::__errno_location() = error.raw_os_error() };
    -1
}

enum Place {
    Device(u8),
    /// A device that this process does not see.
    Absent,
    /// UCX reads `/sys/class/infiniband` whatever `SYSFS_PATH` says.
    Moved(CString),
    Elsewhere,
}

fn place(path: *const c_char) -> Place {
    if path.is_null() {
        return Place::Elsewhere;
    }
    // SAFETY: libc's callers pass a C string.
    let path = unsafe { CStr::from_ptr(path) }.to_bytes();
    if let Some(number) = path.strip_prefix(b"/dev/infiniband/uverbs") {
        let index = str::from_utf8(number).ok().and_then(|number| number.parse().ok());
        return index.filter(|&index| is_visible(index)).map_or(Place::Absent, Place::Device);
    }
    if path.starts_with(b"/sys/class/infiniband")
        && let Some(folder) = link::folder()
    {
        return CString::new([folder.as_os_str().as_bytes(), path].concat()).map_or(Place::Elsewhere, Place::Moved);
    }
    Place::Elsewhere
}

fn is_visible(index: u8) -> bool {
    let name = format!("mlx5_{index}");
    let chosen = |list: String| list.split([',', ' ']).any(|entry| entry.eq_ignore_ascii_case(&name));
    link::folder().is_some_and(|folder| folder.join("sys/class/infiniband").join(&name).exists())
        && std::env::var("HCA_MODEL_DEVICES").map_or(true, chosen)
}

/// Serves a call that takes a path.
fn by_path(path: *const c_char, device: impl FnOnce(u8) -> c_int, next: impl FnOnce(*const c_char) -> c_int) -> c_int {
    match place(path) {
        Place::Device(index) => device(index),
        Place::Absent => fail(Errno::NOENT),
        Place::Moved(path) => next(path.as_ptr()),
        Place::Elsewhere => next(path),
    }
}

fn by_sysfs_path<T>(path: *const c_char, next: impl FnOnce(*const c_char) -> T) -> T {
    if let Place::Moved(path) = place(path) { next(path.as_ptr()) } else { next(path) }
}

fn describe(index: u8, status: *mut libc::stat) -> c_int {
    // SAFETY: the caller gave room for a `stat`, in which zeros are valid.
    let status = unsafe {
        status.write_bytes(0, 1);
        &mut *status
    };
    status.st_mode = libc::S_IFCHR | 0o666;
    status.st_rdev = libc::makedev(DEVICE_MAJOR, FIRST_DEVICE_MINOR + u32::from(index));
    0
}

hook!(open open64, (path: *const c_char, flags: c_int, mode: c_uint) -> c_int, |next| {
    by_path(path, |index| link::open(index).unwrap_or_else(fail), |path| next(path, flags, mode))
});

hook!(stat stat64, (path: *const c_char, status: *mut libc::stat) -> c_int, |next| {
    by_path(path, |index| describe(index, status), |path| next(path, status))
});

hook!(access, (path: *const c_char, mode: c_int) -> c_int, |next| by_path(path, |_| 0, |path| next(path, mode)));

hook!(fopen fopen64, (path: *const c_char, mode: *const c_char) -> *mut c_void, |next| {
    by_sysfs_path(path, |path| next(path, mode))
});

hook!(opendir, (path: *const c_char) -> *mut c_void, |next| by_sysfs_path(path, next));

hook!(fstat fstat64, (file: c_int, status: *mut libc::stat) -> c_int, |next| {
    link::find(file).map_or_else(|| next(file, status), |link| describe(link.device(), status))
});

hook!(write, (file: c_int, bytes: *const u8, len: usize) -> isize, |next| {
    let Some(link) = link::find(file) else { return next(file, bytes, len) };
    // SAFETY: the caller lends `len` bytes.
    let command = unsafe { std::slice::from_raw_parts(bytes, len) };
    link.command(command).map_or_else(|error| fail(error) as isize, |()| len as isize)
});

hook!(ioctl, (file: c_int, request: c_ulong, argument: *mut c_void) -> c_int, |next| {
    let Some(link) = link::find(file) else { return next(file, request, argument) };
    if request != MODEL_VERBS_IOCTL {
        return fail(Errno::NOTTY);
    }
    // SAFETY: this request's argument is a header, which gives its own length with that of its attributes.
    let bytes = unsafe {
        std::slice::from_raw_parts(argument.cast(), (*argument.cast::<ib_uverbs_ioctl_hdr>()).length.into())
    };
    link.ioctl(bytes).map_or_else(fail, |()| 0)
});

hook!(close, (file: c_int) -> c_int, |next| {
    if let Some(link) = link::find(file) {
        link.close();
    }
    next(file)
});

// libibverbs asks netlink before sysfs, and would find the host's devices in place of the model's.
hook!(socket, (family: c_int, kind: c_int, protocol: c_int) -> c_int, |next| {
    let is_rdma = family == libc::AF_NETLINK && protocol == libc::NETLINK_RDMA;
    if is_rdma { fail(Errno::PROTONOSUPPORT) } else { next(family, kind, protocol) }
});
