//! What a rank knows of a window and of its other ranks.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use rustmx_transport::{PeerName, RemoteKey};

use crate::bounds::{Attachment, Bounds};
use crate::control::Control;
use crate::error::Error;
use crate::memory::Mapped;
use crate::node::Node;
use crate::on_gpu::GpuRegion;
use crate::reduce::ForeignReducer;
use crate::specification::Flavor;

/// What a rank has told the others of its part.
pub struct Member {
    pub name: PeerName,
    /// Its own number for the window.
    pub window: u32,
    pub unit: u32,
    pub size: usize,
    pub base: usize,
    /// Empty unless a card can reach it.
    pub key: RemoteKey,
    /// Its place in our `Node`, if it shares that.
    pub seat: Option<u32>,
    pub pid: i32,
    pub cookie: (u64, usize),
}

/// The part of a window that its links read.
pub struct Common {
    pub id: u32,
    pub rank: u32,
    pub flavor: Flavor,
    pub members: Vec<Member>,
    pub node: Node,
    pub attachments: Vec<Attachment>,
    /// Of our own part.
    pub gpu_regions: Vec<GpuRegion>,
    pub foreign: ForeignReducer,
    /// The card does every accumulate, and no processor any.
    pub card_atomics: bool,
    /// It lies where neighbours look for it.
    pub _cookie: Box<u64>,
}

impl Common {
    pub fn us(&self) -> &Member {
        &self.members[self.rank as usize]
    }

    pub fn seat(&self) -> usize {
        self.us().seat.expect("a rank has a seat") as usize
    }

    pub fn control(&self, rank: u32) -> Option<&Control> {
        Some(self.node.control(self.members[rank as usize].seat? as usize))
    }

    pub fn own_control(&self) -> &Control {
        self.node.control(self.seat())
    }

    pub fn own_memory(&self) -> Mapped<'_> {
        let us = self.us();
        let bounds =
            if self.flavor == Flavor::Dynamic { Bounds::Attached(&self.attachments) } else { Bounds::Size(us.size) };
        // SAFETY: we have allocated it, or else `Specification`'s or `attach`'s promise holds.
        unsafe { Mapped::new(us.base, bounds, &self.gpu_regions) }
    }

    /// A rank's part, if this process has it mapped.
    #[inline]
    pub fn mapped(&self, rank: u32) -> Option<Mapped<'_>> {
        if rank == self.rank {
            return Some(self.own_memory());
        }
        let member = &self.members[rank as usize];
        let seat = member.seat.filter(|_| self.flavor == Flavor::Allocated)?;
        // SAFETY: the node's memory was laid out with that size for that seat.
        Some(unsafe { Mapped::new(self.node.part(seat as usize), Bounds::Size(member.size), &[]) })
    }

    pub fn add_gpu_region(&mut self, region: GpuRegion) {
        self.own_control().has_gpu_memory.store(true, Relaxed);
        self.gpu_regions.push(region);
    }

    /// Neighbours read the list, so it changes under the guard.
    pub fn change_attachments<R>(&mut self, change: impl FnOnce(&mut Vec<Attachment>) -> R) -> Result<R, Error> {
        if self.flavor != Flavor::Dynamic {
            return Err(Error::Flavor);
        }
        let control = self.node.control(self.seat());
        let _guard = control.guard();
        let result = change(&mut self.attachments);
        control.attachments[0].store(self.attachments.as_ptr().expose_provenance(), Relaxed);
        control.attachments[1].store(self.attachments.len(), Relaxed);
        control.version.fetch_add(1, Relaxed);
        Ok(result)
    }
}
