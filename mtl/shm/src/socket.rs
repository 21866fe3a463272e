//! Hands a memfd to peers that ask for it on an abstract Unix socket, whose name vanishes with its process.
//!
//! A request is one datagram with a secret key, and the answer is one with the descriptor. So neither side keeps a
//! descriptor for a peer, and a request can be repeated. A thread answers, since the owner may be computing.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, UnixAddr, UnixCredentials, recvmsg, send, sendmsg, setsockopt,
    sockopt,
};
use nix::unistd::getuid;
use rustmx_transport::{CloseOnFork, Helper};

/// Between repeats of a request, since a full queue drops it or its answer.
const REPEAT: Duration = Duration::from_millis(10);
const NO_WAIT: MsgFlags = MsgFlags::MSG_DONTWAIT.union(MsgFlags::MSG_NOSIGNAL);

/// Names a socket, in 31 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Number(u32);

impl Number {
    pub fn new(bits: u32) -> Self {
        Self(bits & (u32::MAX >> 1))
    }

    pub fn get(self) -> u32 {
        self.0
    }

    fn address(self) -> SocketAddr {
        SocketAddr::from_abstract_name(format!("rustmx-{:08x}", self.0)).expect("a short name")
    }
}

/// Connecting a datagram socket only looks the name up, so the owner need not run.
pub fn is_gone(number: Number) -> bool {
    let connected = UnixDatagram::unbound().and_then(|socket| socket.connect_addr(&number.address()));
    connected.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

struct Datagram {
    key: Option<u64>,
    from: Option<UnixAddr>,
    same_user: bool,
    file: Option<File>,
}

/// The kernel discards the descriptors that `control` has no room for.
fn receive(socket: &UnixDatagram, control: &mut [u8]) -> nix::Result<Datagram> {
    let mut key = [0; size_of::<u64>()];
    let mut parts = [IoSliceMut::new(&mut key)];
    let message = recvmsg::<UnixAddr>(socket.as_raw_fd(), &mut parts, Some(control), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let (mut same_user, mut file) = (false, None);
    for part in message.cmsgs().into_iter().flatten() {
        match part {
            // The kernel gives the sender's id as our user namespace knows it.
            ControlMessageOwned::ScmCredentials(sender) => same_user = sender.uid() == getuid().as_raw(),
            ControlMessageOwned::ScmRights(descriptors) => {
                // SAFETY: the kernel has just opened them for us.
                descriptors.into_iter().for_each(|descriptor| file = Some(unsafe { File::from_raw_fd(descriptor) }));
            }
            _ => {}
        }
    }
    let (len, from) = (message.bytes, message.address);
    Ok(Datagram { key: (len == key.len()).then(|| u64::from_ne_bytes(key)), from, same_user, file })
}

pub struct Server {
    pub number: Number,
    // Dropped in this order. A child that kept the socket would keep us alive in our peers' eyes.
    helper: Helper,
    _parent_only: CloseOnFork,
    socket: Arc<UnixDatagram>,
}

impl Server {
    /// Gives `file` to this user's processes that know `key`, and sets `given` before the first has it.
    pub fn start(file: File, key: u64, given: Arc<AtomicBool>) -> io::Result<Self> {
        let (number, socket) = loop {
            let number = Number::new(getrandom::u32()?);
            match UnixDatagram::bind_addr(&number.address()) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                bound => break (number, Arc::new(bound?)),
            }
        };
        setsockopt(&socket, sockopt::PassCred, &true)?;
        // SAFETY: it is dropped before the socket, which in a child the missing thread's count keeps from closing.
        let _parent_only = unsafe { CloseOnFork::new(socket.as_fd()) };
        let (served, mut control) = (socket.clone(), nix::cmsg_space!(UnixCredentials));
        let helper = Helper::spawn("rustmx-shm", move || match receive(&served, &mut control) {
            Ok(Datagram { key: theirs, from: Some(from), same_user, .. }) if theirs == Some(key) => {
                given.fetch_or(same_user, SeqCst);
                let descriptors = [file.as_raw_fd()];
                let rights = same_user.then_some(ControlMessage::ScmRights(&descriptors));
                _ = sendmsg(served.as_raw_fd(), &[IoSlice::new(&[0])], rights.as_slice(), NO_WAIT, Some(&from));
            }
            Ok(_) | Err(Errno::EINTR | Errno::ENOMEM | Errno::ENOBUFS) => {}
            Err(_) => std::thread::park(),
        })?;
        Ok(Self { number, helper, _parent_only, socket })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if !self.helper.is_inherited() {
            // Ends the thread's wait.
            _ = self.socket.shutdown(Shutdown::Read);
        }
    }
}

/// Its errors are `ConnectionRefused` if the server is gone, and `PermissionDenied` if it is another user's.
pub struct Request {
    socket: UnixDatagram,
    key: u64,
    due: Instant,
}

impl Request {
    pub fn new(number: Number, key: u64) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        // This also has the kernel give the socket a name, for the answer to come to.
        setsockopt(&socket, sockopt::PassCred, &true)?;
        socket.connect_addr(&number.address())?;
        Ok(Self { socket, key, due: Instant::now() })
    }

    /// Gives `None` if the server has not answered within `patience`.
    pub fn answer(&mut self, patience: Duration) -> io::Result<Option<File>> {
        let (start, mut control) = (Instant::now(), nix::cmsg_space!(UnixCredentials, RawFd));
        loop {
            match receive(&self.socket, &mut control) {
                Ok(Datagram { same_user: true, file: Some(file), .. }) => return Ok(Some(file)),
                // With no descriptor to spare, the kernel cuts the answer short.
                Ok(_) => return Err(self.socket.try_clone().err().unwrap_or(io::ErrorKind::PermissionDenied.into())),
                Err(Errno::EAGAIN | Errno::EINTR) => {}
                Err(Errno::ECONNRESET) => return Err(io::ErrorKind::ConnectionRefused.into()),
                Err(error) => return Err(error.into()),
            }
            if Instant::now() >= self.due {
                self.due = Instant::now() + REPEAT;
                match send(self.socket.as_raw_fd(), &self.key.to_ne_bytes(), NO_WAIT) {
                    Ok(_) | Err(Errno::EAGAIN | Errno::EINTR | Errno::ENOBUFS) => {}
                    Err(Errno::EPIPE | Errno::ECONNRESET) => return Err(io::ErrorKind::ConnectionRefused.into()),
                    Err(error) => return Err(error.into()),
                }
            }
            if start.elapsed() >= patience {
                return Ok(None);
            }
            let timeout = PollTimeout::try_from(REPEAT).expect("a short time");
            _ = poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], timeout);
        }
    }
}
