//! All that passes between this rank and one other, for one window.

use std::collections::VecDeque;

use rustmx_fabric::{Peers, Violation, Wire};
use rustmx_transport::PeerId;
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use crate::common::Common;
use crate::control::Claimant;
use crate::error::Error;
use crate::ledger::Ledger;
use crate::neighbour::Neighbour;
use crate::origin::{Origin, Rescue};
use crate::shape::Segments;
use crate::specification::Flavor;
use crate::wire::{Route, Signal};

pub struct Link {
    pub rank: u32,
    pub peer: PeerId,
    pub route: Route,
    /// Our operations on its memory.
    pub origin: Origin,
    /// Its operations on ours.
    pub target: Target,
    /// Our hold on its lock.
    pub holding: Holding,
    /// Its wait for our lock, and then whether its hold is exclusive.
    pub claimant: Option<Claimant>,
    pub holds_ours: Option<bool>,
    /// Signals that no call has used up yet.
    pub posts: u32,
    pub completes: u32,
    /// It has failed or ended.
    pub is_lost: bool,
    /// It is on the list of links with work to do.
    pub is_listed: bool,
}

/// Our hold on one rank's lock.
pub enum Holding {
    None,
    Unchecked,
    /// We take a neighbour's ourselves.
    Trying(Claimant),
    Taken {
        exclusive: bool,
    },
    /// Any other rank takes it for us.
    Asked,
    Granted,
}

pub enum Reply {
    /// Read when there is room, straight into the frame.
    Get(Segments, usize),
    /// With how much has gone.
    Result(SmallVec<[u8; 16]>, usize),
    Refused,
}

#[derive(Default)]
pub struct Target {
    /// Requests that have come, and those of which the origin has been told.
    pub requests: u64,
    pub answered: u64,
    pub replies: VecDeque<(u64, Reply)>,
}

impl Target {
    pub fn has_work(&self) -> bool {
        self.answered < self.requests
    }
}

impl Link {
    #[cold]
    pub fn new(common: &Common, peers: &mut Peers, rank: u32) -> Box<Self> {
        let member = &common.members[rank as usize];
        let peer = peers.identify(member.name);
        let rescue = member.seat.filter(|_| common.mapped(rank).is_none()).map(|seat| {
            let size = (common.flavor != Flavor::Dynamic).then_some(member.size);
            Rescue::new(seat as usize, Neighbour::new(member.pid, member.cookie, member.base, size))
        });
        Box::new(Self {
            rank,
            peer,
            route: Route { window: member.window, rank: common.rank },
            origin: Origin::new(rescue),
            target: Target::default(),
            holding: Holding::None,
            claimant: None,
            holds_ours: None,
            posts: 0,
            completes: 0,
            is_lost: !peers.is_present(peer),
            is_listed: false,
        })
    }

    pub fn check(&self) -> Result<(), Error> {
        if self.is_lost { Err(Error::Lost(self.rank)) } else { Ok(()) }
    }

    pub fn signal(&mut self, common: &Common, wire: &mut dyn Wire, signal: Signal) {
        if self.rank == common.rank {
            self.on_signal(common, signal).expect("our own signals are sound");
        } else {
            wire.notify(self.peer, self.route.signal(signal).as_bytes());
        }
    }

    pub fn on_signal(&mut self, common: &Common, signal: Signal) -> Result<(), Violation> {
        const OUT_OF_TURN: Violation = "a step of a window's lock out of turn";
        match signal {
            Signal::LockShared | Signal::LockExclusive if self.claimant.is_none() && self.holds_ours.is_none() => {
                self.claimant = Some(Claimant::new(signal == Signal::LockExclusive));
            }
            Signal::LockShared | Signal::LockExclusive => return Err(OUT_OF_TURN),
            Signal::Grant if matches!(self.holding, Holding::Asked) => self.holding = Holding::Granted,
            Signal::Grant => return Err(OUT_OF_TURN),
            Signal::Unlock => common.own_control().unlock(self.holds_ours.take().ok_or(OUT_OF_TURN)?),
            Signal::Post => self.posts += 1,
            Signal::Complete => self.completes += 1,
        }
        Ok(())
    }

    /// Sends what is due, and returns how much that was.
    pub fn work(&mut self, common: &Common, wire: &mut dyn Wire, ledger: &mut Ledger) -> usize {
        let mut events = self.answer(common, wire);
        if let Some(claimant) = &mut self.claimant
            && common.own_control().try_lock(claimant)
        {
            self.holds_ours = self.claimant.take().map(|claimant| claimant.exclusive);
            self.signal(common, wire, Signal::Grant);
            events += 1;
        }
        if self.origin.may_start() {
            events += self.pump(common, wire, ledger);
        }
        events + self.rescue_if_stalled(common, wire, ledger)
    }

    pub fn has_work(&self) -> bool {
        self.target.has_work() || self.claimant.is_some() || self.origin.has_work()
    }

    #[inline]
    pub fn enlist(&mut self, window: u32, ledger: &mut Ledger) {
        if !self.is_listed && self.has_work() {
            self.is_listed = true;
            ledger.busy.push((window, self.rank));
        }
    }

    /// Its lock goes with it, so that the other ranks can go on.
    pub fn lose(&mut self, common: &Common, ledger: &mut Ledger) {
        self.is_lost = true;
        self.target = Target::default();
        self.claimant.take().into_iter().for_each(|mut claimant| common.own_control().give_up(&mut claimant));
        self.holds_ours.take().into_iter().for_each(|exclusive| common.own_control().unlock(exclusive));
        self.origin.abandon(Error::Lost(self.rank), ledger);
    }
}
