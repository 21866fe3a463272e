//! MPI's three kinds of epoch: between fences, between start and complete, and under locks.

use std::sync::atomic::{Ordering::SeqCst, fence};

use rustmx_fabric::Wire;

use crate::access::Access;
use crate::control::Claimant;
use crate::error::Error;
use crate::handle::{Handle, Host};
use crate::link::{Holding, Link};
use crate::specification::Flavor;
use crate::window::Window;
use crate::wire::Signal;

#[derive(Clone, Copy)]
pub struct Lock {
    pub exclusive: bool,
    /// The program vouches that nobody holds or wants one that conflicts.
    pub unchecked: bool,
}

impl Window {
    /// Why this rank may be waiting for that one.
    pub fn delay(&self, link: &Link) -> Option<String> {
        let is_exposed = self.epochs.exposed_to.as_ref().is_some_and(|ranks| ranks.contains(&link.rank));
        Some(match (&link.holding, link.origin.operations.len()) {
            _ if link.is_lost => return None,
            (Holding::Trying(_), _) => "another rank holds its lock".into(),
            (Holding::Asked, _) => "another rank holds its lock, or it is outside MPI".into(),
            (_, count @ 1..) => format!("{count} operations wait for it to call MPI (see mtl_rustmx_progress_thread)"),
            _ if link.posts == 0 && self.epochs.unposted.contains(&link.rank) => {
                "it has not called MPI_Win_post".into()
            }
            _ if link.completes == 0 && is_exposed => "it has not called MPI_Win_complete".into(),
            _ if link.holds_ours.is_some() => "it holds this rank's lock".into(),
            _ => return None,
        })
    }

    pub fn check_passive(&self, rank: Option<u32>) -> Result<(), Error> {
        let is_held =
            |rank: u32| self.links[rank as usize].as_ref().is_some_and(|link| !matches!(link.holding, Holding::None));
        match self.epochs.access {
            Access::AllLocked { .. } => Ok(()),
            Access::Locked(_) if rank.is_none_or(is_held) => Ok(()),
            _ => Err(Error::Sync("the target is not locked; call MPI_Win_lock or MPI_Win_lock_all first")),
        }
    }

    fn ask_for_lock(&mut self, wire: &mut dyn Wire, rank: u32, lock: Lock) {
        let (common, link) = self.link(wire.peers(), rank);
        link.holding = match common.control(rank) {
            _ if lock.unchecked => Holding::Unchecked,
            Some(_) => Holding::Trying(Claimant::new(lock.exclusive)),
            None => {
                link.signal(common, wire, if lock.exclusive { Signal::LockExclusive } else { Signal::LockShared });
                Holding::Asked
            }
        };
    }

    /// `None` while it must be waited for.
    fn try_lock(&mut self, wire: &mut dyn Wire, rank: u32) -> Option<Result<(), Error>> {
        let (common, link) = self.link(wire.peers(), rank);
        if let Holding::Trying(claimant) = &mut link.holding
            && common.control(rank).is_some_and(|control| control.try_lock(claimant))
        {
            link.holding = Holding::Taken { exclusive: claimant.exclusive };
        }
        (link.is_lost || !matches!(link.holding, Holding::Trying(_) | Holding::Asked)).then(|| link.check())
    }

    fn release_lock(&mut self, wire: &mut dyn Wire, rank: u32) {
        let (common, link) = self.link(wire.peers(), rank);
        match (std::mem::replace(&mut link.holding, Holding::None), common.control(rank)) {
            (Holding::Taken { exclusive }, Some(control)) => control.unlock(exclusive),
            (Holding::Trying(mut claimant), Some(control)) => control.give_up(&mut claimant),
            (Holding::Granted, _) => link.signal(common, wire, Signal::Unlock),
            _ => {}
        }
    }

    /// Uses up one of `count`'s signals from each of the ranks that has sent one, and drops those from the list.
    fn collect(
        &mut self,
        wire: &mut dyn Wire,
        ranks: &mut Vec<u32>,
        count: fn(&mut Link) -> &mut u32,
    ) -> Result<(), Error> {
        while let Some(&rank) = ranks.last() {
            let link = self.link(wire.peers(), rank).1;
            let Some(left) = count(link).checked_sub(1) else { return link.check() };
            *count(link) = left;
            ranks.pop();
        }
        Ok(())
    }

    fn test(&mut self, wire: &mut dyn Wire) -> Result<bool, Error> {
        let cause = "the window has not been posted; call MPI_Win_post first";
        let mut ranks = self.epochs.exposed_to.take().ok_or(Error::Sync(cause))?;
        self.collect(wire, &mut ranks, |link| &mut link.completes)?;
        self.epochs.exposed_to = Some(ranks).filter(|ranks| !ranks.is_empty());
        fence(SeqCst);
        Ok(self.epochs.exposed_to.is_none())
    }
}

impl<H: Host> Handle<H> {
    /// `opens` is false if the program says that no epoch follows.
    pub fn fence(&mut self, opens: bool) -> Result<(), Error> {
        let marks = self.with(|window, _, _| {
            let epochs = &mut window.epochs;
            if epochs.access != Access::Fenced {
                epochs.check_closed()?;
            }
            epochs.check_unexposed()?;
            epochs.access = if opens { Access::AfterFence } else { Access::Nobody };
            Ok(window.marks(None))
        })?;
        // The others wait in the barrier whatever has happened here.
        self.finish(marks, false).and(self.host.barrier())
    }

    /// With `unchecked`, the program vouches that no start has come yet, and each start says the same of the posts.
    pub fn post(&mut self, ranks: Vec<u32>, unchecked: bool) -> Result<(), Error> {
        fence(SeqCst);
        self.with(|window, wire, _| {
            window.epochs.check_unexposed()?;
            if window.epochs.access == Access::Fenced {
                window.epochs.check_closed()?;
            }
            for &rank in &ranks {
                let (common, link) = window.link(wire.peers(), rank);
                if !unchecked {
                    link.signal(common, wire, Signal::Post);
                }
            }
            window.epochs.exposed_to = Some(ranks);
            Ok(())
        })
    }

    pub fn start(&mut self, mut ranks: Vec<u32>, unchecked: bool) -> Result<(), Error> {
        ranks.sort_unstable();
        self.with(|window, wire, _| {
            window.epochs.check_closed()?;
            ranks.iter().for_each(|&rank| _ = window.link(wire.peers(), rank));
            window.epochs.unposted = if unchecked { Vec::new() } else { ranks.clone() };
            window.epochs.access = Access::Started(ranks);
            Ok(())
        })?;
        self.wait(|window, wire, _| {
            let mut unposted = std::mem::take(&mut window.epochs.unposted);
            let result = window.collect(wire, &mut unposted, |link| &mut link.posts);
            window.epochs.unposted = unposted;
            (result.is_err() || window.epochs.unposted.is_empty()).then_some(result)
        })
    }

    pub fn complete(&mut self) -> Result<(), Error> {
        let (marks, may_be_refused) = self.with(|window, _, _| match window.epochs.access {
            Access::Started(_) => Ok((window.marks(None), window.common.flavor == Flavor::Dynamic)),
            _ => Err(Error::Sync("no epoch has been started; call MPI_Win_start first")),
        })?;
        // Frames that have gone need no answer, since the signal follows them.
        let result = self.finish(marks, !may_be_refused);
        self.with(|window, wire, _| {
            let Access::Started(ranks) = std::mem::take(&mut window.epochs.access) else { return };
            for rank in ranks {
                let (common, link) = window.link(wire.peers(), rank);
                link.signal(common, wire, Signal::Complete);
            }
        });
        result
    }

    /// Ends the epoch of `post` if every origin has completed its own.
    pub fn test(&mut self) -> Result<bool, Error> {
        self.wait(|window, wire, _| Some(window.test(wire)))
    }

    pub fn wait_for_origins(&mut self) -> Result<(), Error> {
        self.wait(|window, wire, _| window.test(wire).map(|is_over| is_over.then_some(())).transpose())
    }

    pub fn lock(&mut self, rank: u32, lock: Lock) -> Result<(), Error> {
        self.with(|window, wire, _| {
            let others = match window.epochs.access {
                Access::Locked(_) if window.check_passive(Some(rank)).is_ok() => {
                    return Err(Error::Sync("this process has locked that rank already; call MPI_Win_unlock first"));
                }
                Access::Locked(others) => others,
                _ => window.epochs.check_closed().map(|()| 0)?,
            };
            window.epochs.access = Access::Locked(others + 1);
            window.ask_for_lock(wire, rank, lock);
            Ok(())
        })?;
        let result = self.wait(|window, wire, _| window.try_lock(wire, rank));
        result.inspect_err(|_| self.end_lock(rank))
    }

    fn end_lock(&mut self, rank: u32) {
        self.with(|window, wire, _| {
            window.release_lock(wire, rank);
            window.epochs.access = match window.epochs.access {
                Access::Locked(count @ 2..) => Access::Locked(count - 1),
                _ => Access::Nobody,
            };
        });
    }

    pub fn unlock(&mut self, rank: u32) -> Result<(), Error> {
        let marks = self.with(|window, _, _| match window.epochs.access {
            Access::AllLocked { .. } => Err(Error::Sync("all ranks are locked together; call MPI_Win_unlock_all")),
            _ => window.check_passive(Some(rank)).map(|()| window.marks(Some(rank))),
        })?;
        let result = self.finish(marks, false);
        self.end_lock(rank);
        result
    }

    pub fn lock_all(&mut self, unchecked: bool) -> Result<(), Error> {
        let mut waiting = self.with(|window, wire, _| {
            window.epochs.check_closed()?;
            window.epochs.access = Access::AllLocked { unchecked };
            let ranks: Vec<_> = (0..if unchecked { 0 } else { window.common.members.len() as u32 }).collect();
            ranks.iter().for_each(|&rank| window.ask_for_lock(wire, rank, Lock { exclusive: false, unchecked }));
            Ok(ranks)
        })?;
        // A rank that has been lost fails the operations on it, and the rest of the window still works.
        self.wait(|window, wire, _| {
            waiting.retain(|&rank| window.try_lock(wire, rank).is_none());
            waiting.is_empty().then_some(Ok(()))
        })
    }

    pub fn unlock_all(&mut self) -> Result<(), Error> {
        let marks = self.with(|window, _, _| match window.epochs.access {
            Access::AllLocked { .. } => Ok(window.marks(None)),
            _ => Err(Error::Sync("the ranks have not been locked together; call MPI_Win_lock_all first")),
        })?;
        let result = self.finish(marks, false);
        self.with(|window, wire, _| {
            if std::mem::take(&mut window.epochs.access) == (Access::AllLocked { unchecked: false }) {
                (0..window.common.members.len() as u32).for_each(|rank| window.release_lock(wire, rank));
            }
        });
        result
    }
}
