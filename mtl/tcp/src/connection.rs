//! An open connection: how frames go into it, and whether its peer is still there.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustmx_transport::SendError;
use socket2::TcpKeepalive;

use crate::attendant::{Attendant, Order};
use crate::bursts::Bursts;
use crate::framing::{END, Reader};
use crate::outbox::{LATE, Outbox};
use crate::silence::{Silence, Verdict};
use crate::socket::{Socket, explain};

/// A longer frame's copy would cost much of what sharing a system call saves.
const LONGEST_GATHERED: usize = 16 << 10;
/// As much as the kernel passes down at once.
const MOST_GATHERED: usize = 64 << 10;
/// The most keepalives that Linux lets go unanswered.
const MOST_KEEPALIVES: u32 = 127;

pub struct Connection {
    pub outbox: Arc<Outbox>,
    pub reader: Reader,
    /// The peer's end, for messages.
    pub place: String,
    /// It is on the list of those that polls flush.
    pub listed: bool,
    /// Frames that it has promised to take: an envelope, which waits, and then its payload.
    reserved: u8,
    bursts: Bursts,
    silence: Silence,
    keeps_alive: bool,
}

impl Connection {
    pub fn new(socket: Socket) -> Self {
        let place = socket.peer_addr().ok().and_then(|place| place.as_socket());
        let place = place.map_or("a closed connection".into(), |place| place.to_string());
        let (reader, bursts, silence) = Default::default();
        Self {
            outbox: Arc::new(Outbox::new(socket)),
            reader,
            place,
            listed: false,
            reserved: 0,
            bursts,
            silence,
            keeps_alive: false,
        }
    }

    /// Promises to take the next two frames, and to write them together.
    pub fn reserve(&mut self) -> bool {
        let unsent = self.outbox.lock();
        let has_room = unsent.error.is_none() && !unsent.is_blocked() && !unsent.should_wait(&self.outbox.socket);
        self.reserved = if has_room { 2 } else { 0 };
        has_room
    }

    /// Takes the frame whose two parts `frame` gives, unless there is no room. Says whether some of it is left to flush.
    ///
    /// `frame` runs only if the frame is taken, or if it is `repeatable`.
    #[inline]
    pub fn send<'a>(
        &mut self,
        attendant: &Attendant,
        polls: u32,
        repeatable: bool,
        frame: impl FnOnce() -> [&'a [u8]; 2],
    ) -> Result<bool, SendError> {
        let (socket, mut unsent) = (&self.outbox.socket, self.outbox.lock());
        let reserved = self.reserved;
        self.reserved = reserved.saturating_sub(1);
        if unsent.error.is_some() {
            return Err(SendError::PeerFailed);
        } else if reserved == 0 && (unsent.is_blocked() || (repeatable && unsent.should_wait(socket))) {
            return Err(SendError::Full);
        } else if std::mem::take(&mut unsent.rescued) {
            self.bursts.note(true);
        }
        let ([head, body], now) = (frame(), Instant::now());
        let len = head.len() + body.len();
        let fits = len <= LONGEST_GATHERED && unsent.bytes.len() + len <= MOST_GATHERED;
        if reserved == 2 {
            [head, body].into_iter().for_each(|part| unsent.bytes.extend_from_slice(part));
            return Ok(false);
        }
        let sent = if reserved == 0
            && self.bursts.gathers(polls, now)
            && fits
            && now - *unsent.gathered.get_or_insert(now) < LATE
        {
            0
        } else {
            match unsent.write(socket, [head, body]) {
                0 if repeatable && reserved == 0 && unsent.error.is_none() => return Err(SendError::Full),
                sent if sent == len => return Ok(false),
                sent => sent,
            }
        };
        // After an error the frame is lost, and the flush reports that.
        if unsent.error.is_none() {
            unsent.bytes.extend_from_slice(&head[sent.min(head.len())..]);
            unsent.bytes.extend_from_slice(&body[sent.saturating_sub(head.len())..]);
            unsent.used = true;
            if !std::mem::replace(&mut unsent.watched, true) {
                attendant.order(Order::Watch(self.outbox.clone()));
            }
        }
        Ok(true)
    }

    /// Says whether the kernel has everything, or else why it never will.
    pub fn flush(&mut self) -> Result<bool, String> {
        let mut unsent = self.outbox.lock();
        unsent.gathered.into_iter().for_each(|since| self.bursts.note(since.elapsed() >= LATE));
        unsent.flush(&self.outbox.socket);
        match &unsent.error {
            Some(error) => Err(format!("cannot send: {}", explain(error))),
            None => Ok(unsent.bytes.is_empty()),
        }
    }

    /// Bytes that may not have reached the peer's kernel.
    pub fn on_their_way(&self) -> usize {
        self.outbox.lock().bytes.len() + self.outbox.socket.unacknowledged()
    }

    /// The peer's kernel answers keepalives however long its process computes.
    pub fn check(&mut self, timeout: Option<Duration>) -> Verdict {
        if !std::mem::replace(&mut self.keeps_alive, true) {
            let longest = timeout.unwrap_or(Duration::MAX).as_secs();
            let first = (longest / 4).clamp(1, 5);
            // The kernel must not give up before we do.
            let later = (longest / u64::from(MOST_KEEPALIVES - 1) + 1).clamp(first, i16::MAX as u64);
            let [first, later] = [first, later].map(Duration::from_secs);
            let keepalive = TcpKeepalive::new().with_time(first).with_interval(later).with_retries(MOST_KEEPALIVES);
            // It fails only on a broken connection, which a read reports.
            _ = self.outbox.socket.set_tcp_keepalive(&keepalive);
        }
        self.silence.judge(self.outbox.socket.silence(), timeout)
    }

    /// The peer has spoken, so an idle job goes back to sending nothing.
    #[inline]
    pub fn heard(&mut self) {
        if std::mem::take(&mut self.keeps_alive) {
            _ = self.outbox.socket.set_keepalive(false);
            self.silence = Silence::default();
        }
    }

    /// Tells the peer that this end is deliberate, if all else has gone.
    pub fn announce_end(&mut self) {
        if self.flush() == Ok(true) {
            _ = self.outbox.socket.say(&END);
        }
        // Closing with unread input would send a reset, and drop what the kernel has yet to send.
        let mut unread = std::io::Read::take(&*self.outbox.socket, 16 << 20);
        _ = std::io::copy(&mut unread, &mut std::io::sink());
    }
}
