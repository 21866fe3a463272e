//! Compares BlueFlame writes with the ring: a card may run either copy.
//!
//! The card cannot see when a write to a half is finished, except that the next, to the other half, has begun.
//! So it checks a write when that one, the one before and the one after each came alone, which is so when
//! a program waits for answers, but not when it streams.

use super::counters::Counter;
use super::rules::breach;
use super::wqe::Head;
use super::{Card, ContextId, QpId};
use crate::host::uar::HALF;

/// The card clears these bytes as it hears the doorbell.
const HEAD: usize = 8;

/// A register, as it was just before the doorbell records were read.
pub struct Look {
    pub heads: [Option<Head>; 2],
    pub halves: [[u8; HALF]; 2],
}

struct Write {
    qp: QpId,
    half: usize,
    index: u16,
    request: Vec<u8>,
    before: [u8; HALF],
}

pub struct Copies {
    /// What each half holds, where no write to it can be under way.
    settled: [Option<[u8; HALF]>; 2],
    unchecked: Option<Write>,
}

impl Default for Copies {
    fn default() -> Self {
        Self { settled: [Some([0; HALF]); 2], unchecked: None }
    }
}

impl Card {
    fn copies(&mut self, context: ContextId, register: usize) -> Option<&mut Copies> {
        self.context_mut(context).registers.get_mut(&register).map(|register| &mut register.copies)
    }

    /// `alone` is the QP that posted, if the register has exactly one new request.
    pub(super) fn check_blueflame(&mut self, context: ContextId, register: usize, look: &Look, alone: Option<QpId>) {
        if !self.devices[self.contexts[&context].device].spec.blueflame {
            if look.heads[1].is_some() || look.halves.iter().any(|half| half[HEAD..] != [0; HALF - HEAD]) {
                let qpn = look.heads.iter().flatten().next().map_or(0, |head| head.qpn);
                let breach = breach!(Blueflame, "this card has no BlueFlame buffer, only 8 bytes of doorbell");
                self.report(context, &format!("QP {qpn:#x}"), breach);
            }
            return;
        }
        let request = alone.and_then(|id| Some((id, self.qps[&id].send.requests.back()?)));
        let write = request.and_then(|(id, request)| match look.heads {
            [Some(head), None] | [None, Some(head)] if head == request.head => {
                Some((id, usize::from(look.heads[1].is_some()), request.index, request.without_padding().to_vec()))
            }
            _ => None,
        });
        let Some(copies) = self.copies(context, register) else { return };
        let (settled, previous) = (std::mem::take(&mut copies.settled), copies.unchecked.take());
        let Some((qp, half, index, request)) = write else { return };
        let other = 1 - half;
        // A thread that published its request long ago may be ringing only now.
        if look.halves[other][..HEAD] != [0; HEAD] {
            return;
        }
        copies.settled[other] = Some(look.halves[other]);
        copies.unchecked = settled[half].map(|before| Write { qp, half, index, request, before });
        if let Some(previous) = previous.filter(|previous| previous.half == other) {
            self.compare(context, &previous, &look.halves[other]);
        }
    }

    /// A QP that is being reset or destroyed has finished its last write.
    pub(super) fn settle_blueflame(&mut self, id: QpId) {
        let (context, register) = (self.qps[&id].context, self.qps[&id].register);
        let write = self.copies(context, register).and_then(|copies| copies.unchecked.take_if(|write| write.qp == id));
        if let Some(write) = write {
            let after = self.contexts[&context].uar.copy_half(register + write.half * HALF);
            // Another thread may have come to the same half since.
            if !self.hear_context(context) {
                self.compare(context, &write, &after);
            }
        }
    }

    fn compare(&mut self, context: ContextId, write: &Write, after: &[u8; HALF]) {
        // A plain doorbell changes only the head.
        if after[HEAD..] == write.before[HEAD..] {
            return;
        }
        self.count(context, Counter::BlueflameChecked, 1);
        if let Some(byte) = (HEAD..write.request.len()).find(|&at| after.get(at) != Some(&write.request[at])) {
            let place = format!("QP {:#x}, work request {}", write.qp.1, write.index);
            self.report(context, &place, breach!(Blueflame, "the BlueFlame copy differs from the ring at byte {byte}"));
        }
    }
}
