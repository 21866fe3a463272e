//! Registers GPU memory with a card, a whole allocation at a time.
//!
//! Transports know only addresses. So a buffer first takes out a [`Loan`], by which the registration cache tells its
//! addresses from the host's without asking the driver.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::cuda::Allocation;
use super::driver::Place;
use super::kept::Kept;
use super::process::{cuda, lock, options};
use super::queues::enter;
use crate::{Device, Keys, Registration, page_size};

/// A registration, or why there is none.
type Attempt = Result<(Keys, Mutex<Box<dyn Registration>>), String>;
pub type Registered = Arc<Attempt>;

#[derive(Clone)]
pub struct Lent {
    allocation: Allocation,
    place: Place,
    loans: usize,
}

/// Holds its allocation's start.
pub struct Loan(usize);

static EVER_LENT: AtomicBool = AtomicBool::new(false);
static LENT: Mutex<BTreeMap<usize, Lent>> = Mutex::new(BTreeMap::new());
static REGISTERED: Mutex<Kept<Attempt>> = Mutex::new(Kept::new());

/// Whether the kernel lets `ibv_reg_mr` take GPU addresses.
pub fn has_peermem() -> bool {
    ["/sys/module/nvidia_peermem", "/sys/module/nv_peer_mem"].iter().any(|module| Path::new(module).exists())
}

impl Loan {
    pub fn new(place: Place, bytes: &Range<usize>) -> Option<Self> {
        let allocation = cuda().filter(|_| options().direct)?.shareable(bytes)?;
        let (start, mut all) = (allocation.range.start, lock(&LENT));
        let lent = all.entry(start).or_insert(Lent { allocation: allocation.clone(), place, loans: 0 });
        EVER_LENT.store(true, Relaxed);
        // They differ only if the program has freed memory that a message still uses.
        (lent.allocation == allocation).then(|| {
            lent.loans += 1;
            Self(start)
        })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut all = lock(&LENT);
        let lent = all.get_mut(&self.0).expect("it is on loan");
        lent.loans -= 1;
        if lent.loans == 0 {
            all.remove(&self.0);
        }
    }
}

/// `None` for the host's memory.
pub fn lent(address: usize) -> Option<Lent> {
    let all = EVER_LENT.load(Relaxed).then(|| lock(&LENT))?;
    all.range(..=address).next_back().map(|(_, lent)| lent).filter(|lent| address < lent.allocation.range.end).cloned()
}

/// Whether it is GPU memory that a buffer has lent to cards.
pub fn is_lent(address: usize) -> bool {
    lent(address).is_some()
}

/// Also says whether it was already there.
pub fn register(device: &dyn Device, lent: &Lent) -> (Registered, bool) {
    let mut hit = true;
    let registered = lock(&REGISTERED).get([device.identity() as u64, 0, 0], &lent.allocation, usize::MAX, || {
        hit = false;
        let made = make(device, lent).map_err(|error| error.to_string())?;
        Ok((made.keys(), Mutex::new(made)))
    });
    (registered, hit)
}

fn make(device: &dyn Device, Lent { allocation, place, .. }: &Lent) -> io::Result<Box<dyn Registration>> {
    let (cuda, page) = (cuda().expect("it made the loan"), page_size());
    let _entered = enter(*place).map_err(io::Error::other)?;
    cuda.synchronise_copies(allocation).map_err(io::Error::other)?;
    let pages = allocation.range.start / page * page..allocation.range.end.next_multiple_of(page);
    let dmabuf = cuda.dmabuf(&pages).map_err(io::Error::other);
    dmabuf.and_then(|file| device.register_dmabuf(file.as_fd(), pages.clone())).or_else(|by_dmabuf| {
        device.register(pages, true).map_err(|by_peermem| {
            io::Error::other(format!(
                "it is GPU memory, which needs NVIDIA's open kernel driver for dmabuf ({by_dmabuf}) or the module \
                 nvidia_peermem ({by_peermem})"
            ))
        })
    })
}

/// Its keys stop working as soon as no transfer uses them.
pub fn retire(registered: &Registered) {
    lock(&REGISTERED).drop_if(|_, kept| Arc::ptr_eq(kept, registered));
}

pub fn forget_device(device: &dyn Device) {
    lock(&REGISTERED).drop_if(|scope, _| scope[0] == device.identity() as u64);
}

pub fn close_idle(longest: Duration) {
    lock(&REGISTERED).drop_idle(longest);
}
