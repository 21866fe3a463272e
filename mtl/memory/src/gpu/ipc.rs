//! CUDA IPC: a process offers a key to its memory, and a neighbour maps that memory and copies from it.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cuda::{Allocation, Cuda};
use super::cuda_abi::IpcHandle;
use super::driver::{Driver, Event, Place};
use super::kept::Kept;
use super::process::{Counter, count, cuda, lock, options};
use super::queues::{Queues, enter};
use super::staging::copy_between;

/// The first byte of a key, which no transport's has.
pub const IPC_KEY: u8 = 0xff;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Key {
    kind: u8,
    handle: [u8; 64],
    process: U64,
    id: U64,
    /// Where the allocation starts and ends in its own process, and where the message does.
    allocation: [U64; 2],
    message: [U64; 2],
}

/// A peer's allocation, open in one of our contexts.
pub struct Mapping {
    cuda: &'static Cuda,
    place: Place,
    generation: u64,
    address: usize,
}

/// A copy from a mapping, which stays open until the event.
pub struct Import {
    pub event: Event,
    _mapping: Arc<Option<Mapping>>,
}

/// Process ids repeat across containers.
static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));
/// Both keep refusals too, so that each costs one try.
static EXPORTS: Mutex<Kept<Option<IpcHandle>>> = Mutex::new(Kept::new());
static MAPPINGS: Mutex<Kept<Option<Mapping>>> = Mutex::new(Kept::new());

fn words(range: &Range<usize>) -> [U64; 2] {
    [range.start, range.end].map(|address| U64::new(address as u64))
}

fn range([start, end]: [U64; 2]) -> Range<usize> {
    start.get() as usize..end.get() as usize
}

pub fn export(place: Place, message: &Range<usize>) -> Option<Vec<u8>> {
    let cuda = cuda().filter(|_| options().ipc_limit > 0)?;
    let allocation = cuda.shareable(message)?;
    let handle = lock(&EXPORTS).get([0; 3], &allocation, usize::MAX, || {
        let _entered = enter(place).ok()?;
        cuda.synchronise_copies(&allocation).and_then(|()| cuda.export(&allocation)).inspect_err(explain).ok()
    });
    let key = Key {
        kind: IPC_KEY,
        handle: (*handle)?.0,
        process: (*PROCESS).into(),
        id: allocation.id.into(),
        allocation: words(&allocation.range),
        message: words(message),
    };
    Some(key.as_bytes().into())
}

/// Starts to fill `into` from `offset` bytes into the message that `key` names. The key comes from the wire unchecked.
///
/// # Safety
/// `into` stays valid, and otherwise unused, until the import's event.
pub unsafe fn import(queues: &Queues, key: &[u8], offset: usize, into: Range<usize>) -> Option<Import> {
    let (cuda, limit) = (cuda()?, options().ipc_limit);
    // The driver refuses to map a process's own memory.
    let key =
        Key::read_from_bytes(key).ok().filter(|key| key.kind == IPC_KEY && key.process != *PROCESS && limit > 0)?;
    let (allocation, message) = (Allocation { id: key.id.get(), range: range(key.allocation) }, range(key.message));
    let skipped = message.start.checked_sub(allocation.range.start)?;
    if message.end > allocation.range.end || offset + into.len() > message.len() {
        return None;
    }
    let (place, generation, entered) = (queues.place(), queues.generation(), queues.enter());
    let mapping =
        lock(&MAPPINGS).get([key.process.get(), place.0.get() as u64, generation], &allocation, limit, || {
            let address = cuda.open(IpcHandle(key.handle)).inspect_err(explain).ok()?;
            count(Counter::IpcOpens, 1);
            Some(Mapping { cuda, place, generation, address })
        });
    let from = Option::as_ref(&mapping)?.address + skipped + offset;
    count(Counter::IpcBytes, into.len());
    // SAFETY: the caller's promise, and the import holds the mapping.
    Some(Import { event: unsafe { copy_between(queues, into.start, from, into.len(), &entered) }, _mapping: mapping })
}

/// A refusal is normal between containers, or GPUs that cannot reach each other, so only the verbose hear of it.
fn explain(error: &super::driver::Error) {
    tracing::info!("a GPU buffer is staged, since CUDA IPC is refused: {error}");
}

pub fn close_idle(longest: Duration) {
    lock(&MAPPINGS).drop_idle(longest);
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A reset has closed it, and its address may be another mapping's by now.
        if self.cuda.generation(self.place) == self.generation {
            _ = enter(self.place).and_then(|_entered| self.cuda.close(self.address));
        }
    }
}
