//! The devices, their addresses, and the way from one to another.

use super::qp::Kind;
use super::rules::{Breach, breach, require};
use super::{Card, ContextId};
use crate::abi::*;
use crate::options::DeviceSpec;

/// Mellanox, and its ConnectX-5.
pub const PCI_VENDOR: u32 = 0x15b3;
pub const PCI_DEVICE: u32 = 0x1017;
/// A ConnectX-5 shows each port as a device of its own.
pub const PORT: u8 = 1;
/// Leaves empty entries on both link layers, as real tables do.
pub const GID_TABLE_LEN: u8 = 8;
/// QPNs need all three bytes, and keys all four, so that truncation shows.
const FIRST_QPN: u32 = 0x01_0200;
const FIRST_KEY: u32 = 0x01_0000;
/// RoCE v2 carries a UDP source port in the LID field, from this range up.
const FIRST_UDP_PORT: u16 = 0xc000;
/// Marks RoCE v2 in a CQE.
const OVER_UDP: u8 = 8;
/// Fields of `grh_gid_fl`, as libmlx5's `mlx5_create_ah` fills it.
const AV_HAS_GRH: u32 = 1 << 30;
const AV_GID_INDEX_SHIFT: u32 = 20;

pub struct Device {
    pub name: String,
    pub spec: DeviceSpec,
    pub up: bool,
    index: u8,
    /// Every device counts from the same numbers, so that a QPN or a key alone does not identify a peer.
    pub next_qpn: u32,
    pub next_key: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Gid {
    pub raw: [u8; 16],
    pub roce_v2: bool,
}

impl Gid {
    /// Only IPv4 over RoCE v2 is routed, since every other GID here is link-local or has no IP header.
    fn is_routable(&self) -> bool {
        self.roce_v2 && self.is_ipv4()
    }

    pub fn is_ipv4(&self) -> bool {
        std::net::Ipv6Addr::from(self.raw).to_ipv4_mapped().is_some()
    }
}

impl Device {
    pub fn new(index: u8, spec: DeviceSpec) -> Self {
        Self { name: format!("mlx5_{index}"), up: !spec.down, spec, index, next_qpn: FIRST_QPN, next_key: FIRST_KEY }
    }

    pub fn register_size(&self) -> usize {
        if self.spec.blueflame { crate::host::uar::REGISTER_SIZE } else { 0 }
    }

    /// Its two bytes differ, so that a wrong byte order shows.
    pub fn lid(&self) -> u16 {
        if self.spec.roce { 0 } else { self.spec.lid.unwrap_or(0x4001 + u16::from(self.index)) }
    }

    pub fn mac(&self) -> [u8; 6] {
        [0x02, 0, 0x5e, 0, self.spec.fabric, self.index + 1]
    }

    pub fn guid(&self) -> [u8; 8] {
        let mac = self.mac();
        [mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]]
    }

    /// On RoCE, the order is Linux's: link-local v1 and v2, and then IPv4 v1 and v2.
    pub fn gid(&self, slot: u8) -> Option<Gid> {
        let subnet = if self.spec.roce { 0 } else { u128::from(self.spec.subnet) << 64 };
        let link_local = 0xfe80 << 112 | subnet | u128::from(u64::from_be_bytes(self.guid()));
        let ipv4 = std::net::Ipv4Addr::new(198, 18, self.spec.subnet, self.index + 1).to_ipv6_mapped();
        let raw = match (slot, self.spec.roce) {
            (0, _) | (1, true) => link_local.to_be_bytes(),
            (2 | 3, true) if self.spec.has_ip => ipv4.octets(),
            _ => return None,
        };
        Some(Gid { raw, roce_v2: slot % 2 == 1 })
    }

    fn has_gid(&self, raw: [u8; 16]) -> bool {
        (0..GID_TABLE_LEN).any(|slot| self.gid(slot).is_some_and(|gid| gid.raw == raw))
    }
}

/// An address as a program gave it.
#[derive(Clone, Copy, Default)]
pub struct Address {
    pub lid: u16,
    pub service_level: u8,
    pub traffic_class: u8,
    /// The index of the source GID, and the destination GID.
    pub global: Option<(u8, [u8; 16])>,
    /// Only in a WQE. The kernel finds it for a connected QP.
    pub mac: Option<[u8; 6]>,
}

impl Address {
    pub fn of_qp(path: &ib_uverbs_qp_dest) -> Self {
        let global = (path.is_global != 0).then_some((path.sgid_index, path.dgid));
        Self { lid: path.dlid, service_level: path.sl, traffic_class: path.traffic_class, global, mac: None }
    }

    pub fn of_wqe(av: &mlx5_wqe_av, roce: bool) -> Self {
        let word = u32::from_be(av.grh_gid_fl);
        let is_global = if roce { av.rgid != [0; 16] } else { word & AV_HAS_GRH != 0 };
        let global = is_global.then_some(((word >> AV_GID_INDEX_SHIFT) as u8, av.rgid));
        let (service_level, traffic_class) = (av.stat_rate_sl & 0xf, av.tclass);
        Self { lid: u16::from_be(av.rlid), service_level, traffic_class, global, mac: roce.then_some(av.rmac) }
    }
}

#[derive(Clone, Copy)]
pub struct Route {
    pub from: usize,
    pub to: usize,
    /// As the receiver's CQE has it. On RoCE, the field holds the kind of packet.
    pub service_level: u8,
    /// The source and the destination.
    pub gids: Option<(Gid, Gid)>,
    /// The address also names a port of another fabric, so it is no fault if this one has no use for the packet.
    pub may_stray: bool,
}

impl Route {
    fn is_routable(&self) -> bool {
        self.gids.is_some_and(|(source, _)| source.is_routable())
    }
}

impl Card {
    pub(super) fn spec_of(&self, context: ContextId) -> &DeviceSpec {
        &self.devices[self.contexts[&context].device].spec
    }

    pub(super) fn source_gid(&self, from: usize, address: &Address) -> Result<Option<Gid>, Breach> {
        let device = &self.devices[from];
        let Some((slot, _)) = address.global else {
            require!(!device.spec.grh_required, Grh, "this port needs a GRH, and the address has none");
            return Ok(None);
        };
        device.gid(slot).map(Some).ok_or_else(|| breach!(Grh, "source GID index {slot} is an empty entry"))
    }

    /// Finds the port that an address names. A fabric would drop a packet to nowhere, and say nothing.
    pub(super) fn route(&self, from: usize, address: &Address) -> Result<Route, Breach> {
        let source = self.source_gid(from, address)?;
        let gids = source.zip(address.global).map(|(source, (_, raw))| (source, Gid { raw, ..source }));
        let (roce, lid) = (self.devices[from].spec.roce, address.lid);
        let named = |device: &Device| {
            device.spec.roce == roce
                && (roce || device.lid() == lid)
                && gids.is_none_or(|(_, to)| device.has_gid(to.raw))
        };
        let is_foreign = |device: &usize| self.devices[*device].spec.fabric != self.devices[from].spec.fabric;
        let candidates = (0..self.devices.len()).filter(|&device| named(&self.devices[device]));
        let to = candidates.clone().min_by_key(is_foreign).ok_or_else(|| {
            let gid = gids.map(|(_, to)| format!(" and GID {}", std::net::Ipv6Addr::from(to.raw)));
            breach!(Address, "no port on this link layer has LID {lid:#x}{}", gid.unwrap_or_default())
        })?;
        if let Some((source, target)) = gids {
            require!(source.is_ipv4() == target.is_ipv4(), Address, "one GID is IPv4 and the other IPv6");
            if let Some(mac) = address.mac {
                require!(mac == self.devices[to].mac(), Address, "MAC {mac:02x?} does not go with the GID");
                require!(!source.roce_v2 || lid >= FIRST_UDP_PORT, Address, "UDP source port {lid:#x} is too low");
            }
        }
        let service_level = match source {
            Some(gid) if gid.roce_v2 => {
                OVER_UDP | if gid.is_ipv4() { MLX5_CQE_L3_HDR_TYPE_IPV4 } else { MLX5_CQE_L3_HDR_TYPE_IPV6 } as u8
            }
            _ if roce => MLX5_CQE_L3_HDR_TYPE_NONE as u8,
            _ => address.service_level,
        };
        let may_stray = candidates.filter(is_foreign).any(|other| other != to);
        Ok(Route { from, to, service_level, gids, may_stray })
    }

    /// A QP that has gone is no fault of the sender's, but one that never was, or is of another kind, is.
    pub(super) fn check_destination(&self, route: &Route, qpn: u32, kind: Kind) -> Result<(), Breach> {
        if route.may_stray || !self.is_joined(route) {
            return Ok(());
        }
        let Device { name, next_qpn, .. } = &self.devices[route.to];
        require!((FIRST_QPN..*next_qpn).contains(&qpn), Address, "{name} has never had a QP {qpn:#x}");
        match self.qps.get(&(route.to, qpn)) {
            Some(peer) if peer.kind != kind => Err(breach!(Address, "it is addressed to {peer} of {name}")),
            _ => Ok(()),
        }
    }

    pub(super) fn is_cabled(&self, route: &Route) -> bool {
        self.devices[route.from].up && self.devices[route.to].up && self.is_joined(route)
    }

    /// Whether packets would arrive if both ports were up.
    pub(super) fn is_joined(&self, route: &Route) -> bool {
        let (from, to) = (&self.devices[route.from].spec, &self.devices[route.to].spec);
        from.fabric == to.fabric && (from.subnet == to.subnet || route.is_routable())
    }

    /// Whether the kernel finds a next hop: the port itself, or a router.
    pub(super) fn has_next_hop(&self, route: &Route) -> bool {
        let (from, to) = (&self.devices[route.from].spec, &self.devices[route.to].spec);
        !from.roce || self.is_joined(route) || (from.gateway && from.subnet != to.subnet && route.is_routable())
    }
}
