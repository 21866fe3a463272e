//! The messages between a process and the card: a kind byte and a body one way, a status and a body back.
//! Either may carry one file descriptor. Nothing here calls libc, whose functions the preload replaces.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};

/// Names the run's folder, which holds the card's socket and the sysfs tree.
pub const FOLDER_VARIABLE: &str = "HCA_MODEL_DIR";
pub const SOCKET_NAME: &str = "card";
/// The numbers that Linux gives `uverbs0`.
pub const DEVICE_MAJOR: u32 = 231;
pub const FIRST_DEVICE_MINOR: u32 = 192;

/// Body: the device's index, and whether libmlx5 maps doorbell pages uncached. The reply carries the file of them.
pub const OPEN: u8 = 0;
/// Body: what libibverbs wrote. If the reply carries a descriptor, its status is the address for the number.
pub const COMMAND: u8 = 1;
pub const CLOSE: u8 = 2;
pub const STEP: u8 = 3;
/// Body: a line of text, which the reply's body answers.
pub const CONTROL: u8 = 4;
/// Carries the process's userfaultfd.
pub const WATCH: u8 = 5;
/// Body: the address of an ioctl's header, and then that header and its attributes. The reply is as for `COMMAND`.
pub const IOCTL: u8 = 6;

/// Set, in the status that answers `OPEN`, if the card wants a `STEP` on entry to each progress function.
pub const WANTS_PROGRESS: i64 = 1;
/// Set there if it wants `WATCH`.
pub const WANTS_WATCH: i64 = 2;

pub fn socket() -> Result<OwnedFd> {
    net::socket_with(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, net::SocketFlags::CLOEXEC, None)
}

pub fn connect(folder: &Path) -> Result<OwnedFd> {
    let (socket, address) = (socket()?, net::SocketAddrUnix::new(folder.join(SOCKET_NAME))?);
    retry_on_intr(|| net::connect(&socket, &address))?;
    Ok(socket)
}

pub fn send(socket: impl AsFd, head: &[u8], body: &[u8], file: Option<BorrowedFd>) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut files = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        files.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let parts = [IoSlice::new(head), IoSlice::new(body)];
    retry_on_intr(|| net::sendmsg(&socket, &parts, &mut files, net::SendFlags::NOSIGNAL)).map(drop)
}

/// Returns the length of the body, or `IO` once the other end has gone.
pub fn receive(socket: impl AsFd, head: &mut [u8], body: &mut [u8]) -> Result<(usize, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut files = RecvAncillaryBuffer::new(&mut space);
    let head_len = head.len();
    let mut parts = [IoSliceMut::new(head), IoSliceMut::new(body)];
    let got = retry_on_intr(|| net::recvmsg(&socket, &mut parts, &mut files, net::RecvFlags::CMSG_CLOEXEC))?;
    let file = files.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((got.bytes.checked_sub(head_len).ok_or(Errno::IO)?, file))
}

pub struct Answer {
    /// A negated errno, or a result.
    pub status: i64,
    pub text_len: usize,
    #[allow(dead_code, reason = "only the preload takes descriptors from the card")]
    pub file: Option<OwnedFd>,
}

pub fn call(socket: impl AsFd, kind: u8, body: &[u8], file: Option<BorrowedFd>, text: &mut [u8]) -> Result<Answer> {
    send(&socket, &[kind], body, file)?;
    let mut status = [0; 8];
    let (text_len, file) = receive(&socket, &mut status, text)?;
    Ok(Answer { status: i64::from_ne_bytes(status), text_len, file })
}
