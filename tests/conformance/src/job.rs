//! Several engines in one thread, which a test drives in turn.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use rustmx_engine::{
    Completion, Engine, Envelope, MessageId, Mode, Options, Outcome, Pattern, ReceiveId, SendId, Status,
};
use rustmx_transport::{PeerName, Transport};

use crate::{Medium, Names, TestBuffer, World};

pub const ANY_SOURCE: u32 = Pattern::ANY_SOURCE;
pub const ANY_TAG: i32 = Pattern::ANY_TAG;

/// Only a hang takes this long, even in an emulated machine.
const PATIENCE: Duration = Duration::from_secs(120);
const MARKER_CONTEXT: u32 = 99;

#[derive(Clone, Copy, Debug)]
pub struct Op {
    rank: u32,
    label: usize,
    id: Id,
}

#[derive(Clone, Copy, Debug)]
enum Id {
    Send(SendId),
    Receive(ReceiveId),
}

pub struct Job<M: Medium> {
    engines: Vec<Option<Engine<M::Transport, TestBuffer>>>,
    finished: HashMap<usize, Completion<TestBuffer>>,
    on_the_spot: (Sender<Completion<TestBuffer>>, Receiver<Completion<TestBuffer>>),
    labels: usize,
    /// Of the operations started from now on.
    pub context: u32,
    pub mode: Mode,
    pub contiguous: bool,
}

impl<M: Medium> Job<M> {
    pub fn new(ranks: usize) -> Self {
        Self::with_options(ranks, Options::default())
    }

    pub fn with_options(ranks: usize, options: Options) -> Self {
        Self::on(M::open(if M::ALONE { 1 } else { ranks }), options)
    }

    pub fn on(transports: Vec<M::Transport>, options: Options) -> Self {
        let names = Names(Arc::new(transports.iter().map(Transport::address).collect()));
        let engine = |transport| Some(Engine::new(transport, Box::new(names.clone()), options));
        let (engines, finished) = (transports.into_iter().map(engine).collect(), HashMap::new());
        let mut job = Self {
            engines,
            finished,
            on_the_spot: channel(),
            labels: 0,
            context: 0,
            mode: Mode::Standard,
            contiguous: true,
        };
        job.live_ranks().into_iter().for_each(|rank| job.open_context(rank));
        job
    }

    pub fn open_context(&mut self, rank: u32) {
        let (context, size) = (self.context, self.engines.len() as u32);
        self.engine(rank).open_context(context, Box::new(World { rank, size }));
    }

    pub fn detach(&mut self, op: Op) {
        let Id::Send(send) = op.id else { panic!("only a send is detached") };
        self.engine(op.rank).detach(send);
    }

    fn place(rank: u32) -> usize {
        if M::ALONE { 0 } else { rank as usize }
    }

    pub fn engine(&mut self, rank: u32) -> &mut Engine<M::Transport, TestBuffer> {
        self.engines[Self::place(rank)].as_mut().expect("a live rank")
    }

    /// Ends a rank without a word to its peers.
    pub fn kill(&mut self, rank: u32) {
        self.engines[Self::place(rank)] = None;
    }

    fn label(&mut self) -> usize {
        self.labels += 1;
        self.labels
    }

    pub fn pattern(&self, source: u32, tag: i32) -> Pattern {
        Pattern { context: self.context, source, tag }
    }

    /// Tries the short path first, as the shim does.
    pub fn send(&mut self, from: u32, to: u32, tag: i32, bytes: &[u8]) -> Op {
        let (label, mode) = (self.label(), self.mode);
        let mut buffer = TestBuffer::new(label, bytes.into(), self.contiguous);
        let envelope = Envelope { context: self.context, source: from, tag };
        let contiguous = self.contiguous;
        let engine = self.engine(from);
        let peer = engine.peer(PeerName(Self::place(to) as u64));
        let mut at_once = || match contiguous {
            true => engine.try_send(peer, envelope, bytes),
            false => engine.try_send_packed(peer, envelope, &mut buffer),
        };
        if mode == Mode::Standard && at_once() {
            self.finished.insert(label, Completion { buffer, outcome: Outcome::Sent });
            return Op { rank: from, label, id: Id::Send(SendId(0)) };
        }
        Op { rank: from, label, id: Id::Send(engine.send(peer, envelope, mode, buffer)) }
    }

    /// Two in three end on the spot, so that receives of both kinds mix whatever the pattern of calls.
    fn blank(&mut self, capacity: usize) -> TestBuffer {
        let mut buffer = TestBuffer::blank(self.label(), capacity, self.contiguous);
        buffer.on_the_spot = (!buffer.label.is_multiple_of(3)).then(|| self.on_the_spot.0.clone());
        buffer
    }

    pub fn receive(&mut self, rank: u32, source: u32, tag: i32, capacity: usize) -> Op {
        let (buffer, pattern) = (self.blank(capacity), self.pattern(source, tag));
        Op { rank, label: buffer.label, id: Id::Receive(self.engine(rank).receive(pattern, buffer)) }
    }

    pub fn receive_claimed(&mut self, rank: u32, message: MessageId, capacity: usize) -> Op {
        let buffer = self.blank(capacity);
        Op { rank, label: buffer.label, id: Id::Receive(self.engine(rank).receive_claimed(message, buffer)) }
    }

    pub fn probe(&mut self, rank: u32, source: u32, tag: i32) -> Option<Status> {
        let pattern = self.pattern(source, tag);
        self.engine(rank).probe(pattern)
    }

    pub fn claim(&mut self, rank: u32, source: u32, tag: i32) -> Option<(MessageId, Status)> {
        let pattern = self.pattern(source, tag);
        self.engine(rank).claim(pattern)
    }

    pub fn cancel(&mut self, op: Op) {
        match op.id {
            Id::Send(send) => self.engine(op.rank).cancel_send(send),
            Id::Receive(receive) => self.engine(op.rank).cancel_receive(receive),
        }
    }

    /// How the operation has ended so far. Makes no progress.
    pub fn outcome(&mut self, op: Op) -> Option<Outcome> {
        let queued =
            self.engines.iter_mut().flatten().flat_map(|engine| std::iter::from_fn(|| engine.next_completion()));
        for completion in queued.chain(self.on_the_spot.1.try_iter()) {
            assert!(self.finished.insert(completion.buffer.label, completion).is_none(), "completed twice");
        }
        self.finished.get(&op.label).map(|completion| completion.outcome)
    }

    /// Waits with only these ranks making progress. The others are computing.
    pub fn wait_among(&mut self, ranks: &[u32], op: Op) -> Outcome {
        let start = Instant::now();
        loop {
            if let Some(outcome) = self.outcome(op) {
                return outcome;
            }
            assert!(start.elapsed() < PATIENCE, "{op:?} hangs");
            if ranks.iter().map(|&rank| self.engine(rank).progress()).sum::<usize>() == 0 {
                std::thread::yield_now();
            }
        }
    }

    fn live_ranks(&self) -> Vec<u32> {
        (0..).zip(&self.engines).filter(|(_, engine)| engine.is_some()).map(|(rank, _)| rank).collect()
    }

    pub fn wait(&mut self, op: Op) -> Outcome {
        self.wait_among(&self.live_ranks(), op)
    }

    /// Waits for a receive, and checks its status and every byte of its buffer.
    pub fn expect(&mut self, receive: Op, source: u32, tag: i32, message: &[u8]) {
        assert_eq!(self.wait(receive), Outcome::Received(Status { source, tag, len: message.len() }));
        self.finished.remove(&receive.label).expect("finished").buffer.assert_holds(message);
    }

    /// Delivers every envelope sent so far and the answers to them, by sending markers down the same ordered lanes.
    pub fn run_until_quiet(&mut self) {
        let saved = (self.context, self.mode);
        (self.context, self.mode) = (MARKER_CONTEXT, Mode::Synchronous);
        let ranks = self.live_ranks();
        for _ in 0..2 {
            for (&from, &to) in ranks.iter().flat_map(|from| ranks.iter().map(move |to| (from, to))) {
                self.receive(to, from, 0, 0);
                let marker = self.send(from, to, 0, &[]);
                assert_eq!(self.wait(marker), Outcome::Sent);
            }
        }
        (self.context, self.mode) = saved;
    }
}
