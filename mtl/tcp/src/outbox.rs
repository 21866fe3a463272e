//! The bytes that a connection has taken but the kernel has not. The attendant sends them if the program is away.

use std::io::{self, ErrorKind, IoSlice};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::net::{SendAncillaryBuffer, SendFlags, send, sendmsg};

use crate::socket::Socket;

/// Frames that have been gathered for longer than this have waited for more than the rest of their burst.
pub const LATE: Duration = Duration::from_micros(100);

pub struct Outbox {
    pub socket: Socket,
    unsent: Mutex<Unsent>,
}

#[derive(Default)]
pub struct Unsent {
    pub bytes: Vec<u8>,
    /// When the first of them was held back on purpose. Without that, they wait for room in the kernel.
    pub gathered: Option<Instant>,
    /// Nothing more can be sent.
    pub error: Option<io::Error>,
    /// The attendant knows of the outbox.
    pub watched: bool,
    /// Since the attendant's last look.
    pub used: bool,
    /// The attendant has had to send gathered frames.
    pub rescued: bool,
    pub writes: u64,
    /// The kernel did not take all of the last write.
    was_short: bool,
}

impl Unsent {
    pub fn is_blocked(&self) -> bool {
        !self.bytes.is_empty() && self.gathered.is_none()
    }

    /// After a short write, the next would most likely be short too, and its rest would have to be copied.
    pub fn should_wait(&self, socket: &Socket) -> bool {
        self.was_short && !socket.is_writable()
    }

    /// Writes what it can of its own bytes and then of `parts`, with one system call. Returns how much of `parts` went.
    pub fn write(&mut self, socket: &Socket, [head, body]: [&[u8]; 2]) -> usize {
        self.writes += 1;
        self.gathered = None;
        let result = match (&self.bytes[..], head, body) {
            ([], only, []) | (only, [], []) => send(&**socket, only, SendFlags::NOSIGNAL),
            (own, ..) => {
                let parts = [own, head, body].map(IoSlice::new);
                sendmsg(&**socket, &parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
            }
        };
        self.was_short = result != Ok(self.bytes.len() + head.len() + body.len());
        match result.map_err(io::Error::from) {
            Ok(sent) => {
                let own = sent.min(self.bytes.len());
                self.bytes.drain(..own);
                self.used = true;
                return sent - own;
            }
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => (self.error, self.bytes) = (Some(error), Vec::new()),
        }
        0
    }

    pub fn flush(&mut self, socket: &Socket) {
        if self.gathered.is_some() || (!self.bytes.is_empty() && !self.should_wait(socket)) {
            self.write(socket, [&[], &[]]);
        }
    }
}

impl Outbox {
    pub fn new(socket: Socket) -> Self {
        Self { socket, unsent: Mutex::default() }
    }

    pub fn lock(&self) -> MutexGuard<'_, Unsent> {
        self.unsent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The attendant's look. Says whether to look again, which is so until it has been idle for `linger`.
    pub fn attend(&self, moved: &mut Instant, linger: Duration) -> bool {
        // The program's thread is at work on it.
        let Ok(mut unsent) = self.unsent.try_lock() else { return true };
        if unsent.gathered.is_none_or(|since| since.elapsed() >= LATE) {
            unsent.rescued |= unsent.gathered.is_some();
            unsent.flush(&self.socket);
        }
        if std::mem::take(&mut unsent.used) {
            *moved = Instant::now();
        }
        unsent.watched = !unsent.bytes.is_empty() || moved.elapsed() < linger;
        if !unsent.watched {
            unsent.bytes = Vec::new();
        }
        unsent.watched
    }
}
