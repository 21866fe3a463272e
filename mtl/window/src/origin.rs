//! Our operations on one rank's memory, from their issue until they are over there.

use std::collections::VecDeque;
use std::ops::Range;

use rustmx_fabric::{Violation, Wire};
use rustmx_memory::{SHORTEST_STREAMED, copy_short, copy_with};
use rustmx_transport::{Lane, Pace, PeerId, SendError};
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use crate::action::Action;
use crate::card::CardAtomic;
use crate::control::Control;
use crate::create::Flavor;
use crate::error::Error;
use crate::guest::{Counter, Ledger};
use crate::handle::Operation;
use crate::link::Link;
use crate::memory::{Fault, Memory, Work};
use crate::reduce::ForeignReducer;
use crate::rescue::Rescue;
use crate::shape::{Cursor, LONGEST_PIECE, Segment, Segments};
use crate::window::Common;
use crate::wire::{Answer, Header, LONGEST_RESULT};

/// Requests and bytes under way to one target. They cover a fast network's round trip, and bound what the target holds.
const MOST_REQUESTS: usize = 1024;
const MOST_BYTES: usize = 4 << 20;
/// What is done under the guard at a time, so that others' accumulates wait for microseconds only.
const LONGEST_GUARDED: usize = 64 << 10;
/// Segments of a piece that takes no frame.
pub const MOST_SEGMENTS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// Frames that first ask whether all of it is attached, so that a refusal leaves nothing half written.
    Checking,
    Frames,
    Card,
    /// The card has failed with a part, so frames do it all again.
    Repeating,
    CardAtomics,
}

pub struct Pending {
    pub operation: Operation,
    /// Its displacement, in bytes.
    pub start: isize,
    pub way: Way,
    pub cursor: Cursor,
    /// Pieces that have been cut and are not over.
    pub unfinished: usize,
    pub has_failed: bool,
    has_asked: bool,
    is_released: bool,
}

#[derive(Clone)]
pub struct Piece {
    /// That of its operation.
    pub serial: u64,
    pub action: Action,
    pub segments: Segments,
    packed: Range<usize>,
    /// Of its result.
    received: usize,
    pub is_over: bool,
}

#[derive(Default)]
pub struct Origin {
    pub operations: VecDeque<Pending>,
    /// Serial numbers: of the oldest operation, and of the first that may have pieces left to cut.
    first: u64,
    pub next: u64,
    /// The requests that are under way, and the number of the oldest.
    pub requests: VecDeque<Piece>,
    pub oldest: u64,
    bytes: usize,
    /// It has been cut, but has found no room.
    pub held: Option<Piece>,
    /// Nothing more can be cut until an answer comes.
    pub awaits_answer: bool,
    pub rescue: Option<Rescue>,
    pub atomic: CardAtomic,
    /// For the next flush to report.
    pub error: Option<Error>,
}

impl Pending {
    pub fn new(operation: Operation, start: isize, way: Way) -> Self {
        Self {
            operation,
            start,
            way,
            cursor: Cursor::default(),
            unfinished: 0,
            has_failed: false,
            has_asked: false,
            is_released: false,
        }
    }

    pub fn is_cut(&self) -> bool {
        self.has_failed || self.cursor.position == self.operation.shape.len
    }

    fn is_over(&self) -> bool {
        self.unfinished == 0
            && (self.has_failed || (self.is_cut() && !matches!(self.way, Way::Checking | Way::Repeating)))
    }

    #[inline]
    pub fn cut(&mut self, serial: u64, bytes: usize, segments: usize) -> Piece {
        let Operation { action, shape, .. } = &self.operation;
        let (action, start) = (if self.way == Way::Checking { Action::Check } else { *action }, self.cursor.position);
        let segments = shape.cut(self.start, &mut self.cursor, bytes, action.element_len(shape.len), segments);
        self.unfinished += 1;
        Piece { serial, action, segments, packed: start..self.cursor.position, received: 0, is_over: false }
    }

    /// A piece for this process to carry out.
    pub fn cut_long(&mut self, serial: u64) -> Piece {
        self.cut(serial, if self.operation.action.is_atomic() { LONGEST_GUARDED } else { LONGEST_PIECE }, MOST_SEGMENTS)
    }

    #[inline]
    pub fn carry_out(
        &mut self,
        piece: &Piece,
        memory: &impl Memory,
        control: &Control,
        foreign: ForeignReducer,
    ) -> Result<(), Fault> {
        let (data, result) = (self.operation.data.get(piece.data()), self.operation.result.get_mut(piece.result()));
        Work { action: piece.action, segments: &piece.segments, data, result }.carry_out(memory, control, foreign)
    }

    /// All of it at once, on memory that this process has mapped.
    #[inline]
    pub fn carry_out_all(
        &mut self,
        memory: &impl Memory,
        control: &Control,
        foreign: ForeignReducer,
    ) -> Result<(), Fault> {
        loop {
            let piece = self.cut_long(0);
            self.carry_out(&piece, memory, control, foreign)?;
            if self.is_cut() && self.way != Way::Checking {
                return Ok(());
            } else if self.is_cut() {
                (self.way, self.cursor) = (Way::Frames, Cursor::default());
            }
        }
    }

    pub fn release(&mut self, ledger: &mut Ledger) {
        if !std::mem::replace(&mut self.is_released, true) && self.operation.ticket != 0 {
            ledger.released.push_back((self.operation.ticket, !self.has_failed));
        }
    }

    /// As long as suits the lane: see the engine's `Cut`.
    fn cut_for(&mut self, serial: u64, lane: &Lane, pace: impl FnOnce() -> Pace) -> Piece {
        let (shape, room) =
            (&self.operation.shape, (lane.frame_limit as usize).min(LONGEST_RESULT) - size_of::<Header>());
        let segments = if shape.entries.is_empty() { 1 } else { (room / 2 / size_of::<Segment>()).min(MOST_SEGMENTS) };
        let longest = (room - segments * size_of::<Segment>()) & !31;
        let bytes = if self.way == Way::Checking {
            LONGEST_PIECE
        } else if shape.len <= lane.min_piece as usize {
            longest
        } else {
            (((shape.len as f32 * pace().frame_cost as f32).sqrt() as usize).max(lane.min_piece as usize) & !63)
                .min(longest)
        };
        self.cut(serial, bytes, segments.saturating_sub(3).max(1))
    }
}

impl Piece {
    fn data(&self) -> Range<usize> {
        self.action.data_len(self.packed.start)..self.action.data_len(self.packed.end)
    }

    fn result(&self) -> Range<usize> {
        self.action.result_len(self.packed.start)..self.action.result_len(self.packed.end)
    }

    pub fn packed(&self) -> Range<usize> {
        self.packed.clone()
    }

    fn weight(&self) -> usize {
        self.data().len().max(self.result().len())
    }

    fn send(&self, operation: &Operation, wire: &mut dyn Wire, to: PeerId, header: Header) -> Result<(), SendError> {
        let segments = self.segments.as_bytes();
        let (data, head) = (operation.data.get(self.data()), size_of::<Header>() + segments.len());
        let pace = (data.len() >= SHORTEST_STREAMED).then(|| wire.pace(to));
        if pace.is_some_and(|pace| pace.gathers) {
            let head: SmallVec<[u8; 64]> = header.as_bytes().iter().chain(segments).copied().collect();
            return wire.send_gathered(to, &head, data);
        }
        wire.send_with(to, head + data.len(), &mut |frame| {
            match pace {
                Some(pace) => copy_with(pace.stores, data, &mut frame[head..]),
                None => copy_short(data, &mut frame[head..]),
            }
            copy_short(segments, &mut frame[size_of::<Header>()..]);
            frame[..size_of::<Header>()].copy_from_slice(header.as_bytes());
            frame.len()
        })
    }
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
        self.may_start() || (self.rescue.is_some() && !self.requests.is_empty())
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
        while self.operations.front().is_some_and(Pending::is_over) {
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
        self.operations.iter_mut().for_each(|pending| pending.has_failed = true);
        self.held.take().into_iter().for_each(|piece| self.finish(piece.serial, None, ledger));
        (0..self.requests.len()).for_each(|index| self.finish_request(index, None, ledger));
        self.drop_finished_requests();
        self.operations.iter_mut().filter(|pending| pending.is_over()).for_each(|pending| pending.release(ledger));
        self.next = self.end();
        self.retire();
    }
}

impl Link {
    /// Starts as many pieces as there is room for, and returns how many.
    pub fn pump(&mut self, common: &Common, wire: &mut dyn Wire, ledger: &mut Ledger) -> usize {
        let Some(lane) = wire.lane(self.peer) else { return 0 };
        let mut started = 0;
        loop {
            if let Some(piece) = self.origin.held.take() {
                if self.send_piece(piece, wire, ledger).is_err() {
                    return started;
                }
                started += 1;
            }
            let origin = &mut self.origin;
            let serial = origin.next;
            if serial == origin.end() || origin.awaits_answer {
                return started;
            }
            let is_full = origin.requests.len() >= MOST_REQUESTS || origin.bytes >= MOST_BYTES;
            let goes_direct = origin.requests.is_empty() && origin.rescue.as_mut().is_some_and(|it| it.is_away(&lane));
            let pending = origin.operation(serial);
            match pending.way {
                Way::Checking if pending.is_cut() && pending.unfinished > 0 => origin.awaits_answer = true,
                Way::Checking if pending.is_cut() && !pending.has_failed => {
                    (pending.way, pending.cursor) = (Way::Frames, Cursor::default());
                }
                Way::CardAtomics if pending.unfinished > 0 => origin.awaits_answer = true,
                _ if pending.is_cut() || pending.way == Way::Repeating => origin.next += 1,
                Way::Card => self.start_on_card(serial, common, wire, ledger),
                Way::CardAtomics => self.start_atomic(serial, common, wire, ledger),
                _ if goes_direct => started += usize::from(self.carry_out_next(serial, common, ledger)),
                _ if is_full => origin.awaits_answer = true,
                _ => {
                    let piece = pending.cut_for(serial, &lane, || wire.pace(self.peer));
                    // One frame is checked and carried out as one.
                    let is_first_of_several = piece.packed.start == 0 && !pending.is_cut();
                    if is_first_of_several && pending.needs_check(common) {
                        (pending.way, pending.cursor, pending.unfinished) = (Way::Checking, Cursor::default(), 0);
                    } else {
                        origin.held = Some(piece);
                    }
                }
            }
        }
    }

    fn send_piece(&mut self, piece: Piece, wire: &mut dyn Wire, ledger: &mut Ledger) -> Result<(), SendError> {
        let origin = &mut self.origin;
        let (may_be_taken_back, is_first) = (origin.rescue.is_some(), origin.requests.is_empty());
        let pending = origin.operation(piece.serial);
        let header = self.route.request(piece.action, piece.segments.len(), is_first && pending.is_cut());
        if let Err(error) = piece.send(&pending.operation, wire, self.peer, header) {
            origin.held = Some(piece);
            return Err(error);
        }
        if pending.is_cut() && pending.way == Way::Frames && piece.result().is_empty() && !may_be_taken_back {
            pending.release(ledger);
        }
        ledger.count(Counter::Frames);
        origin.bytes += piece.weight();
        origin.requests.push_back(piece);
        Ok(())
    }

    #[inline]
    pub fn on_reply(
        &mut self,
        request: u32,
        answer: Answer,
        result: &[u8],
        ledger: &mut Ledger,
    ) -> Result<(), Violation> {
        const UNASKED: Violation = "an answer that no operation on a window asked for";
        let origin = &mut self.origin;
        let is_latest = request == (origin.sent() as u32).wrapping_sub(1);
        origin.rescue.iter_mut().for_each(|rescue| rescue.note_answer(is_latest));
        // An older one has been taken back.
        let Ok(index) = usize::try_from(request.wrapping_sub(origin.oldest as u32) as i32) else { return Ok(()) };
        let lacks_result = |piece: &Piece| !piece.is_over && piece.received < piece.result().len();
        if index >= origin.requests.len() || origin.requests.iter().take(index).any(lacks_result) {
            return Err(UNASKED);
        }
        let piece = &mut origin.requests[index];
        if !piece.is_over {
            let (wanted, start) = (piece.result(), piece.result().start + piece.received);
            let end = start + result.len();
            if end > wanted.end || (answer == Answer::Done && end < wanted.end) {
                return Err(UNASKED);
            }
            piece.received += result.len();
            let serial = piece.serial;
            copy_short(result, origin.operation(serial).operation.result.get_mut(start..end));
        }
        (0..index).for_each(|index| origin.finish_request(index, None, ledger));
        if answer != Answer::Part {
            origin.finish_request(index, (answer == Answer::Refused).then(|| Error::detached(self.rank)), ledger);
        }
        origin.drop_finished_requests();
        Ok(())
    }
}

impl Pending {
    /// Whether it writes to memory that may not be attached, and has yet to ask.
    pub fn needs_check(&mut self, common: &Common) -> bool {
        common.flavor == Flavor::Dynamic
            && self.operation.data.len() > 0
            && !std::mem::replace(&mut self.has_asked, true)
    }
}
