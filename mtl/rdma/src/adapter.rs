//! An open port: its address, and its address handles for peers.

mod qp_states;

use crate::address::{Address, Gid, Network, WIRE_VERSION};
use crate::settings::GidEntry;
use crate::timeout::PeerTimeout;
use crate::{During, Error, Kind, Limits, Port, Registration, Settings};
use if_addrs::IfAddr;
use rustmx_transport::{PeerName, Unreachable};
use rustmx_verbs_sys::abi::*;
use rustmx_verbs_sys::{AddressHandle, Context, Offloads};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

/// More reads in flight than this gain nothing, since each is long.
const MOST_READS: u32 = 16;

/// A protection domain on one port, with the GID, partition and service level that one transport has chosen there.
#[derive(Clone)]
pub struct Adapter {
    pub kind: Kind,
    pub name: String,
    pub context: Arc<Context>,
    pub limits: Limits,
    pub offloads: Offloads,
    pub registration: Registration,
    pub timeout: PeerTimeout,
    /// The service fills in `qpn`.
    pub address: Address,
    port: u8,
    gid_index: u8,
    partition_index: u16,
    service_level: u8,
    traffic_class: u8,
}

impl Adapter {
    pub fn open(kind: Kind, port: &Port, name: PeerName, settings: &Settings) -> Result<Self, Error> {
        let context = port.context()?;
        let (attributes, offloads) = (&port.attributes, context.offloads());
        port.check_features(settings, &offloads)?;
        let GidEntry { index: gid_index, gid, network } = settings.choose_gid(&port.gids)?;
        let partitions = (0..attributes.pkey_tbl_len)
            .filter_map(|index| Some((index, context.partition_key(port.number, index).ok()?)));
        let (partition_index, partition) = settings.choose_partition(partitions)?;
        let service_level = settings.choose_service_level(network)?;
        let traffic_class = settings.choose_traffic_class(network, port.traffic_class())?;
        // On InfiniBand, another GID or a traffic class has an effect only if packets carry the global header.
        let global = network != Network::InfiniBand
            || attributes.flags & IBV_QPF_GRH_REQUIRED != 0
            || gid_index != 0
            || traffic_class != 0;
        let limits = port.limits();
        let address = Address {
            version: WIRE_VERSION,
            service: kind.service() as u8,
            network: network as u8,
            mtu: attributes.active_mtu.clamp(1, 5) as u8,
            reads: limits.reads.min(MOST_READS) as u8,
            global: global.into(),
            subnet_bits: if network == Network::InfiniBand { 64 } else { subnet_bits(gid) },
            manager: if network == Network::InfiniBand { attributes.sm_lid } else { 0 }.into(),
            lid: attributes.lid.into(),
            partition: partition.into(),
            qpn: 0.into(),
            max_message: limits.message_bytes.max(port.mtu()).into(),
            // The kernel seeds the hasher. The process id tells a forked child from its parent.
            token: RandomState::new().hash_one((name, std::process::id())).into(),
            name: name.0.into(),
            gid,
        };
        let (name, port) = (port.name().to_owned(), port.number);
        Ok(Self {
            kind,
            name,
            context,
            limits,
            offloads,
            registration: settings.registration,
            timeout: PeerTimeout(settings.peer_timeout),
            address,
            port,
            gid_index,
            partition_index,
            service_level,
            traffic_class,
        })
    }

    /// Tells those who ask what has been chosen.
    pub fn announce(self) -> Self {
        let Self { address, gid_index, service_level, traffic_class, .. } = &self;
        tracing::info!(
            "{} on {}: {}, GID {gid_index} ({}), partition {:#06x}, service level {service_level}, \
             traffic class {traffic_class}, MTU {}",
            self.kind.name(),
            self.name,
            address.network(),
            address.gid.ip(),
            address.partition.get(),
            address.mtu_bytes(),
        );
        self
    }

    /// Checks the address that `connect` was given.
    pub fn admit(&self, name: PeerName, bytes: &[u8]) -> Result<Address, Unreachable> {
        let address = Address::parse(bytes).map_err(|error| self.unreachable(error))?;
        self.address.reaches(&address).map_err(|error| self.unreachable(error))?;
        if address.name() != name {
            return Err(self.unreachable(Error("the address is that of another process".into())));
        }
        Ok(address)
    }

    pub fn unreachable(&self, error: Error) -> Unreachable {
        Unreachable(error.on(&self.name).0)
    }

    /// Whether an AV to `peer` may leave out its global part.
    pub fn is_compact_to(&self, peer: &Address) -> bool {
        self.kind.is_mlx5() && self.offloads.compact_avs && self.address.global == 0 && peer.global == 0
    }

    pub fn is_down(&self) -> bool {
        self.context.port(self.port).is_ok_and(|port| port.state != IBV_PORT_ACTIVE)
    }

    /// Words a peer's failure, and blames our own port if that is down.
    pub fn cause(&self, what: &str) -> String {
        let down = self.is_down();
        format!("{} on {}: {what}{}", self.kind.name(), self.name, if down { "; this port is down" } else { "" })
    }

    fn ah_attr(&self, peer: &Address) -> ibv_ah_attr {
        let local =
            ibv_ah_attr { dlid: peer.lid.get(), sl: self.service_level, port_num: self.port, ..Default::default() };
        if self.address.global == 0 && peer.global == 0 {
            return local;
        }
        let (sgid_index, traffic_class) = (self.gid_index, self.traffic_class);
        ibv_ah_attr { is_global: 1, dgid: peer.gid.0, sgid_index, traffic_class, hop_limit: u8::MAX, ..local }
    }

    pub fn handle_for(&self, peer: &Address) -> Result<AddressHandle, Error> {
        AddressHandle::new(&self.context, self.ah_attr(peer)).during(&format!("find a route to {}", peer.gid.ip()))
    }
}

/// The netmask of the interface that has this address, or the usual one if this namespace cannot see it.
fn subnet_bits(gid: Gid) -> u8 {
    const BEFORE_IPV4: u8 = 96;
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    match interfaces.into_iter().map(|interface| interface.addr).find(|address| address.ip() == gid.ip()) {
        Some(IfAddr::V4(address)) => BEFORE_IPV4 + address.prefixlen,
        Some(IfAddr::V6(address)) => address.prefixlen,
        None if gid.ip().is_ipv4() => BEFORE_IPV4 + 24,
        None => 64,
    }
}
