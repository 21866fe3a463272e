//! The C half's calls that move messages. A pointer that one is given stays valid until its request completes.

use std::ffi::{c_int, c_void};

use rustmx_engine::{Envelope, MessageId, Mode, Pattern, ReceiveId, SendId};
use rustmx_transport::{PeerId, PeerName};

use crate::buffer::MpiBuffer;
use crate::host::{Request, Status};
use crate::state::{begin, host, run, with};

/// A message's envelope, or a receive's pattern with -1 for any source or tag.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Label {
    pub context: u32,
    pub source: u32,
    pub tag: i32,
}

impl Label {
    #[inline]
    fn envelope(self) -> Envelope {
        Envelope { context: self.context, source: self.source, tag: self.tag }
    }

    #[inline]
    fn pattern(self) -> Pattern {
        Pattern { context: self.context, source: self.source, tag: self.tag }
    }
}

#[repr(u8)]
pub enum Probed {
    Nothing,
    Found,
    SourceFailed,
}

#[unsafe(no_mangle)]
pub extern "C" fn rustmx_peer(name: u64) -> u32 {
    with(|shim| shim.engine.peer(PeerName(name)).0)
}

#[unsafe(no_mangle)]
pub extern "C" fn rustmx_open_context(context: u32) {
    with(|shim| shim.engine.open_context(context));
}

#[unsafe(no_mangle)]
pub extern "C" fn rustmx_close_context(context: u32) {
    run(|shim| shim.engine.close_context(context));
}

#[unsafe(no_mangle)]
pub extern "C" fn rustmx_progress() -> c_int {
    run(
        #[inline(always)]
        // Open MPI may yield the core if we say that nothing has happened.
        |shim| shim.engine.progress() + usize::from(shim.engine.has_completions()),
    ) as c_int
}

/// # Safety
/// There are `len` bytes at `base`, which may be null if there are none.
#[inline(always)]
unsafe fn try_send(peer: u32, envelope: Envelope, base: *const u8, len: usize) -> bool {
    // SAFETY: the caller's promise.
    let payload = if len == 0 { &[][..] } else { unsafe { std::slice::from_raw_parts(base, len) } };
    with(
        #[inline(always)]
        move |shim| shim.engine.try_send(PeerId(peer), envelope, payload),
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_try_send(
    peer: u32,
    context: u32,
    source: u32,
    tag: i32,
    base: *const u8,
    len: usize,
) -> bool {
    // SAFETY: the caller's bytes.
    unsafe { try_send(peer, Envelope { context, source, tag }, base, len) }
}

/// A whole blocking send, so that the caller can end with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_send_bytes(
    peer: u32,
    context: u32,
    source: u32,
    tag: i32,
    base: *mut u8,
    len: usize,
) -> c_int {
    // SAFETY: the caller's bytes, and nothing is borrowed during the wait.
    unsafe {
        if try_send(peer, Envelope { context, source, tag }, base, len) {
            0
        } else {
            (host().send_and_wait)(peer, context, source, tag, base, len)
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_send(
    peer: u32,
    label: Label,
    synchronous: bool,
    base: *mut u8,
    len: usize,
    convertor: *mut c_void,
    request: *mut Request,
) {
    let mode = if synchronous { Mode::Synchronous } else { Mode::Standard };
    // SAFETY: the caller's promise. The id is stored before any thread can complete the request.
    begin(request, |shim| unsafe {
        let buffer = MpiBuffer::new(base, len, convertor, request, &mut shim.plans);
        (*request).id = shim.engine.send(PeerId(peer), label.envelope(), mode, buffer).0;
    });
}

/// Returns Open MPI's code for success, so that the caller can end with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_receive(
    label: Label,
    base: *mut u8,
    len: usize,
    convertor: *mut c_void,
    request: *mut Request,
) -> c_int {
    begin(
        request,
        #[inline(always)]
        // SAFETY: as in `rustmx_send`.
        move |shim| unsafe {
            let buffer = MpiBuffer::new(base, len, convertor, request, &mut shim.plans);
            (*request).id = shim.engine.receive(label.pattern(), buffer).0;
        },
    );
    0
}

/// The same for contiguous memory, with few enough arguments to pass in registers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_receive_bytes(
    context: u32,
    source: u32,
    tag: i32,
    base: *mut u8,
    len: usize,
    request: *mut Request,
) -> c_int {
    begin(
        request,
        #[inline(always)]
        // SAFETY: as in `rustmx_send`.
        move |shim| unsafe {
            (*request).id =
                shim.engine.receive(Pattern { context, source, tag }, MpiBuffer::contiguous(base, len, request)).0;
        },
    );
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_receive_claimed(
    message: u64,
    base: *mut u8,
    len: usize,
    convertor: *mut c_void,
    request: *mut Request,
) {
    // SAFETY: as in `rustmx_send`.
    begin(request, |shim| unsafe {
        let buffer = MpiBuffer::new(base, len, convertor, request, &mut shim.plans);
        (*request).id = shim.engine.receive_claimed(MessageId(message), buffer).0;
    });
}

/// Claims what it finds if there is a place for the message's id.
#[unsafe(no_mangle)]
pub extern "C" fn rustmx_probe(label: Label, status: &mut Status, message: Option<&mut u64>) -> Probed {
    with(|shim| {
        let found = match message {
            None => shim.engine.probe(label.pattern()),
            Some(message) => shim.engine.claim(label.pattern()).map(|(id, status)| {
                *message = id.0;
                status
            }),
        };
        match found {
            Some(found) => *status = Status { source: found.source, tag: found.tag, len: found.len },
            None if shim.engine.failed_source(label.pattern()).is_some() => return Probed::SourceFailed,
            None => return Probed::Nothing,
        }
        Probed::Found
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_cancel(request: *const Request, is_send: bool) {
    run(|shim| {
        // SAFETY: the user holds the request. If it has completed meanwhile, its id names nothing.
        let id = unsafe { (*request).id };
        if is_send { shim.engine.cancel_send(SendId(id)) } else { shim.engine.cancel_receive(ReceiveId(id)) }
    });
}
