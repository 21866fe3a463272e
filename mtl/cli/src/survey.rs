//! What a node has. The field names are those of `info --json`, and so are kept for ever.

mod limits;

use std::collections::BTreeSet;

use anyhow::Result;
use rustmx_fabric::{Place, Transports};
use rustmx_rdma::{Feature, Kind};
use rustmx_transport::{Lane, PeerId, PeerName, Transport as _};
use serde::{Deserialize, Serialize};
use tabwriter::Alignment;

use crate::output::{size, table};
use crate::settings::Choices;

#[derive(Serialize, Deserialize)]
pub struct Node {
    pub node: String,
    pub kernel: String,
    pub libraries: BTreeSet<String>,
    pub ports: Vec<Port>,
    /// Those that TCP may use, each with its address.
    pub interfaces: Vec<String>,
    pub transports: Vec<Transport>,
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Port {
    name: String,
    state: String,
    link_layer: String,
    megabits_per_second: Option<u32>,
    mtu_bytes: u32,
    max_queue_pairs: u32,
    max_queue_depth: u32,
    max_read_bytes: u32,
    features: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Transport {
    pub name: String,
    pub port: Option<String>,
    /// Why it is unavailable, and the remedy.
    pub problem: Option<String>,
    pub eager_bytes: Option<u32>,
}

pub fn is_rdma(transport: &str) -> bool {
    kind(transport).is_some()
}

fn kind(transport: &str) -> Option<Kind> {
    Kind::ALL.into_iter().find(|kind| kind.name() == transport)
}

impl Node {
    /// Finds what should work, without opening any transport.
    pub fn survey(choices: &Choices) -> Result<Self> {
        let options = choices.parse()?.fabric;
        let ports = rustmx_fabric::all_ports(&options)?;
        let mut transports = Vec::new();
        for name in rustmx_fabric::transport_names() {
            let mut add = |port: Option<&str>, problem: Option<String>| {
                transports.push(Transport {
                    name: name.into(),
                    port: port.map(Into::into),
                    problem,
                    eager_bytes: None,
                });
            };
            match (kind(name), &ports) {
                _ if !options.allows(name) => {
                    add(None, Some("mtl_rustmx_transports leaves it out".into()));
                }
                (None, _) => add(None, None),
                (Some(_), Err(why)) => add(None, Some(why.clone())),
                (Some(kind), Ok(ports)) => ports.iter().for_each(|(port, named)| {
                    let problem = if *named {
                        port.supports(kind).and_then(|()| port.offers(&options.rdma)).err().map(|why| why.to_string())
                    } else {
                        Some(format!("{}: mtl_rustmx_devices leaves it out", port.name()))
                    };
                    add(Some(port.name()), problem);
                }),
            }
        }
        let ports: Vec<_> = ports.iter().flatten().map(|(port, _)| Port::of(port)).collect();
        let uname = rustix::system::uname();
        let kernel = [uname.sysname(), uname.release(), uname.machine()].map(|word| word.to_string_lossy()).join(" ");
        let warnings = limits::warnings(!ports.is_empty());
        let (node, interfaces) = (rustmx_fabric::node_name(), rustmx_fabric::Tcp::interfaces(&options.tcp));
        Ok(Self { node, kernel, libraries: libraries(), ports, interfaces, transports, warnings })
    }

    /// Opens each transport that should work, to learn its limits or its problem.
    pub fn open_each(&mut self, choices: &Choices) {
        for transport in self.transports.iter_mut().filter(|transport| transport.problem.is_none()) {
            match lane(&choices.only(&transport.name, transport.port.as_deref()), &self.node) {
                Ok(lane) => transport.eager_bytes = Some(lane.eager_limit),
                Err(error) => transport.problem = Some(error.to_string()),
            }
        }
    }

    pub fn has(&self, port: Option<&str>, feature: Feature) -> bool {
        self.ports.iter().any(|ours| Some(&*ours.name) == port && ours.has(feature))
    }

    /// All but its transports and warnings.
    pub fn describe(&self) -> String {
        let libraries = self.libraries.iter().map(|library| format!("  library\t{library}"));
        let rows: Vec<_> = libraries.chain(self.ports.iter().map(Port::row)).collect();
        let rows = if rows.is_empty() { "  no RDMA library is loaded".into() } else { table(rows, Alignment::Left) };
        let interfaces: String = self.interfaces.iter().map(|interface| format!("\n  interface {interface}")).collect();
        format!("Node {}, {}\n{rows}{interfaces}", self.node, self.kernel)
    }
}

impl Port {
    fn of(port: &rustmx_rdma::Port) -> Self {
        let limits = port.limits();
        Self {
            name: port.name().into(),
            state: port.state().to_string(),
            link_layer: port.link_layer().to_string(),
            megabits_per_second: port.rate_mbps(),
            mtu_bytes: port.mtu(),
            max_queue_pairs: limits.queue_pairs,
            max_queue_depth: limits.queue_depth,
            max_read_bytes: limits.message_bytes,
            features: port.features().iter().map(Feature::to_string).collect(),
        }
    }

    fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature.to_string())
    }

    fn row(&self) -> String {
        let Self { name, state, link_layer, mtu_bytes, max_queue_pairs, max_queue_depth, .. } = self;
        let rate = self.megabits_per_second.map(|rate| format!(", {} Gb/s", f64::from(rate) / 1e3)).unwrap_or_default();
        let features = |has: bool| {
            let names = Feature::ALL.into_iter().filter(|&one| self.has(one) == has).map(|one| one.to_string());
            let names = names.collect::<Vec<_>>().join(", ");
            if names.is_empty() { names } else { format!("\n\t{} {names}", if has { "has" } else { "lacks" }) }
        };
        format!(
            "  {name}\t{state}, {link_layer}{rate}, MTU {mtu_bytes}; up to {max_queue_pairs} queue pairs of \
             {max_queue_depth} requests, and {} a read{}{}",
            size(self.max_read_bytes.into()),
            features(true),
            features(false),
        )
    }
}

/// A transport tells its thresholds only for a peer, so we are our own.
fn lane(choices: &Choices, node: &str) -> Result<Lane> {
    let place = Place { spans_nodes: true, ..Place::new(PeerName(0), node, 2) };
    let mut transports = Transports::open(&choices.parse()?.fabric, &place)?;
    Ok(transports.connect(PeerId(0), place.name, &transports.address())?)
}

/// The files that the loader chose, whose names carry their versions.
fn libraries() -> BTreeSet<String> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    files.filter(|file| file.contains("/libibverbs.so") || file.contains("/libmlx5.so")).map(Into::into).collect()
}
