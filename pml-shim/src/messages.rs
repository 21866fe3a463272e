//! The C half's calls that move messages.
//!
//! Each is made inside an MPI call, and a pointer that one is given stays valid until its request ends. Those are the
//! promises that every `SAFETY` here rests on.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;

use rustmx_engine::{Buffer, Envelope, MessageId, Mode, Pattern, ReceiveId, SendId};
use rustmx_transport::{PeerId, PeerName, Stores};

use crate::buffer::{MpiBuffer, plan_for};
use crate::completion::{progress, run};
use crate::courier;
use crate::host::{Communicator, Layout, Request, Status, host};
use crate::state::with;

/// A message's envelope, or a receive's pattern with -1 for any source or tag.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Label {
    pub context: u32,
    pub source: u32,
    pub tag: i32,
}

impl Label {
    fn envelope(self) -> Envelope {
        Envelope { context: self.context, source: self.source, tag: self.tag }
    }

    fn pattern(self) -> Pattern {
        Pattern { context: self.context, source: self.source, tag: self.tag }
    }
}

/// The bytes of a message, or the origin of its layout.
#[repr(C)]
pub struct Data {
    pub base: *mut u8,
    pub len: usize,
    /// Null if the bytes are contiguous, and the host's.
    pub layout: *mut Layout,
}

#[repr(C)]
pub enum Probed {
    Nothing,
    Found,
    SourceFailed,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_peer(name: u64) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { with(|shim| shim.engine.peer(PeerName(name)).0) }
}

/// False if another communicator has that context. The communicator keeps its groups until the context is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_open_context(context: u32, communicator: Communicator) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        with(|shim| {
            let free = !shim.engine.is_open(context);
            if free {
                shim.engine.open_context(context, Box::new(communicator));
            }
            free
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_close_context(context: u32) {
    // SAFETY: the caller's promise.
    unsafe { run(|shim| shim.engine.close_context(context)) }
}

/// Open MPI may yield the core if this returns zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_progress() -> c_int {
    // SAFETY: the caller's promise.
    unsafe { progress() as c_int }
}

/// Takes in all that has arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_drain() {
    // SAFETY: the caller's promise.
    unsafe { run(|shim| shim.engine.drain()) }
}

/// # Safety
/// There are `len` bytes at `base`, which may be null if there are none.
#[inline(always)]
unsafe fn try_send(peer: u32, envelope: Envelope, base: *const u8, len: usize) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let payload = if len == 0 { &[][..] } else { std::slice::from_raw_parts(base, len) };
        with(
            #[inline(always)]
            move |shim| shim.engine.try_send(PeerId(peer), envelope, payload),
        )
    }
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
    // SAFETY: the caller's promise.
    unsafe { try_send(peer, Envelope { context, source, tag }, base, len) }
}

/// The same for data with a layout, which is left at its start unless the message has gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_try_send_packed(peer: u32, label: Label, data: &Data) -> bool {
    // SAFETY: the caller's promise, and only a receive's request is used.
    unsafe {
        with(|shim| {
            let mut buffer = MpiBuffer::new(data.base, data.len, data.layout, null_mut(), &mut shim.plans);
            shim.engine.try_send_packed(PeerId(peer), label.envelope(), &mut buffer)
        })
    }
}

/// Packs all of the data, wherever it lies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_pack(data: &Data, out: *mut u8) {
    // SAFETY: the caller's promise, and it has room for the data, of which there is some.
    unsafe {
        let out = std::slice::from_raw_parts_mut(out, data.len);
        with(|shim| {
            MpiBuffer::new(data.base, data.len, data.layout, null_mut(), &mut shim.plans).pack(0, out, Stores::Cached)
        });
    }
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
    // SAFETY: the caller's promise, and nothing is borrowed during the wait.
    unsafe {
        if try_send(peer, Envelope { context, source, tag }, base, len) {
            0
        } else {
            (host().send_and_wait)(peer, context, source, tag, base, len)
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_send(peer: u32, label: Label, synchronous: bool, data: &Data, request: *mut Request) {
    let mode = if synchronous { Mode::Synchronous } else { Mode::Standard };
    // SAFETY: the caller's promise. The id is stored before any thread can end the request.
    unsafe {
        let owes = run(|shim| {
            let buffer = MpiBuffer::new(data.base, data.len, data.layout, request, &mut shim.plans);
            (*request).id = shim.engine.send(PeerId(peer), label.envelope(), mode, buffer).0;
            shim.engine.owes()
        });
        // The receiver may be waiting to hear that it can fetch the payload itself.
        if owes {
            courier::summon();
        }
    }
}

/// Notes that the program will not wait for a send, which must then finish without it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_detach(request: *const Request) {
    // SAFETY: the caller's promise. If the send has ended meanwhile, its id names nothing.
    unsafe {
        let owes = with(|shim| {
            shim.engine.detach(SendId((*request).id));
            shim.engine.owes()
        });
        if owes {
            courier::summon();
        }
    }
}

/// Does now what each start of a persistent request would otherwise check for. `peer` is null for a wildcard.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_prepare(peer: Option<&u32>, data: &Data) {
    // SAFETY: the caller's promise, and the buffer is not kept.
    unsafe {
        run(|shim| match peer {
            _ if data.layout.as_ref().is_some_and(|layout| layout.gpu != 0) => {}
            _ if !data.layout.is_null() => drop(plan_for(data.layout, usize::MAX, &mut shim.plans)),
            Some(&peer) => shim.engine.prepare(PeerId(peer), &MpiBuffer::contiguous(data.base, data.len, null_mut())),
            None => {}
        });
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_receive(label: Label, data: &Data, request: *mut Request) {
    // SAFETY: as in `rustmx_send`.
    unsafe {
        run(|shim| {
            let buffer = MpiBuffer::new(data.base, data.len, data.layout, request, &mut shim.plans);
            (*request).id = shim.engine.receive(label.pattern(), buffer).0;
        });
    }
}

/// The same for contiguous memory, with few enough arguments to pass in registers. Returns Open MPI's code for
/// success, so that the caller can end with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_receive_bytes(
    context: u32,
    source: u32,
    tag: i32,
    base: *mut u8,
    len: usize,
    request: *mut Request,
) -> c_int {
    // SAFETY: as in `rustmx_send`.
    unsafe {
        run(
            #[inline(always)]
            move |shim| {
                let buffer = MpiBuffer::contiguous(base, len, request);
                (*request).id = shim.engine.receive(Pattern { context, source, tag }, buffer).0;
            },
        );
    }
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_receive_claimed(message: u64, data: &Data, request: *mut Request) {
    // SAFETY: as in `rustmx_send`.
    unsafe {
        run(|shim| {
            let buffer = MpiBuffer::new(data.base, data.len, data.layout, request, &mut shim.plans);
            (*request).id = shim.engine.receive_claimed(MessageId(message), buffer).0;
        });
    }
}

/// Claims what it finds if there is a place for the message's id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_probe(label: Label, status: &mut Status, message: Option<&mut u64>) -> Probed {
    // SAFETY: the caller's promise.
    unsafe {
        run(|shim| {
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
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_cancel(request: *const Request, is_send: bool) {
    // SAFETY: the user holds the request. If it has completed meanwhile, its id names nothing.
    unsafe {
        run(|shim| {
            let id = (*request).id;
            if is_send { shim.engine.cancel_send(SendId(id)) } else { shim.engine.cancel_receive(ReceiveId(id)) }
        });
    }
}
