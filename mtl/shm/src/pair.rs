//! Lets a rank answer in the very memory in which it was sent to.
//!
//! On many processors, a core that reads a line which another has written takes the line over. Writing there then costs
//! nothing, while any other line must first be fetched, so traffic in both directions moves half as many lines.
//! A run that has been read is freed as ever, and only remembered here: a rank that computes keeps nothing from others.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crate::pool::{OWNER, Pool, Run};

/// The most units of its own pool that a rank has out for answers, since its peers may be slow to read them.
pub const MOST_ANSWERING: u32 = 32;
const REMEMBERED: usize = 8;

/// A rank's own pool.
#[derive(Clone, Copy)]
pub struct Home<'a> {
    pub pool: Pool<'a>,
    /// For each unit that the owner holds, the peer that it answers there.
    pub readers: &'a [AtomicU64],
}

/// What a rank's two rings with one peer share. One thread uses it at a time, and the atomics only make it `Sync`.
pub struct Pair<'a> {
    peer: u64,
    pub theirs: Pool<'a>,
    /// Known once the peer has a ring in our mailbox.
    pub home: OnceLock<Home<'a>>,
    /// The runs last read, as our own frames would name them. The latest is at `latest`, and the default is none.
    warm: [AtomicU32; REMEMBERED],
    latest: AtomicU32,
    /// The last long body was the peer's.
    our_turn: AtomicBool,
}

impl<'a> Pair<'a> {
    pub fn new(peer: u64, theirs: Pool<'a>) -> Self {
        let (home, warm, latest, our_turn) = Default::default();
        Self { peer, theirs, home, warm, latest, our_turn }
    }

    pub fn begin_turn(&self) {
        self.our_turn.store(true, Relaxed);
    }

    pub fn is_our_turn(&self) -> bool {
        self.our_turn.load(Relaxed)
    }

    /// Says whether it was ours.
    pub fn end_turn(&self) -> bool {
        let was_ours = self.is_our_turn();
        self.our_turn.store(false, Relaxed);
        was_ours
    }

    fn step(&self, by: u32) -> &AtomicU32 {
        let latest = self.latest.load(Relaxed).wrapping_add(by);
        self.latest.store(latest, Relaxed);
        &self.warm[latest as usize % REMEMBERED]
    }

    /// `run` has been read and freed.
    pub fn remember(&self, run: Run) {
        self.step(1).store(run.reversed().0, Relaxed);
    }

    pub fn has_warm_run(&self) -> bool {
        self.step(0).load(Relaxed) != Run::default().0
    }

    /// Takes a recent warm run that is still free, and gives its pool too.
    pub fn take_warm_run(&self, holder: u8, most: u32) -> Option<(Run, Pool<'a>)> {
        // A long message's last run is a short one, and only that much of it is warm.
        let latest = self.latest.load(Relaxed) as usize;
        let [last, before] = [latest, latest.wrapping_sub(1)].map(|place| &self.warm[place % REMEMBERED]);
        let [last_run, run_before] = [last, before].map(|run| Run(run.load(Relaxed)));
        if (1..most.min(run_before.units())).contains(&last_run.units()) {
            last.store(run_before.0, Relaxed);
            before.store(last_run.0, Relaxed);
        }
        while self.has_warm_run() {
            let run = Run(self.step(0).load(Relaxed));
            self.step(0).store(Run::default().0, Relaxed);
            self.step(u32::MAX);
            let taken = match self.home.get().filter(|_| run.is_senders()) {
                Some(home) => self.take_at_home(home, run, most),
                None => self.theirs.take_again(run, holder, most).map(|run| (run, self.theirs)),
            };
            if taken.is_some() {
                return taken;
            }
        }
        None
    }

    fn take_at_home(&self, &Home { pool, readers }: &Home<'a>, run: Run, most: u32) -> Option<(Run, Pool<'a>)> {
        let run = pool.take_again(run, OWNER, MOST_ANSWERING.saturating_sub(pool.units_of(OWNER)).min(most))?;
        readers[run.each_unit()].iter().for_each(|reader| reader.store(self.peer, Relaxed));
        Some((run, pool))
    }

    /// Takes back the answers that a peer has left unread at its end.
    pub fn take_back(&self) {
        if let Some(Home { pool, readers }) = self.home.get() {
            pool.free_all(OWNER, |unit| readers[unit].load(Relaxed) == self.peer);
        }
    }
}
