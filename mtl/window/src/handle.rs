//! A window as its program uses it: operations and flushes. Epochs have a file of their own.
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering::SeqCst, fence};

use rustmx_fabric::Wire;
use smallvec::SmallVec;

use crate::action::Action;
use crate::card::suits_card;
use crate::error::Error;
use crate::guest::Windows;
use crate::ledger::{Counter, Ledger};
use crate::on_gpu::GpuRegion;
use crate::operation::{Operation, Pending, Way};
use crate::specification::Flavor;
use crate::window::Window;

/// Operations that may wait for one target before a further one waits for room.
const MOST_PENDING: usize = 16 << 10;

/// Polls that may find nothing before a wait looks at what no frame tells: the clock, and the words in shared memory.
const IDLE_POLLS: u32 = 8;

/// Whoever keeps the fabric. Nothing is borrowed between its calls, so several threads may use one window.
pub trait Host {
    fn with<R>(&mut self, work: impl FnOnce(&mut Windows, &mut dyn Wire) -> R) -> R;

    /// Makes progress, and says false only if nothing has happened.
    fn poll(&mut self) -> bool;

    /// Among the window's ranks. `all` has room for as many bytes from each.
    fn all_gather(&mut self, ours: &[u8], all: &mut [u8]) -> Result<(), Error>;

    fn barrier(&mut self) -> Result<(), Error>;
}

pub struct Handle<H> {
    pub host: H,
    pub id: u32,
}

/// Ranks, each with the serial number before which its operations must finish.
type Marks = SmallVec<[(u32, u64); 2]>;

impl Window {
    /// Says whether the target has room for more.
    #[inline]
    fn issue(
        &mut self,
        rank: u32,
        place: isize,
        operation: Operation,
        wire: &mut dyn Wire,
        ledger: &mut Ledger,
    ) -> Result<bool, Error> {
        self.epochs.admit(rank, self.links[rank as usize].as_deref())?;
        let (common, member, Operation { action, shape, .. }) =
            (&self.common, &self.common.members[rank as usize], &operation);
        let start = place as i128 * i128::from(member.unit);
        let (low, high, is_dynamic) =
            (start + shape.span.start, start + shape.span.end, common.flavor == Flavor::Dynamic);
        if shape.len > 0 && (low < 0 || high > if is_dynamic { isize::MAX as i128 } else { member.size as i128 }) {
            return Err(if is_dynamic {
                Error::detached(rank)
            } else {
                Error::Range(format!(
                    "an access to rank {rank} reaches from byte {low} to byte {high} of a window of {} bytes; check the \
                 displacement, its unit of {} bytes, and the count",
                    member.size, member.unit
                ))
            });
        }
        // First, so that all else is done while the frame is on its way.
        let is_sent = self.links[rank as usize]
            .as_deref_mut()
            .is_some_and(|link| link.send_at_once(&operation, low as isize, wire));
        ledger.count(match action {
            Action::Put => Counter::Puts,
            Action::Get => Counter::Gets,
            _ => Counter::Accumulates,
        });
        ledger.counters[Counter::Bytes as usize] += shape.len as u64;
        let is_for_card = common.card_atomics && action.is_atomic();
        let (is_empty, is_scattered, is_atomic) = (shape.len == 0, !shape.entries.is_empty(), action.is_atomic());
        let mut pending =
            Pending::new(operation, start as isize, if is_for_card { Way::CardAtomics } else { Way::Frames });
        if is_sent {
            let (common, link) = self.link(wire.peers(), rank);
            link.note_sent(pending, ledger);
            link.enlist(common.id, ledger);
            return Ok(link.origin.operations.len() < MOST_PENDING);
        } else if is_empty {
            pending.release(ledger);
            return Ok(true);
        } else if let Some((memory, control)) = common.mapped(rank).zip(common.control(rank)).filter(|_| !is_for_card) {
            if pending.needs_check(common) {
                pending.way = Way::Checking;
            }
            pending.carry_out_all(&memory, control, common.foreign).map_err(|_| Error::detached(rank))?;
            ledger.count(Counter::Mapped);
            pending.release(ledger);
            return Ok(true);
        }
        let has_key = !member.key.is_empty() && member.seat.is_none();
        let (common, link) = self.link(wire.peers(), rank);
        link.check()?;
        if has_key
            && !is_atomic
            && (!is_scattered || suits_card(&pending.operation.shape))
            && wire.is_on_card(link.peer)
        {
            pending.way = Way::Card;
        }
        link.origin.push(pending);
        link.pump(common, wire, ledger);
        link.enlist(common.id, ledger);
        Ok(link.origin.operations.len() < MOST_PENDING)
    }

    pub(crate) fn marks(&self, rank: Option<u32>) -> Marks {
        let ranks = rank.as_ref().map_or(&self.linked[..], std::slice::from_ref);
        let links = ranks.iter().filter_map(|&rank| self.links[rank as usize].as_deref());
        let open = links.filter(|link| !link.origin.operations.is_empty() || link.origin.error.is_some());
        open.map(|link| (link.rank, link.origin.end())).collect()
    }
}

impl<H: Host> Handle<H> {
    #[inline]
    pub(crate) fn with<R>(&mut self, work: impl FnOnce(&mut Window, &mut dyn Wire, &mut Ledger) -> R) -> R {
        let id = self.id;
        self.host.with(|all, wire| work(all.windows.get_mut(&id).expect("an open window"), wire, &mut all.ledger))
    }

    /// Makes progress until `ready` gives something, and at least once: programs spin on these calls.
    pub(crate) fn wait<R>(&mut self, mut ready: impl FnMut(&mut Window, &mut dyn Wire, &mut Ledger) -> Option<R>) -> R {
        self.host.poll();
        loop {
            if let Some(result) = self.with(&mut ready) {
                return result;
            }
            (0..IDLE_POLLS).any(|_| self.host.poll());
        }
    }

    /// `place` counts in the target's units.
    #[inline]
    pub fn issue(&mut self, rank: u32, place: isize, operation: Operation) -> Result<(), Error> {
        let Operation { action, shape, data, result, .. } = &operation;
        if data.len() != action.data_len(shape.len) || result.len() != action.result_len(shape.len) {
            return Err(Error::Type(format!(
                "the origin's buffer has {} bytes and the target's has {}; the side that receives must have room for all",
                if data.len() != action.data_len(shape.len) { data.len() } else { result.len() },
                shape.len
            )));
        }
        if !self.with(|window, wire, ledger| window.issue(rank, place, operation, wire, ledger))? {
            self.wait(|window, wire, ledger| {
                let (common, link) = window.link(wire.peers(), rank);
                link.hurry(common, wire, ledger);
                (link.origin.operations.len() < MOST_PENDING / 2).then_some(())
            });
        }
        Ok(())
    }

    /// Waits for the operations before these marks, and reports the first that has failed since the last time.
    pub(crate) fn finish(&mut self, mut marks: Marks, locally: bool) -> Result<(), Error> {
        let mut result = Ok(());
        if marks.is_empty() {
            self.host.poll();
        } else {
            self.wait(|window, wire, ledger| {
                while let Some(&(rank, mark)) = marks.last() {
                    let (common, link) = window.link(wire.peers(), rank);
                    if !link.origin.has_finished(mark, locally) {
                        link.hurry(common, wire, ledger);
                        return None;
                    }
                    marks.pop();
                    if let Some(error) = link.origin.error.take().filter(|_| result.is_ok()) {
                        result = Err(error);
                    }
                }
                Some(())
            });
        }
        // Stores to a mapped window must be seen before whatever the program does next.
        fence(SeqCst);
        result
    }

    /// For one rank or for all. After a flush `locally`, the operations only no longer need their buffers.
    pub fn flush(&mut self, rank: Option<u32>, locally: bool) -> Result<(), Error> {
        let marks = self.with(|window, _, _| window.check_passive(rank).map(|()| window.marks(rank)))?;
        self.finish(marks, locally)
    }

    pub fn sync(&mut self) {
        self.host.poll();
        fence(SeqCst);
    }

    /// # Safety
    /// The bytes stay valid and writable until they are detached, or the window is freed.
    pub unsafe fn attach(&mut self, address: usize, len: usize) -> Result<(), Error> {
        self.with(|window, _, _| {
            window
                .common
                .change_attachments(|all| all.insert(all.partition_point(|one| one[0] <= address), [address, len]))?;
            GpuRegion::find(0, address..address + len)
                .into_iter()
                .for_each(|region| window.common.add_gpu_region(region));
            Ok(())
        })
    }

    pub fn detach(&mut self, address: usize) -> Result<(), Error> {
        self.with(|window, _, _| {
            let detached = window.common.change_attachments(|all| {
                let place = all.partition_point(|one| one[0] <= address).checked_sub(1);
                place.filter(|&place| all[place][0] == address).map(|place| all.remove(place))
            })?;
            let regions = &mut window.common.gpu_regions;
            if let Some([start, len]) = detached
                && let Some(place) = regions.iter().position(|region| region.range == (start..start + len))
            {
                regions.swap_remove(place);
            }
            Ok(detached.map(drop))
        })?
        .ok_or(Error::NotAttached(address))
    }
}
