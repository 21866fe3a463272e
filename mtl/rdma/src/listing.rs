//! What a rank publishes of each open transport, so that both ends can choose among their ports alike.

use crate::address::{Address, Network};
use crate::{Error, LinkLayer, Port, Service};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// How one port reaches another, as far as their addresses tell. The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Direct,
    /// On another IP subnet, which may or may not be routed.
    Routed,
    /// Over RoCE from or to an address that no router passes, and that says nothing of the link.
    LinkLocal,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
pub struct Listing {
    pub(crate) address: Address,
    place: u8,
    mbps: U32,
    /// Of the scout on its port, or zero.
    scout_qpn: U32,
    scout_token: U64,
}

impl Listing {
    pub(crate) fn of(address: Address, port: &Port) -> Self {
        Self {
            address,
            place: port.place,
            mbps: port.assumed_mbps().into(),
            scout_qpn: 0.into(),
            scout_token: 0.into(),
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        Address::parse(bytes.get(..size_of::<Address>()).unwrap_or(bytes))?;
        let sound = |listing: &Self| listing.mbps.get() > 0 && listing.scout_qpn.get() < 1 << 24;
        Self::read_from_bytes(bytes).ok().filter(sound).ok_or_else(|| Error("its RDMA address is malformed".into()))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.as_bytes().into()
    }

    /// What `connect` takes.
    pub fn address(&self) -> &[u8] {
        self.address.as_bytes()
    }

    pub fn service(&self) -> Service {
        [Service::Rc, Service::Dc, Service::Ud, Service::Rc][usize::from(self.address.service)]
    }

    pub fn link_layer(&self) -> LinkLayer {
        if self.address.network() == Network::InfiniBand { LinkLayer::InfiniBand } else { LinkLayer::Ethernet }
    }

    /// Among its node's ports of one link layer, in the order of their names, whether or not they are up or in use.
    /// Nodes are mostly cabled alike, so ports with equal places are likely to be on one rail.
    pub fn place(&self) -> u8 {
        self.place
    }

    pub fn mbps(&self) -> u32 {
        self.mbps.get()
    }

    /// Both ends get the same answer.
    pub fn reach(&self, other: &Self) -> Result<Reach, Error> {
        let (ours, theirs) = (&self.address, &other.address);
        ours.reaches(theirs)?;
        Ok(if ours.network() != Network::InfiniBand && (ours.gid.is_link_local() || theirs.gid.is_link_local()) {
            Reach::LinkLocal
        } else if ours.same_subnet(theirs) {
            Reach::Direct
        } else {
            Reach::Routed
        })
    }

    pub fn has_scout(&self) -> bool {
        self.scout_qpn.get() != 0
    }

    pub(crate) fn scout(&self) -> Address {
        Address { service: Service::Ud as u8, qpn: self.scout_qpn, token: self.scout_token, ..self.address }
    }

    pub(crate) fn set_scout(&mut self, scout: &Address) {
        (self.scout_qpn, self.scout_token) = (scout.qpn, scout.token);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::tests::example;

    #[test]
    fn a_listing_is_read_whole_or_refused() {
        let address = example(Service::Rc, 1);
        let listing = Listing { address, place: 1, mbps: 10.into(), scout_qpn: 5.into(), scout_token: 6.into() };
        let bytes = listing.to_bytes();
        assert_eq!(Listing::parse(&bytes).unwrap().to_bytes(), bytes);
        assert!((0..bytes.len()).all(|len| Listing::parse(&bytes[..len]).is_err()));
        assert!(Listing::parse(&Listing { mbps: 0.into(), ..listing }.to_bytes()).is_err());
        assert!(Listing::parse(&Listing { scout_qpn: u32::MAX.into(), ..listing }.to_bytes()).is_err());
        assert!(Listing::parse(&[99]).unwrap_err().0.contains("wire version 99"));
    }
}
