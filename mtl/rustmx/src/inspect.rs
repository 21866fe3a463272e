//! What the `rustmx` command and the endpoint ask about settings and lanes.

use rustmx_rdma::Port;
use rustmx_shm::Shm;
use rustmx_transport::{Loopback, PeerId};

use crate::router::{Carrier, Router};
use crate::{Error, Settings, ports};

/// The transports that the user has listed, unless the choice is ours.
pub fn listed_transports(settings: &Settings) -> Option<&[&'static str]> {
    settings.transports.as_deref()
}

/// Whether the user has named an RDMA transport, device or library.
pub fn asks_for_rdma(settings: &Settings) -> bool {
    settings.asks_for_rdma()
}

/// Every port, and whether the `devices` setting allows it; or else why there are none.
pub fn all_ports(settings: &Settings) -> Result<Result<Vec<(Port, bool)>, String>, Error> {
    let all = match rustmx_rdma::ports(&settings.rdma) {
        Ok(all) => all,
        Err(why) => return Ok(Err(why.to_string())),
    };
    let named = ports::named(all.clone(), &settings.devices)?;
    let is_named = |port: &Port| named.iter().any(|named| named.name() == port.name());
    Ok(Ok(all.iter().map(|port| (port.clone(), is_named(port))).collect()))
}

impl Router {
    pub(crate) fn lane_name(&self, peer: PeerId) -> Option<&'static str> {
        Some(match *self.lanes.get(peer)? {
            Carrier::Loopback => Loopback::NAME,
            Carrier::Shm => Shm::NAME,
            Carrier::Rdma(_) | Carrier::Scouted => {
                let rails = self.rails.as_ref().ok()?;
                rails.endpoints[usize::from(rails.likely_pairs(peer).first()?.ours)].rdma.kind().name()
            }
        })
    }
}
