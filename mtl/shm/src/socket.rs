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
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, UnixAddr, UnixCredentials, recvmsg, send, sendmsg, setsockopt,
    sockopt,
};
use nix::unistd::getuid;

use crate::fork::CloseOnFork;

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

struct Service {
    /// A child that kept the socket would keep us alive in our peers' eyes.
    _parent_only: CloseOnFork,
    socket: UnixDatagram,
    file: File,
    key: u64,
    given: Arc<AtomicBool>,
    closing: AtomicBool,
}

impl Service {
    fn run(&self) {
        let mut control = nix::cmsg_space!(UnixCredentials);
        while !self.closing.load(SeqCst) {
            match receive(&self.socket, &mut control) {
                Ok(Datagram { key, from: Some(from), same_user, .. }) if key == Some(self.key) => {
                    self.given.fetch_or(same_user, SeqCst);
                    let descriptors = [self.file.as_raw_fd()];
                    let rights = same_user.then_some(ControlMessage::ScmRights(&descriptors));
                    _ = sendmsg(
                        self.socket.as_raw_fd(),
                        &[IoSlice::new(&[0])],
                        rights.as_slice(),
                        NO_WAIT,
                        Some(&from),
                    );
                }
                Ok(_) | Err(Errno::EINTR | Errno::ENOMEM | Errno::ENOBUFS) => {}
                Err(_) => return,
            }
        }
    }
}

pub struct Server {
    number: Number,
    pid: u32,
    running: Option<(Arc<Service>, JoinHandle<()>)>,
}

impl Server {
    /// Gives `file` to this user's processes that know `key`, and sets `given` before the first has it.
    pub fn start(file: File, key: u64, given: Arc<AtomicBool>) -> io::Result<Self> {
        let (number, socket) = loop {
            let number = Number::new(getrandom::u32().map_err(|error| io::Error::other(error.to_string()))?);
            match UnixDatagram::bind_addr(&number.address()) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                bound => break (number, bound?),
            }
        };
        setsockopt(&socket, sockopt::PassCred, &true)?;
        // SAFETY: the service drops it before the socket, and a child neither runs nor drops the service.
        let _parent_only = unsafe { CloseOnFork::new(socket.as_fd()) };
        let service = Arc::new(Service { _parent_only, socket, file, key, given, closing: false.into() });
        // The thread inherits the mask, and so takes none of the program's signals.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let served = service.clone();
        let thread = thread::Builder::new().name("rustmx-shm".into()).stack_size(64 << 10).spawn(move || served.run());
        _ = mask.thread_set_mask();
        Ok(Self { number, pid: std::process::id(), running: Some((service, thread?)) })
    }

    pub fn number(&self) -> Number {
        self.number
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        match self.running.take() {
            Some((service, thread)) if self.pid == std::process::id() => {
                service.closing.store(true, SeqCst);
                if service.socket.shutdown(Shutdown::Read).is_ok() {
                    _ = thread.join();
                }
            }
            // A forked child has neither the thread nor the socket.
            running => std::mem::forget(running),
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
