//! How a peer comes by a QP: RC connects one for each, and DC lends them from a pool.

use super::{Iface, ReliableService};
use rustmx_transport::{PeerId, Sink};

/// The calls that the shared code makes into RC or DC, which keep their state in [`Iface::service`].
pub trait QpPolicy: ReliableService {
    /// Gives `peer` a QP that will admit it, now or later. It has none, or its own has refused.
    fn find_qp(iface: &mut Iface<Self>, peer: PeerId);

    fn qp_of(iface: &Iface<Self>, qpn: u32) -> Option<u32>;

    /// Everything posted on `qp` has completed.
    fn qp_drained(iface: &mut Iface<Self>, qp: u32);

    /// `packet` comes from a sender that is unknown to [`Iface::sender`], and may introduce it.
    fn meet(iface: &mut Iface<Self>, packet: &[u8], sink: &mut dyn Sink);

    /// Runs with each round of housekeeping, and returns how much happened.
    fn progress(iface: &mut Iface<Self>, sink: &mut dyn Sink) -> usize;

    /// `peer` has failed. Whatever is posted for it must go on to complete.
    fn abandon(iface: &mut Iface<Self>, peer: PeerId);

    /// Stops whatever else can take from the SRQ, or leaves it among the iface's QPs.
    fn close(iface: &mut Iface<Self>);

    fn counters(iface: &Iface<Self>, report: &mut dyn FnMut(&'static str, u64));
}
