//! The reads and the accesses to windows that are under way, and their parts on each rail.

use hashbrown::HashMap;
use rustmx_transport::{Access, Exposure, PeerId, ReadFailed, ReadToken, Region, RemoteKey};
use slab::Slab;
use smallvec::SmallVec;

use crate::rails::plans::Rail;
use crate::rails::ports::MOST_RAILS;

#[derive(Default)]
pub struct Stripes {
    /// The interfaces on which each region is exposed.
    pub exposures: Slab<SmallVec<[(usize, Exposure); MOST_RAILS]>>,
    pub transfers: Slab<Transfer>,
    pub parts: Slab<Part>,
    pub news: Vec<(usize, Result<(), ReadFailed>)>,
    /// Transfers that wait for their peer's rails to be settled, each as one part.
    pub held: HashMap<PeerId, Vec<Part>>,
}

/// Each with the number of the peer's interface that made it.
pub type Keys = SmallVec<[(u8, RemoteKey); MOST_RAILS]>;

pub struct Transfer {
    pub peer: PeerId,
    pub token: ReadToken,
    /// `None` for a message.
    pub access: Option<Access>,
    /// A key is removed when a part fails with it.
    pub keys: Keys,
    pub unfinished: usize,
    pub result: Result<(), ReadFailed>,
}

impl Transfer {
    pub fn key_for(&self, rail: &Rail) -> Option<&[u8]> {
        self.keys.iter().find(|(interface, _)| *interface == rail.pair.theirs).map(|(_, key)| &key[..])
    }
}

#[derive(Clone, Copy)]
pub struct Part {
    pub transfer: usize,
    /// Its place in the peer's plan.
    pub rail: usize,
    pub offset: usize,
    pub local: Region,
}

/// A key is one for each interface, each behind the interface's number and its own length.
pub fn split_key(mut bytes: &[u8]) -> Option<Keys> {
    let mut keys = Keys::new();
    while let [interface, len, rest @ ..] = bytes {
        let (own, rest) = rest.split_at_checked((*len).into())?;
        keys.push((*interface, own.into()));
        bytes = rest;
    }
    // A window is open on both RC and DC, where a port has both.
    (bytes.is_empty() && keys.len() <= 2 * MOST_RAILS).then_some(keys)
}

pub fn extend_key(key: &mut RemoteKey, interface: u8, own: &[u8]) {
    key.extend([interface, own.len() as u8]);
    key.extend_from_slice(own);
}

impl Stripes {
    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    pub fn note(&mut self, part: ReadToken, result: Result<(), ReadFailed>) {
        self.news.push((part.0 as usize, result));
    }
}
