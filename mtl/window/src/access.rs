//! Which epochs of a window are open, and so which calls are allowed.

use crate::error::Error;
use crate::link::{Holding, Link};

/// The ranks that this one may reach just now.
#[derive(Default, PartialEq, Eq)]
pub enum Access {
    #[default]
    Nobody,
    /// A fence may have opened an epoch. Only an operation shows that it has.
    AfterFence,
    Fenced,
    /// In order.
    Started(Vec<u32>),
    /// So many ranks are locked, one by one.
    Locked(usize),
    AllLocked {
        unchecked: bool,
    },
}

#[derive(Default)]
pub struct Epochs {
    pub access: Access,
    /// The group of `MPI_Win_post`, less those whose epochs are over.
    pub exposed_to: Option<Vec<u32>>,
    /// The ranks that `MPI_Win_start` still waits for.
    pub unposted: Vec<u32>,
}

impl Epochs {
    #[inline]
    pub fn admit(&mut self, rank: u32, link: Option<&Link>) -> Result<(), Error> {
        let is_open = match &self.access {
            Access::Nobody => false,
            Access::AfterFence => {
                self.access = Access::Fenced;
                true
            }
            Access::Fenced | Access::AllLocked { .. } => true,
            Access::Started(ranks) => ranks.binary_search(&rank).is_ok(),
            Access::Locked(_) => link.is_some_and(|link| !matches!(link.holding, Holding::None)),
        };
        let cause = "no epoch is open for that target; call MPI_Win_lock, MPI_Win_fence or MPI_Win_start first";
        if is_open { Ok(()) } else { Err(Error::Sync(cause)) }
    }

    pub fn check_closed(&self) -> Result<(), Error> {
        Err(Error::Sync(match self.access {
            Access::Nobody | Access::AfterFence => return Ok(()),
            Access::Fenced => "operations have followed the last fence; end their epoch with MPI_Win_fence first",
            Access::Started(_) => "an epoch has been started; end it with MPI_Win_complete first",
            Access::Locked(_) => "a rank is locked; call MPI_Win_unlock first",
            Access::AllLocked { .. } => "all ranks are locked; call MPI_Win_unlock_all first",
        }))
    }

    pub fn check_unexposed(&self) -> Result<(), Error> {
        let cause = "the window has been posted; end that epoch with MPI_Win_wait first";
        if self.exposed_to.is_none() { Ok(()) } else { Err(Error::Sync(cause)) }
    }

    /// Before a window is freed.
    pub fn check_idle(&self) -> Result<(), Error> {
        self.check_closed().and(self.check_unexposed())
    }

    pub fn describe(&self) -> String {
        let access = match &self.access {
            Access::Nobody => "in no access epoch".into(),
            Access::AfterFence | Access::Fenced => "after MPI_Win_fence".into(),
            Access::Started(ranks) => format!("after MPI_Win_start for {} ranks", ranks.len()),
            Access::Locked(ranks) => format!("after MPI_Win_lock on {ranks} ranks"),
            Access::AllLocked { .. } => "after MPI_Win_lock_all".to_string(),
        };
        access + if self.exposed_to.is_some() { " and after MPI_Win_post" } else { "" }
    }
}
