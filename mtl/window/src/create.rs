//! Makes and frees a window, together with its other ranks.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rustmx_transport::{Atomics, MAX_KEY_LEN, PeerName, Region, RemoteKey};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::common::{Common, Member};
use crate::error::Error;
use crate::handle::{Handle, Host};
use crate::node::Node;
use crate::on_gpu::GpuRegion;
use crate::origin::WORD;
use crate::specification::{Flavor, Specification};
use crate::window::Window;

/// The three things that ranks tell each other, in turn.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Introduction {
    name: u64,
    /// Zero if it shares no memory.
    node: u64,
    size: usize,
    cookie: u64,
    cookie_address: usize,
    window: u32,
    unit: u32,
    pid: i32,
    single_intrinsic: u32,
}

/// Less than zero for none.
type SegmentId = i32;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Part {
    base: usize,
    has_memory: u16,
    is_seated: u16,
    key_len: u32,
    key: [u8; MAX_KEY_LEN],
}

fn all_gather<T: Copy + FromBytes + IntoBytes + Immutable>(
    host: &mut impl Host,
    ranks: usize,
    ours: T,
) -> Result<Vec<T>, Error> {
    let mut all = vec![ours; ranks];
    host.all_gather(ours.as_bytes(), all.as_mut_bytes())?;
    Ok(all)
}

/// The node's memory, if `neighbours`, among whom we are, can share one. Every rank of the window takes part.
fn share(
    host: &mut impl Host,
    it: &Specification,
    all: &[Introduction],
    neighbours: &[usize],
) -> Result<Option<Node>, Error> {
    let size = |&rank: &usize| if it.flavor == Flavor::Allocated { all[rank].size } else { 0 };
    let (sizes, leader): (Vec<_>, _) = (neighbours.iter().map(size).collect(), neighbours[0]);
    let explain = |error: &_| tracing::info!("a window's ranks on this node share no memory, and use frames: {error}");
    let leads = leader == it.rank as usize && neighbours.len() > 1;
    let created = leads.then(|| Node::create(&sizes, all[leader].cookie).inspect_err(explain).ok()).flatten();
    let id: SegmentId = all_gather(host, it.ranks, created.as_ref().map_or(-1, |created| created.1))?[leader];
    Ok(match created {
        Some((node, _)) => Some(node),
        None if id < 0 => None,
        None => Node::attach(&sizes, id, all[leader].cookie).inspect_err(explain).ok(),
    })
}

impl<H: Host> Handle<H> {
    /// Returns the window, and the address of our part.
    ///
    /// # Safety
    /// The memory of a created window stays valid and writable until the window is freed.
    pub unsafe fn create(mut host: H, it: Specification) -> Result<(Self, usize), Error> {
        let cookie = Box::new(getrandom::u64().unwrap_or(it.name.0));
        let (id, node) = host.with(|windows, wire| {
            windows.last_id += 1;
            (windows.last_id, wire.admit_neighbours())
        });
        let ours = Introduction {
            name: it.name.0,
            node: node.map_or(0, |node| BuildHasherDefault::<DefaultHasher>::default().hash_one(node) | 1),
            size: it.size,
            cookie: *cookie,
            cookie_address: (&raw const *cookie).expose_provenance(),
            window: id,
            unit: it.unit,
            pid: std::process::id() as i32,
            single_intrinsic: it.single_intrinsic.into(),
        };
        let (all, us) = (all_gather(&mut host, it.ranks, ours)?, it.rank as usize);
        let is_near = |&rank: &usize| rank == us || (ours.node != 0 && all[rank].node == ours.node);
        let neighbours: Vec<_> = (0..it.ranks).filter(is_near).collect();
        let shared = share(&mut host, &it, &all, &neighbours)?;

        let is_seated = shared.is_some();
        let seat = neighbours.binary_search(&us).ok().filter(|_| is_seated).unwrap_or(0);
        let node = shared.or_else(|| Node::private(if it.flavor == Flavor::Allocated { it.size } else { 0 }).ok());
        let base = node.as_ref().filter(|_| it.flavor == Flavor::Allocated).map_or(it.base, |node| node.part(seat));
        let on_gpu = (it.flavor == Flavor::Created).then(|| GpuRegion::find(base, 0..it.size)).flatten();
        let wants_card = node.is_some()
            && on_gpu.is_none()
            && it.flavor != Flavor::Dynamic
            && it.size > 0
            && neighbours.len() < it.ranks;
        // SAFETY: the caller's promise, or our own memory; and it is closed before the window goes, however that is.
        let opened = host.with(|_, wire| unsafe {
            wire.window_memory().filter(|_| wants_card)?.open(Region { address: base, len: it.size })
        });
        let (exposure, key) = opened.unzip();
        let key = key.unwrap_or_default();
        let (has_memory, key_len) = (node.is_some().into(), key.len() as u32);
        let mut part = Part { base, has_memory, is_seated: is_seated.into(), key_len, key: [0; MAX_KEY_LEN] };
        part.key[..key.len()].copy_from_slice(&key);

        let parts = all_gather(&mut host, it.ranks, part);
        let parts = parts.and_then(|parts| {
            if parts.iter().all(|part| part.has_memory == 1) { Ok(parts) } else { Err(Error::NoMemory) }
        });
        let parts = parts.inspect_err(|_| {
            host.with(|_, wire| wire.window_memory().zip(exposure).into_iter().for_each(|(card, it)| card.close(it)))
        })?;
        let member = |(rank, (one, part)): (usize, (&Introduction, &Part))| Member {
            name: PeerName(one.name),
            window: one.window,
            unit: one.unit,
            size: one.size,
            base: part.base,
            key: RemoteKey::from_slice(&part.key[..MAX_KEY_LEN.min(part.key_len as usize)]),
            seat: match neighbours.binary_search(&rank) {
                _ if rank == us => Some(seat as u32),
                found => found.ok().filter(|_| is_seated && part.is_seated == 1).map(|seat| seat as u32),
            },
            pid: one.pid,
            cookie: (one.cookie, one.cookie_address),
        };
        let members = all.iter().zip(&parts).enumerate().map(member).collect();
        let (node, attachments) = (node.expect("every rank has memory"), Vec::new());
        let Specification { rank, flavor, foreign, .. } = it;
        let (gpu_regions, card_atomics) = (Vec::new(), false);
        let mut common = Common {
            id,
            rank,
            flavor,
            members,
            node,
            attachments,
            gpu_regions,
            foreign,
            card_atomics,
            _cookie: cookie,
        };
        on_gpu.into_iter().for_each(|region| common.add_gpu_region(region));
        let (links, linked, epochs) = ((0..it.ranks).map(|_| None).collect(), Vec::new(), Default::default());
        host.with(|all, _| all.windows.insert(id, Box::new(Window { common, links, linked, epochs, exposure })));

        let mut handle = Self { host, id };
        let agreed = handle.agree(it.connects_now, all.iter().all(|one| one.single_intrinsic == 1));
        agreed.inspect_err(|_| handle.forget())?;
        Ok((handle, base))
    }

    /// Settles whether the card does the accumulates. No rank uses the window before all have come here.
    fn agree(&mut self, connects_now: bool, is_hinted: bool) -> Result<(), Error> {
        let (ranks, could) = self.with(|window, wire, _| {
            let members = &window.common.members;
            for member in members.iter().filter(|_| connects_now) {
                let peer = wire.peers().identify(member.name);
                wire.lane(peer);
            }
            let mut is_served = |member: &Member| {
                let peer = wire.peers().identify(member.name);
                // An element may be changed through the whole word that it lies in.
                let has_whole_words = (member.base | member.size).is_multiple_of(WORD) && !member.key.is_empty();
                has_whole_words
                    && wire.connect_card(peer)
                    && wire.window_memory().is_some_and(|card| card.atomics(peer, &member.key) > Atomics::None)
            };
            (members.len(), is_hinted && members.iter().filter(|member| member.size > 0).all(&mut is_served))
        });
        let card_atomics = all_gather(&mut self.host, ranks, u8::from(could))?.iter().all(|&could| could == 1);
        self.with(|window, _, _| window.common.card_atomics = card_atomics);
        Ok(())
    }

    fn forget(&mut self) {
        let id = self.id;
        self.host.with(|all, wire| {
            let window = all.windows.remove(&id).expect("an open window");
            wire.window_memory().zip(window.exposure).into_iter().for_each(|(card, exposure)| card.close(exposure));
        });
    }

    /// After [`Error::Sync`] the window is still there, and after any other outcome it is gone.
    pub fn free(&mut self) -> Result<(), Error> {
        let marks = self.with(|window, _, _| window.epochs.check_idle().map(|()| window.marks(None)))?;
        let result = self.finish(marks, false).and(self.host.barrier());
        self.forget();
        result
    }
}
