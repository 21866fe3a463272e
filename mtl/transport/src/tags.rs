//! Matching by the card, for the transports whose cards can do it.
//!
//! The card keeps a list of receives, and gives each message to the oldest that matches. What it cannot match goes to the
//! client, which must then look through the card's receives too: one may have been on its way to the list. Such a
//! receive matches nothing on the card until the client has acknowledged that message.
#![allow(unsafe_code)]

use crate::SendError;
use crate::peer::PeerId;
use crate::region::Region;
use crate::remote::Exposure;

/// The longest message that goes whole, and so the shortest receive that a card is given: it cannot truncate.
pub const WHOLE_LIMIT: usize = 8 << 10;

/// The two ways to send take a peer for which [`Transport::takes_tags`](crate::Transport::takes_tags) has said yes. They
/// make the promises of `send_with`, and keep their order with its frames.
pub trait TagOffload {
    /// Sends a message of exactly `len` bytes, up to [`WHOLE_LIMIT`], which `fill` writes unless there are none.
    fn send_whole(
        &mut self,
        to: PeerId,
        tag: u64,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), SendError>;

    /// Sends a frame that announces a message: a header, and at most a key. It takes the message's place in matching.
    fn announce(&mut self, to: PeerId, tag: u64, frame: &[u8], source: Option<Fetchable>) -> Result<(), SendError>;

    /// Adds a receive of at least [`WHOLE_LIMIT`] bytes to the end of the list. It takes a message whose tag has the same
    /// bits under `mask`, and only `from` may send such messages.
    ///
    /// # Safety
    /// `into` must be left to the card until an event gives the receive back, or the transport is dropped, or the client
    /// has itself matched the receive and withdrawn it.
    unsafe fn post(
        &mut self,
        from: PeerId,
        tag: u64,
        mask: u64,
        into: Region,
        receive: TagToken,
    ) -> Result<(), NotPosted>;

    /// Takes a receive off the list, unless a message is quicker. It is not, if the client has matched the receive.
    fn withdraw(&mut self, receive: TagToken);

    /// The client has acted on every event so far, and has withdrawn each receive that it matched.
    fn acknowledge(&mut self);

    /// Takes nothing more from `peer`, and gives back the receives that it had begun to fill.
    fn abandon(&mut self, peer: PeerId);
}

/// The bytes of an announced message, which the card that matches it may read unaided.
#[derive(Clone, Copy, Debug)]
pub struct Fetchable {
    pub exposure: Exposure,
    pub region: Region,
    /// Comes back in [`TagEvent::Fetched`].
    pub cookie: u32,
}

/// The client's own handle on a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagToken(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotPosted {
    /// The list is full, or no message from that peer has yet come through this card.
    Yet,
    /// The memory cannot be pinned, or the card has failed.
    Ever,
}

/// The last four give a receive back, and exactly one of them comes for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TagEvent {
    /// The bytes are a whole message with this tag, which the card did not match.
    Whole(u64),
    /// The bytes are an announcement that the card did not match.
    Announced,
    /// The peer's card has read a message of ours. Word of that may be lost if the peer ends.
    Fetched {
        cookie: u32,
    },
    /// A message has taken the receive off the list.
    Matched(TagToken),
    /// A whole message is in it.
    Placed {
        receive: TagToken,
        tag: u64,
        len: usize,
    },
    /// The bytes are the announcement that it matched. The card may have `fetched` the message.
    Claimed {
        receive: TagToken,
        fetched: bool,
    },
    Withdrawn(TagToken),
    /// The peer has failed, and its content is unspecified.
    Lost(TagToken),
}
