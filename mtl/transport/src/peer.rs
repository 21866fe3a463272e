//! The two ways to name a peer, and a table of per-peer state.

/// A process's name, the same everywhere and unique among all that may talk to each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerName(pub u64);

/// A local number for a peer. The fabric hands them out from zero, as peers are first used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub u32);

impl PeerId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// State for some of the peers, found by one indexed load.
#[derive(Debug)]
#[derive_where::derive_where(Default)]
pub struct PeerTable<T>(Vec<Option<T>>);

impl<T> PeerTable<T> {
    pub fn insert(&mut self, peer: PeerId, value: T) -> &mut T {
        if self.0.len() <= peer.index() {
            if self.0.capacity() <= peer.index() {
                // Doubling would double what each peer costs. An eighth more still copies each entry only a few times.
                self.0.reserve_exact(peer.index() + 1 + peer.index() / 8 - self.0.len());
            }
            self.0.resize_with(peer.index() + 1, || None);
        }
        self.0[peer.index()].insert(value)
    }

    pub fn remove(&mut self, peer: PeerId) -> Option<T> {
        self.0.get_mut(peer.index())?.take()
    }

    pub fn get(&self, peer: PeerId) -> Option<&T> {
        self.0.get(peer.index())?.as_ref()
    }

    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut T> {
        self.0.get_mut(peer.index())?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &T)> {
        (0..).map(PeerId).zip(&self.0).filter_map(|(peer, value)| Some((peer, value.as_ref()?)))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (PeerId, &mut T)> {
        (0..).map(PeerId).zip(&mut self.0).filter_map(|(peer, value)| Some((peer, value.as_mut()?)))
    }
}
