//! The fabric's second client, which only some jobs have: they pay for it, and the others do not.

use std::any::Any;

use rustmx_transport::{Lane, Pace, PeerId, ReadToken, SendError, Transport, WindowMemory};

use crate::fabric::Fabric;
use crate::peers::Peers;
pub use crate::peers::{Guest, Wire};

/// Frames whose first byte is this or more are the guest's.
pub const FIRST_GUEST_KIND: u8 = 32;

/// The guest's tokens are below 2^32, and the client's are not.
pub fn is_guests(token: ReadToken) -> bool {
    token.0 >> 32 == 0
}

impl<T: Transport> Wire for Fabric<T> {
    fn peers(&mut self) -> &mut Peers {
        &mut self.peers
    }

    fn may_use(&self, peer: PeerId) -> bool {
        !self.is_unattended() || self.peers.lane(peer).is_some()
    }

    fn lane(&mut self, to: PeerId) -> Option<Lane> {
        Fabric::lane(self, to)
    }

    fn pace(&mut self, to: PeerId) -> Pace {
        self.transport.pace(to)
    }

    fn send_with(&mut self, to: PeerId, len: usize, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> Result<(), SendError> {
        self.transport.send_with(to, len, fill)
    }

    fn send_gathered(&mut self, to: PeerId, header: &[u8], payload: &[u8]) -> Result<(), SendError> {
        self.transport.send_gathered(to, header, payload)
    }

    fn notify(&mut self, to: PeerId, frame: &[u8]) {
        Fabric::notify(self, to, frame);
    }

    fn admit_neighbours(&mut self) -> Option<String> {
        self.transport.admit_neighbours()
    }

    fn window_memory(&mut self) -> Option<&mut dyn WindowMemory> {
        self.transport.window_memory()
    }

    fn is_on_card(&mut self, peer: PeerId) -> bool {
        Fabric::lane(self, peer).is_some() && self.transport.connect_window_memory(peer, None)
    }

    fn connect_card(&mut self, peer: PeerId) -> bool {
        let name = self.peers.name(peer);
        self.is_on_card(peer)
            || (self.peers.directory.address(name))
                .is_ok_and(|address| self.transport.connect_window_memory(peer, Some((name, &address))))
    }
}

impl Peers {
    /// Lends the guest, if there is one, and notes whether that has left it work.
    #[inline]
    pub(crate) fn tell_guest<R>(&mut self, tell: impl FnOnce(&mut dyn Guest, &mut Self) -> R) -> Option<R> {
        let mut guest = self.guest.take()?;
        let result = tell(&mut *guest, self);
        self.is_stirred |= guest.has_work();
        self.guest = Some(guest);
        Some(result)
    }
}

impl<T: Transport> Fabric<T> {
    /// Lends the guest, which is made on first use.
    ///
    /// # Panics
    /// If the fabric has a guest of another type.
    #[inline]
    pub fn with_guest<G: Guest + Default, R>(&mut self, work: impl FnOnce(&mut G, &mut dyn Wire) -> R) -> R {
        let mut guest = self.peers.guest.take().unwrap_or_else(|| Box::new(G::default()));
        let known = (&mut *guest as &mut dyn Any).downcast_mut::<G>().expect("a fabric has one guest");
        let result = work(known, self);
        self.peers.is_stirred |= known.has_work();
        self.peers.guest = Some(guest);
        result
    }

    pub(crate) fn serve_guest(&mut self) -> usize {
        let Some(mut guest) = self.peers.guest.take() else { return 0 };
        let events = if guest.has_work() { guest.work(self) } else { 0 };
        (self.guest_owes, self.peers.is_stirred) = (guest.owes(), self.peers.is_stirred || guest.has_work());
        self.peers.guest = Some(guest);
        events
    }

    /// Those of the transports, and of the guest.
    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.transport.counters(report);
        self.peers.guest.iter().for_each(|guest| guest.counters(report));
    }
}
