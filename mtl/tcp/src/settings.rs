//! What users may choose of TCP.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// `None` allows all.
    pub interfaces: Option<Interfaces>,
    /// `None` leaves the choice to the kernel.
    pub ports: Option<Ports>,
    /// How long a peer may owe an answer. `None` is for ever.
    pub peer_timeout: Option<Duration>,
}

/// Names and CIDR blocks: the only ones to use or, after `^`, those to leave out.
#[derive(Clone, Debug)]
pub struct Interfaces {
    excludes: bool,
    names: Vec<String>,
    blocks: Vec<IpNet>,
}

impl Interfaces {
    pub(crate) fn allows(&self, name: &str, address: IpAddr) -> bool {
        let named = self.names.iter().any(|listed| listed.eq_ignore_ascii_case(name));
        (named || self.blocks.iter().any(|block| block.contains(&address))) != self.excludes
    }
}

impl FromStr for Interfaces {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const ALLOWED: &str = "give auto, or a comma list of names and CIDR blocks such as eth0,10.1.0.0/16, \
                               with ^ in front of the list to leave them out";
        let list = text.strip_prefix('^');
        let mut all = Self { excludes: list.is_some(), names: Vec::new(), blocks: Vec::new() };
        for item in list.unwrap_or(text).split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
        {
            match item.parse().or_else(|_| item.parse::<IpAddr>().map(IpNet::from)) {
                Ok(block) => all.blocks.push(block),
                Err(_) if item.contains(['/', '^']) => return Err(format!("{item:?} is no name or block; {ALLOWED}")),
                Err(_) => all.names.push(item.into()),
            }
        }
        if all.names.is_empty() && all.blocks.is_empty() { Err(ALLOWED.into()) } else { Ok(all) }
    }
}

impl fmt::Display for Interfaces {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let items: Vec<_> = self.names.iter().cloned().chain(self.blocks.iter().map(IpNet::to_string)).collect();
        write!(out, "{}{}", if self.excludes { "^" } else { "" }, items.join(","))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ports(pub RangeInclusive<u16>);

impl FromStr for Ports {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
        match [first, last].map(|port| port.trim().parse()) {
            [Ok(first @ 1..), Ok(last)] if first <= last => Ok(Self(first..=last)),
            _ => {
                Err("give auto, or a range within 1 to 65535 such as 50000-50999, with a port for each rank of a node"
                    .into())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interfaces_go_by_name_block_or_address() {
        let allows = |list: &str, name, ip: &str| list.parse::<Interfaces>().unwrap().allows(name, ip.parse().unwrap());
        assert!(allows("ETH0 , 10.1.0.0/16", "eth0", "192.0.2.1"));
        assert!(allows("eth0,10.1.0.9/16", "ib0", "10.1.2.3"));
        assert!(allows("fd00::1", "ib0", "fd00::1"));
        assert!(!allows("eth0,10.1.0.0/16", "ib0", "10.2.0.1"));
        assert!(!allows("^docker0, lo", "lo", "127.0.0.1"));
        assert!(allows("^ docker0", "eth0", "192.0.2.1"));
        for wrong in ["10.1.0.0/40", "eth0,^eth1", "^", ","] {
            assert!(wrong.parse::<Interfaces>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn ports_are_a_range() {
        assert_eq!("5000 - 5010".parse(), Ok(Ports(5000..=5010)));
        assert_eq!("5000".parse(), Ok(Ports(5000..=5000)));
        for wrong in ["0-10", "6-5", "1-70000", "many"] {
            assert!(wrong.parse::<Ports>().is_err(), "{wrong}");
        }
    }
}
