//! Looks over other processes' addresses before they are used, to see whether TCP must listen.

use rustmx_tcp::Tcp;
use rustmx_transport::PeerName;

use crate::address;
use crate::fabric::Fabric;
use crate::fallback::{IDLE_CARD, NODE, RDMA, find, warn};
use crate::transports::Transports;

/// The most ranks whose addresses each looks up at the start. A larger job listens without looking.
pub const MOST_INTRODUCED: usize = 512;

impl Fabric<Transports> {
    /// Readies TCP for those of these processes that need it. Each of them must expect us too.
    pub fn expect(&mut self, names: impl Iterator<Item = PeerName>) {
        let Transports { name: us, rails, tcp: Ok(tcp), fallback, .. } = &mut self.transport else { return };
        let rails = rails.as_ref().ok();
        let mut speaks = fallback.is_first_on_node && (rails.is_some() || fallback.idle_card.is_some());
        let mut example = None;
        for name in names {
            if tcp.listens_everywhere() && !speaks {
                return;
            }
            let address = self.peers.directory.address(name).unwrap_or_default();
            let entries = address::decode(&address).unwrap_or_default();
            if find(&entries, NODE) == Some(fallback.node.as_bytes()) {
                continue;
            }
            // Of the ranks that have a card, the first speaks for the job.
            speaks &= name > *us || find(&entries, RDMA).or(find(&entries, IDLE_CARD)).is_none();
            let Some(cause) = fallback.obstacle(rails, name, &entries) else { continue };
            if let Err(why) = tcp.listen() {
                tracing::warn!("{why}");
            }
            // Two cards that do not meet are reported when they try.
            if find(&entries, Tcp::NAME).is_some() && (rails.is_none() || find(&entries, RDMA).is_none()) {
                example.get_or_insert((name, cause));
            }
        }
        if let Some((name, cause)) = example.filter(|_| speaks) {
            warn(&self.peers.directory.describe(name), &cause);
        }
    }
}
