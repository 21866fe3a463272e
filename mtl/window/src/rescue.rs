//! Finishes operations on a neighbour that is computing.
//!
//! A neighbour that is inside MPI answers a frame sooner than the kernel copies even one byte, so frames go first. If it
//! does not take them, the origin takes them back and goes through the kernel, until the neighbour is heard from again.

use std::time::{Duration, Instant};

use rustmx_fabric::Wire;

use crate::action::Action;
use crate::common::Common;
use crate::error::Error;
use crate::ledger::{Counter, Ledger};
use crate::link::Link;
use crate::memory::Fault;
use crate::operation::{Piece, Way};
use crate::specification::Flavor;

/// Several round trips, and the time for a few long pieces.
const STALL: Duration = Duration::from_micros(10);
/// Calls between looks at the clock, so that a prompt answer meets none.
const POLLS: u8 = 8;

impl Link {
    /// Whether the kernel lets us in. If not, only frames are used from now on.
    fn approach(&mut self, common: &Common) -> bool {
        let Some(rescue) = &mut self.origin.rescue else { return false };
        if rescue.neighbour.approach(common.node.control(rescue.seat)).is_err() {
            tracing::info!(
                "rank {} of a window must call MPI to serve it, since we cannot reach its memory",
                self.rank
            );
            self.origin.rescue = None;
        }
        self.origin.rescue.is_some()
    }

    /// `approach` has said yes.
    fn carry_out(&mut self, piece: &Piece, common: &Common, ledger: &mut Ledger) -> Option<Error> {
        let rescue = self.origin.rescue.take().expect("it has been approached");
        let control = common.node.control(rescue.seat);
        let result = self.origin.operation(piece.serial).carry_out(piece, &rescue.neighbour, control, common.foreign);
        self.origin.rescue = Some(rescue);
        ledger.count(Counter::KernelCopies);
        result.err().map(|fault| match fault {
            Fault::OutOfBounds => Error::detached(self.rank),
            Fault::Unreachable => Error::Lost(self.rank),
        })
    }

    /// Carries out an operation's next piece through the kernel, and says whether it could.
    pub fn carry_out_next(&mut self, serial: u64, common: &Common, ledger: &mut Ledger) -> bool {
        if !self.approach(common) {
            return false;
        }
        let pending = self.origin.operation(serial);
        if pending.cursor.position == 0 && pending.needs_check(common) {
            pending.way = Way::Checking;
        }
        let piece = pending.cut_long(serial);
        let error = self.carry_out(&piece, common, ledger);
        self.origin.finish(serial, error, ledger);
        true
    }

    /// For a call that waits for the link's operations.
    pub fn hurry(&mut self, common: &Common, wire: &mut dyn Wire, ledger: &mut Ledger) {
        self.rescue_if_stalled(common, wire, ledger);
        self.enlist(common.id, ledger);
    }

    /// Returns how many pieces it has taken over.
    pub fn rescue_if_stalled(&mut self, common: &Common, wire: &mut dyn Wire, ledger: &mut Ledger) -> usize {
        let origin = &mut self.origin;
        let is_waiting = !origin.requests.is_empty() || origin.held.is_some();
        let Some(rescue) = origin.rescue.as_mut().filter(|_| is_waiting) else { return 0 };
        rescue.polls = (rescue.polls + 1) % POLLS;
        if rescue.polls != 0 {
            return 0;
        }
        let now = Instant::now();
        let (since, then) = *rescue.stalled.get_or_insert((now, origin.oldest));
        // Only then, since reading the word takes it out of the neighbour's cache.
        let turn = common.node.turn(rescue.seat, common.seat());
        let Some(taken) = (now - since >= STALL).then(|| turn.taken()).flatten() else { return 0 };
        rescue.stalled = (taken != then).then_some((now, taken));
        if taken != then {
            return 0;
        }
        let sent = origin.sent();
        if !self.approach(common) || !turn.take_back(taken, sent) {
            return 0;
        }
        self.origin.takes_frames = false;
        let mut rescued = 0;
        for (index, request) in (self.origin.oldest..sent).enumerate() {
            let piece = &self.origin.requests[index];
            let error = if piece.is_over {
                continue;
            } else if request >= taken || piece.action == Action::Get {
                let piece = piece.clone();
                self.carry_out(&piece, common, ledger)
            } else if common.flavor == Flavor::Dynamic || piece.action.result_len(1) > 0 {
                // It has been carried out, and only the neighbour knows how that went.
                continue;
            } else {
                None
            };
            self.origin.finish_request(index, error, ledger);
            rescued += 1;
        }
        self.origin.drop_finished_requests();
        if let Some(piece) = self.origin.held.take() {
            let error = self.carry_out(&piece, common, ledger);
            self.origin.finish(piece.serial, error, ledger);
            rescued += 1;
        }
        self.origin.rescue.iter_mut().for_each(|rescue| rescue.is_away = taken < sent);
        rescued + self.pump(common, wire, ledger)
    }
}
