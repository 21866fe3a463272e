//! Registers users' memory with an adapter, through its device's cache.

use crate::adapter::Adapter;
use crate::{Error, Service};
use rustmx_memory::{Cache, Device, Keys, Lease, Purpose, Registration, page_size, transfers_hold_memory};
use rustmx_transport::Region;
use rustmx_verbs_sys::abi::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ};
use rustmx_verbs_sys::{Context, MemoryRegion};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Once};

/// What the send ring of an RC queue pair pins on mlx5. Its doorbell record may take a page more.
const RING_BYTES: usize = 16 << 10;
/// A larger job seldom connects all its ranks, and a reserve for all would leave nothing for transfers.
const MOST_EXPECTED_PEERS: usize = 256;

static EXPECTED_PEERS: AtomicUsize = AtomicUsize::new(0);

/// Makes transfers leave enough locked memory for RC to connect to this many peers.
pub fn expect_peers(count: usize) {
    EXPECTED_PEERS.store(count.min(MOST_EXPECTED_PEERS), Relaxed);
}

struct Domain {
    context: Arc<Context>,
    longest: u64,
}

struct Pinned(MemoryRegion);

impl Device for Domain {
    fn identity(&self) -> usize {
        Arc::as_ptr(&self.context).addr()
    }

    fn register(&self, pages: Range<usize>, writable: bool) -> io::Result<Box<dyn Registration>> {
        if pages.len() as u64 > self.longest {
            return Err(io::Error::other(format!("the device registers at most {} bytes at once", self.longest)));
        }
        let access = IBV_ACCESS_REMOTE_READ | if writable { IBV_ACCESS_LOCAL_WRITE } else { 0 };
        let mut region = MemoryRegion::register(&self.context, pages.start, pages.len(), access)?;
        region.show_to_children();
        Ok(Box::new(Pinned(region)))
    }

    fn copies_on_fork(&self) -> bool {
        self.context.library().copies_on_fork()
    }
}

impl Registration for Pinned {
    fn keys(&self) -> Keys {
        Keys { local: self.0.local_key, remote: self.0.remote_key }
    }
}

pub fn open_cache(adapter: &Adapter) -> Cache {
    Cache::open(Domain { context: adapter.context.clone(), longest: adapter.limits.registration_bytes })
}

/// `connections` is how many queue pairs the transport has made for peers. The first failure is reported.
pub fn lease(
    cache: &mut Cache,
    adapter: &Adapter,
    connections: usize,
    region: Region,
    purpose: Purpose,
) -> Option<Lease> {
    static SAID: Once = Once::new();
    let expected = if adapter.kind.service() == Service::Rc { EXPECTED_PEERS.load(Relaxed) } else { 0 };
    let reserve = expected.saturating_sub(connections) * (RING_BYTES + page_size());
    let report = |error: &io::Error| {
        SAID.call_once(|| {
            let error = Error::from_verb(&format!("register a buffer of {} bytes", region.len), error);
            tracing::warn!("{}. Such messages are copied instead, which is slower", error.on(&adapter.name));
        });
    };
    cache.acquire(region.address, region.len, purpose, reserve).inspect_err(report).ok()
}

/// Gives `None` if `create` lacks locked memory that transfers hold, so that it is worth trying again later.
pub fn unless_starved<T>(adapter: &Adapter, create: impl FnOnce() -> Result<T, Error>) -> Result<Option<T>, Error> {
    static SAID: Once = Once::new();
    // Another thread may end the last transfer, or start the first, meanwhile.
    let held = transfers_hold_memory();
    match create() {
        Err(error) if error.is_for_want_of_locked_memory() && (held || transfers_hold_memory()) => {
            SAID.call_once(|| tracing::warn!("{}. Connections wait for long messages to end", error.on(&adapter.name)));
            Ok(None)
        }
        made => made.map(Some),
    }
}
