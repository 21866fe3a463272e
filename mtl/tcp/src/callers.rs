//! Takes calls. Nothing here blocks, and what strangers can make it hold is bounded.

use std::collections::VecDeque;
use std::fs::File;
use std::time::{Duration, Instant};

use rustmx_transport::PeerName;
use zerocopy::IntoBytes;

use crate::address::Secret;
use crate::handshake::{Challenge, Ear, Hello, NO_DESCRIPTORS, Proof, STRANGER};
use crate::socket::{Socket, explain, lacks_descriptors};

/// Callers of each stage. Past this, the oldest makes room, and calls again if it is honest.
pub const MOST_CALLERS: usize = 128;
/// For a whole greeting. An honest caller that has been stopped for longer calls again.
const PATIENCE: Duration = Duration::from_secs(10);
/// Calls taken in one turn, so that a flood leaves time for the others' greetings.
const ACCEPTS: usize = 32;

struct Caller {
    socket: Socket,
    ear: Ear,
    since: Instant,
}

pub struct Callers {
    us: PeerName,
    secret: Secret,
    silent: VecDeque<Caller>,
    /// Each with who it says it is, and the proof that would show that.
    challenged: VecDeque<(Caller, PeerName, blake3::Hash)>,
    /// Given up for a moment when there is no other, so that a caller can be told why.
    spare_descriptor: Option<File>,
    warned: bool,
}

impl Callers {
    pub fn new(us: PeerName, secret: Secret) -> Self {
        let (silent, challenged, spare_descriptor) = (VecDeque::new(), VecDeque::new(), File::open("/").ok());
        Self { us, secret, silent, challenged, spare_descriptor, warned: false }
    }

    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        self.silent.iter().chain(self.challenged.iter().map(|(caller, ..)| caller)).map(|caller| &caller.socket)
    }

    /// Leaves calls in the kernel's queue while members of the job fill ours.
    pub fn has_room(&self) -> bool {
        self.challenged.len() < MOST_CALLERS
            || self.challenged.front().is_some_and(|(oldest, ..)| oldest.since.elapsed() >= PATIENCE / 10)
    }

    pub fn accept(&mut self, listener: &Socket) {
        for _ in 0..ACCEPTS {
            match listener.accept() {
                Ok(socket) => self.silent.push_back(Caller { socket, ear: Ear::default(), since: Instant::now() }),
                Err(error) if lacks_descriptors(&error) => {
                    // Those that have spoken since the last turn get their hearing first.
                    if self.silent.front().is_some_and(|oldest| oldest.since.elapsed() >= PATIENCE / 100) {
                        self.silent.pop_front();
                    } else if self.silent.is_empty() {
                        self.turn_away(listener, &explain(&error));
                    }
                    return;
                }
                Err(_) => return,
            }
        }
    }

    fn turn_away(&mut self, listener: &Socket, why: &str) {
        if !std::mem::replace(&mut self.warned, true) {
            tracing::warn!("cannot take a TCP connection: {why}");
        }
        self.spare_descriptor = None;
        // Whoever it was may have gone.
        _ = listener.accept().and_then(|socket| socket.say(Challenge::refusal(NO_DESCRIPTORS).as_bytes()));
        self.spare_descriptor = File::open("/").ok();
    }

    /// Takes each greeting a step further, and returns the callers that have proved who they are.
    pub fn advance(&mut self) -> Vec<(PeerName, Socket)> {
        for mut caller in std::mem::take(&mut self.silent) {
            match caller.ear.hear::<Hello>(&caller.socket) {
                Ok(None) if caller.since.elapsed() < PATIENCE => self.silent.push_back(caller),
                Ok(Some(hello)) => match hello.challenge(&self.secret, self.us) {
                    Some((challenge, proof)) if caller.socket.say(challenge.as_bytes()).is_ok() => {
                        self.challenged.push_back((caller, hello.caller(), proof));
                    }
                    _ => _ = caller.socket.say(Challenge::refusal(STRANGER).as_bytes()),
                },
                _ => {}
            }
        }
        let mut proved = Vec::new();
        for (mut caller, name, expected) in std::mem::take(&mut self.challenged) {
            match caller.ear.hear::<Proof>(&caller.socket) {
                Ok(None) if caller.since.elapsed() < PATIENCE => self.challenged.push_back((caller, name, expected)),
                Ok(Some(proof)) if expected == proof => proved.push((name, caller.socket)),
                _ => {}
            }
        }
        self.silent.drain(..self.silent.len().saturating_sub(MOST_CALLERS));
        self.challenged.drain(..self.challenged.len().saturating_sub(2 * MOST_CALLERS));
        proved
    }
}
