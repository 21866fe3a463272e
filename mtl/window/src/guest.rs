//! A process's windows, as the fabric sees them.

use hashbrown::HashMap;
use rustmx_fabric::{Guest, Peers, Violation, Wire, section};
use rustmx_transport::{PeerId, Polling, ReadFailed, ReadToken};

use crate::ledger::{COUNTERS, Errand, Ledger};
use crate::window::Window;
use crate::wire::{self, Frame};

#[derive(Default)]
pub struct Windows {
    pub(crate) windows: HashMap<u32, Box<Window>>,
    /// No number comes twice, so a late frame for a freed window finds none.
    pub(crate) last_id: u32,
    pub(crate) ledger: Ledger,
    /// What the card has finished, which may call for another try.
    accesses: Vec<(Errand, Result<(), ReadFailed>)>,
    owes: bool,
}

impl Windows {
    /// The ticket of an operation that no longer needs its buffers, and whether all has gone well so far.
    pub fn next_released(&mut self) -> Option<(u64, bool)> {
        self.ledger.released.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.windows.is_empty()
    }
}

impl Guest for Windows {
    fn frame(&mut self, peers: &mut Peers, from: PeerId, frame: &[u8]) -> Result<Polling, Violation> {
        const STRANGER: Violation = "a frame for a window that it has no part in";
        let (header, frame) = wire::parse(frame).ok_or("a malformed frame")?;
        let (id, rank) = (header.window.get(), header.rank.get());
        let Some(window) = self.windows.get_mut(&id) else {
            return if id <= self.last_id { Ok(Polling::Continue) } else { Err(STRANGER) };
        };
        if window.common.members.get(rank as usize).is_none_or(|member| member.name != peers.name(from)) {
            return Err(STRANGER);
        }
        let (common, link) = window.link(peers, rank);
        let is_alone = matches!(frame, Frame::Request { .. }) && header.is_alone();
        let is_reply = matches!(frame, Frame::Reply { .. });
        match frame {
            _ if link.is_lost => {}
            Frame::Request { action, segments, len, data } => link.on_request(common, action, segments, len, data),
            Frame::Reply { request, answer, result } => link.on_reply(request, answer, result, &mut self.ledger)?,
            Frame::Signal(signal) => link.on_signal(common, signal)?,
        }
        link.enlist(id, &mut self.ledger);
        Ok(if is_alone || (is_reply && link.origin.operations.is_empty()) { Polling::Stop } else { Polling::Continue })
    }

    fn access_finished(&mut self, token: ReadToken, result: Result<(), ReadFailed>) {
        self.accesses.push((self.ledger.errands.remove(token.0 as usize), result));
    }

    fn peer_gone(&mut self, peer: PeerId) {
        for Window { common, links, .. } in self.windows.values_mut().map(Box::as_mut) {
            links
                .iter_mut()
                .flatten()
                .filter(|link| link.peer == peer)
                .for_each(|link| link.lose(common, &mut self.ledger));
        }
    }

    fn has_work(&self) -> bool {
        !self.ledger.busy.is_empty() || !self.accesses.is_empty()
    }

    fn owes(&self) -> bool {
        self.owes
    }

    fn work(&mut self, wire: &mut dyn Wire) -> usize {
        let (ledger, mut events) = (&mut self.ledger, self.accesses.len());
        for (Errand { window, rank, serial }, result) in self.accesses.drain(..) {
            let (common, link) =
                self.windows.get_mut(&window).expect("it outlives its operations").link(wire.peers(), rank);
            link.on_access(serial, result, common, wire, ledger);
            link.enlist(window, ledger);
        }
        let mut busy = std::mem::take(&mut ledger.busy);
        self.owes = false;
        busy.retain(|&(window, rank)| {
            let Some(window) = self.windows.get_mut(&window) else { return false };
            let (common, link) = window.link(wire.peers(), rank);
            events += if wire.may_use(link.peer) { link.work(common, wire, ledger) } else { 0 };
            self.owes |= link.target.has_work();
            link.is_listed = link.has_work();
            link.is_listed
        });
        ledger.busy = busy;
        events
    }

    fn awaited(&self) -> Vec<PeerId> {
        let awaited =
            self.windows.values().flat_map(|window| window.links().filter(|link| window.delay(link).is_some()));
        awaited.map(|link| link.peer).collect()
    }

    fn hang_report(&self, peers: &mut Peers) -> String {
        let mut windows: Vec<_> = self.windows.values().collect();
        windows.sort_by_key(|window| window.common.id);
        let report = |window: &Window| {
            let delays: Vec<_> = window.links().filter_map(|link| Some((link.peer, window.delay(link)?))).collect();
            let (id, ranks, epochs) = (window.common.id, window.common.members.len(), window.epochs.describe());
            let lines = delays.iter().map(|(peer, delay)| format!("{}: {delay}", peers.describe(*peer)));
            section(&format!("window {id}, of {ranks} ranks, {epochs}; ranks that it depends on"), delays.len(), lines)
        };
        windows.into_iter().map(Box::as_ref).map(report).collect()
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        COUNTERS.into_iter().zip(self.ledger.counters).for_each(|(name, value)| report(name, value));
    }
}
