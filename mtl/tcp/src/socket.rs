//! A socket that never blocks and that a forked child does not keep, and what the kernel knows of its connection.
#![allow(unsafe_code)]

use std::io;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, recv};
use rustmx_transport::CloseOnFork;
use socket2::{Domain, Type};

/// A child that kept it would keep us alive in our peers' eyes.
pub struct Socket {
    parent_only: ManuallyDrop<CloseOnFork>,
    inner: ManuallyDrop<socket2::Socket>,
}

impl Socket {
    pub fn towards(place: SocketAddr) -> io::Result<Self> {
        Self::adopt(socket2::Socket::new(Domain::for_address(place), Type::STREAM.nonblocking(), None)?)
    }

    pub fn accept(&self) -> io::Result<Self> {
        Self::adopt(self.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?.0)
    }

    fn adopt(inner: socket2::Socket) -> io::Result<Self> {
        inner.set_tcp_nodelay(true)?;
        // SAFETY: `drop` ends the mark first, and closes nothing in a child, which may not use a transport.
        let parent_only = ManuallyDrop::new(unsafe { CloseOnFork::new(inner.as_fd()) });
        Ok(Self { parent_only, inner: ManuallyDrop::new(inner) })
    }

    /// Sends a few bytes, for which a new connection always has room.
    pub fn say(&self, words: &[u8]) -> io::Result<()> {
        let sent = self.send_with_flags(words, libc::MSG_NOSIGNAL)?;
        if sent == words.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
    }

    /// Whether the kernel has a good deal of room, or an error to report. Unlike a write, asking takes no lock.
    pub fn is_writable(&self) -> bool {
        poll(&mut [PollFd::new(&*self.inner, PollFlags::OUT)], Some(&Timespec::default())) != Ok(0)
    }

    /// Bytes that the peer's kernel has yet to acknowledge.
    pub fn unacknowledged(&self) -> usize {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the request writes one int.
        unsafe { libc::ioctl(self.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        bytes as usize
    }

    /// The time since the peer's kernel last answered, if it owes an answer. A shut window alone is not that.
    pub fn silence(&self) -> Option<Duration> {
        // SAFETY: it holds only integers.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let mut len = size_of_val(&info) as libc::socklen_t;
        // SAFETY: it writes at most `len` bytes.
        unsafe { libc::getsockopt(self.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len) };
        (info.tcpi_retransmits > 0 || info.tcpi_probes > 0)
            .then(|| Duration::from_millis(info.tcpi_last_ack_recv.into()))
    }
}

/// Straight to the kernel, since the C library's calls each mark a point where a thread may be cancelled.
impl io::Read for &Socket {
    #[inline]
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        Ok(recv(&*self.inner, room, RecvFlags::empty())?.0)
    }
}

impl Deref for Socket {
    type Target = socket2::Socket;

    fn deref(&self) -> &socket2::Socket {
        &self.inner
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if !self.parent_only.is_inherited() {
            // SAFETY: neither is used again.
            unsafe {
                ManuallyDrop::drop(&mut self.parent_only);
                ManuallyDrop::drop(&mut self.inner);
            }
        }
    }
}

/// Raises the soft limit, so that our sockets take nothing from the program's own share.
pub fn make_room_for(sockets: usize) {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // If it stays low, the connection that it stops says so.
        _ = setrlimit(Resource::RLIMIT_NOFILE, soft.saturating_add(sockets as u64).min(hard), hard);
    }
}

pub fn lacks_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

pub const MORE_DESCRIPTORS: &str =
    "TCP takes a file descriptor for each peer, so raise the hard limit (`ulimit -Hn`, or LimitNOFILE under systemd)";

/// An error as users read it, with the remedy where there is one.
pub fn explain(error: &io::Error) -> String {
    let text = error.to_string().to_lowercase();
    let text = text.split(" (os error").next().unwrap_or_default();
    if lacks_descriptors(error) { format!("{text}; {MORE_DESCRIPTORS}") } else { text.into() }
}
