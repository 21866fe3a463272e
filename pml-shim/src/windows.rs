//! The C half's calls that make windows and open their epochs.
//!
//! Each is made inside an MPI call, with a window that has been made and not freed. That is the promise that every
//! `SAFETY` here rests on.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use rustmx_fabric::Wire;
use rustmx_transport::PeerName;
use rustmx_window::{Error, Flavor, Handle, Lock, Reduction, Specification, Windows};

use crate::state::{self, with};
use crate::{courier, log};

/// What the C half does for windows. Only `reduce` may be called while the shim is borrowed.
#[repr(C)]
pub struct WindowHost {
    pub poll: unsafe extern "C" fn() -> bool,
    /// These two return Open MPI's code.
    pub all_gather: unsafe extern "C" fn(communicator: *mut c_void, ours: *const u8, len: usize, all: *mut u8) -> c_int,
    pub barrier: unsafe extern "C" fn(communicator: *mut c_void) -> c_int,
    pub reduce: unsafe extern "C" fn(operator: u8, kind: u8, from: *const u8, into: *mut u8, len: usize),
}

static HOST: OnceLock<&WindowHost> = OnceLock::new();

fn host() -> &'static WindowHost {
    HOST.get().expect("a window has been made")
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Window {
    pub id: u32,
    /// Its own, for its collectives.
    pub communicator: *mut c_void,
}

#[repr(C)]
#[allow(dead_code, reason = "made in C")]
pub enum WindowFlavor {
    Created,
    Allocated,
    Dynamic,
}

#[repr(C)]
pub struct WindowPart {
    pub flavor: WindowFlavor,
    pub rank: u32,
    pub ranks: u32,
    pub name: u64,
    /// Filled in for an allocated window.
    pub base: *mut u8,
    pub size: usize,
    pub unit: u32,
    pub single_intrinsic: bool,
}

#[repr(C)]
pub enum Verdict {
    Done,
    Range,
    Sync,
    Flavor,
    NotAttached,
    Type,
    NoMemory,
    Failed,
}

thread_local! {
    static LAST_ERROR: Cell<Option<Error>> = const { Cell::new(None) };
}

pub fn verdict(result: Result<(), Error>) -> Verdict {
    let Err(error) = result else { return Verdict::Done };
    let verdict = match error {
        Error::Range(_) => Verdict::Range,
        Error::Sync(_) => Verdict::Sync,
        Error::Flavor => Verdict::Flavor,
        Error::NotAttached(_) => Verdict::NotAttached,
        Error::Type(_) => Verdict::Type,
        Error::NoMemory => Verdict::NoMemory,
        Error::Lost(_) | Error::Host(_) => Verdict::Failed,
    };
    LAST_ERROR.set(Some(error));
    verdict
}

/// Says why this thread's last call on a window failed.
#[unsafe(no_mangle)]
pub extern "C" fn rustmx_explain_verdict() {
    LAST_ERROR.take().into_iter().for_each(|error| log::say(&error.to_string()));
}

/// Exists only inside an MPI call.
pub struct Caller(*mut c_void);

impl Window {
    /// # Safety
    /// The handle is used only in this MPI call.
    pub unsafe fn handle(&self) -> Handle<Caller> {
        Handle { host: Caller(self.communicator), id: self.id }
    }
}

fn collective(code: c_int) -> Result<(), Error> {
    if code == 0 { Ok(()) } else { Err(Error::Host(code)) }
}

impl rustmx_window::Host for Caller {
    #[inline]
    fn with<R>(&mut self, work: impl FnOnce(&mut Windows, &mut dyn Wire) -> R) -> R {
        // SAFETY: we are inside an MPI call, and windows call nothing that reaches the shim.
        unsafe { with(|shim| shim.engine.fabric().with_guest(work)) }
    }

    fn poll(&mut self) -> bool {
        // SAFETY: nothing is borrowed.
        unsafe { (host().poll)() }
    }

    fn all_gather(&mut self, ours: &[u8], all: &mut [u8]) -> Result<(), Error> {
        // SAFETY: nothing is borrowed, and `all` has room for every rank's.
        collective(unsafe { (host().all_gather)(self.0, ours.as_ptr(), ours.len(), all.as_mut_ptr()) })
    }

    fn barrier(&mut self) -> Result<(), Error> {
        // SAFETY: nothing is borrowed.
        collective(unsafe { (host().barrier)(self.0) })
    }
}

fn reduce(Reduction { operator, element }: Reduction, from: &[u8], into: &mut [u8]) {
    assert_eq!(from.len(), into.len());
    // SAFETY: it keeps to that many bytes of each.
    unsafe { (host().reduce)(operator as u8, element.kind, from.as_ptr(), into.as_mut_ptr(), into.len()) }
}

/// Runs `call`, and then hands back the buffers that it has freed, and sees that no answer is left waiting.
///
/// # Safety
/// The module's promise.
unsafe fn synchronize(window: &Window, call: impl FnOnce(&mut Handle<Caller>) -> Result<(), Error>) -> Verdict {
    // SAFETY: the caller's promise.
    unsafe {
        let result = call(&mut window.handle());
        crate::window_staging::rustmx_window_progress();
        verdict(result)
    }
}

/// `window` has its communicator, and gets its id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_create(
    window: &mut Window,
    part: &mut WindowPart,
    host: &'static WindowHost,
) -> Verdict {
    HOST.get_or_init(|| host);
    let flavor = match part.flavor {
        WindowFlavor::Created => Flavor::Created,
        WindowFlavor::Allocated => Flavor::Allocated,
        WindowFlavor::Dynamic => Flavor::Dynamic,
    };
    // SAFETY: the caller's promise, and MPI's that the program's memory lasts as long as its window.
    unsafe {
        let progress_thread = with(|shim| shim.progress_thread);
        let WindowPart { rank, size, unit, single_intrinsic, .. } = *part;
        let (ranks, name, base) = (part.ranks as usize, PeerName(part.name), part.base.expose_provenance());
        let specification = Specification {
            flavor,
            rank,
            ranks,
            name,
            base,
            size,
            unit,
            single_intrinsic,
            connects_now: progress_thread,
            foreign: reduce,
        };
        verdict(Handle::create(Caller(window.communicator), specification).map(|(handle, base)| {
            (window.id, part.base) = (handle.id, std::ptr::with_exposed_provenance_mut(base));
            if progress_thread {
                state::serve_windows(true);
                courier::summon();
            }
        }))
    }
}

/// The window stays only after `Verdict::Sync`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_free(window: &Window) -> Verdict {
    // SAFETY: the caller's promise.
    unsafe {
        let verdict = synchronize(window, Handle::free);
        if with(|shim| shim.engine.fabric().with_guest(|windows: &mut Windows, _| windows.is_empty())) {
            state::serve_windows(false);
        }
        verdict
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_attach(window: &Window, base: *mut u8, len: usize) -> Verdict {
    // SAFETY: the caller's promise, and MPI's that the memory lasts until it is detached.
    verdict(unsafe { window.handle().attach(base.expose_provenance(), len) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_detach(window: &Window, base: *const u8) -> Verdict {
    // SAFETY: the caller's promise.
    verdict(unsafe { window.handle() }.detach(base.addr()))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_fence(window: &Window, opens: bool) -> Verdict {
    // SAFETY: the caller's promise.
    unsafe { synchronize(window, |handle| handle.fence(opens)) }
}

/// `MPI_Win_post` if it `exposes`, and otherwise `MPI_Win_start`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_open(
    window: &Window,
    exposes: bool,
    ranks: *const u32,
    count: usize,
    unchecked: bool,
) -> Verdict {
    // SAFETY: the caller's promise; and it gives that many ranks of the window.
    unsafe {
        let ranks = std::slice::from_raw_parts(ranks, count).into();
        synchronize(
            window,
            |handle| if exposes { handle.post(ranks, unchecked) } else { handle.start(ranks, unchecked) },
        )
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_complete(window: &Window) -> Verdict {
    // SAFETY: the caller's promise.
    unsafe { synchronize(window, Handle::complete) }
}

/// Waits unless there is a place to say whether the epoch is over.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_wait(window: &Window, is_over: Option<&mut c_int>) -> Verdict {
    let call = |handle: &mut Handle<_>| match is_over {
        Some(is_over) => handle.test().map(|answer| *is_over = answer.into()),
        None => handle.wait_for_origins(),
    };
    // SAFETY: the caller's promise.
    unsafe { synchronize(window, call) }
}

/// In these three, a rank below zero means all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_lock(window: &Window, rank: i32, exclusive: bool, unchecked: bool) -> Verdict {
    let call = |handle: &mut Handle<_>| match rank.try_into() {
        Ok(rank) => handle.lock(rank, Lock { exclusive, unchecked }),
        Err(_) => handle.lock_all(unchecked),
    };
    // SAFETY: the caller's promise.
    unsafe { synchronize(window, call) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_unlock(window: &Window, rank: i32) -> Verdict {
    // SAFETY: the caller's promise.
    unsafe { synchronize(window, |handle| if rank < 0 { handle.unlock_all() } else { handle.unlock(rank as u32) }) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_flush(window: &Window, rank: i32, locally: bool) -> Verdict {
    // SAFETY: the caller's promise.
    unsafe { synchronize(window, |handle| handle.flush(rank.try_into().ok(), locally)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_window_sync(window: &Window) {
    // SAFETY: the caller's promise.
    unsafe { window.handle() }.sync();
}
