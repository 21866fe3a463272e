//! This process's open devices, each with its socket to the card.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock, PoisonError};

use rustix::io::{Errno, Result};
use rustix::mm::{Advice, UserfaultfdFlags};

use crate::abi::{self, Plain};
use crate::message::{self, Answer};

/// The most devices that one process may hold open. A fixed table lets `write` and `close` look a descriptor
/// up without a lock, which they must not take in a signal handler or after a fork.
const MAX_OPEN: usize = 256;
const FREE: c_int = -1;
const RESERVED: c_int = -2;
/// `UFFD_USER_MODE_ONLY`, which needs no privilege.
const USER_MODE_ONLY: UserfaultfdFlags = UserfaultfdFlags::from_bits_retain(1);

pub struct Link {
    /// What `open` returned.
    file: AtomicI32,
    socket: AtomicI32,
    owner: AtomicI32,
    device: AtomicU32,
    turn: Mutex<()>,
}

static LINKS: [Link; MAX_OPEN] = [const {
    Link {
        file: AtomicI32::new(FREE),
        socket: AtomicI32::new(FREE),
        owner: AtomicI32::new(0),
        device: AtomicU32::new(0),
        turn: Mutex::new(()),
    }
}; MAX_OPEN];
static LINKS_USED: AtomicUsize = AtomicUsize::new(0);
pub static STEP_ON_PROGRESS: AtomicBool = AtomicBool::new(false);

pub fn folder() -> Option<&'static PathBuf> {
    static FOLDER: OnceLock<Option<PathBuf>> = OnceLock::new();
    FOLDER.get_or_init(|| std::env::var_os(message::FOLDER_VARIABLE).map(PathBuf::from)).as_ref()
}

fn used() -> &'static [Link] {
    &LINKS[..LINKS_USED.load(SeqCst)]
}

fn pid() -> c_int {
    rustix::process::getpid().as_raw_nonzero().get()
}

pub fn find(file: c_int) -> Option<&'static Link> {
    used().iter().find(|link| file >= 0 && link.file.load(SeqCst) == file)
}

/// Sends a step over any open device. With none, the process has nothing to wait for.
pub fn step() {
    let _ = used().iter().any(|link| link.call(message::STEP, &[]).is_ok());
}

/// A child must not keep its parent's queues alive.
extern "C" fn forget_in_child() {
    used().iter().for_each(Link::hang_up);
}

pub fn open(device: u8) -> Result<c_int> {
    static AT_FORK: OnceLock<c_int> = OnceLock::new();
    // SAFETY: the handler only closes descriptors.
    AT_FORK.get_or_init(|| unsafe { libc::pthread_atfork(None, None, Some(forget_in_child)) });

    let socket = message::connect(folder().ok_or(Errno::NOENT)?)?;
    let uncached = std::env::var_os("MLX5_SHUT_UP_BF").is_some_and(|value| value != "0");
    let answer = succeeded(message::call(&socket, message::OPEN, &[device, uncached.into()], None, &mut [])?)?;
    let file = answer.file.ok_or(Errno::MFILE)?;
    STEP_ON_PROGRESS.store(answer.status & message::WANTS_PROGRESS != 0, SeqCst);
    if answer.status & message::WANTS_WATCH != 0 {
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the card only listens for unmapping, and never changes a page through this descriptor.
        let watch = unsafe { rustix::mm::userfaultfd(flags) }.ok();
        message::call(&socket, message::WATCH, &[], watch.as_ref().map(AsFd::as_fd), &mut [])?;
    }

    let reserve = |link: &Link| link.file.compare_exchange(FREE, RESERVED, SeqCst, SeqCst).is_ok();
    let index = LINKS.iter().position(reserve).ok_or(Errno::MFILE)?;
    let (link, file) = (&LINKS[index], file.into_raw_fd());
    link.socket.store(socket.into_raw_fd(), SeqCst);
    link.owner.store(pid(), SeqCst);
    link.device.store(device.into(), SeqCst);
    link.file.store(file, SeqCst);
    LINKS_USED.fetch_max(index + 1, SeqCst);
    Ok(file)
}

fn succeeded(answer: Answer) -> Result<Answer> {
    if answer.status < 0 { Err(Errno::from_raw_os_error(-answer.status as c_int)) } else { Ok(answer) }
}

/// Faults a region in as pinning would, and so fails where pinning would.
fn populate(request: &abi::ib_uverbs_reg_mr) -> Result<()> {
    if request.access_flags & abi::IBV_ACCESS_ON_DEMAND != 0 {
        return Ok(());
    }
    let writes = request.access_flags & abi::IBV_ACCESS_LOCAL_WRITE != 0;
    let advice = if writes { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: a query. rustix would read the kernel's auxiliary vector, which crashes under valgrind.
    let lead = request.start as usize % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (start, len) = (request.start as usize - lead, (request.length as usize).saturating_add(lead));
    // SAFETY: populating changes no byte, and the kernel checks the range.
    unsafe { rustix::mm::madvise(start as *mut _, len, advice) }.map_err(|_| Errno::FAULT)
}

impl Link {
    pub fn device(&self) -> u8 {
        self.device.load(SeqCst) as u8
    }

    fn call(&self, kind: u8, body: &[u8]) -> Result<Answer> {
        // The kernel, too, refuses commands from a process that inherited the device.
        if self.owner.load(SeqCst) != pid() {
            return Err(Errno::ACCESS);
        }
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let socket = self.socket.load(SeqCst);
        if socket < 0 {
            return Err(Errno::BADF);
        }
        // SAFETY: the socket is closed only by the holder of `turn`.
        succeeded(message::call(unsafe { BorrowedFd::borrow_raw(socket) }, kind, body, None, &mut [])?)
    }

    pub fn command(&self, bytes: &[u8]) -> Result<()> {
        let (header, body) = bytes.split_at_checked(size_of::<abi::ib_uverbs_cmd_hdr>()).ok_or(Errno::INVAL)?;
        if abi::ib_uverbs_cmd_hdr::from_prefix(header).command == abi::IB_USER_VERBS_CMD_REG_MR {
            populate(&Plain::from_prefix(body))?;
        }
        self.ask(message::COMMAND, bytes)
    }

    pub fn ioctl(&self, bytes: &[u8]) -> Result<()> {
        self.ask(message::IOCTL, &[&(bytes.as_ptr().expose_provenance() as u64).to_ne_bytes(), bytes].concat())
    }

    fn ask(&self, kind: u8, body: &[u8]) -> Result<()> {
        if let Answer { status: address, file: Some(file), .. } = self.call(kind, body)? {
            // SAFETY: the address lies in the response buffer that the command named.
            unsafe { (address as *mut c_int).write_unaligned(file.into_raw_fd()) };
        }
        Ok(())
    }

    pub fn close(&self) {
        if self.call(message::CLOSE, &[]).is_ok() || self.owner.load(SeqCst) == pid() {
            let _turn = self.turn.lock();
            self.hang_up();
        }
        // A child of vfork shares this table with its parent, whose socket is still open.
        if self.socket.load(SeqCst) == FREE {
            self.file.store(FREE, SeqCst);
        }
    }

    fn hang_up(&self) {
        let socket = self.socket.swap(FREE, SeqCst);
        if socket >= 0 {
            // SAFETY: the swap made us the socket's only owner.
            drop(unsafe { OwnedFd::from_raw_fd(socket) });
        }
    }
}
