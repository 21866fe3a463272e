//! What the C half does for us.

use std::ffi::{CStr, c_char, c_int, c_void};

use rustmx_transport::{Directory, PeerName, Unreachable};

/// Our part of an MPI request.
#[repr(C)]
pub struct Request {
    /// The engine's name for the operation: an index and a generation.
    pub id: u64,
    /// Ends a receive whose message has come whole and fits, without calling back. If it says no, `Host::complete`
    /// follows as usual. Only `rustmx_receive_bytes` reads it.
    pub at_once: Option<unsafe extern "C" fn(request: *mut Request, status: Status) -> bool>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Status {
    pub source: u32,
    pub tag: i32,
    pub len: usize,
}

#[repr(u8)]
#[derive(Clone, Copy)]
pub enum Ending {
    Sent,
    Received,
    Truncated,
    Cancelled,
    Failed,
}

#[repr(u8)]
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

#[repr(C)]
pub struct Datatype {
    /// A word that lives and dies with the type and starts at zero. Null if only the convertor may touch the memory.
    pub note: *mut u64,
    pub entries: usize,
    pub extent: isize,
    pub size: usize,
}

/// None of these calls back into Rust, except the first two.
#[repr(C)]
pub struct Host {
    pub complete: unsafe extern "C" fn(request: *mut Request, ending: Ending, status: Status),
    /// A standard blocking send, which returns Open MPI's code.
    pub send_and_wait:
        unsafe extern "C" fn(peer: u32, context: u32, source: u32, tag: i32, base: *mut u8, len: usize) -> c_int,
    pub pack: unsafe extern "C" fn(convertor: *mut c_void, out: *mut u8, len: usize) -> usize,
    pub unpack: unsafe extern "C" fn(convertor: *mut c_void, bytes: *const u8, len: usize),
    pub datatype: unsafe extern "C" fn(convertor: *mut c_void) -> Datatype,
    pub entry: unsafe extern "C" fn(convertor: *mut c_void, index: usize) -> Entry,
    /// Copies a peer's address if it fits, and returns its length, or zero if it published none.
    pub address: unsafe extern "C" fn(name: u64, out: *mut u8, room: usize) -> usize,
    pub describe: unsafe extern "C" fn(name: u64, out: *mut c_char, room: usize),
    pub member: unsafe extern "C" fn(context: u32, rank: u32, name: *mut u64) -> bool,
}

impl Directory for &'static Host {
    fn address(&mut self, name: PeerName) -> Result<Vec<u8>, Unreachable> {
        let mut address = vec![0; 1024];
        loop {
            let room = address.len();
            // SAFETY: it writes at most `room` bytes.
            let len = unsafe { (self.address)(name.0, address.as_mut_ptr(), room) };
            address.resize(len, 0);
            match len {
                0 => {
                    return Err(Unreachable(
                        "it has published no rustmx address; does it run with --mca mtl rustmx?".into(),
                    ));
                }
                len if len <= room => return Ok(address),
                _ => {}
            }
        }
    }

    fn describe(&mut self, name: PeerName) -> String {
        let mut text = [0u8; 320];
        // SAFETY: it writes at most that many bytes.
        unsafe { (self.describe)(name.0, text.as_mut_ptr().cast(), text.len() - 1) };
        CStr::from_bytes_until_nul(&text).expect("the last byte is zero").to_string_lossy().into()
    }

    fn member(&mut self, context: u32, rank: u32) -> Option<PeerName> {
        let mut name = 0;
        // SAFETY: it writes one word.
        unsafe { (self.member)(context, rank, &mut name) }.then_some(PeerName(name))
    }
}
