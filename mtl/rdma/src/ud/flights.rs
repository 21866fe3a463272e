//! The packets in flight. Those of one channel form a list through their buffers' numbers.

use super::channel::{Channel, FIRST_WAIT};
use super::packet::{ACK_NOW, HEADER_LEN};
use super::wire::Wire;
use crate::driver::Fill;
use std::ops::{Index, IndexMut};

/// 2 MiB at the largest MTU: the full windows of three peers, and some for every other.
pub const MOST_BUFFERS: u16 = 512;

/// What we know of the unacknowledged packet in a buffer.
#[derive(Clone, Copy, Default)]
pub struct Flight {
    pub len: u16,
    /// The buffer of the channel's next packet.
    pub next: u16,
    /// If it was resent, the first sequence number to leave after that copy.
    pub resent_before: Option<u32>,
}

/// By buffer. A mask takes the place of a bounds check.
pub struct Flights([Flight; MOST_BUFFERS as usize]);

impl Default for Flights {
    fn default() -> Self {
        Self([Flight::default(); _])
    }
}

impl Index<u16> for Flights {
    type Output = Flight;

    fn index(&self, buffer: u16) -> &Flight {
        &self.0[usize::from(buffer % MOST_BUFFERS)]
    }
}

impl IndexMut<u16> for Flights {
    fn index_mut(&mut self, buffer: u16) -> &mut Flight {
        &mut self.0[usize::from(buffer % MOST_BUFFERS)]
    }
}

impl<P> Channel<P> {
    /// Four times a window a packet asks for an acknowledgement, but not of a peer whose replies acknowledge as we go.
    pub fn is_due_to_ask(&self) -> bool {
        self.unasked.min(self.in_flight) >= self.state.window.size / 4
    }

    /// Numbers a packet, sends it and keeps it in flight. A `SHORT` one needs [`Wire::takes_short`], and never asks.
    #[inline(always)]
    pub fn launch<const SHORT: bool, W: Wire<Av = P>>(
        &mut self,
        flights: &mut Flights,
        wire: &mut W,
        flags: u32,
        max_len: usize,
        fill: impl Fill,
    ) {
        let asks = !SHORT && (self.is_due_to_ask() || wire.spare_buffers() <= W::SCARCE);
        self.unasked = if asks { 0 } else { self.unasked.min(self.in_flight) + 1 };
        let header = self.header(if asks { flags | ACK_NOW } else { flags });
        let (buffer, len) = if SHORT {
            wire.send_short(
                &self.av,
                #[inline(always)]
                |packet| header.write(&mut packet[..HEADER_LEN + max_len], fill),
            )
        } else {
            let buffer = wire.take_buffer();
            let len = header.write(wire.buffer(buffer, HEADER_LEN + max_len), fill);
            wire.send(&self.av, buffer, len, false);
            (buffer, len)
        };
        (flights[buffer].len, flights[buffer].resent_before) = (len as u16, None);
        if self.in_flight == 0 {
            self.oldest = buffer;
        } else {
            flights[self.newest].next = buffer;
        }
        self.newest = buffer;
        self.in_flight += 1;
        self.state.next = self.state.next.wrapping_add(1);
    }

    /// Takes the cumulative acknowledgement of a packet that arrived. Returns false if it is stale.
    #[inline(always)]
    pub fn take_ack(&mut self, flights: &Flights, wire: &mut impl Wire, ack: u32) -> bool {
        let count = ack.wrapping_sub(self.unacknowledged());
        if count > self.in_flight.into() {
            return false;
        }
        if count > 0 {
            (self.waited, self.wait, self.silence) = (0, FIRST_WAIT, 0);
            if self.recovering > 0 {
                self.recovering = self.recovering.saturating_sub(count as u8);
            }
            self.state.window.grow(count as u8);
            self.retire(flights, wire, count as u8);
        }
        true
    }

    /// Frees the `count` oldest packets in flight.
    #[inline(always)]
    pub fn retire(&mut self, flights: &Flights, wire: &mut impl Wire, count: u8) {
        self.in_flight -= count;
        for _ in 0..count {
            let flight = flights[self.oldest];
            wire.free_buffer(self.oldest, flight.resent_before.is_some());
            self.oldest = flight.next;
        }
    }
}
