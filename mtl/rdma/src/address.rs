//! What one end publishes, and whether another can reach it.

use crate::{Error, Service};
use rustmx_transport::PeerName;
use std::net::{IpAddr, Ipv6Addr};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Covers addresses, keys and every packet of this crate. It stays the first byte of an address.
pub const WIRE_VERSION: u8 = 3;

/// Follows the services in an address. Its packets and connections differ from plain RC's.
pub const TAGGED_RC: u8 = Service::Ud as u8 + 1;

/// The top bit of a partition key. Two members that both lack it cannot talk.
pub const FULL_MEMBER: u16 = 0x8000;

#[derive(Clone, Copy, Debug, derive_more::Display, PartialEq, Eq)]
pub enum Network {
    InfiniBand,
    #[display("RoCE v1")]
    RoceV1,
    #[display("RoCE v2")]
    RoceV2,
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    pub fn is_link_local(self) -> bool {
        match self.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }

    fn shared_bits(self, other: Self) -> u32 {
        (u128::from_be_bytes(self.0) ^ u128::from_be_bytes(other.0)).leading_zeros()
    }
}

/// All that a peer needs to reach one open transport: its port's LID and GID, its QP's number, and its limits.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct Address {
    pub version: u8,
    pub service: u8,
    pub network: u8,
    /// As verbs count it: 1 is 256 bytes and 5 is 4,096.
    pub mtu: u8,
    /// How many remote reads a QP of this end serves at once.
    pub reads: u8,
    /// Not zero if packets must carry GIDs.
    pub global: u8,
    /// How many leading bits of `gid` name its subnet.
    pub subnet_bits: u8,
    /// The LID of its subnet manager, or zero on RoCE.
    pub manager: U16,
    pub lid: U16,
    pub partition: U16,
    /// The UD QP, or the DCT.
    pub qpn: U32,
    pub max_message: U32,
    /// Random, so that packets meant for an earlier owner of `qpn` are dropped.
    pub token: U64,
    pub name: U64,
    pub gid: Gid,
}

/// The key that datagrams to the end with this token must bear. Keys with the top bit set need privileges.
pub fn datagram_key(token: u64) -> u32 {
    (token >> 33) as u32
}

impl Address {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        if let Some(version) = bytes.first().filter(|&&version| version != WIRE_VERSION) {
            return Err(Error(format!(
                "it speaks RDMA wire version {version} and this rank {WIRE_VERSION}; use one rustmx on every node"
            )));
        }
        let sound = |address: &Self| {
            address.service <= TAGGED_RC
                && address.network <= Network::RoceV2 as u8
                && (1..=5).contains(&address.mtu)
                && address.subnet_bits <= 128
                && address.qpn.get() < 1 << 24
                && address.max_message.get() as usize >= address.mtu_bytes()
        };
        Self::read_from_bytes(bytes).ok().filter(sound).ok_or_else(|| Error("its RDMA address is malformed".into()))
    }

    pub fn name(&self) -> PeerName {
        PeerName(self.name.get())
    }

    pub fn mtu_bytes(&self) -> usize {
        128 << self.mtu
    }

    pub fn network(&self) -> Network {
        [Network::InfiniBand, Network::RoceV1, Network::RoceV2][usize::from(self.network)]
    }

    /// The first sequence number that this end's card sends.
    pub fn first_packet(&self) -> u32 {
        self.token.get() as u32 & 0xff_ffff
    }

    /// Both ends get the same answer.
    pub fn same_subnet(&self, other: &Self) -> bool {
        self.network == other.network
            && self.gid.shared_bits(other.gid) >= self.subnet_bits.max(other.subnet_bits).into()
    }

    /// Says why this end cannot talk to `other`. Both ends get the same verdict.
    pub fn reaches(&self, other: &Self) -> Result<(), Error> {
        let (ours, theirs) = (self.partition.get(), other.partition.get());
        let service =
            |address: &Self| ["RC", "DC", "UD", "RC with mtl_rustmx_tag_offload"][usize::from(address.service)];
        let reason = if self.service != other.service {
            format!("it uses {}, and this end {}", service(other), service(self))
        } else if self.network != other.network {
            format!("it is on {}, and this port on {}", other.network(), self.network())
        } else if self.network() == Network::InfiniBand && !self.same_subnet(other) {
            format!("it is on another InfiniBand subnet (its GID is {}, ours {})", other.gid.ip(), self.gid.ip())
        } else if self.manager != other.manager {
            // Fabrics often keep the default prefix. Equal LIDs prove nothing, since most managers take the first.
            let (theirs, ours) = (other.manager, self.manager);
            format!("it is on another InfiniBand subnet (its subnet manager has LID {theirs}, ours {ours})")
        } else if self.gid.ip().is_ipv4() != other.gid.ip().is_ipv4() {
            format!(
                "its GID {} and ours, {}, are of different IP versions; set a GID index",
                other.gid.ip(),
                self.gid.ip()
            )
        } else if (ours ^ theirs) & !FULL_MEMBER != 0 {
            format!("it is in partition {theirs:#06x}, and this end in {ours:#06x}; set a partition key that both have")
        } else if (ours | theirs) & FULL_MEMBER == 0 {
            format!("both ends are only limited members of partition {ours:#06x}")
        } else if self.service == Service::Dc as u8 && self.mtu != other.mtu {
            format!("DC needs one MTU, but it has {} and this port {}", other.mtu_bytes(), self.mtu_bytes())
        } else {
            return Ok(());
        };
        Err(Error(reason))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use proptest::prelude::*;

    pub fn example(service: Service, name: u64) -> Address {
        Address {
            version: WIRE_VERSION,
            service: service as u8,
            network: Network::InfiniBand as u8,
            mtu: 5,
            reads: 16,
            global: 0,
            subnet_bits: 64,
            manager: 1.into(),
            lid: 1.into(),
            partition: 0xffff.into(),
            qpn: (name as u32).into(),
            max_message: (1 << 30).into(),
            token: fastrand::Rng::with_seed(name).u64(..).into(),
            name: name.into(),
            gid: gid("fe80::1"),
        }
    }

    pub fn seeded() -> ProptestConfig {
        let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
        ProptestConfig { cases: 2000, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
    }

    fn gid(text: &str) -> Gid {
        Gid(text.parse::<Ipv6Addr>().unwrap().octets())
    }

    #[test]
    fn each_refusal_gives_its_reason() {
        let ours = example(Service::Dc, 1);
        let refusal = |theirs: Address| ours.reaches(&theirs).unwrap_err().0;
        assert_eq!(ours.reaches(&Address { partition: 0x7fff.into(), gid: gid("fe80::2"), ..ours }), Ok(()));
        assert_eq!(refusal(example(Service::Ud, 2)), "it uses UD, and this end DC");
        assert_eq!(refusal(Address { network: 2, ..ours }), "it is on RoCE v2, and this port on InfiniBand");
        assert!(refusal(Address { gid: gid("fec0::2"), ..ours }).contains("another InfiniBand subnet"));
        assert!(refusal(Address { manager: 2.into(), ..ours }).contains("manager has LID 2"));
        assert!(refusal(Address { partition: 0x8001.into(), ..ours }).contains("partition 0x8001"));
        assert!(refusal(Address { mtu: 3, ..ours }).contains("1024"));
        let limited = Address { partition: 0x7fff.into(), ..ours };
        assert!(limited.reaches(&limited).unwrap_err().0.contains("limited"));
        assert!(Address::parse(&[9]).unwrap_err().0.contains("wire version 9"));
    }

    #[test]
    fn roce_reaches_other_subnets_but_knows_its_own() {
        let roce = |ip, subnet_bits| Address { network: 2, gid: gid(ip), subnet_bits, ..example(Service::Rc, 1) };
        let ours = roce("::ffff:10.1.2.3", 96 + 16);
        assert!(ours.same_subnet(&roce("::ffff:10.1.9.9", 96 + 16)));
        assert!(!ours.same_subnet(&roce("::ffff:10.1.9.9", 96 + 24)));
        assert_eq!(ours.reaches(&roce("::ffff:10.2.0.1", 96 + 16)), Ok(()));
        assert!(ours.reaches(&roce("2001:db8::1", 64)).unwrap_err().0.contains("IP versions"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_bytes_parse_or_are_refused(
            noise in prop::collection::vec(any::<u8>(), 0..80),
            changes in prop::collection::vec((0..size_of::<Address>(), any::<u8>()), 0..4),
        ) {
            let ours = example(Service::Dc, 1);
            let mut damaged = ours.as_bytes().to_vec();
            changes.iter().for_each(|&(at, byte)| damaged[at] = byte);
            for bytes in [noise, damaged] {
                if let Ok(theirs) = Address::parse(&bytes) {
                    prop_assert_eq!(theirs.as_bytes(), &bytes[..]);
                    prop_assert_eq!(ours.reaches(&theirs).is_ok(), theirs.reaches(&ours).is_ok());
                    prop_assert_eq!(ours.same_subnet(&theirs), theirs.same_subnet(&ours));
                }
            }
        }
    }
}
