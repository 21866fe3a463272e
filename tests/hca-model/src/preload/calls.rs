//! What a test may call, and the progress functions that step the card for an unmodified program.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::Ordering::Relaxed;

use super::hooks::hidden;
use super::link;
use crate::message;

fn control(line: &[u8]) -> i64 {
    let mut text = [0; 1024];
    let socket = link::folder().and_then(|folder| message::connect(folder).ok());
    let Some(Ok(answer)) = socket.map(|socket| message::call(socket, message::CONTROL, line, None, &mut text)) else {
        return -1;
    };
    if answer.status < 0 {
        eprintln!("hca-model: {}", String::from_utf8_lossy(&text[..answer.text_len]));
    }
    answer.status.max(-1)
}

#[unsafe(no_mangle)]
extern "C" fn hca_model_step() {
    link::step();
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hca_model_control(line: *const c_char) -> c_int {
    // SAFETY: the caller passes a C string.
    control(unsafe { CStr::from_ptr(line) }.to_bytes()).min(0) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hca_model_counter(name: *const c_char) -> i64 {
    // SAFETY: the caller passes a C string.
    control(&[b"counter ", unsafe { CStr::from_ptr(name) }.to_bytes()].concat())
}

fn progress() {
    if link::STEP_ON_PROGRESS.load(Relaxed) {
        link::step();
    }
}

/// Finds a function even in a library that was opened with `RTLD_LOCAL`, where `RTLD_NEXT` does not look.
fn find(name: &CStr, libraries: &[&CStr]) -> *mut c_void {
    // SAFETY: the names are C strings, and `RTLD_NOLOAD` runs no code.
    unsafe {
        let open = libraries.iter().map(|library| libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD));
        let places = open.filter(|library| !library.is_null()).chain([libc::RTLD_NEXT]);
        places.map(|place| libc::dlsym(place, name.as_ptr())).find(|found| !found.is_null()).unwrap_or_default()
    }
}

/// Open MPI 5 returns a count and 4 returns nothing, which its callers do not read.
#[unsafe(no_mangle)]
unsafe extern "C" fn opal_progress() -> c_int {
    progress();
    hidden!(find(c"opal_progress", &[c"libopen-pal.so.40", c"libopen-pal.so.80"]), fn() -> c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_progress(worker: *mut c_void) -> c_uint {
    progress();
    hidden!(find(c"ucp_worker_progress", &[c"libucp.so.0"]), fn(worker: *mut c_void) -> c_uint)
}
