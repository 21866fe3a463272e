//! Internal to rustmx, with no stable interface: what the fabric asks of a transport.
//!
//! A transport moves reliable, ordered frames of bytes between two peers, may offer remote reads,
//! and reports peers that fail. It knows nothing of communicators, and at most compares the bits of tags.

mod fork;
mod helper;
mod loopback;
mod peer;
mod region;
mod remote;
mod tags;
mod window;

pub use fork::CloseOnFork;
pub use helper::Helper;
pub use loopback::Loopback;
pub use peer::{PeerId, PeerName, PeerTable};
pub use region::Region;
pub use remote::{Exposure, MAX_KEY_LEN, ReadFailed, ReadToken, RemoteKey, RemoteMemory};
pub use rustmx_memory::Stores;
pub use tags::{Fetchable, NotPosted, TagEvent, TagOffload, TagToken, WHOLE_LIMIT};
pub use window::{Access, Atomic, AtomicOperation, Atomics, WindowMemory};

/// Every transport carries frames at least this long.
pub const MIN_FRAME_LIMIT: usize = 256;

/// A transport has its quickest way for frames up to this long, so callers give them code of their own.
pub const TINY_FRAME: usize = 48;

/// One end of a set of reliable, ordered lanes. No method blocks, or waits for a peer or a card.
pub trait Transport {
    /// What a peer passes to [`connect`](Self::connect) to reach this end.
    fn address(&self) -> Vec<u8>;

    /// Prepares to send to `peer`, which may be this process. Called once, before the first send,
    /// read or exposure for that peer. Frames from the peer may arrive without it.
    fn connect(&mut self, peer: PeerId, name: PeerName, address: &[u8]) -> Result<Lane, Unreachable>;

    /// Words to follow the transport's name when users ask how a connected peer is reached, such as " on mlx5_0:1".
    fn explain(&self, _peer: PeerId, _lane: &Lane) -> String {
        String::new()
    }

    /// Lends `fill` exactly `max_len` bytes of transport memory, then publishes as many as it says
    /// it wrote. Both lengths are from 1 to [`Lane::frame_limit`].
    ///
    /// After `Ok`, the frame arrives even if this process makes no further call. On an error,
    /// `fill` has not run and nothing was sent. A peer that it has not connected has failed.
    fn send_with(&mut self, to: PeerId, max_len: usize, fill: impl FnOnce(&mut [u8]) -> usize)
    -> Result<(), SendError>;

    /// Like `send_with`, but lends room for a header `H`, of at most [`TINY_FRAME`] bytes, apart from the body, and `fill` gives the body's
    /// length. The transport may keep them apart: see [`Sink::frame_in_parts`].
    #[inline(always)]
    fn send_in_parts<H>(&mut self, to: PeerId, body_len: usize, fill: impl FillParts) -> Result<(), SendError> {
        self.send_with(to, size_of::<H>() + body_len, joined::<H>(fill))
    }

    /// Sends `header` and `payload` as one frame, with the promises of `send_with`. Worth calling where
    /// [`Pace::gathers`].
    fn send_gathered(&mut self, to: PeerId, header: &[u8], payload: &[u8]) -> Result<(), SendError> {
        self.send_with(to, header.len() + payload.len(), |frame| {
            let (front, body) = frame.split_at_mut(header.len());
            front.copy_from_slice(header);
            body.copy_from_slice(payload);
            frame.len()
        })
    }

    /// Sends the front of `payload` as divisible frames, the first of about `piece` bytes, and says how much, which is
    /// never nothing. See [`PieceHeader`]. Worth calling where [`Pace::gathers`] or [`Pace::first_step`] is present.
    fn send_pieces(
        &mut self,
        to: PeerId,
        header: PieceHeader,
        payload: &[u8],
        piece: usize,
    ) -> Result<usize, SendError> {
        let len = piece.min(payload.len());
        self.send_gathered(to, &header, &payload[..len]).map(|()| len)
    }

    /// After `true`, a frame of up to [`TINY_FRAME`] bytes will be taken, and then one call of `send_pieces` will take all of
    /// `len` bytes, unless the peer fails. The caller makes those two calls next, and the first frame may wait for the second.
    fn reserve_pieces(&mut self, _to: PeerId, _len: usize) -> bool {
        false
    }

    /// How best to fill long frames for this peer just now.
    fn pace(&mut self, _to: PeerId) -> Pace {
        Pace::default()
    }

    /// Hands a bounded batch of frames and events to `sink`, and returns zero only if nothing happened.
    /// A lane that has long been quiet may be looked at only every few polls.
    fn poll(&mut self, sink: &mut impl Sink) -> usize;

    /// Makes the next poll look at every lane, however long it has been quiet.
    fn wake_lanes(&mut self) {}

    /// Its reads, if it has any.
    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        None
    }

    /// Its writes and atomics, if it has any.
    fn window_memory(&mut self) -> Option<&mut dyn WindowMemory> {
        None
    }

    /// Whether those reach a connected peer. Given its name and address, they try to even if its lane lies elsewhere.
    fn connect_window_memory(&mut self, _peer: PeerId, _detour: Option<(PeerName, &[u8])>) -> bool {
        false
    }

    /// If it shares memory within a node, lets the job's processes there reach this one's, and gives the node's name.
    fn admit_neighbours(&mut self) -> Option<String> {
        None
    }

    /// Its card's list of receives, if it has one.
    fn tag_offload(&mut self) -> Option<&mut dyn TagOffload> {
        None
    }

    /// Whether every message to this connected peer that has a tag must go by [`TagOffload`]. A lane that is not yet
    /// settled is `Full`.
    fn takes_tags(&mut self, _to: PeerId) -> Result<bool, SendError> {
        Ok(false)
    }

    /// Called about once a second for a connected peer that operations wait on. A transport that can tell for
    /// nothing that the peer is gone has a later poll say so.
    fn check(&mut self, _peer: PeerId) {}

    /// Hurries outstanding frames along, and says whether dropping the transport now would lose none.
    /// The caller polls between calls, and gives up after a while: peers may be gone.
    fn flush(&mut self) -> bool {
        true
    }

    /// Whether every frame taken for this connected peer has arrived, or the peer has failed. Like `flush`, it hurries
    /// them along.
    fn flush_peer(&mut self, _peer: PeerId) -> bool {
        true
    }

    /// For a report of a hang: each peer whose frames are held up, with words that say where.
    fn delays(&self, _report: &mut dyn FnMut(PeerId, String)) {}

    /// Reports the transport's own statistics, such as retransmissions, by name.
    fn counters(&self, _report: &mut dyn FnMut(&'static str, u64)) {}
}

/// Writes a frame's header and its body, and says how long the body is.
pub trait FillParts: FnOnce(&mut [u8], &mut [u8]) -> usize {}

impl<F: FnOnce(&mut [u8], &mut [u8]) -> usize> FillParts for F {}

/// The same for a frame that lies in one piece.
#[inline(always)]
pub fn joined<H>(fill: impl FillParts) -> impl FnOnce(&mut [u8]) -> usize {
    #[inline(always)]
    move |frame: &mut [u8]| {
        let (header, body) = frame.split_at_mut(size_of::<H>());
        size_of::<H>() + fill(header, body)
    }
}

/// Receives what [`Transport::poll`] finds. It cannot send.
pub trait Sink {
    /// The id of a sender, which may never have been seen before. Costs one hash look-up.
    fn identify(&mut self, name: PeerName) -> PeerId;

    /// The next frame from `from`, lent for this call only.
    fn frame(&mut self, from: PeerId, frame: &[u8]) -> Polling;

    /// The same for a frame whose parts have travelled apart, as [`Transport::send_in_parts`] allows. Either may be empty.
    fn frame_in_parts(&mut self, from: PeerId, header: &[u8], body: &[u8]) -> Polling {
        self.frame(from, &[header, body].concat())
    }

    /// Offers to read the next `len` bytes of a divisible frame straight into their place. `read` gets room for at least
    /// those, and may go on with the frames that continue it. All that it reads counts as one frame. After `None`, the
    /// bytes come through `frame` instead.
    fn place(&mut self, _from: PeerId, _header: &PieceHeader, _len: usize, _read: Read) -> Option<Polling> {
        None
    }

    /// The transport will write no more for this read. After an error, the target's content is unspecified.
    fn read_finished(&mut self, token: ReadToken, result: Result<(), ReadFailed>);

    /// Comes in order with the frames from `from`. The bytes, if any, are lent for this call only.
    fn tag_event(&mut self, _from: PeerId, _event: TagEvent, _bytes: &[u8]) {}

    /// Nothing more will pass to or from `peer`. `cause` names the device and what went wrong.
    fn peer_failed(&mut self, peer: PeerId, cause: String);

    /// `peer` has owed an answer for a worrying time, but may only be stopped. Said once for each silence.
    /// `cause` names the device, the wait so far, and when the transport will give up.
    fn peer_silent(&mut self, _peer: PeerId, _cause: String) {}

    /// The lane to `peer` has been settled since `connect`, and these limits suit it better. The first still works.
    fn lane_settled(&mut self, _peer: PeerId, _lane: Lane) {}
}

/// The header of a divisible frame. Its first eight bytes are a little-endian number: the payload's offset, above the
/// byte that gives the frame's kind. A transport that divides the frame gives each part its own offset.
pub type PieceHeader = [u8; 16];

/// The header of the piece that lies `len` bytes further on.
#[inline]
pub fn header_after(header: PieceHeader, len: usize) -> PieceHeader {
    let (whole, step) = (u128::from_le_bytes(header), (len as u64) << 8);
    (whole >> 64 << 64 | u128::from((whole as u64).wrapping_add(step))).to_le_bytes()
}

/// Fills the front of the room that it is given, and says how much. It also hears how many bytes are to come before the
/// program reads any.
pub type Read<'a> = &'a mut dyn FnMut(&mut [u8], usize) -> usize;

/// A hint that a transport may ignore.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polling {
    Continue,
    /// Nobody waits for a further frame, so looking for one would only delay the caller.
    Stop,
}

/// The ordered path of frames to one peer, and how best to use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lane {
    /// The transport's name, as users type it.
    pub transport: &'static str,
    /// The longest frame, at least [`MIN_FRAME_LIMIT`].
    pub frame_limit: u32,
    /// A payload up to this long goes in one frame, if it fits. A longer one may be cut into pieces, so
    /// that the two sides' copies overlap.
    pub min_piece: u32,
    /// A payload up to this long is sent, in as many frames as it takes, without waiting for its receive.
    pub eager_limit: u32,
    /// Of a longer one, this much goes straight after its offer, so that neither side idles during the round trip.
    pub lead: u32,
    pub reads: Reads,
    /// The peer is this very process, which may then copy straight from one buffer to the other.
    pub same_process: bool,
}

/// What a transport has measured of its way to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pace {
    pub stores: Stores,
    /// The bytes that could be copied in the time that one more frame takes.
    pub frame_cost: u32,
    /// [`Transport::send_gathered`] spares the payload a copy.
    pub gathers: bool,
    /// Present if a payload is best sent by [`Transport::send_pieces`], behind an envelope that has none of it. It is the
    /// best first piece for a receiver that is waiting.
    pub first_step: Option<u32>,
}

impl Default for Pace {
    /// That of a card's work request and completion.
    fn default() -> Self {
        Self { stores: Stores::Cached, frame_cost: 4096, gathers: false, first_step: None }
    }
}

/// When a contiguous rendezvous should use [`RemoteMemory::read`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reads {
    Never,
    /// Copying through frames is faster, so read only when the sender stops sending them.
    OnStall,
    /// Read every message of at least this many bytes.
    From(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    /// Also the answer while a connection is being made. Polling makes room.
    #[error("the transport has no room for the frame now")]
    Full,
    /// A poll has given, or will give, the cause to [`Sink::peer_failed`].
    #[error("the peer has failed")]
    PeerFailed,
}

/// Why a transport cannot serve a peer, worded for users: "it is on another node".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);

impl Unreachable {
    /// The reason for a peer that has certainly ended, and that no other transport need try.
    pub const ENDED: &str = "it has ended";
}
