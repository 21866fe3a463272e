//! Moves a message's bytes through pinned chunks, so that the GPU copies one while the processor works on another.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::driver::{Direction, Event, Pitched, vital};
use super::process::{Counter, count, driver};
use super::queues::{CHUNK_BYTES, Chunk, Entered, Queues};
use super::shape::Shape;
use super::tile::Tile;
use crate::copy::{Stores, copy_with};

/// Chunks that one message holds at a time.
const DEPTH: usize = 2;
/// Below this, a further copy costs more than overlapping saves.
const SHORTEST_CHUNK: usize = 64 << 10;

/// A message's memory.
pub struct Memory {
    /// The first byte, or the origin of the shape's offsets.
    pub base: usize,
    pub len: usize,
    pub shape: Option<Shape>,
}

/// A chunk that holds, or is getting, a range of the message.
struct Slot {
    chunk: Chunk,
    range: Range<usize>,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    /// The processor may use it.
    Ours,
    /// The message's last has no event, since waiting for its stream is one call fewer.
    Copying(Option<Event>),
}

/// Whoever makes one keeps its memory valid until it is dropped, which waits for its copies.
pub struct Staging {
    pub queues: Arc<Queues>,
    direction: Direction,
    /// In the message's order, without gaps.
    slots: VecDeque<Slot>,
}

impl Memory {
    /// About a quarter, so that most of each side's work overlaps the other's.
    fn chunk_len(&self) -> usize {
        (self.len / 4).next_multiple_of(SHORTEST_CHUNK).clamp(SHORTEST_CHUNK, CHUNK_BYTES)
    }

    fn turn_reversed(&self, position: usize, bytes: &mut [u8]) {
        self.shape.iter().for_each(|shape| shape.turn_reversed(position, bytes));
    }

    /// Asks for the copies between `bytes` and the message from `position` on.
    ///
    /// # Safety
    /// `bytes` stays where it is, and unused, until they have finished.
    unsafe fn ask(&self, queues: &Queues, direction: Direction, position: usize, bytes: &mut [u8], _: &Entered) {
        assert!(position + bytes.len() <= self.len, "a copy stays within its message");
        let (host, stream) = (bytes.as_mut_ptr().expose_provenance(), queues.stream(direction));
        let mut copy = |tile: Tile| {
            tile.copy(&mut |gpu, packed, extent| {
                let packed = Pitched { address: host + packed.address, ..packed };
                let (to, from) = if direction == Direction::ToHost { (packed, gpu) } else { (gpu, packed) };
                // SAFETY: the tile lies within `bytes` and within the message, and both outlive the copy.
                let asked = unsafe {
                    if let [len, 1, 1] = extent {
                        vital(driver().copy(stream, direction, to.address, from.address, len));
                        true
                    } else {
                        driver().copy_strided(stream, to, from, extent)
                    }
                };
                count(Counter::Copies, asked.into());
                asked
            })
        };
        match &self.shape {
            Some(shape) => shape.tiles(self.base, position..position + bytes.len(), &mut copy),
            None => copy(Tile { address: self.base + position, packed: 0, len: bytes.len(), axes: Default::default() }),
        }
        count(Counter::StagedBytes, bytes.len());
    }
}

impl Staging {
    pub fn new(queues: Arc<Queues>) -> Self {
        Self { queues, direction: Direction::ToHost, slots: VecDeque::new() }
    }

    pub fn pack(&mut self, memory: &Memory, mut position: usize, mut out: &mut [u8], stores: Stores) {
        if self.direction != Direction::ToHost || self.slots.front().is_some_and(|slot| !slot.range.contains(&position))
        {
            self.finish(memory);
            self.direction = Direction::ToHost;
        }
        while !out.is_empty() {
            self.read_ahead(memory, position);
            let Some(slot) = self.slots.front_mut() else { return self.copy_unpinned(memory, position, out) };
            if slot.wait(&self.queues, Direction::ToHost) {
                memory.turn_reversed(slot.range.start, &mut slot.chunk[..slot.range.len()]);
            }
            let now = out.split_off_mut(..out.len().min(slot.range.end - position)).expect("no longer than it");
            copy_with(stores, &slot.chunk[position - slot.range.start..][..now.len()], now);
            position += now.len();
            if position == slot.range.end {
                self.release_oldest();
            }
        }
    }

    fn read_ahead(&mut self, memory: &Memory, position: usize) {
        while self.slots.len() < DEPTH
            && let start = self.slots.back().map_or(position, |slot| slot.range.end)
            && start < memory.len
            && let Some(chunk) = self.queues.take_chunk()
        {
            let mut slot = Slot { chunk, range: start..memory.len.min(start + memory.chunk_len()), state: State::Ours };
            slot.start(memory, &self.queues, Direction::ToHost, false);
            self.slots.push_back(slot);
        }
    }

    pub fn unpack(&mut self, memory: &Memory, mut position: usize, mut bytes: &[u8]) {
        if self.direction != Direction::ToGpu || self.slots.back().is_some_and(|slot| slot.range.end != position) {
            self.finish(memory);
            self.direction = Direction::ToGpu;
        }
        while !bytes.is_empty() {
            if !self.has_room(position) {
                return self.copy_unpinned(memory, position, &mut bytes.to_vec());
            }
            let slot = self.slots.back_mut().expect("it has room");
            let now =
                bytes.split_off(..bytes.len().min(memory.chunk_len() - slot.range.len())).expect("no longer than it");
            slot.chunk[slot.range.len()..][..now.len()].copy_from_slice(now);
            position += now.len();
            slot.range.end = position;
            if slot.range.len() == memory.chunk_len() || position == memory.len {
                slot.start(memory, &self.queues, Direction::ToGpu, false);
            }
        }
    }

    /// Makes the last slot one that is being filled, unless other messages hold every chunk.
    fn has_room(&mut self, position: usize) -> bool {
        while !self.slots.back().is_some_and(|slot| matches!(slot.state, State::Ours)) {
            match (self.slots.len() < DEPTH).then(|| self.queues.take_chunk()).flatten() {
                Some(chunk) => self.slots.push_back(Slot { chunk, range: position..position, state: State::Ours }),
                None if self.slots.is_empty() => return false,
                None => self.release_oldest(),
            }
        }
        true
    }

    /// Waiting for a chunk could wait for ever, on a message whose sender is busy.
    fn copy_unpinned(&self, memory: &Memory, position: usize, bytes: &mut [u8]) {
        if self.direction == Direction::ToGpu {
            memory.turn_reversed(position, bytes);
        }
        // SAFETY: the copies have finished before the borrow does.
        unsafe { memory.ask(&self.queues, self.direction, position, bytes, &self.queues.enter()) };
        self.queues.drain(self.direction);
        if self.direction == Direction::ToHost {
            memory.turn_reversed(position, bytes);
        }
        count(Counter::UnpinnedBytes, bytes.len());
    }

    /// Returns once all that was unpacked is in the GPU's memory, and no copy needs that memory any more.
    pub fn finish(&mut self, memory: &Memory) {
        if self.direction == Direction::ToGpu
            && let Some(slot @ Slot { state: State::Ours, .. }) = self.slots.back_mut()
        {
            slot.start(memory, &self.queues, Direction::ToGpu, true);
        }
        while !self.slots.is_empty() {
            self.release_oldest();
        }
    }

    fn release_oldest(&mut self) {
        if let Some(mut slot) = self.slots.pop_front() {
            slot.wait(&self.queues, self.direction);
            self.queues.give_back(slot.chunk);
        }
    }
}

impl Slot {
    fn start(&mut self, memory: &Memory, queues: &Queues, direction: Direction, is_last: bool) {
        let (bytes, entered) = (&mut self.chunk[..self.range.len()], queues.enter());
        if direction == Direction::ToGpu {
            memory.turn_reversed(self.range.start, bytes);
        }
        // SAFETY: a chunk's pages never move, and nothing uses it, or gives it back, before `wait`.
        unsafe { memory.ask(queues, direction, self.range.start, bytes, &entered) };
        self.state =
            State::Copying((!is_last && self.range.end < memory.len).then(|| queues.mark(direction, &entered)));
    }

    /// Says whether it had to.
    fn wait(&mut self, queues: &Queues, direction: Direction) -> bool {
        match std::mem::replace(&mut self.state, State::Ours) {
            State::Ours => return false,
            State::Copying(Some(event)) => queues.wait(event),
            State::Copying(None) => queues.drain(direction),
        }
        true
    }
}

/// Asks for one copy between GPU memories, and marks its end.
///
/// # Safety
/// Both ranges stay valid until that event.
pub unsafe fn copy_between(queues: &Queues, to: usize, from: usize, len: usize, entered: &Entered) -> Event {
    // SAFETY: the caller's promise.
    vital(unsafe { driver().copy(queues.stream(Direction::Between), Direction::Between, to, from, len) });
    count(Counter::Copies, 1);
    queues.mark(Direction::Between, entered)
}
