//! Internal to rustmx, with no stable interface: MPI's point-to-point rules over any [`Transport`].
//!
//! An operation owns its [`Buffer`] until [`Engine::next_completion`] hands it back, so the caller acts on
//! completions only after its borrow of the engine has ended.

mod arrival;
mod budget;
mod buffer;
mod cancel;
mod collectives;
mod failure;
mod far_copy;
mod goodbye;
mod group;
mod heap;
pub mod matching;
mod outgoing;
mod peers;
mod receive;
mod remote;
mod rendezvous;
mod report;
mod send;
mod slab;
mod stats;
mod to_self;
mod unattended;
mod watch;
mod wire;

use std::collections::VecDeque;
use std::time::Duration;

use hashbrown::{HashMap, HashSet};
use rustmx_transport::{Directory, Exposure, PeerId, PeerName, Transport};

pub use buffer::{Buffer, copy_with};
pub use goodbye::Parting;
pub use group::Group;
pub use matching::{Envelope, MAX_CONTEXT, Pattern};
pub use stats::counter_names;
pub use wire::WIRE_VERSION;

use budget::Budget;
use cancel::Cancellable;
use matching::Matcher;
use peers::Peers;
use receive::{Message, Receive};
use rendezvous::Stalls;
use send::Send;
use slab::{Handle, Slab};
use stats::Stats;
use unattended::SetAside;
use watch::Watch;

/// Polls that empty the fullest transport. A flood that is still coming could keep a longer loop going for ever.
const DRAINING_POLLS: usize = 512;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Bytes of unexpected messages past which senders are told to keep their payloads.
    pub unexpected_limit: usize,
    /// How long a sender may send no fragment before the receiver reads the message itself.
    pub stall: Duration,
    /// After this long with nothing happening, log what the queues hold.
    pub hang_report: Option<Duration>,
    /// Log the counters when the engine is dropped.
    pub stats: bool,
}

impl Default for Options {
    fn default() -> Self {
        // The stall outlasts a sender's page faults and interrupts, and is short beside a time slice.
        Self { unexpected_limit: 256 << 20, stall: Duration::from_micros(100), hang_report: None, stats: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Standard,
    /// Completes only once a receive has matched.
    Synchronous,
}

/// Names an operation until it completes, and nothing afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SendId(pub u64);

/// Names an operation until it completes, and nothing afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReceiveId(pub u64);

/// A message that [`Engine::claim`] took out of matching.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MessageId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub source: u32,
    pub tag: i32,
    /// As sent. A shorter buffer took the bytes that fit.
    pub len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Sent,
    Received(Status),
    Cancelled,
    /// [`Engine::failure`] has the cause.
    Failed(PeerId),
}

#[derive(Debug)]
pub struct Completion<B> {
    pub buffer: B,
    pub outcome: Outcome,
}

pub struct Engine<T: Transport, B: Buffer> {
    // Dropped first, since it may still read or write the buffers that `state` owns.
    transport: T,
    state: State<B>,
}

/// All of the engine but its transport: what an arriving frame may change.
struct State<B> {
    peers: Peers,
    matcher: Matcher,
    sends: Slab<Send<B>>,
    receives: Slab<Receive<B>>,
    /// The sum of `wanted` over the receives' transfers.
    bytes_wanted: usize,
    messages: Slab<Message>,
    /// Senders still waiting on messages whose context closed: they can only cancel.
    orphans: HashSet<(PeerId, Handle)>,
    cancellable: Cancellable,
    /// Those of the open contexts.
    groups: HashMap<u32, Box<dyn Group>>,
    /// Contexts in which a collective has failed, each with the peer to blame.
    broken: HashMap<u32, PeerId>,
    /// Contexts with no other source left, each with one that died.
    deserted: HashMap<u32, PeerId>,
    detached_sends: usize,
    /// A control frame found no room at the last attempt.
    answers_wait: bool,
    /// Another thread has made progress since the program's last call.
    unattended: bool,
    set_aside: SetAside,
    /// The process is ending, so a peer that ends too is no news.
    parting: bool,
    completions: VecDeque<Completion<B>>,
    chores: VecDeque<Chore>,
    budget: Budget,
    stalls: Stalls,
    stats: Stats,
    watch: Watch,
}

/// Work that needs the transport, found while the transport was lending a frame.
enum Chore {
    Fetch(Handle),
    Withdraw(PeerId, Exposure),
    Revoke(PeerId, Exposure),
    /// With the sentence that says why.
    Abandon(PeerId, String),
    EndCollectives(u32),
}

impl<T: Transport, B: Buffer> Engine<T, B> {
    pub fn new(transport: T, directory: Box<dyn Directory>, options: Options) -> Self {
        let state = State {
            peers: Peers::new(directory),
            matcher: Matcher::default(),
            sends: Slab::default(),
            receives: Slab::default(),
            bytes_wanted: 0,
            messages: Slab::default(),
            orphans: HashSet::new(),
            cancellable: Cancellable::default(),
            groups: HashMap::new(),
            broken: HashMap::new(),
            deserted: HashMap::new(),
            detached_sends: 0,
            answers_wait: false,
            unattended: false,
            set_aside: SetAside::default(),
            parting: false,
            completions: VecDeque::new(),
            chores: VecDeque::new(),
            budget: Budget::new(options.unexpected_limit),
            stalls: Stalls::new(options.stall),
            stats: Stats::new(options.stats),
            watch: Watch::new(options.hang_report),
        };
        Self { transport, state }
    }

    pub fn transport(&self) -> &T {
        &self.transport
    }

    /// The id to send to. Nothing is looked up or connected until the first send.
    pub fn peer(&mut self, name: PeerName) -> PeerId {
        self.state.peers.identify(name)
    }

    /// Messages may arrive before a context's first opening, and wait for it.
    pub fn open_context(&mut self, context: u32, group: Box<dyn Group>) {
        self.state.matcher.open(context);
        self.state.groups.insert(context, group);
    }

    pub fn is_open(&self, context: u32) -> bool {
        self.state.groups.contains_key(&context)
    }

    /// Drops the context's unreceived messages, and any that arrive before its id is opened again.
    pub fn close_context(&mut self, context: u32) {
        self.state.close_context(context);
        self.settle();
    }

    /// Moves messages along, and returns zero only if nothing happened.
    #[inline(always)]
    pub fn progress(&mut self) -> usize {
        let events = self.transport.poll(&mut self.state) + self.settle();
        if self.state.watch.is_due(events) {
            self.look_around();
        }
        events
    }

    /// The same, for callers that are not worth a copy of its code.
    #[inline(never)]
    fn progress_aside(&mut self) -> usize {
        self.progress()
    }

    /// Takes in all that has arrived, on every lane.
    pub fn drain(&mut self) {
        self.drain_until(|_| false);
    }

    fn drain_until(&mut self, mut enough: impl FnMut(&mut State<B>) -> bool) {
        for _ in 0..DRAINING_POLLS {
            self.transport.wake_lanes();
            if self.progress_aside() == 0 || enough(&mut self.state) {
                return;
            }
        }
    }

    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion<B>> {
        self.state.completions.pop_front()
    }

    #[inline]
    pub fn has_completions(&self) -> bool {
        !self.state.completions.is_empty()
    }

    /// Makes progress, and says whether dropping the engine now would lose no frame.
    pub fn flush(&mut self) -> bool {
        self.progress_aside();
        !self.state.peers.any_backlog() && self.transport.flush()
    }

    /// Does what arrivals and new operations have left for the transport.
    #[inline]
    fn settle(&mut self) -> usize {
        let state = &self.state;
        if state.chores.is_empty() && !state.peers.any_backlog() && state.stalls.is_idle() {
            return 0;
        }
        self.work()
    }

    #[inline(never)]
    fn work(&mut self) -> usize {
        let mut events = self.rescue_stalled();
        loop {
            while let Some(chore) = self.state.chores.pop_front() {
                events += 1;
                match chore {
                    Chore::Fetch(receive) => self.fetch(receive),
                    Chore::Withdraw(reader, exposure) => {
                        self.transport.remote_memory().unwrap().withdraw(reader, exposure)
                    }
                    Chore::Revoke(reader, exposure) => self.transport.remote_memory().unwrap().revoke(reader, exposure),
                    Chore::Abandon(peer, sentence) => self.abandon(peer, sentence),
                    Chore::EndCollectives(context) => self.state.end_collectives(context),
                }
            }
            events += self.pump_backlogs();
            if self.state.chores.is_empty() {
                return events;
            }
        }
    }
}

impl<B> State<B> {
    #[inline(always)]
    fn complete(&mut self, buffer: B, outcome: Outcome) {
        self.completions.push_back(Completion { buffer, outcome });
    }
}
