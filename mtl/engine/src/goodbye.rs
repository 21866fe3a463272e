//! Ends a process cleanly, so that its peers lose nothing and do not take it for dead.
//!
//! After a `Goodbye` a process starts nothing more, but it still serves the messages that it has offered. Receives that
//! name it stay posted, and sends to it stay unfinished for a while, since a program may yet cancel either.

use rustmx_transport::{PeerId, PeerName, Transport};

use crate::peers::Health;
use crate::wire::Control;
use crate::{Buffer, Engine, State};

/// The peers that a parting engine still waits for, each with whether it has been told.
pub struct Parting(Vec<(PeerId, bool)>);

impl<T: Transport, B: Buffer> Engine<T, B> {
    /// Starts to take leave of the known peers that `outlives_us` picks. No operation may start afterwards.
    pub fn start_parting(&mut self, outlives_us: impl Fn(PeerName) -> bool) -> Parting {
        self.state.parting = true;
        let peers = self.state.peers.iter().filter(|(_, peer)| outlives_us(peer.name));
        Parting(peers.map(|(peer, _)| (peer, false)).collect())
    }

    /// Makes progress, and says whether each of those peers has all that we owe it, has left too, or has failed.
    pub fn part(&mut self, Parting(waiting): &mut Parting) -> bool {
        self.drain();
        let detached: hashbrown::HashSet<_> =
            self.state.sends.iter().filter(|(_, send)| send.detached).map(|(_, send)| send.peer).collect();
        waiting.retain_mut(|(peer, told)| {
            let peers = &mut self.state.peers;
            if peers[*peer].health != Health::Sound || peers.has_left(*peer) {
                return false;
            }
            if peers[*peer].backlog.is_some() {
                return true;
            }
            if !std::mem::replace(told, true) {
                peers.tell(*peer, Control::Goodbye);
                return true;
            }
            detached.contains(peer) || !self.transport.flush_peer(*peer)
        });
        waiting.is_empty()
    }
}

impl<B: Buffer> State<B> {
    pub(crate) fn on_goodbye(&mut self, from: PeerId) {
        self.peers.left.insert(from);
        self.peers[from].allowance = 0;
        // It will not answer those whose cancel is on its way.
        let withdrawn = self.sends.iter().filter(|(_, send)| send.peer == from && send.cancelling);
        let withdrawn: Vec<_> = withdrawn.map(|(send, _)| send).collect();
        withdrawn.into_iter().for_each(|send| self.withdraw_send(send));
    }
}
