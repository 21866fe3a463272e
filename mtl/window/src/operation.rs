//! An operation, and the pieces into which it is cut.

use std::ops::Range;

use rustmx_fabric::Wire;
use rustmx_memory::{SHORTEST_STREAMED, copy_short, copy_with};
use rustmx_transport::{Lane, Pace, PeerId, SendError};
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use crate::action::Action;
use crate::common::Common;
use crate::control::Control;
use crate::ledger::Ledger;
use crate::lent::Lent;
use crate::memory::{Fault, Memory, Work};
use crate::reduce::ForeignReducer;
use crate::shape::{Cursor, LONGEST_PIECE, Segment, Segments, Shape};
use crate::specification::Flavor;
use crate::wire::{Header, LONGEST_RESULT};

/// What is done under the guard at a time, so that others' accumulates wait for microseconds only.
const LONGEST_GUARDED: usize = 64 << 10;

/// A piece costs both sides about this many times what a piece of a message does.
const FRAME_WEIGHT: f32 = 4.0;

/// Segments of a piece that takes no frame.
pub const MOST_SEGMENTS: usize = 1024;

pub struct Operation {
    pub action: Action,
    pub shape: Shape,
    /// Packed, and as long as the action says for that shape.
    pub data: Lent,
    pub result: Lent,
    /// Unless it is zero, [`Windows::next_released`] gives it back. That is so only if the operation has been accepted.
    pub ticket: u64,
}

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
    pub is_released: bool,
}

#[derive(Clone)]
pub struct Piece {
    /// That of its operation.
    pub serial: u64,
    pub action: Action,
    pub segments: Segments,
    pub packed: Range<usize>,
    /// Of its result.
    pub received: usize,
    pub is_over: bool,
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

    /// Whether it writes to memory that may not be attached, and has yet to ask.
    pub fn needs_check(&mut self, common: &Common) -> bool {
        common.flavor == Flavor::Dynamic
            && self.operation.data.len() > 0
            && !std::mem::replace(&mut self.has_asked, true)
    }

    pub fn is_cut(&self) -> bool {
        self.has_failed || self.cursor.position == self.operation.shape.len
    }

    pub fn is_over(&self) -> bool {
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
    pub fn cut_for(&mut self, serial: u64, lane: &Lane, pace: impl FnOnce() -> Pace) -> Piece {
        let (shape, room) =
            (&self.operation.shape, (lane.frame_limit as usize).min(LONGEST_RESULT) - size_of::<Header>());
        let segments = if shape.entries.is_empty() { 1 } else { (room / 2 / size_of::<Segment>()).min(MOST_SEGMENTS) };
        let longest = (room - segments * size_of::<Segment>()) & !31;
        let bytes = if self.way == Way::Checking {
            LONGEST_PIECE
        } else if shape.len <= lane.min_piece as usize {
            longest
        } else {
            (((shape.len as f32 * pace().frame_cost as f32 * FRAME_WEIGHT).sqrt() as usize)
                .max(lane.min_piece as usize)
                & !63)
                .min(longest)
        };
        self.cut(serial, bytes, segments.saturating_sub(3).max(1))
    }
}

impl Piece {
    pub fn data(&self) -> Range<usize> {
        self.action.data_len(self.packed.start)..self.action.data_len(self.packed.end)
    }

    pub fn result(&self) -> Range<usize> {
        self.action.result_len(self.packed.start)..self.action.result_len(self.packed.end)
    }

    pub fn weight(&self) -> usize {
        self.data().len().max(self.result().len())
    }

    pub fn send(
        &self,
        operation: &Operation,
        wire: &mut dyn Wire,
        to: PeerId,
        header: Header,
    ) -> Result<(), SendError> {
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
