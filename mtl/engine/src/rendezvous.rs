//! The receiver's side of an offered message.
//!
//! Pulled fragments fill the buffer from the front, and remote reads from the back. Usually one of the two does it all.
//! When a sender stalls, reads take over until it wakes or they meet its fragments.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use rustmx_transport::{PeerId, ReadFailed, Reads, Transport};

use crate::arrival::Violation;
use crate::peers::Health;
use crate::slab::Handle;
use crate::wire::Control;
use crate::{Buffer, Engine, State, far_copy, remote};

/// Read at a time from a stalled sender: long beside a system call, yet soon over if the sender wakes.
const RESCUE_LEN: usize = 512 << 10;
/// About a core's share of the last cache. With more still to come, a fragment would leave it before it was read.
const CACHED_LEN: usize = 4 << 20;

/// Pulled receives that could be read instead, by sender.
pub struct Stalls {
    patience: Duration,
    next_check: Instant,
    watched: HashMap<PeerId, Watched>,
}

#[derive(Default)]
struct Watched {
    /// In the order in which the sender serves them, so only the first need be looked at.
    receives: VecDeque<Handle>,
    /// The sender's count of fragments at the last check.
    fragments: Option<u16>,
}

impl Stalls {
    pub fn new(patience: Duration) -> Self {
        Self { patience, next_check: Instant::now(), watched: HashMap::new() }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.watched.is_empty()
    }
}

impl<T: Transport, B: Buffer> Engine<T, B> {
    /// Chooses how a newly matched offer's payload will come.
    pub(crate) fn fetch(&mut self, receive: Handle) {
        let Some((_, transfer)) = self.state.transfer(receive) else { return };
        let peer = transfer.peer;
        let Some(route) = self.route(peer) else { return };
        let (buffer, transfer) = self.state.transfer(receive).expect("still matched");
        transfer.owes_done = !transfer.key.is_empty();
        if buffer.as_slice().is_none() || route.reads == Reads::Never {
            transfer.key.clear();
        }
        if matches!(route.reads, Reads::From(_)) && self.read_back(receive, usize::MAX) {
            return;
        }
        if !self.state.pull(receive) {
            self.state.stalls.watched.entry(peer).or_default().receives.push_back(receive);
        }
    }

    /// Starts to read up to `most` of the last missing bytes, if that can be done.
    fn read_back(&mut self, receive: Handle, most: usize) -> bool {
        let (buffer, transfer) = self.state.transfer(receive).expect("a matched receive");
        let range = transfer.back.saturating_sub(most).max(transfer.front)..transfer.back;
        let key = &transfer.key;
        if key.is_empty()
            || remote::read(&mut self.transport, transfer.peer, key, buffer, range.clone(), receive).is_err()
        {
            transfer.key.clear();
            return false;
        }
        (transfer.back, transfer.reading) = (range.start, range.len());
        true
    }

    /// Starts a read from a sender that has sent no fragment since the last check.
    pub(crate) fn rescue_stalled(&mut self) -> usize {
        if self.state.stalls.is_idle() {
            return 0;
        }
        let now = Instant::now();
        if now < self.state.stalls.next_check {
            return 0;
        }
        let mut watched = std::mem::take(&mut self.state.stalls.watched);
        let mut rescuing = false;
        watched.retain(|&peer, Watched { receives, fragments }| {
            let count = Some(self.state.peers[peer].fragments);
            let stalled = !rescuing && std::mem::replace(fragments, count) == count;
            while let Some(&receive) = receives.front() {
                match self.state.transfer(receive) {
                    Some((_, transfer)) if !stalled || transfer.reading > 0 => break,
                    Some(_) => rescuing = self.read_back(receive, RESCUE_LEN),
                    None => {}
                }
                if rescuing && stalled {
                    break;
                }
                receives.pop_front();
            }
            !receives.is_empty()
        });
        let stalls = &mut self.state.stalls;
        stalls.watched = watched;
        // One read at a time, with a poll between, shows whether the sender has woken.
        stalls.next_check = if rescuing { now } else { now + stalls.patience };
        usize::from(rescuing)
    }
}

impl<B: Buffer> State<B> {
    /// Asks the sender for the missing bytes, and says whether only the sender can supply them.
    fn pull(&mut self, receive: Handle) -> bool {
        let (_, transfer) = self.transfer(receive).expect("a matched receive");
        let send = transfer.send.expect("an offer names its send");
        let (peer, keyless) = (transfer.peer, transfer.key.is_empty());
        let pull = Control::Pull { send, receive, start: transfer.front, end: transfer.back };
        self.peers.tell(peer, pull);
        keyless
    }

    pub(crate) fn on_data(
        &mut self,
        from: PeerId,
        receive: Handle,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let peer = &mut self.peers[from];
        peer.fragments = peer.fragments.wrapping_add(1);
        let eager = peer.arriving == Some(crate::peers::Arriving::Receive(receive));
        let bytes_wanted = self.bytes_wanted;
        // Fragments may trail a receive that reads have finished.
        let Some((buffer, transfer)) = self.transfer(receive) else { return Ok(()) };
        if transfer.peer != from || eager || (offset != transfer.front && !transfer.owes_done) {
            return Err("a fragment that nobody asked for");
        }
        // After a failed read, the first pull's last fragments may come before or overlap the second's.
        let end = (offset + bytes.len()).min(transfer.back);
        if offset <= transfer.front && transfer.front < end {
            let piece = &bytes[transfer.front - offset..end - offset];
            match buffer.as_mut_slice().filter(|_| bytes_wanted - end > CACHED_LEN) {
                Some(all) => far_copy::past_the_caches(piece, &mut all[transfer.front..end]),
                None => buffer.unpack(transfer.front, piece),
            }
            transfer.front = end;
            if end == transfer.back && transfer.reading == 0 {
                self.finish_transfer(receive);
            }
        }
        Ok(())
    }

    pub(crate) fn on_read(&mut self, receive: Handle, result: Result<(), ReadFailed>) {
        let peer = self.transfer(receive).expect("a receive outlives its read").1.peer;
        // A sender that has failed may have given its buffer back to the user while we read it.
        let sound = self.peers[peer].health == Health::Sound;
        let (buffer, transfer) = self.transfer(receive).expect("still matched");
        let len = std::mem::take(&mut transfer.reading);
        if result.is_err() || !sound {
            transfer.back += len;
            transfer.key.clear();
        }
        debug_assert!(transfer.back <= buffer.size());
        if transfer.front == transfer.back || !sound {
            self.finish_transfer(receive);
        } else if result.is_err() {
            self.pull(receive);
        }
    }
}
