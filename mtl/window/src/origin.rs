//! Our operations on one rank's memory, from their issue until they are over there.

use std::collections::VecDeque;
use std::time::Instant;

use rustmx_transport::{Lane, Reads};

use crate::error::Error;
use crate::ledger::Ledger;
use crate::neighbour::Neighbour;
use crate::operation::{Pending, Piece, Way};
use crate::shape::Cursor;

#[derive(Default)]
pub struct Origin {
    pub operations: VecDeque<Pending>,
    /// Serial numbers: of the oldest operation, and of the first that may have pieces left to cut.
    first: u64,
    pub next: u64,
    /// The requests that are under way, and the number of the oldest.
    pub requests: VecDeque<Piece>,
    pub oldest: u64,
    pub bytes: usize,
    /// It has been cut, but has found no room.
    pub held: Option<Piece>,
    /// Nothing more can be cut until an answer comes.
    pub awaits_answer: bool,
    /// The last piece went as a frame, and so would any other.
    pub takes_frames: bool,
    /// Operations with tickets. The program may wait for those by any call, so polls must see that they finish.
    ticketed: usize,
    pub rescue: Option<Rescue>,
    pub atomic: CardAtomic,
    /// For the next flush to report.
    pub error: Option<Error>,
}

/// What it takes to finish our operations on a neighbour without its help.
pub struct Rescue {
    pub seat: usize,
    pub neighbour: Neighbour,
    /// It has yet to answer the frames that were taken back.
    pub is_away: bool,
    pub polls: u8,
    /// Since when it has taken no frame, and how many it had taken then.
    pub stalled: Option<(Instant, u64)>,
}

impl Rescue {
    pub fn new(seat: usize, neighbour: Neighbour) -> Self {
        Self { seat, neighbour, is_away: false, polls: 0, stalled: None }
    }

    /// Where ranks share cores, a frame would wait for the neighbour's turn.
    pub fn is_away(&self, lane: &Lane) -> bool {
        self.is_away || matches!(lane.reads, Reads::From(_))
    }

    pub fn note_answer(&mut self, is_latest: bool) {
        (self.polls, self.stalled) = (0, None);
        self.is_away &= !is_latest;
    }
}

/// The widest integer that a card changes at once.
pub const WORD: usize = 8;

/// The one atomic that is under way to a target. That keeps them in order, though some take several tries.
#[derive(Default)]
pub struct CardAtomic {
    /// Where the card puts what it has found.
    pub found: Box<[u8; WORD]>,
    pub offset: usize,
    pub packed: std::ops::Range<usize>,
    /// For an operator that the card lacks: the word that we took to be there when we worked out the new one.
    pub guess: Option<u64>,
}

impl Origin {
    pub fn new(rescue: Option<Rescue>) -> Self {
        Self { rescue, ..Self::default() }
    }

    /// The serial number that the next operation will get.
    pub fn end(&self) -> u64 {
        self.first + self.operations.len() as u64
    }

    pub fn sent(&self) -> u64 {
        self.oldest + self.requests.len() as u64
    }

    pub fn operation(&mut self, serial: u64) -> &mut Pending {
        &mut self.operations[(serial - self.first) as usize]
    }

    pub fn has_work(&self) -> bool {
        self.may_start() || (self.rescue.is_some() && self.ticketed > 0)
    }

    pub fn push(&mut self, pending: Pending) {
        self.ticketed += usize::from(pending.operation.ticket != 0);
        self.operations.push_back(pending);
    }

    pub fn may_start(&self) -> bool {
        self.held.is_some() || (self.next < self.end() && !self.awaits_answer)
    }

    /// Whether the operations before `serial` are over at the target, or only no longer need their buffers.
    pub fn has_finished(&self, serial: u64, locally: bool) -> bool {
        let mut open = self.operations.iter().take(serial.saturating_sub(self.first) as usize);
        open.all(|pending| locally && pending.is_released)
    }

    /// A piece of this operation is over.
    #[inline]
    pub fn finish(&mut self, serial: u64, error: Option<Error>, ledger: &mut Ledger) {
        self.awaits_answer = false;
        let pending = self.operation(serial);
        pending.unfinished -= 1;
        pending.has_failed |= error.is_some();
        if pending.is_over() {
            pending.release(ledger);
        } else if pending.way == Way::Repeating && pending.unfinished == 0 {
            (pending.way, pending.cursor) = (Way::Frames, Cursor::default());
            self.next = self.next.min(serial);
        }
        if error.is_some() && self.error.is_none() {
            self.error = error;
        }
        self.retire();
    }

    fn retire(&mut self) {
        while let Some(pending) = self.operations.front().filter(|pending| pending.is_over()) {
            self.ticketed -= usize::from(pending.operation.ticket != 0);
            self.operations.pop_front();
            self.first += 1;
        }
        self.next = self.next.max(self.first);
    }

    /// The request at this place among those under way is over.
    pub fn finish_request(&mut self, index: usize, error: Option<Error>, ledger: &mut Ledger) {
        let piece = &mut self.requests[index];
        if !std::mem::replace(&mut piece.is_over, true) {
            let serial = piece.serial;
            self.finish(serial, error, ledger);
        }
    }

    pub fn drop_finished_requests(&mut self) {
        while let Some(piece) = self.requests.front().filter(|piece| piece.is_over) {
            self.bytes -= piece.weight();
            self.requests.pop_front();
            self.oldest += 1;
        }
    }

    /// Fails everything. What the card has in hand ends when the card says so.
    pub fn abandon(&mut self, error: Error, ledger: &mut Ledger) {
        if !self.operations.is_empty() {
            self.error = Some(error);
        }
        self.takes_frames = false;
        self.operations.iter_mut().for_each(|pending| pending.has_failed = true);
        self.held.take().into_iter().for_each(|piece| self.finish(piece.serial, None, ledger));
        (0..self.requests.len()).for_each(|index| self.finish_request(index, None, ledger));
        self.drop_finished_requests();
        self.operations.iter_mut().filter(|pending| pending.is_over()).for_each(|pending| pending.release(ledger));
        self.next = self.end();
        self.retire();
    }
}
