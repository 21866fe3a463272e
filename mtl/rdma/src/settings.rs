//! What users may choose, and what is chosen for them if they do not.

use crate::Error;
use crate::address::{FULL_MEMBER, Gid, Network};
use std::path::PathBuf;
use std::time::Duration;

/// `None` leaves a choice to rustmx. A wrong value is reported when a transport opens.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The folder of `libibverbs.so.1` and `libmlx5.so.1`.
    pub library_dir: Option<PathBuf>,
    pub gid_index: Option<u32>,
    pub service_level: Option<u32>,
    pub traffic_class: Option<u32>,
    /// With or without the membership bit.
    pub partition_key: Option<u32>,
    /// How long a peer that owes an answer may stay silent before it is given up. `None` waits for ever.
    pub peer_timeout: Option<Duration>,
    pub registration: Registration,
    /// Whether `rc_mlx5` has the card match tags.
    pub tag_offload: bool,
}

/// How the card is given users' memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Registration {
    /// Pinned where that can serve, and otherwise on demand if the card can.
    #[default]
    Auto,
    Pinned,
    OnDemand,
}

/// One entry of a port's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub index: u8,
    pub gid: Gid,
    pub network: Network,
}

impl Settings {
    /// By default, the entry that is likeliest to be routable. Tables differ between nodes, so indices mean nothing.
    pub(crate) fn choose_gid(&self, table: &[GidEntry]) -> Result<GidEntry, Error> {
        if table.is_empty() {
            return Err(Error("it has no GID; on RoCE, give its network interface an IP address".into()));
        }
        let chosen = match self.gid_index {
            Some(index) => table.iter().find(|entry| u32::from(entry.index) == index),
            None => table.iter().min_by_key(|entry| match entry.network {
                Network::InfiniBand => (false, false, false),
                network => (network == Network::RoceV1, entry.gid.is_link_local(), entry.gid.ip().is_ipv6()),
            }),
        };
        chosen.copied().ok_or_else(|| {
            let choices = table.iter().map(|entry| format!("{} ({}, {})", entry.index, entry.network, entry.gid.ip()));
            wrong("GID index", self.gid_index.unwrap_or(0), &choices.collect::<Vec<_>>().join(", "))
        })
    }

    /// Returns an index and its key. By default, the first full membership, or else the first limited one.
    pub(crate) fn choose_partition(&self, table: impl Iterator<Item = (u16, u16)>) -> Result<(u16, u16), Error> {
        let wanted = |key: u16| self.partition_key.is_none_or(|typed| (typed ^ u32::from(key)) & !0x8000 == 0);
        let mut seen = Vec::new();
        for (index, key) in table.filter(|(_, key)| key & !FULL_MEMBER != 0) {
            if wanted(key) && key & FULL_MEMBER != 0 {
                return Ok((index, key));
            }
            seen.push((index, key));
        }
        seen.iter().copied().find(|&(_, key)| wanted(key)).ok_or_else(|| match self.partition_key {
            Some(typed) if !seen.is_empty() => {
                let choices: Vec<_> = seen.iter().map(|(_, key)| format!("{key:#06x}")).collect();
                wrong("partition key", format!("{typed:#06x}"), &choices.join(", "))
            }
            _ => Error("it belongs to no partition; check the subnet manager's partitions".into()),
        })
    }

    pub(crate) fn choose_service_level(&self, network: Network) -> Result<u8, Error> {
        // On Ethernet it is the three-bit priority.
        up_to(if network == Network::InfiniBand { 15 } else { 7 }, "service level", self.service_level.unwrap_or(0))
    }

    /// `of_site` is the class that has been set for the whole port, if any.
    pub(crate) fn choose_traffic_class(&self, network: Network, of_site: Option<u8>) -> Result<u8, Error> {
        // DSCP 26 with ECN, which lossless RoCE networks commonly give to RDMA.
        let usual = if network == Network::RoceV2 { of_site.unwrap_or(106) } else { 0 };
        up_to(u8::MAX, "traffic class", self.traffic_class.unwrap_or(usual.into()))
    }
}

fn up_to(most: u8, setting: &str, value: u32) -> Result<u8, Error> {
    u8::try_from(value)
        .ok()
        .filter(|&value| value <= most)
        .ok_or_else(|| wrong(setting, value, &format!("0 to {most}")))
}

fn wrong(setting: &str, value: impl std::fmt::Display, choices: &str) -> Error {
    Error(format!("it has no {setting} {value}; the choices are {choices}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use Network::*;

    fn table(entries: &[(Network, &str)]) -> Vec<GidEntry> {
        let gid = |text: &str| Gid(text.parse::<std::net::Ipv6Addr>().unwrap().octets());
        (0..).zip(entries).map(|(index, &(network, text))| GidEntry { index, gid: gid(text), network }).collect()
    }

    #[test]
    fn the_default_gid_is_the_most_routable() {
        let mut entries = table(&[
            (RoceV1, "fe80::1"),
            (RoceV1, "::ffff:10.0.0.1"),
            (RoceV2, "fe80::1"),
            (RoceV2, "::ffff:169.254.0.1"),
            (RoceV2, "2001:db8::1"),
            (RoceV2, "::ffff:10.0.0.1"),
        ]);
        while let Some(best) = entries.last().copied() {
            assert_eq!(Settings::default().choose_gid(&entries), Ok(best));
            entries.pop();
        }
        assert!(Settings::default().choose_gid(&[]).unwrap_err().0.contains("IP address"));
    }

    #[test]
    fn a_wrong_value_lists_the_choices() {
        let all = Some(256);
        let settings = Settings {
            gid_index: all,
            service_level: Some(8),
            traffic_class: all,
            partition_key: all,
            ..Settings::default()
        };
        let gids = table(&[(RoceV1, "fe80::1"), (RoceV2, "::ffff:10.0.0.1")]);
        assert_eq!(
            settings.choose_gid(&gids).unwrap_err().0,
            "it has no GID index 256; the choices are 0 (RoCE v1, fe80::1), 1 (RoCE v2, 10.0.0.1)"
        );
        assert_eq!(
            settings.choose_partition([(0, 0xffff), (1, 0), (2, 0x12)].into_iter()).unwrap_err().0,
            "it has no partition key 0x0100; the choices are 0xffff, 0x0012"
        );
        assert_eq!(settings.choose_service_level(InfiniBand), Ok(8));
        assert!(settings.choose_service_level(RoceV2).unwrap_err().0.ends_with("0 to 7"));
        assert!(settings.choose_traffic_class(RoceV2, Some(96)).unwrap_err().0.ends_with("0 to 255"));
    }

    #[test]
    fn a_full_membership_is_preferred() {
        let choose = |partition_key| {
            let table = [(0, 0x7fff), (1, 0x8000), (2, 0x0005), (3, 0x8005)];
            Settings { partition_key, ..Settings::default() }.choose_partition(table.into_iter()).ok()
        };
        assert_eq!(choose(None), Some((3, 0x8005)));
        assert_eq!(choose(Some(5)), Some((3, 0x8005)));
        assert_eq!(choose(Some(0xffff)), Some((0, 0x7fff)));
        assert_eq!(choose(Some(0x1_0005)), None);
    }
}
