//! The card's one thread: it answers messages, watches doorbells, and sleeps longer the longer nothing happens.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net;
use rustix::process::{Resource, Rlimit};

use super::job::Job;
use crate::card::{Card, ContextId};
use crate::message;

/// Holds every counter of 32 devices.
pub const MAX_ANSWER: usize = 1 << 17;
/// Longer than any uverbs command.
const MAX_REQUEST: usize = 4096;
/// The answer to a message usually rings within this time, which is less than a sleep and a wake-up cost.
const SPIN: Duration = Duration::from_micros(15);
/// A busy card looks at its sockets this often.
const LISTEN_EVERY: Duration = Duration::from_micros(100);
/// A doorbell wakes nobody, so the longest nap is the latency after a quiet spell.
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// With no doorbell to watch, this only bounds the wait for a signal that came just before the sleep.
const IDLE_SLEEP: Duration = Duration::from_millis(50);

struct Client {
    socket: OwnedFd,
    pid: i32,
    context: Option<ContextId>,
}

pub struct Server {
    listener: OwnedFd,
    clients: Vec<Client>,
}

impl Server {
    pub fn listen(folder: &Path) -> Result<Self, String> {
        let listen = || {
            let listener = message::socket()?;
            net::bind(&listener, &net::SocketAddrUnix::new(folder.join(message::SOCKET_NAME))?)?;
            net::listen(&listener, libc::SOMAXCONN)?;
            Ok(Self { listener, clients: Vec::new() })
        };
        listen().map_err(|error: Errno| format!("cannot listen in {}: {error}; set TMPDIR", folder.display()))
    }

    /// Returns the job's exit status.
    pub fn serve(&mut self, card: &mut Card, job: &mut Job) -> io::Result<u8> {
        // The job has started, so it inherits neither setting. The default slack would triple the shortest nap.
        rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000))?;
        let files = rustix::process::getrlimit(Resource::Nofile);
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

        let (mut worked, mut listened) = (Instant::now(), Instant::now());
        loop {
            let busy = card.work();
            let now = Instant::now();
            if busy {
                worked = now;
            }
            let quiet = now - worked;
            let spinning = quiet < SPIN && card.watches_doorbells();
            if spinning && now - listened < LISTEN_EVERY {
                continue;
            }
            let nap = match (spinning, card.watches_doorbells()) {
                (true, _) => Duration::ZERO,
                (false, true) => (quiet / 4).clamp(SPIN, LONGEST_NAP).min(card.until_due()),
                (false, false) => IDLE_SLEEP,
            };
            if self.listen_for(nap, card)? {
                worked = Instant::now();
            }
            listened = Instant::now();
            if let Some(status) = job.finished(card.stopped) {
                self.clients.drain(..).filter_map(|client| client.context).for_each(|context| card.abandon(context));
                return Ok(status);
            }
        }
    }

    fn listen_for(&mut self, time: Duration, card: &mut Card) -> io::Result<bool> {
        let sockets = self.clients.iter().map(|client| &client.socket).chain([&self.listener]);
        let mut files: Vec<_> =
            sockets.chain(card.unmap_files()).map(|file| PollFd::new(file, PollFlags::IN)).collect();
        let time = Timespec { tv_sec: 0, tv_nsec: time.subsec_nanos().into() };
        match rustix::event::poll(&mut files, Some(&time)) {
            Ok(0) | Err(Errno::INTR) => return Ok(false),
            result => result?,
        };
        let events: Vec<_> = files.iter().map(PollFd::revents).collect();
        // The dead go first, so that a process that saw its peer end cannot then reach it.
        for (client, _) in self.clients.iter_mut().zip(&events).filter(|(_, events)| events.contains(PollFlags::HUP)) {
            if let Some(context) = client.context.take() {
                card.abandon(context);
            }
        }
        let mut ready = events.iter().map(|events| !events.is_empty());
        self.clients.retain_mut(|client| {
            let connected = ready.next() == Some(false) || client.answer(card).is_ok();
            if let (false, Some(context)) = (connected, client.context) {
                card.abandon(context);
            }
            connected
        });
        if ready.next() == Some(true) {
            let socket = net::accept_with(&self.listener, net::SocketFlags::CLOEXEC)?;
            let pid = net::sockopt::socket_peercred(&socket)?.pid.as_raw_nonzero().get();
            self.clients.push(Client { socket, pid, context: None });
        }
        if ready.any(|ready| ready) {
            card.note_unmaps();
        }
        Ok(true)
    }
}

impl Client {
    fn answer(&mut self, card: &mut Card) -> rustix::io::Result<()> {
        let (mut kind, mut body, mut text) = ([0], [0; MAX_REQUEST], String::new());
        let (len, file) = message::receive(&self.socket, &mut kind, &mut body)?;
        let body = &body[..len];
        let done = Ok((0, None));
        let result = match (kind[0], self.context) {
            (message::OPEN, None) if len == 2 => {
                card.open(self.pid, body[0].into(), body[1] != 0).map(|(context, wishes, file)| {
                    self.context = Some(context);
                    (wishes, Some(file))
                })
            }
            (message::COMMAND, Some(context)) => card.command(context, body),
            (message::IOCTL, Some(context)) => card.ioctl(context, body),
            (message::WATCH, Some(_)) => {
                card.watch_unmaps(self.pid, file);
                done
            }
            (message::STEP, _) => {
                card.step();
                done
            }
            (message::CLOSE, Some(context)) => {
                self.context = None;
                card.close(context);
                done
            }
            (message::CONTROL, _) => {
                let result = card.control(self.pid, &String::from_utf8_lossy(body));
                let status;
                (status, text) = result.unwrap_or_else(|complaint| (-1, complaint));
                Ok((status, None))
            }
            _ => Err(Errno::INVAL),
        };
        let (status, file) = result.unwrap_or_else(|error| (-i64::from(error.raw_os_error()), None));
        message::send(&self.socket, &status.to_ne_bytes(), text.as_bytes(), file.as_ref().map(AsFd::as_fd))
    }
}
