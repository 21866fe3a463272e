//! The public face of the engine: one process's end of a job.

use std::fmt;
use std::time::{Duration, Instant};

use rustmx_engine::{Engine, Envelope, Mode, Outcome, Pattern, ReceiveId, SendId};
use rustmx_fabric::{OpenError, Place, Transports};
use rustmx_transport::{PeerId, PeerName, Transport};
use slab::Slab;

use crate::held::{Held, Memory};
use crate::roster::{Member, Roster};
use crate::{Completion, Error, Failure, Request, Settings, Status};

/// The highest tag.
pub const MAX_TAG: u32 = i32::MAX as u32;

/// All of an endpoint's messages are matched together.
const CONTEXT: u32 = 0;
/// Empty polls before a wait starts to yield its core: a few microseconds, in which a running peer answers.
const SPINS: u32 = 256;
/// Enough to send a lost packet again several times, yet no great delay if the peer is gone.
const DROP_PATIENCE: Duration = Duration::from_secs(2);

enum Operation {
    Sending(SendId, Status),
    Receiving(ReceiveId),
    Ended(Result<Status, Box<Error>>, Vec<u8>),
}

/// One rank's end of a job: its open transports, its peers and its unfinished operations.
///
/// Messages move only during calls on it. It may pass between threads, but must not be used in a forked child.
pub struct Endpoint {
    engine: Engine<Transports, Held>,
    name: PeerName,
    size: u32,
    address: Vec<u8>,
    roster: Roster,
    peers: hashbrown::HashMap<u32, PeerId>,
    operations: Slab<Operation>,
    closed: bool,
}

impl Endpoint {
    /// Opens the transports that `settings` allow, as `rank` in a job whose ranks run from 0 to below `size`.
    /// Since a peer may be on any node, it listens on a TCP port unless the setting `transports` leaves `tcp` out.
    ///
    /// # Errors
    /// If `rank` is not below `size`, a setting does not suit this node, or a transport that is needed will not open.
    pub fn open(settings: &Settings, rank: u32, size: u32) -> Result<Self, Error> {
        if rank >= size {
            return Err(Error::BadArgument(format!("a job of {size} has no rank {rank}; ranks start at 0")));
        }
        let us = Member::new(rank)?;
        let place =
            Place { local_rank: rank as usize, spans_nodes: true, ..Place::new(us.name, &us.node, size as usize) };
        let transports = Transports::open(&settings.0.fabric, &place).map_err(|error| match error {
            OpenError::Devices { value, allowed } => Error::BadSetting { name: "devices", value, allowed },
            OpenError::Unavailable(why) => Error::Unavailable(why),
        })?;
        let (address, roster) = (us.sign(transports.address()), Roster::default());
        let mut engine = Engine::new(transports, Box::new(roster.clone()), settings.0.engine);
        engine.open_context(CONTEXT, Box::new(roster.clone()));
        engine.fabric().allow_inquiries(us.name, || false);
        let (peers, operations) = Default::default();
        let mut endpoint = Self { engine, name: us.name, size, address, roster, peers, operations, closed: false };
        endpoint.add_peer(&endpoint.address.clone())?;
        Ok(endpoint)
    }

    /// This endpoint's rank.
    pub fn rank(&self) -> u32 {
        Member::rank(self.name)
    }

    /// How many ranks the job has.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// What other ranks pass to [`add_peer`](Self::add_peer). Carry it to them by any means, and keep it within the
    /// job: whoever has it can connect, and traffic is not encrypted.
    pub fn address(&self) -> &[u8] {
        &self.address
    }

    /// Learns another rank's [`address`](Self::address), and returns its rank. An endpoint knows its own.
    ///
    /// Both ranks must add each other, each before it makes progress while the other is sending. Nothing is connected
    /// yet, so a peer that no transport reaches shows as [`Error::PeerFailed`] on first use.
    ///
    /// # Errors
    /// If the address is malformed, or its rank is outside the job or belongs to another endpoint.
    pub fn add_peer(&mut self, address: &[u8]) -> Result<u32, Error> {
        let member = Member::of(address)?;
        let (name, rank) = (member.name, Member::rank(member.name));
        if rank >= self.size {
            return Err(Error::BadAddress(format!("it is that of rank {rank}, in a job of {}", self.size)));
        }
        self.roster.add(member, address)?;
        self.peers.insert(rank, self.engine.peer(name));
        Ok(rank)
    }

    /// The name of the transport that serves `rank`, such as `shm`, once a send to it has found one.
    pub fn transport(&self, rank: u32) -> Option<&'static str> {
        Some(self.engine.peers().lane(*self.peers.get(&rank)?)?.transport)
    }

    /// Starts to send all of `buffer`. It may complete before the message is received.
    ///
    /// Like the other calls that start an operation, it never blocks, and leaves any error to [`wait`](Self::wait).
    pub fn send(&mut self, to: u32, tag: u32, buffer: Vec<u8>) -> Request {
        self.start_send(to, tag, Mode::Standard, Memory::Owned(buffer))
    }

    /// Starts a send that completes only once a receive has matched it.
    pub fn send_synchronous(&mut self, to: u32, tag: u32, buffer: Vec<u8>) -> Request {
        self.start_send(to, tag, Mode::Synchronous, Memory::Owned(buffer))
    }

    /// Starts to receive a message of up to `buffer.len()` bytes. `None` matches any rank, or any tag.
    pub fn receive(&mut self, from: Option<u32>, tag: Option<u32>, buffer: Vec<u8>) -> Request {
        self.start_receive(from, tag, Memory::Owned(buffer))
    }

    pub(crate) fn start_receive(&mut self, from: Option<u32>, tag: Option<u32>, buffer: Memory) -> Request {
        let operation = match self.pattern(from, tag) {
            Ok(pattern) => Operation::Receiving(self.engine.receive(pattern, self.hold(buffer))),
            Err(error) => Operation::Ended(Err(error.into()), buffer.into_vec()),
        };
        self.request(operation)
    }

    /// Makes progress, and describes the message that such a [`receive`](Self::receive) would take now.
    ///
    /// # Errors
    /// If an argument is wrong, or there is no such message and `from` is known to have failed.
    pub fn probe(&mut self, from: Option<u32>, tag: Option<u32>) -> Result<Option<Status>, Error> {
        self.progress();
        self.queued(from, tag)
    }

    /// After it has found a message, it makes no progress.
    pub(crate) fn queued(&mut self, from: Option<u32>, tag: Option<u32>) -> Result<Option<Status>, Error> {
        let pattern = self.pattern(from, tag)?;
        match self.engine.probe(pattern) {
            Some(status) => Ok(Some(Status::of(status))),
            None => self.engine.failed_source(pattern).map_or(Ok(None), |peer| Err(self.failure(peer))),
        }
    }

    /// Asks that an operation end with [`Error::Cancelled`]. One that has matched, or a standard send that has begun
    /// to go, completes as usual. Either way, [`wait`](Self::wait) tells; a send may need its peer's answer first.
    ///
    /// # Panics
    /// If the request is another endpoint's.
    pub fn cancel(&mut self, request: &Request) {
        self.collect();
        match self.operations[self.slot(request)] {
            Operation::Sending(send, _) => self.engine.cancel_send(send),
            Operation::Receiving(receive) => self.engine.cancel_receive(receive),
            Operation::Ended(..) => {}
        }
    }

    /// The counters that the `stats` setting prints, by name. One that is missing is zero.
    pub fn counters(&self) -> Vec<(String, u64)> {
        self.engine.counters()
    }

    /// Moves all operations along without blocking, and says whether anything happened.
    pub fn progress(&mut self) -> bool {
        let events = self.engine.progress();
        self.collect();
        events > 0
    }

    /// Makes progress, and says whether [`wait`](Self::wait) would return at once.
    ///
    /// # Panics
    /// If the request is another endpoint's.
    pub fn test(&mut self, request: &Request) -> bool {
        self.progress();
        self.has_ended(request)
    }

    /// Makes progress until the operation ends, and gives its buffer back. It polls, and yields the core when idle.
    ///
    /// A receive fails only with the peer that it names or has matched.
    /// For a deadline, use [`wait_timeout`](Self::wait_timeout).
    ///
    /// # Errors
    /// If an argument was wrong, the message was too long, the peer failed, or the operation was cancelled.
    ///
    /// # Panics
    /// If the request is another endpoint's.
    pub fn wait(&mut self, request: Request) -> Result<Completion, Failure> {
        self.poll_until(|endpoint| endpoint.has_ended(&request).then_some(()));
        match self.operations.remove(request.slot) {
            Operation::Ended(Ok(status), buffer) => Ok(Completion { status, buffer }),
            Operation::Ended(Err(error), buffer) => Err(Failure { error: *error, buffer }),
            _ => unreachable!("it has ended"),
        }
    }

    /// Waits up to `timeout` for what has been sent to leave, and closes. Unfinished operations are abandoned.
    /// Dropping an endpoint does the same for up to two seconds, in silence.
    ///
    /// # Errors
    /// [`Error::Unflushed`] if the time ran out.
    pub fn close(mut self, timeout: Duration) -> Result<(), Error> {
        self.closed = true;
        if self.flush(timeout) { Ok(()) } else { Err(Error::Unflushed) }
    }

    /// Makes progress until `done` returns something.
    pub(crate) fn poll_until<R>(&mut self, mut done: impl FnMut(&mut Self) -> Option<R>) -> R {
        self.collect();
        let mut spins = SPINS;
        loop {
            if let Some(result) = done(self) {
                return result;
            }
            match (self.progress(), spins) {
                (true, _) => spins = SPINS,
                (false, 0) => std::thread::yield_now(),
                (false, _) => spins -= 1,
            }
        }
    }

    fn flush(&mut self, timeout: Duration) -> bool {
        let start = Instant::now();
        while !self.engine.flush() {
            if start.elapsed() >= timeout {
                return false;
            }
            std::thread::yield_now();
        }
        true
    }

    pub(crate) fn start_send(&mut self, to: u32, tag: u32, mode: Mode, buffer: Memory) -> Request {
        let status = Status { source: self.rank(), tag, len: buffer.bytes().len() };
        let operation = match self.peer(to).and_then(|peer| Ok((peer, wire_tag(tag)?))) {
            Ok((peer, tag)) => {
                let envelope = Envelope { context: CONTEXT, source: status.source, tag };
                if mode == Mode::Standard && self.engine.try_send(peer, envelope, buffer.bytes()) {
                    Operation::Ended(Ok(status), buffer.into_vec())
                } else {
                    Operation::Sending(self.engine.send(peer, envelope, mode, self.hold(buffer)), status)
                }
            }
            Err(error) => Operation::Ended(Err(error.into()), buffer.into_vec()),
        };
        self.request(operation)
    }

    /// Labels a buffer with the slot that the next request will take.
    fn hold(&self, memory: Memory) -> Held {
        Held { slot: self.operations.vacant_key(), memory }
    }

    fn request(&mut self, operation: Operation) -> Request {
        Request { endpoint: self.name.0, slot: self.operations.insert(operation) }
    }

    fn slot(&self, request: &Request) -> usize {
        assert!(request.endpoint == self.name.0, "the request belongs to another endpoint");
        request.slot
    }

    pub(crate) fn has_ended(&self, request: &Request) -> bool {
        matches!(self.operations[self.slot(request)], Operation::Ended(..))
    }

    fn peer(&self, rank: u32) -> Result<PeerId, Error> {
        let unknown = || Error::BadArgument(format!("rank {rank} is unknown; pass its address to add_peer first"));
        self.peers.get(&rank).copied().ok_or_else(unknown)
    }

    fn pattern(&self, from: Option<u32>, tag: Option<u32>) -> Result<Pattern, Error> {
        let source = from.map_or(Ok(Pattern::ANY_SOURCE), |rank| self.peer(rank).map(|_| rank))?;
        Ok(Pattern { context: CONTEXT, source, tag: tag.map_or(Ok(Pattern::ANY_TAG), wire_tag)? })
    }

    fn collect(&mut self) {
        while let Some(completion) = self.engine.next_completion() {
            let Held { slot, memory } = completion.buffer;
            let room = memory.bytes().len();
            let result = match (completion.outcome, &self.operations[slot]) {
                (Outcome::Sent, &Operation::Sending(_, status)) => Ok(status),
                (Outcome::Sent, _) => unreachable!("only a send is sent"),
                (Outcome::Received(status), _) if status.len <= room => Ok(Status::of(status)),
                (Outcome::Received(status), _) => Err(Error::Truncated { status: Status::of(status), room }),
                (Outcome::Cancelled, _) => Err(Error::Cancelled),
                (Outcome::Failed(peer), _) => Err(self.failure(peer)),
            };
            self.operations[slot] = Operation::Ended(result.map_err(Box::new), memory.into_vec());
        }
    }

    #[cold]
    fn failure(&self, peer: PeerId) -> Error {
        let peers = self.engine.peers();
        let cause = peers.failure(peer).expect("the fabric words each failure").into();
        Error::PeerFailed { rank: Member::rank(peers.name(peer)), cause }
    }
}

fn wire_tag(tag: u32) -> Result<i32, Error> {
    tag.try_into().map_err(|_| Error::BadArgument(format!("tag {tag} is too high; tags run from 0 to {MAX_TAG}")))
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if !self.closed && !std::thread::panicking() {
            self.flush(DROP_PATIENCE);
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Endpoint").field("rank", &self.rank()).field("size", &self.size).finish_non_exhaustive()
    }
}
