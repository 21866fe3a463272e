//! This host's addresses, and the order in which to try a peer's.

use std::cmp::Reverse;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use if_addrs::{IfAddr, IfOperStatus};
use ipnet::IpNet;

use crate::address::{Address, Stack};
use crate::settings::Interfaces;

#[derive(Clone, Debug)]
pub struct Network {
    pub interface: String,
    pub index: u32,
    /// Our address, and the length of its subnet's prefix.
    pub ours: IpNet,
    pub allowed: bool,
}

/// The best first.
pub struct Networks {
    pub all: Vec<Network>,
    pub stack: Stack,
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl Network {
    pub fn place(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match SocketAddr::new(ip, port) {
            SocketAddr::V6(mut place) if is_link_local(ip) => {
                place.set_scope_id(self.index);
                place.into()
            }
            place => place,
        }
    }

    /// A bridge is mostly a container engine's, though it may be the host's real network.
    fn merit(&self) -> impl Ord + use<> {
        let (folder, ip) = (Path::new("/sys/class/net").join(&self.interface), self.ours.addr());
        let megabits = fs::read_to_string(folder.join("speed")).ok().and_then(|text| text.trim().parse::<u32>().ok());
        (ip.is_loopback(), !is_link_local(ip), !folder.join("bridge").exists(), megabits, ip.is_ipv4())
    }
}

impl Networks {
    pub fn find(choice: Option<&Interfaces>) -> Result<Self, String> {
        let found = if_addrs::get_if_addrs().map_err(|error| format!("cannot list the network interfaces: {error}"))?;
        let is_up = |status| !matches!(status, IfOperStatus::Down | IfOperStatus::LowerLayerDown);
        let network = |found: if_addrs::Interface| {
            let (IfAddr::V4(if_addrs::Ifv4Addr { prefixlen, .. }) | IfAddr::V6(if_addrs::Ifv6Addr { prefixlen, .. })) =
                found.addr;
            let ours = IpNet::new(found.ip(), prefixlen).ok()?;
            let allowed = choice.is_none_or(|choice| choice.allows(&found.name, ours.addr()));
            let index = found.index.unwrap_or(0);
            (found.is_loopback() || is_up(found.oper_status)).then_some(Network {
                interface: found.name,
                index,
                ours,
                allowed,
            })
        };
        let mut all: Vec<_> = found.into_iter().filter_map(network).collect();
        // Nearly every interface has one, and it reaches no further than the others.
        if all.iter().any(|one| one.allowed && !one.ours.addr().is_loopback() && !is_link_local(one.ours.addr())) {
            all.retain(|one| !is_link_local(one.ours.addr()));
        }
        all.sort_by_cached_key(|network| Reverse(network.merit()));
        if !all.iter().any(|network| network.allowed) {
            let list: Vec<_> = all.iter().map(|one| format!("{} ({})", one.interface, one.ours)).collect();
            return Err(match choice {
                Some(choice) if !all.is_empty() => {
                    format!("mtl_rustmx_interfaces is {choice}, which leaves none of this node's: {}", list.join(", "))
                }
                _ => "no network interface is up".into(),
            });
        }
        let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let namespace = fs::read_link("/proc/self/ns/net").unwrap_or_default();
        let hash = blake3::Hasher::new().update(&boot).update(namespace.as_os_str().as_encoded_bytes()).finalize();
        Ok(Self { all, stack: *hash.as_bytes().first_chunk().expect("a hash is longer") })
    }

    /// Those on a subnet of ours come first. One that is also our own would only call this host.
    pub fn ways_to(&self, peer: &Address) -> Result<Vec<SocketAddr>, String> {
        let is_ours = |ip: IpAddr| ip.is_loopback() || self.all.iter().any(|network| network.ours.addr() == ip);
        let allowed = || self.all.iter().filter(|network| network.allowed);
        let mut ways = Vec::new();
        for &place in peer.places.iter().filter(|place| peer.stack == self.stack || !is_ours(place.ip())) {
            if is_link_local(place.ip()) {
                let links = allowed().filter(|network| is_link_local(network.ours.addr()));
                ways.extend(links.map(|network| network.place(place.ip(), place.port())));
            } else {
                ways.push(place);
            }
        }
        ways.sort_by_key(|way| !allowed().any(|network| network.ours.contains(&way.ip())));
        if ways.is_empty() {
            let list: Vec<_> = peer.places.iter().map(|place| place.ip().to_string()).collect();
            return Err(format!(
                "its addresses ({}) all lead to this host or to no link of ours; give both hosts a network in common, \
                 and check mtl_rustmx_interfaces",
                list.join(", ")
            ));
        }
        Ok(ways)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ways(stack: u8, theirs: &[&str]) -> Result<Vec<String>, String> {
        let network =
            |ours: &str| Network { interface: "x".into(), index: 2, ours: ours.parse().unwrap(), allowed: true };
        let all = ["127.0.0.1/8", "10.0.0.1/24", "172.17.0.1/16"].map(network).into();
        let places = theirs.iter().map(|ip| SocketAddr::new(ip.parse().unwrap(), 7)).collect();
        let address = Address { secret: [1; 32], stack: [stack; 8], stood_by: false, places };
        assert_eq!(Address::parse(&address.to_bytes()).as_ref(), Some(&address));
        Ok(Networks { all, stack: [0; 8] }.ways_to(&address)?.iter().map(|way| way.ip().to_string()).collect())
    }

    #[test]
    fn a_shared_subnet_comes_first_and_our_own_address_never() {
        let theirs = ["127.0.0.1", "192.0.2.2", "fd00::2", "10.0.0.2", "172.17.0.1"];
        assert_eq!(ways(1, &theirs).unwrap(), ["10.0.0.2", "192.0.2.2", "fd00::2"]);
        assert!(ways(1, &["127.0.0.1", "172.17.0.1"]).unwrap_err().contains("(127.0.0.1, 172.17.0.1)"));
    }

    #[test]
    fn a_neighbour_is_called_over_loopback() {
        assert_eq!(ways(0, &["127.0.0.1", "10.0.0.1"]).unwrap(), ["127.0.0.1", "10.0.0.1"]);
    }
}
