//! The engine itself: its contexts, its progress and its end. Sends, receives and cancels have files of their own.

use rustmx_fabric::{Directory, Fabric, Parting, Peers};
use rustmx_transport::{PeerId, PeerName, Transport};

use crate::buffer::Buffer;
use crate::group::Group;
use crate::operation::{Completion, SendId};
use crate::slab::Handle;
use crate::state::{Options, State};

/// One process's tagged messages: it matches them with receives, and chooses how each payload travels.
///
/// Nothing happens between calls. [`progress`](Self::progress) moves operations along, and each ends in a [`Completion`].
pub struct Engine<T: Transport, B: Buffer> {
    // Dropped first, since it may still read or write the buffers that `state` owns.
    pub(crate) fabric: Fabric<T>,
    pub(crate) state: State<B>,
}

impl<T: Transport, B: Buffer> Engine<T, B> {
    pub fn new(mut transport: T, directory: Box<dyn Directory>, options: Options) -> Self {
        let offload = transport.tag_offload().map(|_| Box::default());
        let fabric = Fabric::new(transport, directory, options.hang_report.is_some());
        Self { fabric, state: State { options, is_wary: offload.is_some(), offload, ..State::default() } }
    }

    /// What other processes' directories must give for this one.
    pub fn address(&self) -> Vec<u8> {
        self.fabric.transport.address()
    }

    pub fn peers(&self) -> &Peers {
        &self.fabric.peers
    }

    /// For the fabric's other client, and for readying transports.
    pub fn fabric(&mut self) -> &mut Fabric<T> {
        &mut self.fabric
    }

    /// The id to send to. Nothing is looked up or connected until the first send.
    pub fn peer(&mut self, name: PeerName) -> PeerId {
        self.fabric.peers.identify(name)
    }

    /// Messages may arrive before a context's first opening, and wait for it.
    pub fn open_context(&mut self, context: u32, group: Box<dyn Group>) {
        self.state.matcher.open(context);
        self.state.groups.0.insert(context, group);
    }

    pub fn is_open(&self, context: u32) -> bool {
        self.state.groups.0.contains_key(&context)
    }

    /// Drops the context's unreceived messages, and any that arrive before its id is opened again.
    pub fn close_context(&mut self, context: u32) {
        let state = &mut self.state;
        state.groups.0.remove(&context);
        state.broken.remove(&context);
        state.deserted.remove(&context);
        state.matcher.close(context).into_iter().for_each(|slot| state.orphan(slot));
        self.settle();
    }

    /// Moves messages along, and returns zero only if nothing happened.
    #[inline(always)]
    pub fn progress(&mut self) -> usize {
        let events = self.fabric.progress(&mut self.state);
        if self.state.pulled.is_empty() { events } else { events + self.state.tend_transfers(&mut self.fabric, events) }
    }

    /// Takes in all that has arrived, on every lane.
    pub fn drain(&mut self) {
        self.fabric.drain_until(&mut self.state, |_| false);
    }

    pub(crate) fn settle(&mut self) -> usize {
        self.fabric.settle(&mut self.state)
    }

    pub fn next_completion(&mut self) -> Option<Completion<B>> {
        self.state.completions.pop_front()
    }

    pub fn has_completions(&self) -> bool {
        !self.state.completions.is_empty()
    }

    /// Notes that nobody will wait for this send, so that it counts as owed.
    pub fn detach(&mut self, send: SendId) {
        if let Some(send) = Handle::from_bits(send.0).and_then(|send| self.state.sends.get_mut(send)) {
            self.state.detached_sends += usize::from(!std::mem::replace(&mut send.detached, true));
        }
    }

    /// Whether a peer may be waiting for something that the program takes to be over.
    pub fn owes(&self) -> bool {
        self.fabric.notices_wait() || self.state.detached_sends > 0
    }

    /// Sends what is owed, from a thread that is not the program's, and returns zero only if nothing happened.
    /// `catch_up` must come before any call but this one and `owes`.
    pub fn progress_unattended(&mut self) -> usize {
        self.fabric.progress_unattended(&mut self.state)
    }

    #[inline]
    pub fn catch_up(&mut self) {
        if self.fabric.is_unattended() {
            self.fabric.catch_up(&mut self.state);
        }
    }

    /// Makes progress, and says whether dropping the engine now would lose no frame.
    pub fn flush(&mut self) -> bool {
        self.fabric.flush(&mut self.state)
    }

    /// See [`Fabric::start_parting`].
    pub fn start_parting(&mut self, outlives_us: impl Fn(PeerName) -> bool) -> Parting {
        self.fabric.start_parting(outlives_us)
    }

    /// See [`Fabric::part`].
    pub fn part(&mut self, parting: &mut Parting) -> bool {
        self.fabric.part(&mut self.state, parting)
    }

    /// The engine's counters and the transport's. One that is missing is zero.
    pub fn counters(&self) -> Vec<(String, u64)> {
        let State { receives, sends, messages, budget, counters, .. } = &self.state;
        counters.list([receives.peak(), sends.peak(), messages.peak(), budget.peak()], &self.fabric)
    }
}

impl<T: Transport, B: Buffer> Drop for Engine<T, B> {
    fn drop(&mut self) {
        if self.state.options.stats {
            let counters = self.counters().into_iter().filter(|&(_, value)| value > 0);
            let lines: String = counters.map(|(name, value)| format!("\n  {name:<28}{value:>16}")).collect();
            // At the level that is always shown, and for each rank.
            tracing::error!("statistics (messages and bytes are those sent){lines}");
        }
    }
}
