//! The state of the conversation with one peer.

use super::packet::{FIRST_SEQUENCE, Header, pair_key};
use crate::address::Address;
use rustmx_transport::{PeerId, PeerName};
use std::collections::VecDeque;

/// With the fragments of one frame on top, it stays within the 128 packets that an acknowledgement describes.
const LARGEST_WINDOW: u8 = 120;
/// A short burst needs no round trip to open the window.
const FIRST_WINDOW: u8 = 32;
/// Fewer packets would seldom show a gap, and leave every loss to the timer.
pub const SMALLEST_WINDOW: u8 = 4;
/// In ticks. A peer may hold back its acknowledgement for one, and ours may be about to pass.
pub const FIRST_WAIT: u8 = 3;

/// Grows by a packet for each one acknowledged until the first loss, and then by one for each window.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub size: u8,
    /// Packets acknowledged towards the next growth, or `None` before the first loss.
    growth: Option<u8>,
}

impl Window {
    #[inline]
    pub fn grow(&mut self, acknowledged: u8) {
        if self.size < LARGEST_WINDOW {
            let step = match &mut self.growth {
                None => acknowledged,
                Some(growth) => {
                    let total = *growth + acknowledged;
                    *growth = total % self.size;
                    total / self.size
                }
            };
            self.size = (self.size + step).min(LARGEST_WINDOW);
        }
    }

    pub fn halve(&mut self) {
        *self = Self { size: (self.size / 2).max(SMALLEST_WINDOW), growth: Some(0) };
    }
}

/// What a channel keeps only while packets are out of order or a frame is in fragments.
#[derive(Default)]
pub struct Stash {
    /// Packets that came early, with their flags. The first place is that of the packet expected.
    pub early: VecDeque<Option<(u32, Box<[u8]>)>>,
    pub fragments: Vec<u8>,
}

pub struct Channel<P> {
    pub path: P,
    pub name: PeerName,
    /// Known once the engine has connected to the peer, or been given a frame from it.
    pub peer: Option<PeerId>,
    /// Of the packets that we send.
    pub key: u64,
    /// The longest packet.
    pub mtu: u16,

    pub next: u32,
    pub in_flight: u8,
    /// The buffers of the oldest and the newest packet in flight.
    pub oldest: u16,
    pub newest: u16,
    pub window: Window,
    /// Packets still in flight from when the window was last halved. Their loss does not halve it again.
    pub recovering: u8,
    /// Packets sent since one asked for an acknowledgement.
    pub unasked: u8,
    /// Ticks without progress, and how many of them bring a retransmission.
    pub waited: u8,
    pub wait: u8,
    /// Ticks without progress or a reason for that.
    pub silence: u16,

    pub expected: u32,
    pub stash: Option<Box<Stash>>,
    /// The tick at which an acknowledgement was last due.
    pub heard_at: Option<u16>,

    pub owes_ack: bool,
    /// It is among the channels that each tick visits.
    pub active: bool,
    pub greeted: bool,
    /// A packet was turned away for want of memory.
    pub refused: bool,
    pub failed: bool,
}

impl<P> Channel<P> {
    pub fn new(path: P, local: &Address, remote: &Address) -> Self {
        Self {
            path,
            name: remote.name(),
            peer: None,
            key: pair_key(local, remote),
            mtu: local.mtu_bytes().min(remote.mtu_bytes()) as u16,
            next: FIRST_SEQUENCE,
            in_flight: 0,
            oldest: 0,
            newest: 0,
            window: Window { size: FIRST_WINDOW, growth: None },
            recovering: 0,
            unasked: 0,
            waited: 0,
            wait: FIRST_WAIT,
            silence: 0,
            expected: FIRST_SEQUENCE,
            stash: None,
            heard_at: None,
            owes_ack: false,
            active: false,
            greeted: false,
            refused: false,
            failed: false,
        }
    }

    /// The sequence number of the oldest packet in flight.
    #[inline(always)]
    pub fn unacknowledged(&self) -> u32 {
        self.next.wrapping_sub(self.in_flight.into())
    }

    /// The header of the next packet, which takes the acknowledgement along.
    #[inline(always)]
    pub fn header(&mut self, flags: u32) -> Header {
        self.owes_ack = false;
        Header { key: self.key.into(), sequence: self.next.into(), ack: self.expected.into(), flags: flags.into() }
    }
}
