//! The two ways in to a rank: what it sets up and publishes for each, and how a peer uses them.
//!
//! A System V segment needs nothing of its owner, so attaching it takes microseconds even if the owner is stopped.
//! Peers that cannot see it, from another IPC namespace, ask the owner's socket for a second mailbox, in a memfd.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use rustmx_transport::{PeerName, Unreachable};
use zerocopy::little_endian::{I32, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::lifeline::Lifeline;
use crate::link::Link;
use crate::mailbox::{Identity, Memory, Own, Remote, SEGMENT_LEN};
use crate::memfd;
use crate::receiver::Receiver;
use crate::single_copy::{Beacon, Process};
use crate::socket::{Number, Request, Server};
use crate::sysv::Segment;

/// In an address, for a segment that the rank does not have.
const NO_SEGMENT: i32 = -1;
/// Likewise, for its socket.
const NO_SOCKET: u32 = u32::MAX;
const ENDED: &str = Unreachable::ENDED;

/// The node's name follows it.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Address {
    cookie: U64,
    cookie_address: U64,
    /// For the socket. Unlike the cookie, it is sent before the other end has proved itself.
    key: U64,
    /// Zero if unknown. Within it, a socket that is missing has ended.
    network_namespace: U64,
    segment: I32,
    lifeline: I32,
    socket: U32,
    pid: I32,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(
        "cannot create {kib} KiB of System V shared memory: {system_v}; nor share a memfd instead: {memfd}. Compare \
         `ipcs -lm` with `ipcs -um`, and raise kernel.shmmax, kernel.shmall or kernel.shmmni",
        kib = SEGMENT_LEN >> 10
    )]
    NoMemory { system_v: io::Error, memfd: io::Error },
    #[error("cannot prepare shared memory: {0}")]
    Other(#[from] io::Error),
}

pub struct Access {
    name: PeerName,
    pub node: String,
    address: Address,
    _beacon: Beacon,
    /// A segment that only this process ever attaches.
    lifeline: io::Result<Segment>,
    server: io::Result<Server>,
}

pub enum Approach {
    Linked(Link),
    Waiting(Waiting),
}

impl Access {
    /// Either way in is enough.
    pub fn open(name: PeerName, node: &str) -> Result<(Self, Receiver), OpenError> {
        let (cookie, key) = (getrandom::u64().map_err(io::Error::from)?, getrandom::u64().map_err(io::Error::from)?);
        let beacon = Beacon::new(cookie)?;
        let mut address = Address {
            cookie: cookie.into(),
            cookie_address: (beacon.address() as u64).into(),
            key: key.into(),
            network_namespace: network_namespace().unwrap_or(0).into(),
            segment: NO_SEGMENT.into(),
            socket: NO_SOCKET.into(),
            pid: (std::process::id() as i32).into(),
            ..Address::new_zeroed()
        };
        let (mut mailboxes, given) = (Vec::new(), Arc::new(AtomicBool::new(false)));
        let lifeline = Segment::create(SEGMENT_LEN).and_then(|segment| {
            let lifeline = Segment::create(1)?;
            lifeline.keep_from_children()?;
            (address.segment, address.lifeline) = (segment.id().into(), lifeline.id().into());
            mailboxes.push(Own::new(Memory::SystemV(segment), cookie));
            Ok(lifeline)
        });
        let server = memfd::create(SEGMENT_LEN).and_then(|file| {
            let mailbox = Own::new(Memory::Memfd(memfd::map(&file, SEGMENT_LEN)?), cookie);
            let server = Server::start(file, key, given.clone())?;
            address.socket = server.number.get().into();
            mailboxes.push(mailbox);
            Ok(server)
        });
        let (lifeline, server) = match (lifeline, server) {
            (Err(system_v), Err(memfd)) => return Err(OpenError::NoMemory { system_v, memfd }),
            ways => ways,
        };
        let mut mailboxes = mailboxes.into_iter();
        let receiver = Receiver::new(mailboxes.next().expect("one way in"), mailboxes.next(), given);
        Ok((Self { name, node: node.into(), address, _beacon: beacon, lifeline, server }, receiver))
    }

    pub fn address(&self) -> Vec<u8> {
        [self.address.as_bytes(), self.node.as_bytes()].concat()
    }

    pub fn process(&self) -> Process {
        self.address.process()
    }

    pub fn approach(&self, address: &[u8]) -> Result<Approach, Unreachable> {
        let (peer, node) =
            Address::ref_from_prefix(address).map_err(|_| Unreachable("its address is malformed".into()))?;
        if node != self.node.as_bytes() {
            return Err(Unreachable("it is on another node".into()));
        }
        let segment_fault = match self.attach(peer) {
            // Its other peers keep its mailbox in being.
            Ok(link) if link.lifeline.is_gone() => return Err(Unreachable(ENDED.into())),
            Ok(link) => return Ok(Approach::Linked(link)),
            Err(fault) => fault,
        };
        self.ask(peer).map(Approach::Waiting).map_err(|socket_fault| {
            let namespace = peer.network_namespace;
            Unreachable(match (segment_fault.kind(), socket_fault.kind()) {
                (_, ErrorKind::ConnectionRefused) if namespace != 0 && namespace == self.address.network_namespace => {
                    ENDED.into()
                }
                (ErrorKind::PermissionDenied, _) => reason(&segment_fault),
                (ErrorKind::NotFound, ErrorKind::ConnectionRefused) => {
                    format!("{ENDED}, or shares neither an IPC nor a network namespace with this process")
                }
                (ErrorKind::NotFound, _) => format!("{ENDED}, or is in another IPC namespace and {socket_fault}"),
                (_, ErrorKind::ConnectionRefused) => {
                    format!("{ENDED}, or is in another network namespace and {segment_fault}")
                }
                _ => format!("{segment_fault}, and {socket_fault}"),
            })
        })
    }

    fn attach(&self, peer: &Address) -> io::Result<Link> {
        let ours = self.lifeline.as_ref().map_err(|why| fault("this process has no System V memory", why))?;
        if peer.segment == NO_SEGMENT {
            return Err(io::Error::other("it has no System V memory"));
        }
        let segment = Segment::attach(peer.segment.get(), SEGMENT_LEN).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied | ErrorKind::NotFound => error,
            ErrorKind::InvalidInput => ErrorKind::NotFound.into(),
            _ => fault("its segment cannot be attached", &error),
        })?;
        let identity = Identity { name: self.name.0, lifeline: Lifeline::Segment(ours.id()) };
        let mailbox = Remote::new(Memory::SystemV(segment), peer.cookie.get(), identity).ok_or(ErrorKind::NotFound)?;
        Ok(Link::new(mailbox, peer.process(), Lifeline::Segment(peer.lifeline.get())))
    }

    fn ask(&self, peer: &Address) -> io::Result<Waiting> {
        let ours = self.server.as_ref().map_err(|why| fault("this process cannot share a memfd", why))?;
        if peer.socket == NO_SOCKET {
            return Err(io::Error::other("it cannot share a memfd"));
        }
        let number = Number::new(peer.socket.get());
        let request = Request::new(number, peer.key.get()).map_err(|error| match error.kind() {
            ErrorKind::ConnectionRefused => error,
            _ => fault("its socket cannot be reached", &error),
        })?;
        Ok(Waiting {
            request,
            cookie: peer.cookie.get(),
            identity: Identity { name: self.name.0, lifeline: Lifeline::Socket(ours.number) },
            process: peer.process(),
            lifeline: Lifeline::Socket(number),
        })
    }
}

impl Address {
    fn process(&self) -> Process {
        Process::new(self.pid.get(), self.cookie.get(), self.cookie_address.get() as usize)
    }
}

/// A peer that has yet to send us its memfd.
pub struct Waiting {
    request: Request,
    cookie: u64,
    identity: Identity,
    process: Process,
    pub lifeline: Lifeline,
}

impl Waiting {
    pub fn link(&mut self, patience: Duration) -> Result<Option<Link>, Unreachable> {
        let mut link = || {
            let Some(file) = self.request.answer(patience)? else { return Ok(None) };
            let memory = Memory::Memfd(memfd::map(&file, SEGMENT_LEN)?);
            let mailbox = Remote::new(memory, self.cookie, self.identity).ok_or(ErrorKind::ConnectionRefused)?;
            Ok(Some(Link::new(mailbox, self.process.clone(), self.lifeline)))
        };
        link().map_err(|error| Unreachable(reason(&error)))
    }
}

/// Its inode alone is the same on other machines, whose host names may be ours too.
fn network_namespace() -> Option<u64> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let boot = u128::from_str_radix(&boot.trim().replace('-', ""), 16).ok()?;
    Some(boot as u64 ^ std::fs::metadata("/proc/self/ns/net").ok()?.ino())
}

fn fault(what: &str, why: &io::Error) -> io::Error {
    io::Error::other(format!("{what} ({why})"))
}

fn reason(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::ConnectionRefused => ENDED.into(),
        ErrorKind::PermissionDenied => "it runs as another user".into(),
        _ => format!("its shared memory cannot be attached: {error}"),
    }
}

#[cfg(test)]
mod for_tests {
    use super::*;

    impl Access {
        /// As a peer in another IPC namespace reads it: our segment's id there is that of `stranger`'s.
        pub fn foreign_address(&self, stranger: &Self) -> Vec<u8> {
            let mut address = self.address();
            Address::mut_from_prefix(&mut address).unwrap().0.segment = stranger.address.segment;
            address
        }

        pub fn segment(&self) -> i32 {
            self.address.segment.get()
        }
    }
}
