//! Every peer's connection, and which of them a poll looks at.

use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rustmx_transport::{PeerId, PeerTable, SendError, Sink};

use crate::attendant::Attendant;
use crate::call::Outcome;
use crate::connection::Connection;
use crate::framing::{End, Spares};
use crate::silence::Verdict;
use crate::socket::{Socket, explain};

/// Polls that find nothing before TCP counts as quiet: a few round trips of a real network.
const HOT: u16 = 1024;
/// While it is quiet, the kernel is asked this often. That adds little to TCP's latency, and to shared memory's.
const QUIET_PERIOD: Duration = Duration::from_micros(2);
/// While one connection is read at every poll, the others are asked after once in so many.
const OTHERS_PERIOD: u32 = 8;
/// After so many reads in a row, a connection leaves epoll, whose wake-up adds a few percent to each arrival.
const LONG_STREAK: u32 = 256;
/// Reads of one connection in a poll, while it is inside a long frame.
const READS: usize = 8;

pub enum Link {
    Calling,
    Open(Box<Connection>),
    /// Why it has ended. Ranks end at different times, so that is news only to whoever still needs the peer.
    Ended(String),
    Reported,
}

pub struct Links {
    pub attendant: Attendant,
    pub table: PeerTable<Link>,
    pub timeout: Option<Duration>,
    epoll: Epoll,
    open: usize,
    spares: Spares,
    /// Those with bytes in their outbox.
    unflushed: Vec<PeerId>,
    /// For the next poll to tell.
    verdicts: Vec<(PeerId, Verdict)>,
    polls: u32,
    pub heat: u16,
    last_look: Instant,
    last_heard: Option<PeerId>,
    /// It has been heard twice running, so reading it without asking first most likely saves a system call.
    favourite: Option<PeerId>,
    /// Its reads in a row.
    streak: u32,
    /// The favourite, if epoll does not know of it.
    unwatched: Option<PeerId>,
    pub sweeps: bool,
    pub connections: u64,
    /// Those of ended connections.
    pub writes: u64,
}

fn watch_for(peer: PeerId) -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN, peer.0.into())
}

impl Links {
    pub fn new(attendant: Attendant, timeout: Option<Duration>) -> nix::Result<Self> {
        let (epoll, last_look) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, Instant::now());
        let (table, open, spares, unflushed, verdicts, polls, heat, last_heard, favourite, sweeps, connections, writes) =
            Default::default();
        Ok(Self {
            attendant,
            table,
            timeout,
            epoll,
            open,
            spares,
            unflushed,
            verdicts,
            polls,
            heat,
            last_look,
            last_heard,
            favourite,
            streak: 0,
            unwatched: None,
            sweeps,
            connections,
            writes,
        })
    }

    #[inline]
    pub fn send<'a>(
        &mut self,
        to: PeerId,
        repeatable: bool,
        frame: impl FnOnce() -> [&'a [u8]; 2],
    ) -> Result<(), SendError> {
        self.heat = HOT;
        match self.table.get_mut(to) {
            Some(Link::Open(connection)) => {
                let result = connection.send(&self.attendant, self.polls, repeatable, frame);
                if result != Ok(false) && !std::mem::replace(&mut connection.listed, true) {
                    self.unflushed.push(to);
                }
                result.map(drop)
            }
            Some(Link::Calling) => Err(SendError::Full),
            _ => {
                self.check(to);
                Err(SendError::PeerFailed)
            }
        }
    }

    pub fn reserve(&mut self, to: PeerId) -> bool {
        if let Some(Link::Open(connection)) = self.table.get_mut(to) { connection.reserve() } else { false }
    }

    pub fn check(&mut self, peer: PeerId) {
        let verdict = match self.table.get_mut(peer) {
            Some(Link::Open(connection)) => match connection.check(self.timeout) {
                Verdict::Wait => return,
                Verdict::Warn(cause) => Verdict::Warn(format!("tcp to {}: {cause}", connection.place)),
                Verdict::GiveUp(cause) => Verdict::GiveUp(format!("tcp to {}: {cause}", connection.place)),
            },
            Some(Link::Ended(cause)) => Verdict::GiveUp(cause.clone()),
            _ => return,
        };
        self.verdicts.push((peer, verdict));
        self.heat = HOT;
    }

    pub fn poll(&mut self, sink: &mut impl Sink) -> usize {
        self.polls = self.polls.wrapping_add(1);
        let mut events = if self.unflushed.is_empty() { 0 } else { self.flush_all() };
        if self.unwatched.is_some() && (self.heat == 0 || self.favourite != self.unwatched) {
            self.watch_again();
        }
        let looks = match self.favourite {
            _ if self.heat == 0 => self.is_time_to_look(),
            Some(favourite) => {
                events += self.read(favourite, sink);
                self.polls.is_multiple_of(OTHERS_PERIOD)
            }
            None => true,
        };
        if std::mem::take(&mut self.sweeps) || looks {
            events += self.look(sink);
        }
        while let Some((peer, verdict)) = self.verdicts.pop() {
            events += 1;
            match verdict {
                Verdict::GiveUp(cause) => self.fail(peer, cause, sink),
                Verdict::Warn(cause) => sink.peer_silent(peer, cause),
                Verdict::Wait => {}
            }
        }
        self.heat = if events > 0 || !self.unflushed.is_empty() { HOT } else { self.heat.saturating_sub(1) };
        events
    }

    #[cold]
    fn watch_again(&mut self) {
        self.streak = 0;
        if let Some(peer) = self.unwatched.take()
            && let Some(Link::Open(connection)) = self.table.get(peer)
            && let Err(error) = self.epoll.add(&*connection.outbox.socket, watch_for(peer))
        {
            self.verdicts.push((peer, Verdict::GiveUp(format!("tcp: cannot watch its connection: {error}"))));
        }
    }

    fn is_time_to_look(&mut self) -> bool {
        let now = Instant::now();
        let is_time = now - self.last_look >= QUIET_PERIOD;
        if is_time {
            self.last_look = now;
        }
        is_time
    }

    /// Returns how many have been emptied.
    fn flush_all(&mut self) -> usize {
        let before = self.unflushed.len();
        self.unflushed.retain(|&peer| {
            let Some(Link::Open(connection)) = self.table.get_mut(peer) else { return false };
            let flushed = connection.flush();
            connection.listed = flushed == Ok(false);
            if let Err(cause) = flushed {
                self.verdicts.push((peer, Verdict::GiveUp(format!("tcp to {}: {cause}", connection.place))));
            }
            connection.listed
        });
        before - self.unflushed.len()
    }

    /// Hears the attendant's news, and reads every connection that has something.
    fn look(&mut self, sink: &mut impl Sink) -> usize {
        let mut events = 0;
        while let Ok((name, outcome)) = self.attendant.news.try_recv() {
            let peer = sink.identify(name);
            events += 1;
            match outcome {
                Outcome::Connected(socket) => self.adopt(peer, socket, sink),
                Outcome::Silent(cause) => sink.peer_silent(peer, format!("tcp: {cause}")),
                Outcome::Failed(cause) => self.fail(peer, format!("tcp: {cause}"), sink),
            }
        }
        if self.open > usize::from(self.heat > 0 && self.favourite.is_some()) || (events > 0 && self.open > 0) {
            let mut ready = [EpollEvent::empty(); 64];
            let count = self.epoll.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0);
            events += ready[..count].iter().map(|event| self.read(PeerId(event.data() as u32), sink)).sum::<usize>();
        }
        events
    }

    fn adopt(&mut self, peer: PeerId, socket: Socket, sink: &mut impl Sink) {
        if !matches!(self.table.get(peer), None | Some(Link::Calling)) {
            return;
        }
        match self.epoll.add(&*socket, watch_for(peer)) {
            Ok(()) => {
                self.table.insert(peer, Link::Open(Connection::new(socket).into()));
                self.open += 1;
                self.connections += 1;
            }
            Err(error) => self.fail(peer, format!("tcp: cannot watch its connection: {error}"), sink),
        }
    }

    fn read(&mut self, peer: PeerId, sink: &mut impl Sink) -> usize {
        let Some(Link::Open(connection)) = self.table.get_mut(peer) else { return 0 };
        let mut reads = 0;
        let end = loop {
            match connection.reader.read(&mut &connection.outbox.socket, peer, &mut self.spares, sink) {
                Ok(true) if reads + 1 < READS && connection.reader.is_inside_frame() => reads += 1,
                Ok(false) if reads == 0 => return 0,
                Ok(_) => {
                    connection.heard();
                    self.favourite = self.last_heard.replace(peer).filter(|&last| last == peer);
                    self.streak = if self.favourite.is_some() { self.streak.saturating_add(1) } else { 0 };
                    if self.streak >= LONG_STREAK && self.unwatched.is_none() && self.heat > 0 {
                        self.unwatched = self.epoll.delete(&*connection.outbox.socket).ok().map(|()| peer);
                    }
                    return reads + 1;
                }
                Err(end) => break end,
            }
        };
        let cause = match &end {
            End::Announced => "it has ended".into(),
            End::Unannounced => "its process has ended".into(),
            End::InsideFrame => "its process has ended in the middle of a message".into(),
            End::Garbled => "it sent a frame of an impossible length; is its memory or the link corrupt?".into(),
            End::Error(error) => format!("{}; the process has ended, or the network has cut it off", explain(error)),
        };
        let cause = format!("tcp to {}: {cause}", connection.place);
        let has_lost_nothing = matches!(end, End::Unannounced) && connection.on_their_way() == 0;
        if matches!(end, End::Announced) || has_lost_nothing {
            self.close(peer, Link::Ended(cause));
        } else {
            self.close(peer, Link::Reported);
            sink.peer_failed(peer, cause);
        }
        reads + 1
    }

    fn fail(&mut self, peer: PeerId, cause: String, sink: &mut impl Sink) {
        // What it sent before is still good.
        while self.read(peer, sink) > 0 {}
        if !matches!(self.table.get(peer), Some(Link::Reported)) {
            self.close(peer, Link::Reported);
            sink.peer_failed(peer, cause);
        }
    }

    fn close(&mut self, peer: PeerId, next: Link) {
        if let Some(Link::Open(connection)) = self.table.remove(peer) {
            // The attendant may keep the socket a little longer.
            _ = self.epoll.delete(&*connection.outbox.socket);
            let mut unsent = connection.outbox.lock();
            unsent.bytes = Vec::new();
            self.writes += unsent.writes;
            self.open -= 1;
            self.favourite = None;
        }
        self.table.insert(peer, next);
    }

    /// Whether all that the peer has been sent has reached its kernel, or never will.
    pub fn has_delivered(&mut self, peer: PeerId) -> bool {
        let is_waiting = matches!(self.table.get(peer), Some(Link::Open(connection)) if connection.on_their_way() > 0);
        if is_waiting {
            self.check(peer);
        }
        !is_waiting
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        for (_, link) in self.table.iter_mut() {
            if let Link::Open(connection) = link
                && !self.attendant.is_inherited()
            {
                connection.announce_end();
            }
        }
    }
}
