//! One message's memory on a GPU.
#![allow(unsafe_code)]

use std::ops::Range;

use super::direct::Loan;
use super::driver::Place;
use super::ipc::{self, Import};
use super::process::{Counter, count};
use super::queues::Queues;
use super::shape::Shape;
use super::staging::{Memory, Staging, copy_between};
use crate::copy::Stores;

/// It packs and unpacks at any position, and is quickest in order. It asks nothing of the driver until it must, and
/// dropping it waits for every copy.
pub struct Buffer {
    place: Place,
    memory: Memory,
    staging: Option<Staging>,
    import: Option<Import>,
    loan: Option<Loan>,
}

fn staging(slot: &mut Option<Staging>, place: Place) -> &mut Staging {
    slot.get_or_insert_with(|| Staging::new(Queues::of(place)))
}

impl Buffer {
    /// Without a shape, the message is the `len` bytes from `base`.
    ///
    /// # Safety
    /// The message's memory stays allocated, and nothing else writes to it, while this lives.
    pub unsafe fn new(place: Place, base: usize, len: usize, shape: Option<Shape>) -> Self {
        Self { place, memory: Memory { base, len, shape }, staging: None, import: None, loan: None }
    }

    pub fn size(&self) -> usize {
        self.memory.len
    }

    pub fn pack(&mut self, position: usize, out: &mut [u8], stores: Stores) {
        staging(&mut self.staging, self.place).pack(&self.memory, position, out, stores);
    }

    /// The bytes may not reach the GPU before [`finish`](Self::finish).
    pub fn unpack(&mut self, position: usize, bytes: &[u8]) {
        assert!(position + bytes.len() <= self.memory.len, "a copy stays within its message");
        staging(&mut self.staging, self.place).unpack(&self.memory, position, bytes);
    }

    /// Waits for every copy.
    pub fn finish(&mut self) {
        let Some(staging) = &mut self.staging else { return };
        staging.finish(&self.memory);
        if let Some(import) = self.import.take() {
            staging.queues.wait(import.event);
        }
    }

    /// The addresses of a part of the message, if it is contiguous.
    fn addresses(&self, part: Range<usize>) -> Option<Range<usize>> {
        let Memory { base, len, shape } = &self.memory;
        (shape.is_none() && part.end <= *len).then(|| base + part.start..base + part.end)
    }

    /// Copies the first `len` bytes of `from` without the host, if both are contiguous.
    pub fn copy_from(&mut self, from: &Self, len: usize) -> bool {
        let Some((to, from)) = self.addresses(0..len).zip(from.addresses(0..len)) else { return false };
        let queues = &staging(&mut self.staging, self.place).queues;
        // SAFETY: both buffers outlive the wait.
        queues.wait(unsafe { copy_between(queues, to.start, from.start, len, &queues.enter()) });
        true
    }

    /// A key with which another process of this node can [`import`](Self::import) the message.
    pub fn export(&self) -> Option<Vec<u8>> {
        ipc::export(self.place, &self.addresses(0..self.memory.len)?)
    }

    /// Starts to copy a part of the message from the same part of a neighbour's, if that can be done. Once at most.
    pub fn import(&mut self, key: &[u8], part: Range<usize>) -> bool {
        let into = self.addresses(part.clone()).filter(|_| self.import.is_none() && key.first() == Some(&ipc::IPC_KEY));
        let Some(into) = into else { return false };
        // SAFETY: `new`'s promise, and `finish` waits for the event.
        self.import = unsafe { ipc::import(&staging(&mut self.staging, self.place).queues, key, part.start, into) };
        self.import.is_some()
    }

    pub fn has_imported(&mut self) -> bool {
        if let Some(staging) = &self.staging {
            self.import.take_if(|import| staging.queues.has_happened(import.event));
        }
        self.import.is_none()
    }

    /// The addresses of a part of the message, if cards may be given them. They may for as long as this lives.
    pub fn lend(&mut self, part: Range<usize>) -> Option<Range<usize>> {
        let addresses = self.addresses(part)?;
        self.loan = Some(Loan::new(self.place, &addresses)?);
        Some(addresses)
    }

    /// Counts what a finished read has brought, if a card made it.
    pub fn note_read(&self, len: usize) {
        count(Counter::DirectBytes, if self.loan.is_some() { len } else { 0 });
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.finish();
    }
}
