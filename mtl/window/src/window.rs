//! One window, with its links and epochs.

use rustmx_fabric::Peers;
use rustmx_transport::Exposure;

use crate::access::Epochs;
use crate::common::Common;
use crate::link::Link;

pub struct Window {
    pub common: Common,
    /// By rank, from first use.
    pub links: Vec<Option<Box<Link>>>,
    /// The ranks that have links.
    pub linked: Vec<u32>,
    pub epochs: Epochs,
    pub exposure: Option<Exposure>,
}

impl Window {
    #[inline]
    pub fn link(&mut self, peers: &mut Peers, rank: u32) -> (&Common, &mut Link) {
        let link = self.links[rank as usize].get_or_insert_with(|| {
            self.linked.push(rank);
            Link::new(&self.common, peers, rank)
        });
        (&self.common, link)
    }

    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.linked.iter().filter_map(|&rank| self.links[rank as usize].as_deref())
    }
}
