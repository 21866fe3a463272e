//! Windows take only packed host memory. Any other buffer is packed at an operation's start, or unpacked at its end.
#![allow(unsafe_code)]

use std::ffi::c_int;

use rustmx_engine::Buffer;
use rustmx_window::Windows;

use crate::buffer::MpiBuffer;
use crate::courier;
use crate::host::{Ending, Request, Status};
use crate::state::{Shim, with};

/// What an operation's ticket points to.
pub struct Staged {
    pub data: Vec<u8>,
    pub result: Vec<u8>,
    pub destination: Option<MpiBuffer>,
    pub request: *mut Request,
}

/// Unpacks every result that is ready, under the lock, so that no thread's flush returns before that.
fn take_released(shim: &mut Shim) -> Vec<(*mut Request, Ending)> {
    let mut ended = Vec::new();
    shim.engine.fabric().with_guest(|windows: &mut Windows, _| {
        while let Some((ticket, succeeded)) = windows.next_released() {
            // SAFETY: `rustmx_window_issue` made the ticket, and it comes back once.
            let staged = unsafe { Box::<Staged>::from_raw(std::ptr::with_exposed_provenance_mut(ticket as usize)) };
            if let Some(mut destination) = staged.destination.filter(|_| succeeded) {
                destination.unpack(0, &staged.result);
            }
            if !staged.request.is_null() {
                ended.push((staged.request, if succeeded { Ending::Sent } else { Ending::Failed }));
            }
        }
    });
    ended
}

/// Open MPI's progress calls it while there are windows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_progress() -> c_int {
    // SAFETY: the caller is inside an MPI call. Each request has waited for this, and nothing is borrowed as it ends.
    unsafe {
        let (ended, owes) = with(|shim| (take_released(shim), shim.engine.owes()));
        if owes {
            courier::summon();
        }
        for &(request, ending) in &ended {
            ((*request).end)(request, ending, Status { source: 0, tag: 0, len: 0 }, true);
        }
        ended.len() as c_int
    }
}
