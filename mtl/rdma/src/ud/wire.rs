//! What the UD protocol needs of a card, so that tests can stand in for one.

use crate::Error;
use crate::address::Address;
use crate::ah_cache::Destination;
use crate::driver::Fill;

/// The longest short packet. Copying this fixed length takes a few moves, where the true one would take a call.
pub const SHORT: usize = 60;

/// Carries datagrams, or loses, repeats and reorders them.
pub trait Wire {
    type Av;

    /// How many buffers there are. Their numbers start at zero, and fit `Flights`.
    const BUFFERS: u16;
    /// With so few buffers left, peers that are stuck give theirs back, and acknowledgements are asked for at once.
    const SCARCE: usize = Self::BUFFERS as usize / 4;

    fn locate(&mut self, to: &Address) -> Result<Destination, Error>;

    fn av(&self, to: Destination, token: u64) -> Self::Av;

    /// Words a failure for users.
    fn cause(&self, what: &str) -> String;

    /// Whether our own port is down.
    fn is_down(&self) -> bool;

    /// Whether a datagram that is sent now will leave.
    fn has_room(&self) -> bool;

    fn spare_buffers(&self) -> usize;

    /// Needs a spare buffer.
    fn take_buffer(&mut self) -> u16;

    fn buffer(&mut self, buffer: u16, len: usize) -> &mut [u8];

    /// What a buffer holds, which the wire may still be reading.
    fn sent_packet(&self, buffer: u16, len: usize) -> &[u8];

    /// The buffer is spare once the packet that was last resent, and so every one before it, has left.
    fn free_unacknowledged(&mut self, buffer: u16);

    /// The packet in it has arrived. If it was `resent`, a copy may still be waiting to leave.
    fn free_buffer(&mut self, buffer: u16, resent: bool);

    fn send(&mut self, to: &Self::Av, buffer: u16, len: usize, resent: bool);

    /// Whether [`send_short`](Self::send_short) may follow. That needs no other check for room.
    fn takes_short(&self, to: &Self::Av) -> bool;

    /// Sends what `fill` writes, of [`SHORT`] bytes, and keeps it in a spare buffer. Returns that and the length.
    fn send_short(&mut self, to: &Self::Av, fill: impl Fill) -> (u16, usize);

    /// Sends a short datagram that has no buffer. A `last` one must leave before the wire closes.
    fn send_bare(&mut self, to: &Self::Av, packet: &[u8], last: bool);
}
