//! Sends what the engine owes its peers, from another thread, while the program is outside the library.
//!
//! An answer may find the transport full after its receive has completed, and a buffered send completes before its
//! payload leaves. Neither may wait for the program's next call. This progress touches no receive and calls nothing of
//! the program's: frames that would do so are set aside, for [`Engine::catch_up`].

use std::collections::VecDeque;

use rustmx_transport::{PeerId, PeerName, Polling, ReadFailed, ReadToken, Sink, Transport};

use crate::slab::Handle;
use crate::wire::{self, Control, Frame};
use crate::{Buffer, Engine, SendId, State};

/// No `Hold` is sent for frames that are set aside, so past this much the transport is left to fill and stop the senders.
const MOST_BYTES: usize = 64 << 20;

enum Event {
    Frame(PeerId, Box<[u8]>),
    Read(ReadToken, Result<(), ReadFailed>),
    Failed(PeerId, String),
    Silent(PeerId, String),
}

#[derive(Default)]
pub struct SetAside {
    events: VecDeque<Event>,
    bytes: usize,
}

impl<T: Transport, B: Buffer> Engine<T, B> {
    /// Notes that nobody will wait for this send, so that it counts as owed.
    pub fn detach(&mut self, send: SendId) {
        if let Some(send) = Handle::from_bits(send.0).and_then(|send| self.state.sends.get_mut(send)) {
            self.state.detached_sends += usize::from(!std::mem::replace(&mut send.detached, true));
        }
    }

    /// Whether a peer may be waiting for something that the program takes to be over.
    #[inline]
    pub fn owes(&self) -> bool {
        self.state.answers_wait || self.state.detached_sends > 0
    }

    /// Returns zero only if nothing happened. `catch_up` must come before any call but this one and `owes`.
    pub fn progress_unattended(&mut self) -> usize {
        let has_room = self.state.set_aside.bytes < MOST_BYTES;
        let events = if has_room { self.transport.poll(&mut Unattended(&mut self.state)) } else { 0 };
        self.state.unattended = true;
        events + self.pump_backlogs()
    }

    /// Acts on what `progress_unattended` has set aside.
    #[inline]
    pub fn catch_up(&mut self) {
        if self.state.unattended {
            self.replay();
        }
    }

    #[cold]
    fn replay(&mut self) {
        let state = &mut self.state;
        state.unattended = false;
        for event in std::mem::take(&mut state.set_aside).events {
            match event {
                Event::Frame(from, frame) => drop(state.on_other(from, &frame)),
                Event::Read(token, result) => state.read_finished(token, result),
                Event::Failed(peer, cause) => state.peer_failed(peer, cause),
                Event::Silent(peer, cause) => state.peer_silent(peer, cause),
            }
        }
        self.work();
    }
}

struct Unattended<'a, B>(&'a mut State<B>);

impl<B: Buffer> Sink for Unattended<'_, B> {
    fn identify(&mut self, name: PeerName) -> PeerId {
        self.0.identify(name)
    }

    fn frame(&mut self, from: PeerId, frame: &[u8]) -> Polling {
        // These two concern only our sends, so they may overtake the rest. One that is wrong is reported later.
        let served = match wire::parse(frame) {
            Some(Frame::Control(control @ (Control::Pull { .. } | Control::Done(_)))) => {
                self.0.on_control(from, control).is_ok()
            }
            _ => false,
        };
        if !served {
            self.0.set_aside.bytes += size_of::<Event>() + frame.len();
            self.0.set_aside.events.push_back(Event::Frame(from, frame.into()));
        }
        Polling::Continue
    }

    fn read_finished(&mut self, token: ReadToken, result: Result<(), ReadFailed>) {
        self.0.set_aside.events.push_back(Event::Read(token, result));
    }

    fn peer_failed(&mut self, peer: PeerId, cause: String) {
        self.0.set_aside.events.push_back(Event::Failed(peer, cause));
    }

    fn peer_silent(&mut self, peer: PeerId, cause: String) {
        self.0.set_aside.events.push_back(Event::Silent(peer, cause));
    }
}
