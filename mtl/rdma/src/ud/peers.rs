//! Who has a channel. A peer has one while packets pass, and rests in a few bytes once they have stopped.

use super::channel::{Channel, KEPT_CHANNELS, Peer, PeerState};
use super::protocol::{Event, Index, Protocol};
use super::wire::Wire;
use crate::Error;
use crate::address::Address;
use rustmx_transport::{PeerId, PeerTable, Sink};

const REOPENED: &str = "it has closed its transport and opened another";

fn token_of(peers: &PeerTable<Peer>, peer: u32) -> Option<u64> {
    let (&Peer::Resting(PeerState { token, .. }) | &Peer::Awake { token, .. }) = peers.get(PeerId(peer))?;
    Some(token)
}

impl<W: Wire> Protocol<W> {
    pub fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Error> {
        let token = address.token.get();
        match (token_of(&self.peers, peer.0), self.strangers.get(&token)) {
            (Some(known), _) if known != token => return Err(Error(REOPENED.into())),
            (Some(_), _) => {}
            (None, Some(&(index, _))) => self.adopt(index, peer),
            (None, None) => {
                let state = self.first_state(address)?;
                self.enter(peer, Peer::Resting(state));
            }
        }
        Ok(())
    }

    fn first_state(&mut self, address: &Address) -> Result<PeerState, Error> {
        let mtu = self.local.mtu_bytes().min(address.mtu_bytes()) as u16;
        Ok(PeerState::new(address.token.get(), self.wire.locate(address)?, mtu))
    }

    fn enter(&mut self, peer: PeerId, entry: Peer) {
        self.peers.insert(peer, entry);
        self.by_token.insert(peer.0, |peer| token_of(&self.peers, peer));
    }

    /// A stranger proves to be `peer`.
    fn adopt(&mut self, index: Index, peer: PeerId) {
        let channel = &mut self.channels[index as usize];
        let token = channel.state.token;
        channel.peer = Some(peer);
        self.strangers.remove(&token);
        self.enter(peer, Peer::Awake { token, channel: index });
    }

    fn open_channel(&mut self, state: PeerState, peer: Option<PeerId>) -> Index {
        let av = self.wire.av(state.destination, state.token);
        self.channels.push(Channel::new(state, av, peer, self.local.token.get(), self.now));
        self.channels.len() as Index - 1
    }

    /// The peer's channel, which it is given if it rests.
    pub(super) fn wake(&mut self, peer: PeerId) -> Option<Index> {
        Some(match *self.peers.get(peer)? {
            Peer::Awake { channel, .. } => channel,
            Peer::Resting(state) => {
                let channel = self.open_channel(state, Some(peer));
                self.peers.insert(peer, Peer::Awake { token: state.token, channel });
                channel
            }
        })
    }

    /// The same for the end with this token, if we have met it.
    pub(super) fn wake_by_token(&mut self, token: u64) -> Option<Index> {
        match self.by_token.find(Some(token), |peer| token_of(&self.peers, peer)) {
            Some(peer) => self.wake(PeerId(peer)),
            None => self.strangers.get(&token).map(|&(index, _)| index),
        }
    }

    pub(super) fn meet(&mut self, stranger: &Address) -> Result<Index, Error> {
        let state = self.first_state(stranger)?;
        let index = self.open_channel(state, None);
        self.strangers.insert(state.token, (index, stranger.name()));
        Ok(index)
    }

    pub(super) fn peer_of(&mut self, index: Index, sink: &mut dyn Sink) -> Option<PeerId> {
        self.channels[index as usize].peer.or_else(|| self.introduce(index, sink))
    }

    /// The engine's id for a stranger, unless that peer has an older channel, which then fails.
    #[cold]
    fn introduce(&mut self, index: Index, sink: &mut dyn Sink) -> Option<PeerId> {
        let peer = sink.identify(self.strangers[&self.channels[index as usize].state.token].1);
        if let Some(older) = self.wake(peer) {
            self.fail(older, REOPENED);
            self.channels[index as usize].state.failed = true;
            return None;
        }
        self.adopt(index, peer);
        Some(peer)
    }

    /// Takes the channels of the peers that have gone quiet, and numbers the rest afresh.
    pub(super) fn sweep(&mut self) {
        // These hold channels' numbers, and are empty unless the rank computes.
        if self.has_events() || !self.refused.is_empty() {
            return;
        }
        self.last_key = Self::NO_KEY;
        self.channels.retain(|channel| match channel.peer {
            Some(peer) if channel.is_quiet(self.now) && channel.stash.is_none() => {
                self.peers.insert(peer, Peer::Resting(channel.state));
                false
            }
            _ => true,
        });
        self.active.clear();
        for (index, channel) in (0..).zip(&self.channels) {
            let token = channel.state.token;
            self.active.extend(channel.active.then_some(index));
            if let Some(peer) = channel.peer {
                self.peers.insert(peer, Peer::Awake { token, channel: index });
                continue;
            }
            self.strangers.entry(token).and_modify(|stranger| stranger.0 = index);
            // One that has sent only keepalives can rest once the engine has given it an id.
            if channel.is_quiet(self.now) && !channel.state.failed {
                self.events.push_back((index, Event::Met));
            }
        }
        let room = KEPT_CHANNELS.max(2 * self.channels.len());
        self.channels.shrink_to(room);
        self.active.shrink_to(room);
        self.refused.shrink_to_fit();
        self.strangers.shrink_to_fit();
    }
}
