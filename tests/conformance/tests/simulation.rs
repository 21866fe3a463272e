//! Random traffic among several engines, with every match compared with a naive matcher's.

use std::collections::HashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustmx_conformance::network::{End, Shared};
use rustmx_conformance::{ANY_SOURCE, ANY_TAG, Names, TestBuffer, pattern_bytes};
use rustmx_engine::{
    Completion, Engine, Envelope, MessageId, Mode, Options, Outcome, Pattern, ReceiveId, SendId, Status,
};
use rustmx_transport::PeerName;

// The first bytes of the frames that carry an envelope, and of a cancel: see the wire protocol in the manual.
const ENVELOPES: [u8; 4] = [1, 2, 4, 14];
const CANCEL: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Open,
    /// With the label of the other side.
    Matched(usize),
    Claimed,
    Cancelled,
}

struct Sent {
    to: u32,
    envelope: Envelope,
    len: usize,
    mode: Mode,
    id: SendId,
}

/// MPI's matching rule and nothing more: the first in the list wins.
#[derive(Default)]
struct NaiveRank {
    posted: Vec<(usize, Pattern, ReceiveId)>,
    unexpected: Vec<usize>,
    claimed: Vec<(usize, MessageId)>,
}

fn naive_match(pattern: Pattern, envelope: Envelope) -> bool {
    pattern.context == envelope.context
        && [ANY_SOURCE, envelope.source].contains(&pattern.source)
        && (pattern.tag == envelope.tag || (pattern.tag == ANY_TAG && envelope.tag >= 0))
}

struct Simulation {
    rng: fastrand::Rng,
    network: Shared,
    engines: Vec<Engine<End, TestBuffer>>,
    naive: Vec<NaiveRank>,
    /// By label, for sends and receives alike.
    fates: Vec<Fate>,
    sends: HashMap<usize, Sent>,
    in_flight: HashMap<(u32, u32), VecDeque<usize>>,
    unfinished: usize,
    tags: i32,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let ranks = rng.usize(2..7);
        let network = Shared::new(seed);
        network.lock().delivered = Some(Vec::new());
        let names = Names(Arc::new(vec![Vec::new(); ranks]));
        let options = Options {
            unexpected_limit: [0, 8 << 10, 1 << 30][rng.usize(..3)],
            stall: Duration::ZERO,
            ..Options::default()
        };
        let engines = network.ends(ranks).into_iter().map(|end| Engine::new(end, Box::new(names.clone()), options));
        Self {
            engines: engines.collect(),
            naive: (0..ranks).map(|_| NaiveRank::default()).collect(),
            tags: rng.i32(1..30),
            fates: Vec::new(),
            sends: HashMap::new(),
            in_flight: HashMap::new(),
            unfinished: 0,
            network,
            rng,
        }
    }

    fn label(&mut self) -> usize {
        self.fates.push(Fate::Open);
        self.unfinished += 1;
        self.fates.len() - 1
    }

    fn any_rank(&mut self) -> u32 {
        self.rng.u32(..self.engines.len() as u32)
    }

    fn any_len(&mut self) -> usize {
        let most = [1, 70, 300, 2500, 9000][self.rng.usize(..5)];
        self.rng.usize(..most)
    }

    fn any_tag(&mut self) -> i32 {
        Some(self.rng.i32(-1..self.tags)).filter(|&tag| tag != ANY_TAG).unwrap_or(-7)
    }

    fn any_pattern(&mut self) -> Pattern {
        let source = if self.rng.u8(..3) == 0 { ANY_SOURCE } else { self.any_rank() };
        let tag = if self.rng.u8(..5) == 0 { ANY_TAG } else { self.any_tag() };
        Pattern { context: self.rng.u32(..2), source, tag }
    }

    fn send(&mut self, from: u32) {
        let (label, to, len) = (self.label(), self.any_rank(), self.any_len());
        let envelope = Envelope { context: self.rng.u32(..2), source: from, tag: self.any_tag() };
        let mode = if self.rng.u8(..4) == 0 { Mode::Synchronous } else { Mode::Standard };
        let (bytes, contiguous) = (pattern_bytes(len, label), self.rng.u8(..4) > 0);
        let engine = &mut self.engines[from as usize];
        let peer = engine.peer(PeerName(to.into()));
        let mut id = SendId(0);
        if mode == Mode::Standard && contiguous && engine.try_send(peer, envelope, &bytes) {
            self.unfinished -= 1;
        } else {
            id = engine.send(peer, envelope, mode, TestBuffer::new(label, bytes, contiguous));
        }
        self.sends.insert(label, Sent { to, envelope, len, mode, id });
        self.in_flight.entry((from, to)).or_default().push_back(label);
    }

    fn blank(&mut self) -> TestBuffer {
        let capacity = if self.rng.u8(..4) == 0 { self.any_len() } else { 9000 };
        TestBuffer::blank(self.label(), capacity, self.rng.u8(..4) > 0)
    }

    fn pair(&mut self, send: usize, receive: usize) {
        (self.fates[send], self.fates[receive]) = (Fate::Matched(receive), Fate::Matched(send));
    }

    fn waiting(&self, rank: usize, pattern: Pattern) -> Option<usize> {
        self.naive[rank].unexpected.iter().position(|send| naive_match(pattern, self.sends[send].envelope))
    }

    fn status(&self, send: usize) -> Status {
        let Sent { envelope, len, .. } = self.sends[&send];
        Status { source: envelope.source, tag: envelope.tag, len }
    }

    fn receive(&mut self, rank: usize, pattern: Pattern) {
        let buffer = self.blank();
        let label = buffer.label;
        let id = self.engines[rank].receive(pattern, buffer);
        match self.waiting(rank, pattern).map(|place| self.naive[rank].unexpected.remove(place)) {
            Some(send) => self.pair(send, label),
            None => self.naive[rank].posted.push((label, pattern, id)),
        }
    }

    fn probe(&mut self, rank: usize) {
        let pattern = self.any_pattern();
        let claimed = self.rng.bool().then(|| self.engines[rank].claim(pattern));
        let seen = claimed.map_or_else(|| self.engines[rank].probe(pattern), |claimed| Some(claimed?.1));
        // A probe makes progress.
        self.check();
        let (place, claimed) = (self.waiting(rank, pattern), claimed.flatten());
        assert_eq!(seen, place.map(|place| self.status(self.naive[rank].unexpected[place])));
        if let Some((place, (id, _))) = place.zip(claimed) {
            let send = self.naive[rank].unexpected.remove(place);
            self.fates[send] = Fate::Claimed;
            self.naive[rank].claimed.push((send, id));
        }
    }

    fn receive_claimed(&mut self, rank: usize) {
        let Some((send, id)) = self.naive[rank].claimed.pop() else { return };
        let buffer = self.blank();
        self.pair(send, buffer.label);
        self.engines[rank].receive_claimed(id, buffer);
    }

    fn cancel_receive(&mut self, rank: usize) {
        let Some(place) = self.rng.choice(0..self.naive[rank].posted.len()) else { return };
        let (label, _, id) = self.naive[rank].posted.remove(place);
        self.fates[label] = Fate::Cancelled;
        self.engines[rank].cancel_receive(id);
    }

    /// A recent one, which may well have finished.
    fn cancel_send(&mut self) {
        let label = self.fates.len().saturating_sub(self.rng.usize(1..30));
        if let Some(send) = self.sends.get(&label) {
            self.engines[send.envelope.source as usize].cancel_send(send.id);
        }
    }

    /// Shows the naive matcher the frames that the engines saw, then checks what they completed.
    fn check(&mut self) {
        let delivered = self.network.lock().delivered.replace(Vec::new()).unwrap();
        for (to, from, frame) in delivered {
            let naive = &mut self.naive[to as usize];
            if ENVELOPES.contains(&frame[0]) {
                let send = self.in_flight.get_mut(&(from, to)).unwrap().pop_front().unwrap();
                let posted = naive.posted.iter().position(|posted| naive_match(posted.1, self.sends[&send].envelope));
                match posted.map(|place| naive.posted.remove(place).0) {
                    Some(receive) => self.pair(send, receive),
                    None => naive.unexpected.push(send),
                }
            } else if frame[0] == CANCEL {
                let id = SendId(u64::from_le_bytes(frame[4..12].try_into().unwrap()));
                let named = |send: &mut usize| self.sends[send].id == id && self.sends[send].envelope.source == from;
                naive.unexpected.extract_if(.., named).for_each(|send| self.fates[send] = Fate::Cancelled);
            }
        }
        for rank in 0..self.engines.len() {
            while let Some(completion) = self.engines[rank].next_completion() {
                self.check_completion(&completion);
                self.unfinished -= 1;
            }
        }
    }

    fn check_completion(&mut self, Completion { buffer, outcome }: &Completion<TestBuffer>) {
        match (self.sends.get(&buffer.label), self.fates[buffer.label], *outcome) {
            (None, Fate::Matched(send), Outcome::Received(status)) => {
                assert_eq!(status, self.status(send));
                buffer.assert_holds(&pattern_bytes(status.len, send));
            }
            (None, Fate::Cancelled, Outcome::Cancelled) => buffer.assert_holds(&[]),
            (Some(_), Fate::Matched(_), Outcome::Sent) | (Some(_), Fate::Cancelled, Outcome::Cancelled) => {}
            (Some(send), Fate::Open | Fate::Claimed, Outcome::Sent) if send.mode == Mode::Standard => {}
            // It never left: if it did, its envelope will arrive as another message's.
            (Some(send), Fate::Open, Outcome::Cancelled) => {
                let lane = self.in_flight.get_mut(&(send.envelope.source, send.to)).unwrap();
                lane.remove(lane.iter().position(|&label| label == buffer.label).expect("not yet arrived"));
            }
            (_, fate, outcome) => panic!("operation {} was {fate:?} but ended as {outcome:?}", buffer.label),
        }
    }

    fn step(&mut self, send_share: u32) {
        let rank = self.any_rank() as usize;
        match self.rng.u32(..100) {
            roll @ 0..40 if roll < send_share => self.send(rank as u32),
            0..40 => {
                let pattern = self.any_pattern();
                self.receive(rank, pattern);
            }
            40..46 => self.probe(rank),
            46..49 => self.receive_claimed(rank),
            49..51 => self.cancel_receive(rank),
            51..55 => self.cancel_send(),
            _ => drop(self.engines[rank].progress()),
        }
        self.check();
    }

    /// Receives every message and cancels every receive: then every operation must finish.
    fn wind_up(&mut self) {
        for round in 0.. {
            let quiet = self.in_flight.values().all(VecDeque::is_empty);
            let waiting = self.naive.iter().any(|naive| !naive.unexpected.is_empty() || !naive.claimed.is_empty());
            if self.unfinished == 0 && quiet && !waiting {
                break;
            }
            assert!(round < 100_000, "{} operations hang", self.unfinished);
            for rank in 0..self.engines.len() {
                self.cancel_receive(rank);
                self.receive_claimed(rank);
                if let Some(send) = self.naive[rank].unexpected.last() {
                    let Envelope { context, source, tag } = self.sends[send].envelope;
                    self.receive(rank, Pattern { context, source, tag });
                }
                self.engines[rank].progress();
                self.check();
            }
        }
        assert_eq!(self.network.lock().exposures(), 0);
    }
}

#[test]
fn every_match_agrees_with_the_naive_matcher() {
    let mut bytes_read = 0;
    for seed in 0..120 {
        println!("seed {seed}");
        let mut simulation = Simulation::new(seed);
        // Phases of mostly sends or mostly receives make each queue deep in turn.
        for send_share in [20, 36, 4, 20, 4, 36] {
            (0..700).for_each(|_| simulation.step(send_share));
        }
        simulation.wind_up();
        bytes_read += simulation.network.lock().bytes_read;
    }
    assert!(bytes_read > 0, "no run used a remote read");
}
