//! One turn of the fabric: take in what has arrived, and send what waits.

use rustmx_transport::{Lane, PeerId, SendError, Transport};

use crate::arrival::Arrivals;
use crate::backlog::Queue;
use crate::client::Client;
use crate::fabric::Fabric;

/// Tickets resumed for one peer between polls. Ordered ones are mostly short.
const BURSTS: [(Queue, usize); 2] = [(Queue::Ordered, 256), (Queue::Bulk, 16)];
/// Of those, the ones that leave more to send. A two-way transfer must drain as fast as it fills.
const LONG_TURNS: usize = 2;
/// Polls that empty the fullest transport. A flood that is still coming could keep a longer loop going for ever.
const DRAINING_POLLS: usize = 512;

impl<T: Transport> Fabric<T> {
    /// Returns zero only if nothing happened.
    #[inline(always)]
    pub fn progress(&mut self, client: &mut impl Client) -> usize {
        let events = self.transport.poll(&mut Arrivals { peers: &mut self.peers, client }) + self.settle(client);
        if self.watch.is_due(events) {
            self.look_around(client);
        }
        events
    }

    /// The same, for callers that are not worth a copy of its code.
    #[inline(never)]
    pub fn progress_aside(&mut self, client: &mut impl Client) -> usize {
        self.progress(client)
    }

    /// Takes in all that has arrived, on every lane, or as much as is `enough`.
    pub fn drain_until<C: Client>(&mut self, client: &mut C, mut enough: impl FnMut(&mut C) -> bool) {
        for _ in 0..DRAINING_POLLS {
            self.transport.wake_lanes();
            if self.progress_aside(client) == 0 || enough(client) {
                return;
            }
        }
    }

    /// Makes progress, and says whether dropping the fabric now would lose no frame.
    pub fn flush(&mut self, client: &mut impl Client) -> bool {
        self.progress_aside(client);
        self.peers.backlogs.is_empty() && self.transport.flush()
    }

    /// Does what arrivals and new operations have left for the transport.
    #[inline]
    pub fn settle(&mut self, client: &mut impl Client) -> usize {
        if client.has_work() || !self.peers.backlogs.is_empty() || self.peers.is_stirred {
            return self.work(client);
        }
        0
    }

    #[inline(never)]
    fn work(&mut self, client: &mut impl Client) -> usize {
        let mut events = 0;
        loop {
            events += client.work(self);
            if !self.peers.backlogs.is_empty() {
                events += self.pump_backlogs(client);
            }
            if let Some((peer, sentence)) = self.peers.failing.pop_front() {
                self.abandon(client, peer, sentence);
                events += 1;
            } else if !client.has_work() {
                return if std::mem::take(&mut self.peers.is_stirred) { events + self.serve_guest() } else { events };
            }
        }
    }

    /// Returns how many notices and tickets have made headway.
    pub(crate) fn pump_backlogs(&mut self, client: &mut impl Client) -> usize {
        let (mut sent, mut place) = (0, 0);
        self.notices_wait = false;
        while let Some(&(peer, _)) = self.peers.backlogs.get(place) {
            // It was connected before anything joined its backlog.
            let lane = self.lane(peer);
            if let Some(lane) = &lane {
                // Whether it is full or has failed, the transport says more in a later poll.
                let _ = self.pump(client, peer, lane, &mut sent);
            }
            let backlog = &self.peers.backlogs[place].1;
            if lane.is_none() || backlog.is_empty() {
                self.peers.drop_backlog(place);
            } else {
                self.notices_wait |= !backlog.notices.is_empty();
                place += 1;
            }
        }
        sent
    }

    fn pump(&mut self, client: &mut impl Client, to: PeerId, lane: &Lane, sent: &mut usize) -> Result<(), SendError> {
        while let Some(notice) = self.peers.join_backlog(to).notices.pop_front() {
            if !self.put(to, &notice) {
                self.peers.join_backlog(to).notices.push_front(notice);
                return Err(SendError::Full);
            }
            *sent += 1;
        }
        for (queue, burst) in BURSTS {
            let mut turns = 0;
            for _ in 0..burst {
                let Some(&ticket) = self.peers.join_backlog(to).tickets[queue as usize].front() else { break };
                if client.resume(self, lane, queue, ticket)? {
                    self.peers.join_backlog(to).tickets[queue as usize].pop_front();
                } else {
                    turns += 1;
                }
                *sent += 1;
                if turns == LONG_TURNS {
                    break;
                }
            }
        }
        Ok(())
    }
}
