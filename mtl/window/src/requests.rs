//! Sends an origin's pieces on their ways, and takes in the target's replies.

use rustmx_fabric::{Violation, Wire};
use rustmx_memory::copy_short;
use rustmx_transport::SendError;
use zerocopy::IntoBytes;

use crate::common::Common;
use crate::error::Error;
use crate::ledger::{Counter, Ledger};
use crate::link::Link;
use crate::operation::{Operation, Pending, Piece, Way};
use crate::shape::Cursor;
use crate::shape::Segment;
use crate::wire::{Answer, Header};

/// Requests and bytes under way to one target. They cover a fast network's round trip, and bound what the target holds.
const MOST_REQUESTS: usize = 1024;
const MOST_BYTES: usize = 4 << 20;

/// An operation this long fits a frame on any lane.
const SHORT: usize = 64;

impl Link {
    /// Sends a short operation on the bytes from `first` on, if nothing is in its way. `note_sent` must then follow.
    #[inline]
    pub fn send_at_once(&mut self, operation: &Operation, first: isize, wire: &mut dyn Wire) -> bool {
        let (origin, Operation { action, shape, .. }) = (&self.origin, operation);
        let is_clear = origin.takes_frames && origin.next == origin.end() && origin.held.is_none();
        if !(is_clear
            && shape.entries.is_empty()
            && (1..=SHORT).contains(&shape.len)
            && origin.requests.len() < MOST_REQUESTS)
        {
            return false;
        }
        let (header, segment) =
            (self.route.request(*action, 1, origin.requests.is_empty()), Segment::run(first, shape.len));
        let data = operation.data.get(0..operation.data.len());
        let mut fill = |frame: &mut [u8]| {
            let (front, body) = frame.split_at_mut(size_of::<Header>() + size_of::<Segment>());
            copy_short(data, body);
            front[size_of::<Header>()..].copy_from_slice(segment.as_bytes());
            front[..size_of::<Header>()].copy_from_slice(header.as_bytes());
            frame.len()
        };
        wire.send_with(self.peer, size_of::<Header>() + size_of::<Segment>() + data.len(), &mut fill).is_ok()
    }

    pub fn note_sent(&mut self, mut pending: Pending, ledger: &mut Ledger) {
        let piece = pending.cut(self.origin.next, SHORT, 1);
        self.origin.push(pending);
        self.origin.next += 1;
        self.note_request(piece, ledger);
    }

    fn note_request(&mut self, piece: Piece, ledger: &mut Ledger) {
        let origin = &mut self.origin;
        let may_be_taken_back = origin.rescue.is_some();
        let pending = origin.operation(piece.serial);
        if pending.is_cut() && pending.way == Way::Frames && piece.result().is_empty() && !may_be_taken_back {
            pending.release(ledger);
        }
        ledger.count(Counter::Frames);
        origin.bytes += piece.weight();
        origin.requests.push_back(piece);
    }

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
                        let has_key = !common.members[self.rank as usize].key.is_empty();
                        origin.takes_frames = !has_key && !origin.rescue.as_ref().is_some_and(|it| it.is_away(&lane));
                    }
                }
            }
        }
    }

    fn send_piece(&mut self, piece: Piece, wire: &mut dyn Wire, ledger: &mut Ledger) -> Result<(), SendError> {
        let origin = &mut self.origin;
        let is_first = origin.requests.is_empty();
        let pending = origin.operation(piece.serial);
        let header = self.route.request(piece.action, piece.segments.len(), is_first && pending.is_cut());
        if let Err(error) = piece.send(&pending.operation, wire, self.peer, header) {
            origin.held = Some(piece);
            return Err(error);
        }
        self.note_request(piece, ledger);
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
