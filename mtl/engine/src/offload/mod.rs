//! Shares matching with a card.
//!
//! The card is given only a receive that names a source whose messages all pass through it, and that no older receive in
//! the matcher overlaps. So if a message matches receives in both places, the card's is the older, and the matcher never
//! needs to know of it. Messages by other ways, such as shm, never concern the card.

mod arrival;
#[allow(unsafe_code)]
mod receives;
mod sends;
mod tag;

use std::collections::VecDeque;

use hashbrown::{HashMap, HashSet};
use rustmx_transport::PeerId;

use crate::matching::Pattern;
use crate::operation::Outcome;
use crate::slab::Handle;

#[derive(Default)]
pub struct Offload {
    /// The matcher's receives, oldest first, and some that have left it since. Each says whether the card might take it.
    waiting: VecDeque<(Handle, bool)>,
    /// The card's receives, oldest first.
    listed: Vec<Listed>,
    /// What the card has yet to be told.
    withdrawals: Vec<Handle>,
    abandoned: Vec<PeerId>,
    /// `Deferred::TendOffload` is queued.
    is_due: bool,
    /// By cookie, the sends that a card may fetch, and some that have ended since.
    fetchable: HashMap<u32, Handle>,
    /// Sends that a card's word has ended, and whose receiver has yet to say the same.
    fetched: HashSet<(PeerId, Handle)>,
}

struct Listed {
    receive: Handle,
    pattern: Pattern,
    state: Listing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Listing {
    Open,
    /// It ends like this, unless a message is quicker.
    Ending(Outcome),
    Matched,
}

/// Whether a list that is cleared of stale entries only now and then is due for that.
fn is_mostly_stale(len: usize, most_alive: usize) -> bool {
    len > 2 * most_alive + 64
}
