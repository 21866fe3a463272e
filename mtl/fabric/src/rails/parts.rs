//! The reads that are under way, and their parts on each rail.

use hashbrown::HashMap;
use rustmx_transport::{Exposure, PeerId, ReadFailed, ReadToken, Region, RemoteKey};
use slab::Slab;
use smallvec::SmallVec;

use crate::rails::plans::Rail;
use crate::rails::ports::MOST_RAILS;

#[derive(Default)]
pub struct Stripes {
    /// The interfaces on which each region is exposed.
    pub exposures: Slab<SmallVec<[(usize, Exposure); MOST_RAILS]>>,
    pub reads: Slab<Read>,
    pub parts: Slab<Part>,
    pub news: Vec<(usize, Result<(), ReadFailed>)>,
    /// Reads that wait for their peer's rails to be settled, each as one part.
    pub held: HashMap<PeerId, Vec<Part>>,
}

/// Each with the number of the peer's interface that made it.
pub type Keys = SmallVec<[(u8, RemoteKey); MOST_RAILS]>;

pub struct Read {
    pub peer: PeerId,
    pub token: ReadToken,
    /// A key is removed when a part fails with it.
    pub keys: Keys,
    pub unfinished: usize,
    pub result: Result<(), ReadFailed>,
}

impl Read {
    pub fn key_for(&self, rail: &Rail) -> Option<&[u8]> {
        self.keys.iter().find(|(interface, _)| *interface == rail.pair.theirs).map(|(_, key)| &key[..])
    }
}

#[derive(Clone, Copy)]
pub struct Part {
    pub read: usize,
    /// Its place in the peer's plan.
    pub rail: usize,
    pub offset: usize,
    pub into: Region,
}

impl Stripes {
    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    pub fn note(&mut self, part: ReadToken, result: Result<(), ReadFailed>) {
        self.news.push((part.0 as usize, result));
    }
}
