//! Operations that the card carries out with no help from the target: RDMA writes and reads, and atomics.
#![allow(unsafe_code)]

use rustmx_fabric::Wire;
use rustmx_transport::{Access, Atomic, AtomicOperation, Atomics, ReadFailed, ReadToken, Region};

use crate::action::Action;
use crate::common::Common;
use crate::error::Error;
use crate::ledger::{Counter, Errand, Ledger};
use crate::link::Link;
use crate::operation::{MOST_SEGMENTS, Way};
use crate::origin::{CardAtomic, WORD};
use crate::reduce::{Element, Operator};
use crate::shape::{Entry, LONGEST_PIECE, Shape};

/// A request to the card for each block pays only if they are few, or at least this long on average.
const FEW_BLOCKS: usize = 64;
const LONG_BLOCK: usize = 1024;

pub fn suits_card(shape: &Shape) -> bool {
    let (mut passes, mut blocks, mut bytes) = (vec![1usize], 0usize, 0usize);
    for entry in &shape.entries {
        let times = passes[passes.len() - 1];
        match *entry {
            Entry::Blocks { len, count, .. } => {
                blocks = blocks.saturating_add(times.saturating_mul(count));
                bytes = bytes.saturating_add(times.saturating_mul(count).saturating_mul(len));
            }
            Entry::Loop { count, .. } => passes.push(times.saturating_mul(count)),
            Entry::EndLoop => _ = passes.pop(),
        }
    }
    shape.len / bytes.max(1) * blocks <= FEW_BLOCKS.max(shape.len / LONG_BLOCK)
}

impl Link {
    /// # Safety
    /// As for `WindowMemory::access`.
    unsafe fn access(
        &self,
        serial: u64,
        (offset, access): (usize, Access),
        common: &Common,
        wire: &mut dyn Wire,
        ledger: &mut Ledger,
    ) -> Result<(), ReadFailed> {
        let token = ledger.errands.insert(Errand { window: common.id, rank: self.rank, serial });
        let key = &common.members[self.rank as usize].key;
        let card = wire.window_memory().ok_or(ReadFailed);
        // SAFETY: the caller's promise.
        let started =
            card.and_then(|card| unsafe { card.access(self.peer, key, offset, access, ReadToken(token as u64)) });
        match started {
            Ok(()) => ledger.count(Counter::CardAccesses),
            Err(_) => _ = ledger.errands.remove(token),
        }
        started
    }

    /// Gives the card a put's or a get's next piece.
    pub fn start_on_card(&mut self, serial: u64, common: &Common, wire: &mut dyn Wire, ledger: &mut Ledger) {
        let piece = self.origin.operation(serial).cut(serial, LONGEST_PIECE, MOST_SEGMENTS);
        let mut position = piece.packed.start;
        for (offset, len) in piece.segments.iter().flat_map(|segment| segment.blocks().map(|at| (at, segment.len()))) {
            let (operation, range) = (&self.origin.operation(serial).operation, position..position + len);
            let access = match piece.action {
                Action::Put => Access::Write(operation.data.region(range)),
                _ => Access::Read(operation.result.region(range)),
            };
            // SAFETY: the operation keeps its buffers while it has a piece that is not over.
            if unsafe { self.access(serial, (offset, access), common, wire, ledger) }.is_err() {
                self.origin.operation(serial).way = Way::Repeating;
                break;
            }
            self.origin.operation(serial).unfinished += 1;
            position += len;
        }
        self.origin.finish(serial, None, ledger);
    }

    /// Starts on an accumulate's next element.
    pub fn start_atomic(&mut self, serial: u64, common: &Common, wire: &mut dyn Wire, ledger: &mut Ledger) {
        let pending = self.origin.operation(serial);
        let piece = pending.cut(serial, 1, 1);
        let (packed, offset) = (piece.packed.clone(), piece.segments[0].blocks().next().expect("a piece has a block"));
        if piece.segments[0].len() != packed.len() || offset % WORD + packed.len() > WORD {
            let cause = "under the hint acc_single_intrinsic, each element of an accumulate must lie within an aligned \
                         8-byte word; create the window without that hint";
            return self.origin.finish(serial, Some(Error::Type(cause.into())), ledger);
        }
        let key = &common.members[self.rank as usize].key;
        let offered = wire.window_memory().map_or(Atomics::None, |card| card.atomics(self.peer, key));
        let data = pending.operation.data.get(piece.action.data_len(packed.start)..piece.action.data_len(packed.end));
        let native = native(piece.action, data, packed.len(), offered).filter(|_| offset.is_multiple_of(packed.len()));
        let atomic = &mut self.origin.atomic;
        (atomic.offset, atomic.packed, atomic.guess) = (offset, packed.clone(), None);
        match native {
            Some((operation, operand)) => {
                self.send_atomic(serial, (offset, packed.len()), (operation, operand), common, wire, ledger)
            }
            // The last word found is a fair guess at a counter.
            None => self.try_word(serial, common, wire, ledger),
        }
    }

    /// Swaps in the word that the accumulate makes of the one last found, if that is still there.
    fn try_word(&mut self, serial: u64, common: &Common, wire: &mut dyn Wire, ledger: &mut Ledger) {
        let CardAtomic { offset, ref packed, ref found, .. } = self.origin.atomic;
        let (guess, packed, mut word) = (u64::from_ne_bytes(**found), packed.clone(), **found);
        let (operation, element) =
            (&self.origin.operation(serial).operation, &mut word[offset % WORD..][..packed.len()]);
        let data = operation.data.get(operation.action.data_len(packed.start)..operation.action.data_len(packed.end));
        match operation.action {
            Action::Accumulate(reduction) | Action::Fetch(reduction) => reduction.apply(common.foreign, data, element),
            _ if data[element.len()..] == *element => element.copy_from_slice(&data[..element.len()]),
            _ => {}
        }
        self.origin.atomic.guess = Some(guess);
        let swap = (AtomicOperation::CompareSwap(guess), u64::from_ne_bytes(word));
        self.send_atomic(serial, (offset - offset % WORD, WORD), swap, common, wire, ledger);
    }

    fn send_atomic(
        &mut self,
        serial: u64,
        (offset, len): (usize, usize),
        (operation, operand): (AtomicOperation, u64),
        common: &Common,
        wire: &mut dyn Wire,
        ledger: &mut Ledger,
    ) {
        let result = Region::new(self.origin.atomic.found.as_mut_ptr(), len);
        let access = Access::Atomic(Atomic { operation, operand, result });
        // SAFETY: the link lasts until its window is freed, which waits for every operation, and has one atomic at a time.
        if unsafe { self.access(serial, (offset, access), common, wire, ledger) }.is_err() {
            self.origin.finish(serial, Some(Error::Lost(self.rank)), ledger);
        }
    }

    pub fn on_access(
        &mut self,
        serial: u64,
        result: Result<(), ReadFailed>,
        common: &Common,
        wire: &mut dyn Wire,
        ledger: &mut Ledger,
    ) {
        let CardAtomic { offset, ref packed, ref found, guess } = self.origin.atomic;
        let (found, packed) = (**found, packed.clone());
        let pending = self.origin.operation(serial);
        let error = match (pending.way, result) {
            (Way::CardAtomics, Err(_)) => Some(Error::Lost(self.rank)),
            (Way::CardAtomics, _)
                if guess.is_some_and(|guess| guess != u64::from_ne_bytes(found)) && !pending.has_failed =>
            {
                return self.try_word(serial, common, wire, ledger);
            }
            (Way::CardAtomics, _) => {
                let (start, len) =
                    (guess.map_or(0, |_| offset % WORD), pending.operation.action.result_len(packed.len()));
                pending
                    .operation
                    .result
                    .get_mut(packed.start..packed.start + len)
                    .copy_from_slice(&found[start..][..len]);
                None
            }
            // Such as a buffer that cannot be registered.
            (_, Err(_)) => {
                pending.way = Way::Repeating;
                None
            }
            _ => None,
        };
        self.origin.finish(serial, error, ledger);
    }
}

/// The card's own form of an action on one element, if it has one.
fn native(action: Action, data: &[u8], len: usize, offered: Atomics) -> Option<(AtomicOperation, u64)> {
    let number = |bytes: &[u8]| match len {
        4 => Some(u32::from_ne_bytes(*bytes.first_chunk()?).into()),
        8 => Some(u64::from_ne_bytes(*bytes.first_chunk()?)),
        _ => None,
    };
    let operation = match action {
        Action::Accumulate(reduction) | Action::Fetch(reduction) => match reduction.operator {
            Operator::Sum if reduction.element.kind <= Element::UNSIGNED => AtomicOperation::Add,
            Operator::None => AtomicOperation::Add,
            Operator::Replace => AtomicOperation::Swap,
            Operator::And => AtomicOperation::And,
            Operator::Or => AtomicOperation::Or,
            Operator::Xor => AtomicOperation::Xor,
            _ => return None,
        },
        _ => AtomicOperation::CompareSwap(number(&data[len..])?),
    };
    let is_standard = len == WORD && matches!(operation, AtomicOperation::Add | AtomicOperation::CompareSwap(_));
    let operand = number(if data.is_empty() { &[0; WORD] } else { data })?;
    (offered >= if is_standard { Atomics::Standard } else { Atomics::Masked }).then_some((operation, operand))
}
