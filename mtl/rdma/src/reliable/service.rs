//! How the packets and WQEs of RC and DC differ.

use crate::Error;
use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::{Driver, Sge, Signal};

pub type Av<S> = <<S as ReliableService>::Driver as Driver>::Av;
pub type Sq<S> = <<S as ReliableService>::Driver as Driver>::Sq;

/// The types and constants of RC or DC. [`QpPolicy`](super::QpPolicy) adds how a peer comes by a QP.
pub trait ReliableService: Sized + Send {
    type Driver: Driver;
    /// What a link remembers of its peer's address.
    type Target: Default + Send;
    /// What the service keeps for each QP.
    type QpState: Default + Send;

    /// Whether each packet bears its sender's token. If not, the QP that it arrives on tells the sender.
    const NAMES_SENDER: bool;
    /// Whether peers share a pool of QPs. If not, each gets its own by connecting.
    const SHARES_QPS: bool;

    fn target(&mut self, adapter: &Adapter, address: &Address) -> Result<Self::Target, Error>;

    /// The `Header::sender` of the link's packets. It never changes once the link is among the senders.
    fn sender(token: u64, target: &Self::Target) -> u64;

    /// The longest packet that is sent inline.
    fn inline_limit(target: &Self::Target) -> usize;

    /// What a keepalive reads no bytes of.
    fn keepalive_target(target: &Self::Target) -> Sge;

    /// To the QP's owner.
    fn av(state: &Self::QpState) -> Option<&Av<Self>>;

    /// For a short frame that the QP has just admitted.
    fn signal(state: &Self::QpState) -> Signal;

    /// Counts one more post on the QP, unless its owner must first give way.
    fn admit(&self, state: &mut Self::QpState) -> bool;
}
