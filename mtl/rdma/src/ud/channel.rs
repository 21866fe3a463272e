//! The state of the conversation with one peer.

use super::packet::{FIRST_SEQUENCE, Header, pair_key};
use crate::ah_cache::Destination;
use crate::timeout::LONGEST_WAIT;
use rustmx_transport::PeerId;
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
    #[inline(always)]
    pub fn grow(&mut self, acknowledged: u8) {
        if self.size < LARGEST_WINDOW {
            self.widen(acknowledged);
        }
    }

    #[inline(never)]
    fn widen(&mut self, acknowledged: u8) {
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

    pub fn halve(&mut self) {
        *self = Self { size: (self.size / 2).max(SMALLEST_WINDOW), growth: Some(0) };
    }
}

/// Unacknowledged packets that have given up their buffers.
#[derive(Default)]
pub struct Parked {
    /// The last is the newest packet that the channel has numbered.
    pub packets: VecDeque<Box<[u8]>>,
    /// How many of the first are on their way.
    pub sent: usize,
}

/// What a channel keeps only while packets are out of order or parked, or a frame is in fragments.
#[derive(Default)]
pub struct Stash {
    /// Packets that came early, with their flags. The first place is that of the packet expected.
    pub early: VecDeque<Option<(u32, Box<[u8]>)>>,
    pub fragments: Vec<u8>,
    pub parked: Parked,
}

/// What lasts of a conversation while nothing is under way. It is all that an idle peer costs, but for an index entry.
#[derive(Clone, Copy)]
pub struct PeerState {
    pub token: u64,
    pub destination: Destination,
    /// The longest packet.
    pub mtu: u16,
    pub next: u32,
    pub expected: u32,
    pub window: Window,
    /// Since a packet last passed either way.
    pub silent_checks: u8,
    pub greeted: bool,
    pub failed: bool,
}

impl PeerState {
    pub fn new(token: u64, destination: Destination, mtu: u16) -> Self {
        let (next, expected, window) = (FIRST_SEQUENCE, FIRST_SEQUENCE, Window { size: FIRST_WINDOW, growth: None });
        Self { token, destination, mtu, next, expected, window, silent_checks: 0, greeted: false, failed: false }
    }
}

/// Room for channels that is never given back, so that a stencil's neighbours wake without an allocation.
pub const KEPT_CHANNELS: usize = 8;

pub enum Peer {
    Resting(PeerState),
    Awake { token: u64, channel: u32 },
}

const _: () = assert!(size_of::<Option<Peer>>() <= 40, "an idle peer has a budget");

/// A conversation with packets under way: its AV, its window of packets in flight, its timer and what it owes.
pub struct Channel<P> {
    pub state: PeerState,
    pub av: P,
    /// Known once the engine has connected to the peer, or been told of it.
    pub peer: Option<PeerId>,
    /// Of the packets that we send.
    pub key: u64,

    pub in_flight: u8,
    /// The buffers of the oldest and the newest packet in flight.
    pub oldest: u16,
    pub newest: u16,
    /// Packets still in flight from when the window was last halved. Their loss does not halve it again.
    pub recovering: u8,
    /// Packets sent since one asked for an acknowledgement.
    pub unasked: u8,
    /// Ticks without progress, and how many of them bring a retransmission.
    pub waited: u8,
    pub wait: u8,
    /// Ticks without progress or a reason for that.
    pub silence: u32,

    pub stash: Option<Box<Stash>>,
    pub owes_ack: bool,
    /// It is among the channels that each tick visits.
    pub active: bool,
    /// The last tick that did.
    pub active_at: u16,
    /// It is active and greeted, and has not failed.
    pub ready: bool,
    /// A packet was turned away for want of memory.
    pub refused: bool,
}

impl<P> Channel<P> {
    /// `local` is our own token.
    pub fn new(state: PeerState, av: P, peer: Option<PeerId>, local: u64, now: u16) -> Self {
        Self {
            state,
            av,
            peer,
            key: pair_key(local, state.token),
            in_flight: 0,
            oldest: 0,
            newest: 0,
            recovering: 0,
            unasked: 0,
            waited: 0,
            wait: FIRST_WAIT,
            silence: 0,
            stash: None,
            owes_ack: false,
            active: false,
            active_at: now,
            ready: false,
            refused: false,
        }
    }

    /// Whether its peer can no longer be repeating a packet that we have had.
    pub fn is_quiet(&self, now: u16) -> bool {
        !self.active && now.wrapping_sub(self.active_at) > 4 * u16::from(LONGEST_WAIT)
    }

    pub fn is_parked(&self) -> bool {
        self.stash.as_ref().is_some_and(|stash| !stash.parked.packets.is_empty())
    }

    /// Whether the peer has yet to acknowledge a packet.
    pub fn awaits_ack(&self) -> bool {
        self.in_flight > 0 || self.is_parked()
    }

    /// Drops a stash that holds nothing, which opens the short paths again.
    pub fn tidy(&mut self) {
        self.stash
            .take_if(|stash| stash.early.is_empty() && stash.fragments.is_empty() && stash.parked.packets.is_empty());
    }

    /// The sequence number of the oldest packet in flight.
    pub fn unacknowledged(&self) -> u32 {
        self.state.next.wrapping_sub(self.in_flight.into())
    }

    /// The header of the next packet, which takes the acknowledgement along.
    pub fn header(&mut self, flags: u32) -> Header {
        self.owes_ack = false;
        let PeerState { next, expected, .. } = self.state;
        Header { key: self.key.into(), sequence: next.into(), ack: expected.into(), flags: flags.into() }
    }
}
