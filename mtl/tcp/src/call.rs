//! One call to a peer. It tries each of the peer's addresses in turn, without dropping the earlier ones.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use rustmx_transport::PeerName;
use zerocopy::IntoBytes;

use crate::address::Secret;
use crate::handshake::{CROSSED, Challenge, Ear, Hello, NO_DESCRIPTORS, WELCOME};
use crate::silence::{Silence, Verdict};
use crate::socket::{MORE_DESCRIPTORS, Socket, explain};

/// Before the next address is tried too. A working path has answered by then, and a dead one costs little.
const STAGGER: Duration = Duration::from_millis(250);
/// For a host's kernel to answer. It outlasts the third repeat of a lost SYN.
const CONNECT_LIMIT: Duration = Duration::from_secs(8);
/// For a peer that stood by to start listening, or to make room among its callers.
const RETRY_LIMIT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

enum Stage {
    /// To be tried at this time.
    Due(Instant),
    Connecting(Socket, Instant),
    Greeting(Socket, Hello, Ear),
    /// It has our proof.
    Proved(Socket, Ear),
    /// The peer's own call is on its way.
    Crossed(Instant),
    Failed(String),
}

struct Attempt {
    place: SocketAddr,
    stage: Stage,
    first_refusal: Option<Instant>,
}

pub struct Call {
    us: PeerName,
    pub peer: PeerName,
    secret: Secret,
    stood_by: bool,
    attempts: Vec<Attempt>,
    start: Instant,
    silence: Silence,
}

pub enum Outcome {
    Connected(Socket),
    Silent(String),
    Failed(String),
}

impl Call {
    pub fn new(us: PeerName, peer: PeerName, secret: Secret, stood_by: bool, ways: &[SocketAddr]) -> Self {
        let start = Instant::now();
        let attempt =
            |(turn, &place)| Attempt { place, stage: Stage::Due(start + STAGGER * turn), first_refusal: None };
        let attempts = (0..).zip(ways).map(attempt).collect();
        Self { us, peer, secret, stood_by, attempts, start, silence: Silence::default() }
    }

    /// Whether the peer may take this call at any moment.
    pub fn is_committed(&self) -> bool {
        self.attempts.iter().any(|attempt| matches!(attempt.stage, Stage::Proved(..)))
    }

    pub fn sockets(&self) -> impl Iterator<Item = (&Socket, PollFlags)> {
        self.attempts.iter().filter_map(|attempt| match &attempt.stage {
            Stage::Connecting(socket, _) => Some((socket, PollFlags::POLLOUT)),
            Stage::Greeting(socket, ..) | Stage::Proved(socket, _) => Some((socket, PollFlags::POLLIN)),
            _ => None,
        })
    }

    /// Takes every attempt as far as it can go now.
    pub fn advance(&mut self, timeout: Option<Duration>) -> Option<Outcome> {
        let mut any_alive = false;
        for index in 0..self.attempts.len() {
            let stage = match std::mem::replace(&mut self.attempts[index].stage, Stage::Due(self.start)) {
                // With every earlier address failed, there is nothing to wait for.
                Stage::Due(_) if !any_alive && self.attempts[index].first_refusal.is_none() => Stage::Due(self.start),
                stage => stage,
            };
            self.attempts[index].stage = match self.step(self.attempts[index].place, stage) {
                Ok(Ok(socket)) => return Some(Outcome::Connected(socket)),
                Ok(Err(stage)) => stage,
                Err(error) => self.after(index, &error),
            };
            if matches!(self.attempts[index].stage, Stage::Proved(..) | Stage::Crossed(_)) {
                self.attempts = vec![self.attempts.swap_remove(index)];
                any_alive = true;
                break;
            }
            any_alive |= !matches!(self.attempts[index].stage, Stage::Failed(_));
        }
        if !any_alive {
            let remedy = "check that it is running, and that routes and firewalls let us reach it there \
                          (mtl_rustmx_interfaces and mtl_rustmx_ports choose where it listens)";
            return Some(Outcome::Failed(format!("no connection could be made: {}; {remedy}", self.account())));
        }
        // Its kernel has taken the call, so the process may only be stopped.
        let is_heard = self.sockets().any(|(_, wanted)| wanted == PollFlags::POLLIN);
        match self.silence.judge(is_heard.then(|| self.start.elapsed()), timeout) {
            Verdict::Wait => None,
            Verdict::Warn(cause) => Some(Outcome::Silent(format!("{}; {cause}", self.account()))),
            Verdict::GiveUp(cause) => Some(Outcome::Failed(format!("{}; {cause}", self.account()))),
        }
    }

    /// The inner result is the finished connection, or the next stage.
    fn step(&self, place: SocketAddr, stage: Stage) -> io::Result<Result<Socket, Stage>> {
        let stranger = || io::Error::other("another process answered");
        Ok(Err(match stage {
            Stage::Due(time) if Instant::now() >= time => Stage::Connecting(Socket::towards(place)?, Instant::now()),
            Stage::Connecting(socket, since) => match socket.connect(&place.into()) {
                Err(error) if matches!(error.raw_os_error(), Some(libc::EINPROGRESS | libc::EALREADY)) => {
                    if since.elapsed() >= CONNECT_LIMIT {
                        return Err(io::Error::other(format!("no answer in {} s", CONNECT_LIMIT.as_secs())));
                    }
                    Stage::Connecting(socket, since)
                }
                connected => {
                    connected?;
                    let hello = Hello::new(&self.secret, self.us, self.peer)?;
                    socket.say(hello.as_bytes())?;
                    Stage::Greeting(socket, hello, Ear::default())
                }
            },
            Stage::Greeting(socket, hello, mut ear) => match ear.hear::<Challenge>(&socket)? {
                None => Stage::Greeting(socket, hello, ear),
                Some(Challenge { answer: NO_DESCRIPTORS, .. }) => {
                    return Err(io::Error::other(format!("it has too many open files; {MORE_DESCRIPTORS}")));
                }
                Some(challenge) => {
                    socket.say(&hello.prove(&self.secret, &challenge).ok_or_else(stranger)?)?;
                    Stage::Proved(socket, ear)
                }
            },
            Stage::Proved(socket, mut ear) => match ear.hear::<u8>(&socket)? {
                None => Stage::Proved(socket, ear),
                Some(WELCOME) => return Ok(Ok(socket)),
                Some(CROSSED) => Stage::Crossed(Instant::now()),
                Some(_) => return Err(stranger()),
            },
            // Its call has broken off, so ours may do after all.
            Stage::Crossed(since) if since.elapsed() >= CONNECT_LIMIT => {
                if since - self.start > 2 * CONNECT_LIMIT {
                    return Err(io::Error::other("it holds an earlier connection that has broken"));
                }
                Stage::Due(since)
            }
            stage => stage,
        }))
    }

    fn after(&mut self, index: usize, error: &io::Error) -> Stage {
        let may_pass = match error.kind() {
            ErrorKind::ConnectionRefused => self.stood_by,
            // A callee that is flooded hangs up on callers that have not spoken yet.
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => true,
            _ => false,
        };
        if may_pass && self.attempts[index].first_refusal.get_or_insert_with(Instant::now).elapsed() < RETRY_LIMIT {
            return Stage::Due(Instant::now() + RETRY_PAUSE);
        }
        Stage::Failed(if error.kind() == ErrorKind::UnexpectedEof { "it hung up".into() } else { explain(error) })
    }

    fn account(&self) -> String {
        let line = |Attempt { place, stage, .. }: &Attempt| match stage {
            Stage::Failed(why) => format!("{place} ({why})"),
            Stage::Due(_) | Stage::Connecting(..) => format!("{place} (no answer yet)"),
            _ => format!("{place} (connected, but no greeting)"),
        };
        format!("tried {}", self.attempts.iter().map(line).collect::<Vec<_>>().join(", "))
    }
}
