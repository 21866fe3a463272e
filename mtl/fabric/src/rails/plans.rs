//! Which rails lead to each peer. Few peers differ in that, so each holds only the number of a plan.

use std::num::NonZeroU32;

use rustmx_transport::{PeerId, PeerTable};
use smallvec::SmallVec;

use crate::rails::pairing::Pair;
use crate::rails::ports::MOST_RAILS;

/// One of our interfaces, connected to one of a peer's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Rail {
    pub pair: Pair,
    pub is_alive: bool,
}

impl Rail {
    pub fn interface(self) -> usize {
        self.pair.ours.into()
    }
}

/// The lane first.
pub type Plan = SmallVec<[Rail; MOST_RAILS]>;

#[derive(Default)]
pub struct Plans {
    /// Places in `distinct`, plus one.
    peers: PeerTable<NonZeroU32>,
    distinct: Vec<Plan>,
}

impl Plans {
    /// Empty until the peer has a lane.
    pub fn of(&self, peer: PeerId) -> &[Rail] {
        self.peers.get(peer).map_or(&[], |number| &self.distinct[number.get() as usize - 1])
    }

    pub fn change(&mut self, peer: PeerId, change: impl FnOnce(&mut Plan)) {
        let mut plan = Plan::from_slice(self.of(peer));
        change(&mut plan);
        let place = self.distinct.iter().position(|known| *known == plan).unwrap_or_else(|| {
            self.distinct.push(plan);
            self.distinct.len() - 1
        });
        self.peers.insert(peer, NonZeroU32::MIN.saturating_add(place as u32));
    }
}
