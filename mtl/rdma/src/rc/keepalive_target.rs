//! What peers' keepalives read no bytes of. The standard has a card ignore the key of such a read, but one that refused
//! it would end a sound connection, so keepalives bear a true key.

use crate::buffers::Buffers;
use crate::driver::Sge;
use crate::{During, Error};
use rustmx_verbs_sys::abi::IBV_ACCESS_REMOTE_READ;
use rustmx_verbs_sys::{Context, MemoryRegion};
use std::sync::Arc;

pub struct KeepaliveTarget {
    // Dropped before the page.
    region: MemoryRegion,
    page: Buffers,
}

impl KeepaliveTarget {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let page = Buffers::new(context, 1, 1)?;
        let region = MemoryRegion::register(context, page.sge(0, 1).address as usize, 1, IBV_ACCESS_REMOTE_READ);
        Ok(Self { region: region.during("register a page for probes")?, page })
    }

    pub fn sge(&self) -> Sge {
        Sge { key: self.region.remote_key, ..self.page.sge(0, 0) }
    }
}
