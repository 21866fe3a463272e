//! Who has a channel. A peer has one while packets pass, and rests in a few bytes once they have stopped.

use super::channel::{Channel, Standing};
use super::protocol::{Index, News, Protocol, Wire, frame_limit};
use crate::Error;
use crate::address::Address;
use rustmx_transport::{PeerId, PeerName, PeerTable};

/// Room for channels that is never given back, so that a stencil's neighbours wake without an allocation.
pub const KEPT_CHANNELS: usize = 8;

const REOPENED: &str = "it has closed its transport and opened another";

pub enum Peer {
    Resting(Standing),
    Awake { token: u64, channel: Index },
}

const _: () = assert!(size_of::<Option<Peer>>() <= 40, "an idle peer has a budget");

fn token_of(peers: &PeerTable<Peer>, peer: u32) -> Option<u64> {
    let (&Peer::Resting(Standing { token, .. }) | &Peer::Awake { token, .. }) = peers.get(PeerId(peer))?;
    Some(token)
}

impl<W: Wire> Protocol<W> {
    /// Returns the longest frame.
    pub fn connect(&mut self, peer: PeerId, address: &Address) -> Result<usize, Error> {
        let token = address.token.get();
        match (token_of(&self.peers, peer.0), self.strangers.get(&token)) {
            (Some(known), _) if known != token => return Err(Error(REOPENED.into())),
            (Some(_), _) => {}
            (None, Some(&(index, _))) => self.adopt(index, peer),
            (None, None) => {
                let standing = self.first_standing(address)?;
                self.enter(peer, Peer::Resting(standing));
            }
        }
        Ok(frame_limit(self.mtu_with(address)))
    }

    fn mtu_with(&self, address: &Address) -> u16 {
        self.local.mtu_bytes().min(address.mtu_bytes()) as u16
    }

    fn first_standing(&mut self, address: &Address) -> Result<Standing, Error> {
        Ok(Standing::new(address.token.get(), self.wire.locate(address)?, self.mtu_with(address)))
    }

    fn enter(&mut self, peer: PeerId, state: Peer) {
        self.peers.insert(peer, state);
        self.by_token.insert(peer.0, |peer| token_of(&self.peers, peer));
    }

    /// A stranger turns out to be `peer`.
    fn adopt(&mut self, index: Index, peer: PeerId) {
        let channel = &mut self.channels[index as usize];
        let token = channel.standing.token;
        channel.peer = Some(peer);
        self.strangers.remove(&token);
        self.enter(peer, Peer::Awake { token, channel: index });
    }

    fn open_channel(&mut self, standing: Standing, peer: Option<PeerId>) -> Index {
        let path = self.wire.path(standing.destination, standing.token);
        self.channels.push(Channel::new(standing, path, peer, self.local.token.get(), self.now));
        self.channels.len() as Index - 1
    }

    /// The peer's channel, which it is given if it rests.
    pub(super) fn wake(&mut self, peer: PeerId) -> Option<Index> {
        Some(match *self.peers.get(peer)? {
            Peer::Awake { channel, .. } => channel,
            Peer::Resting(standing) => {
                let channel = self.open_channel(standing, Some(peer));
                self.peers.insert(peer, Peer::Awake { token: standing.token, channel });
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
        let standing = self.first_standing(stranger)?;
        let index = self.open_channel(standing, None);
        self.strangers.insert(standing.token, (index, stranger.name()));
        Ok(index)
    }

    /// The engine's id for a stranger, unless that peer has an older channel, which then fails.
    #[cold]
    pub(super) fn introduce(&mut self, index: Index, identify: impl FnOnce(PeerName) -> PeerId) -> Option<PeerId> {
        let peer = identify(self.strangers[&self.channels[index as usize].standing.token].1);
        if let Some(older) = self.wake(peer) {
            self.fail(older, REOPENED);
            self.channels[index as usize].standing.failed = true;
            return None;
        }
        self.adopt(index, peer);
        Some(peer)
    }

    /// Takes the channels of the peers that have gone quiet, and numbers the rest afresh.
    pub(super) fn sweep(&mut self) {
        // These hold channels' numbers, and are empty unless the rank computes.
        if self.has_news() || !self.refused.is_empty() {
            return;
        }
        self.last_key = Self::NO_KEY;
        self.channels.retain(|channel| match channel.peer {
            Some(peer) if channel.is_quiet(self.now) && channel.stash.is_none() => {
                self.peers.insert(peer, Peer::Resting(channel.standing));
                false
            }
            _ => true,
        });
        self.active.clear();
        for (index, channel) in (0..).zip(&self.channels) {
            let token = channel.standing.token;
            self.active.extend(channel.active.then_some(index));
            if let Some(peer) = channel.peer {
                self.peers.insert(peer, Peer::Awake { token, channel: index });
                continue;
            }
            self.strangers.entry(token).and_modify(|stranger| stranger.0 = index);
            // One that has only probed us can rest once the engine has given it an id.
            if channel.is_quiet(self.now) && !channel.standing.failed {
                self.news.push_back((index, News::Met));
            }
        }
        let room = KEPT_CHANNELS.max(2 * self.channels.len());
        self.channels.shrink_to(room);
        self.active.shrink_to(room);
        self.refused.shrink_to_fit();
        self.strangers.shrink_to_fit();
    }
}
