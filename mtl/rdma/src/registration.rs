//! Registers users' memory with an adapter, pinned through its device's cache, or paged on demand.

use crate::adapter::Adapter;
use crate::buffers::Buffers;
use crate::offloads::pages_on_demand;
use crate::paged::PagedRegions;
use crate::{Error, Registration as Policy, Service};
use rustmx_memory::{Cache, Device, Keys, Lease, Purpose, Registration};
use rustmx_memory::{gpu, hooks_are_trusted, page_size, transfers_hold_memory, with_room};
use rustmx_transport::Region;
use rustmx_verbs_sys::abi::*;
use rustmx_verbs_sys::{Context, MemoryRegion};
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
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

    fn register_dmabuf(&self, file: BorrowedFd, pages: Range<usize>) -> io::Result<Box<dyn Registration>> {
        let access = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_LOCAL_WRITE;
        Ok(Box::new(Pinned(MemoryRegion::register_dmabuf(&self.context, file, 0, pages, access)?)))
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

/// Marks the id of a lease on a region that is paged on demand. Every id fits 32 bits.
const PAGED: usize = 1 << 31;

/// One transport's registrations of users' memory. Methods that pin are told how many `connections` it has made.
pub struct Registrations {
    cache: Cache,
    paged: PagedRegions,
    /// `Auto` only if the card can page on demand.
    policy: Policy,
    /// The `IBV_ODP_SUPPORT_` bits of the transport's service.
    paged_operations: u32,
}

impl Registrations {
    pub fn open(adapter: &Adapter) -> Result<Self, Error> {
        let (service, offloads) = (adapter.kind.service(), &adapter.offloads);
        let paged_operations = if service == Service::Dc { offloads.dc_paging } else { offloads.rc_paging };
        let policy = match adapter.registration {
            policy if pages_on_demand(paged_operations) => policy,
            Policy::OnDemand => return Err(Error(format!("it has no on-demand paging for {}", adapter.kind.name()))),
            _ => Policy::Pinned,
        };
        let cache =
            Cache::open(Domain { context: adapter.context.clone(), longest: adapter.limits.registration_bytes });
        Ok(Self { cache, paged: PagedRegions::default(), policy, paged_operations })
    }

    /// Whether a buffer that is used again needs no new registration.
    pub fn are_kept(&self) -> bool {
        self.policy != Policy::Pinned || hooks_are_trusted()
    }

    /// The first failure is reported.
    pub fn lease(&mut self, adapter: &Adapter, connections: usize, region: Region, purpose: Purpose) -> Option<Lease> {
        let pins = match self.policy {
            Policy::Pinned => true,
            // The kernel cannot page it.
            _ if gpu::is_lent(region.address) => true,
            Policy::Auto => hooks_are_trusted() && self.paged.find(region, purpose).is_none(),
            Policy::OnDemand => false,
        };
        let lease = match pins.then(|| self.pin(adapter, connections, region, purpose)) {
            Some(Err(error)) if self.policy == Policy::Auto && is_at_the_limit(&error) => {
                self.page(adapter, region, purpose)
            }
            Some(pinned) => pinned,
            None => self.page(adapter, region, purpose),
        };
        lease.inspect_err(|error| warn_of_copies(adapter, region, error)).ok()
    }

    /// For an entry of a tag list, where the card cannot wait for a page.
    pub fn lease_pinned(&mut self, adapter: &Adapter, connections: usize, region: Region) -> Option<Lease> {
        (self.policy != Policy::OnDemand).then(|| self.pin(adapter, connections, region, Purpose::Target).ok())?
    }

    fn pin(&mut self, adapter: &Adapter, connections: usize, region: Region, purpose: Purpose) -> io::Result<Lease> {
        self.cache.acquire(region.address, region.len, purpose, reserve(adapter, connections))
    }

    fn page(&mut self, adapter: &Adapter, region: Region, purpose: Purpose) -> io::Result<Lease> {
        self.paged.acquire(&adapter.context, region, purpose).map(|(index, keys)| Lease { id: index | PAGED, keys })
    }

    /// Returns false if a fork may have lost what the card wrote.
    pub fn release(&mut self, lease: usize) -> bool {
        if lease & PAGED == 0 {
            return self.cache.release(lease);
        }
        self.paged.release(lease & !PAGED);
        true
    }

    /// What `release` would return now.
    pub fn is_intact(&self, lease: usize) -> bool {
        lease & PAGED != 0 || self.cache.is_intact(lease)
    }

    /// Like `release`, but the keys stop working as soon as no other transfer uses them.
    pub fn revoke(&mut self, lease: usize) {
        if lease & PAGED == 0 { self.cache.revoke(lease) } else { self.paged.revoke(lease & !PAGED) }
    }

    /// Unpins memory that the program has given up.
    #[inline]
    pub fn forget_released(&mut self) {
        self.cache.forget_released();
    }

    /// Registers exactly `region`, outside the cache, and says whether it takes atomics. The first failure is reported.
    ///
    /// # Safety
    /// Peers must be free to change `region` until the registration is dropped.
    pub unsafe fn open_window(
        &self,
        adapter: &Adapter,
        connections: usize,
        region: Region,
    ) -> Option<(MemoryRegion, bool)> {
        static SAID: Once = Once::new();
        let register = |more: u32, atomics: bool| {
            let rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
            let access = rights | more | if atomics { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
            // SAFETY: the caller's promise.
            let window = unsafe { MemoryRegion::register_window(&adapter.context, region.address, region.len, access) };
            window.map(|window| (window, atomics))
        };
        let pin = || {
            // A window that took the last locked memory would leave none to connect to its origins.
            let _reserve = Buffers::new(&adapter.context, 1, reserve(adapter, connections))
                .map_err(|_| io::Error::from_raw_os_error(libc::ENOMEM))?;
            with_room(|| register(0, adapter.offloads.atomics))
        };
        let page = || {
            register(
                IBV_ACCESS_ON_DEMAND,
                adapter.offloads.atomics && self.paged_operations & IBV_ODP_SUPPORT_ATOMIC != 0,
            )
        };
        let opened = match self.policy {
            Policy::Pinned => pin(),
            Policy::Auto => pin().or_else(|error| if is_at_the_limit(&error) { page() } else { Err(error) }),
            Policy::OnDemand => page(),
        };
        let report = |error: &io::Error| {
            let error = Error::from_verb(&format!("register a window of {} bytes", region.len), error);
            SAID.call_once(|| {
                tracing::warn!("{}. Such windows are served by messages instead", error.on(&adapter.name))
            });
        };
        opened.inspect_err(report).ok()
    }

    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.cache.counters(report);
        report("on_demand_transfers", self.paged.uses);
    }
}

/// The locked memory to leave for the connections that are still to come.
fn reserve(adapter: &Adapter, connections: usize) -> usize {
    let expected = if adapter.kind.service() == Service::Rc { EXPECTED_PEERS.load(Relaxed) } else { 0 };
    expected.saturating_sub(connections) * (RING_BYTES + page_size())
}

fn is_at_the_limit(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM))
}

fn warn_of_copies(adapter: &Adapter, region: Region, error: &io::Error) {
    static SAID: Once = Once::new();
    SAID.call_once(|| {
        let error = Error::from_verb(&format!("register a buffer of {} bytes", region.len), error);
        tracing::warn!("{}. Such messages are copied instead, which is slower", error.on(&adapter.name));
    });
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
