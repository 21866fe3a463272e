//! The peers whose rails are still being tried.

use std::time::Instant;

use hashbrown::HashMap;
use rustmx_rdma::{Listing, Scout};
use rustmx_transport::{PeerId, PeerName};

use crate::rails::inquiry::Inquiry;
use crate::rails::pairing::Pair;

pub struct Scouting {
    pub scout: Option<Scout>,
    pub searches: HashMap<PeerId, Search>,
    pub last_tick: Instant,
    pub warned: bool,
}

/// A peer whose rails are not all settled.
pub struct Search {
    pub name: PeerName,
    pub theirs: Vec<Listing>,
    pub inquiry: Inquiry,
    /// The lane that the addresses suggested.
    pub best: Pair,
    /// Why the kernel last found no route.
    pub refusal: Option<String>,
    /// The peer has failed.
    pub abandoned: bool,
}

impl Scouting {
    pub fn new(scout: Option<Scout>) -> Self {
        Self { scout, searches: HashMap::new(), last_tick: Instant::now(), warned: false }
    }

    pub fn is_busy(&self) -> bool {
        !self.searches.is_empty()
    }

    pub fn is_searching(&self, peer: PeerId) -> bool {
        self.searches.contains_key(&peer)
    }

    pub fn holds_reads(&self, peer: PeerId) -> bool {
        self.searches.get(&peer).is_some_and(|search| search.inquiry.holds_reads())
    }

    pub fn abandon(&mut self, peer: PeerId) {
        self.searches.entry(peer).and_modify(|search| search.abandoned = true);
    }
}
