//! What the C half does for us.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use rustmx_engine::Group;
use rustmx_fabric::Directory;
use rustmx_transport::{PeerName, Unreachable};

/// Our part of an MPI request.
#[repr(C)]
pub struct Request {
    /// The engine's name for the operation: an index and a generation.
    pub id: u64,
    /// Ends a receive whose message has come whole and fits, without calling back. If it is null or says no, `end`
    /// follows.
    pub at_once: Option<unsafe extern "C" fn(request: *mut Request, status: Status) -> bool>,
    /// Ends the operation, and may call back in. Outside progress it may refuse, and progress then calls it again.
    pub end: unsafe extern "C" fn(request: *mut Request, ending: Ending, status: Status, in_progress: bool) -> bool,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Status {
    pub source: u32,
    pub tag: i32,
    pub len: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub enum Ending {
    Sent,
    Received,
    Truncated,
    Cancelled,
    Failed,
}

#[derive(Clone, Copy)]
pub struct Finished(pub *mut Request, pub Ending, pub Status);

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "made in C")]
pub enum EntryKind {
    Blocks,
    Loop,
    EndLoop,
}

/// One step of a datatype's description, in bytes. A loop has only `count` and `stride`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Entry {
    pub kind: EntryKind,
    pub offset: isize,
    pub len: usize,
    pub count: usize,
    pub stride: isize,
}

/// The start of C's account of a buffer that is not contiguous host memory.
#[repr(C)]
pub struct Layout {
    /// A word that lives and dies with the datatype and starts at zero.
    pub note: *mut u64,
    /// Zero if the bytes are contiguous, and so on a GPU.
    pub entries: usize,
    pub extent: isize,
    pub size: usize,
    /// What `rustmx_locate` said of the buffer.
    pub gpu: usize,
}

/// None of these calls back into Rust, except the first.
#[repr(C)]
pub struct Host {
    /// A standard blocking send, which returns Open MPI's code.
    pub send_and_wait:
        unsafe extern "C" fn(peer: u32, context: u32, source: u32, tag: i32, base: *mut u8, len: usize) -> c_int,
    /// Each goes on from where the last call on the layout stopped. Neither reaches a GPU.
    pub pack: unsafe extern "C" fn(layout: *mut Layout, out: *mut u8, len: usize) -> usize,
    pub unpack: unsafe extern "C" fn(layout: *mut Layout, bytes: *const u8, len: usize),
    pub entry: unsafe extern "C" fn(layout: *mut Layout, index: usize) -> Entry,
    /// Copies a peer's address if it fits, and returns its length, or zero if it published none.
    pub address: unsafe extern "C" fn(name: u64, out: *mut u8, room: usize) -> usize,
    pub describe: unsafe extern "C" fn(name: u64, out: *mut c_char, room: usize),
    /// The name of a rank in a communicator's local or remote group.
    pub member: unsafe extern "C" fn(communicator: *mut c_void, local: bool, rank: u32) -> u64,
    /// What `MPI_Comm_get_name` would say, or the name that Open MPI has made up.
    pub communicator_name: unsafe extern "C" fn(communicator: *mut c_void, out: *mut c_char, room: usize),
    /// The operation that a negative tag belongs to, as a static string.
    pub collective: extern "C" fn(tag: i32) -> *const c_char,
    pub is_finalizing: extern "C" fn() -> bool,
}

/// Set before any operation can begin.
pub static HOST: OnceLock<&Host> = OnceLock::new();

pub fn host() -> &'static Host {
    HOST.get().expect("Open MPI has started us")
}

#[repr(C)]
pub struct Communicator {
    pub handle: *mut c_void,
    pub rank: u32,
    pub remote_size: u32,
    /// Zero unless it is an intercommunicator.
    pub local_size: u32,
}

// SAFETY: a communicator belongs to the process, and its groups never change.
unsafe impl Send for Communicator {}

impl Communicator {
    fn names(&self, local: bool, ranks: impl Iterator<Item = u32>) -> impl Iterator<Item = PeerName> {
        // SAFETY: the engine drops this before the communicator loses its groups, and the callers keep to their sizes.
        ranks.map(move |rank| PeerName(unsafe { (host().member)(self.handle, local, rank) }))
    }

    fn others(&self, size: u32) -> impl Iterator<Item = u32> {
        (self.rank + 1..size).chain(0..self.rank.min(size))
    }
}

impl Group for Communicator {
    fn source(&self, rank: u32) -> Option<PeerName> {
        self.names(false, (rank < self.remote_size).then_some(rank).into_iter()).next()
    }

    fn other_sources(&self) -> Vec<PeerName> {
        let namesake = (self.local_size > 0 && self.rank < self.remote_size).then_some(self.rank);
        self.names(false, self.others(self.remote_size).chain(namesake)).collect()
    }

    fn other_members(&self) -> Vec<PeerName> {
        self.other_sources().into_iter().chain(self.names(true, self.others(self.local_size))).collect()
    }

    fn name(&self) -> Option<String> {
        // SAFETY: the engine drops this before the communicator loses its name, and it writes no more than has room.
        Some(written(|out, room| unsafe { (host().communicator_name)(self.handle, out, room) }))
            .filter(|name| !name.is_empty())
    }

    fn collective(&self, tag: i32) -> Option<String> {
        // SAFETY: it is a static C string.
        Some(unsafe { CStr::from_ptr((host().collective)(tag)) }.to_string_lossy().into())
    }
}

/// The C string that `write` leaves in the room that it is given.
fn written(write: impl FnOnce(*mut c_char, usize)) -> String {
    let mut text = [0u8; 320];
    write(text.as_mut_ptr().cast(), text.len() - 1);
    CStr::from_bytes_until_nul(&text).expect("the last byte is zero").to_string_lossy().into()
}

impl Directory for &'static Host {
    fn address(&mut self, name: PeerName) -> Result<Vec<u8>, Unreachable> {
        let mut address = Vec::new();
        // SAFETY: it writes at most as many bytes as it has room for.
        while let len = unsafe { (self.address)(name.0, address.as_mut_ptr(), address.len()) }
            && len != address.len()
        {
            address.resize(len, 0);
        }
        let missing = || Unreachable("it has published no rustmx address; does it run with --mca mtl rustmx?".into());
        Some(address).filter(|address| !address.is_empty()).ok_or_else(missing)
    }

    fn describe(&mut self, name: PeerName) -> String {
        // SAFETY: it writes at most that many bytes.
        written(|out, room| unsafe { (self.describe)(name.0, out, room) })
    }
}
