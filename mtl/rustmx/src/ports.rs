//! Chooses the RDMA ports and transports that a rank opens.

use std::cmp::Reverse;

use rustmx_rdma::{Kind, Port, PortState, Rdma, Service};

use crate::router::Place;
use crate::{Error, Settings};

/// Up to this many ranks, a queue pair for each peer fits a card's cache, and RC is the fastest service.
pub const RC_JOB_LIMIT: usize = 256;
/// A message's key must hold one for each rail, and more ports than this outrun a core's memory bandwidth.
pub const MOST_RAILS: usize = 4;

/// The endpoints that were opened, best first, and why others were not.
#[derive(Default)]
pub struct Opened {
    pub endpoints: Vec<(String, Rdma)>,
    pub absences: Vec<String>,
}

/// The ports that the settings allow and that some allowed transport can use, or else why there are none.
pub fn usable(settings: &Settings) -> Result<Result<Vec<Port>, String>, Error> {
    let kinds: Vec<_> = Kind::ALL.into_iter().filter(|kind| settings.allows(kind.name())).collect();
    if kinds.is_empty() {
        return Ok(Err("mtl_rustmx_transports leaves it out".into()));
    }
    let ports = match rustmx_rdma::ports(&settings.rdma) {
        Ok(ports) => named(ports, &settings.devices)?,
        Err(error) => return Ok(Err(error.to_string())),
    };
    let mut refusals = Vec::new();
    let supported = |port: &Port| {
        kinds.iter().any(|&kind| port.supports(kind).map_err(|why| refusals.push(why.to_string())).is_ok())
    };
    let ports: Vec<_> = ports.into_iter().filter(supported).collect();
    refusals.dedup();
    Ok(if ports.is_empty() { Err(refusals.join("; ")) } else { Ok(ports) })
}

pub(crate) fn named(ports: Vec<Port>, devices: &[String]) -> Result<Vec<Port>, Error> {
    let means = |device: &str, port: &Port| {
        let whole_device = port.name().rsplit_once(':').map(|(device, _)| device);
        [Some(port.name()), whole_device].into_iter().flatten().any(|name| name.eq_ignore_ascii_case(device))
    };
    let unknown: Vec<_> = devices.iter().filter(|device| !ports.iter().any(|port| means(device, port))).collect();
    if !unknown.is_empty() {
        let state = |port: &Port| {
            if port.state() == PortState::Active { String::new() } else { format!(" ({})", port.state()) }
        };
        let choices: Vec<_> = ports.iter().map(|port| format!("{}{}", port.name(), state(port))).collect();
        let allowed = format!("this node has no {}; its ports are {}", unknown[0], choices.join(", "));
        // One list may name the cards of several kinds of node.
        if unknown.len() == devices.len() {
            return Err(Error::BadSetting { name: "devices", value: devices.join(","), allowed });
        }
        tracing::warn!("mtl_rustmx_devices: {allowed}");
    }
    Ok(ports
        .into_iter()
        .filter(|port| devices.is_empty() || devices.iter().any(|device| means(device, port)))
        .collect())
}

/// Nearest and fastest first. The ranks of a node take turns among the equally good.
fn rank_ports(ports: &mut Vec<Port>, local_rank: usize) {
    let cpu = rustix::thread::sched_getcpu();
    let merit = |port: &Port| (port.local_cpus().is_none_or(|cpus| cpus.contains(&cpu)), port.rate_mbps());
    ports.sort_by_cached_key(|port| Reverse(merit(port)));
    let best = merit(&ports[0]);
    let equals = ports.iter().take_while(|port| merit(port) == best).count();
    ports[..equals].rotate_left(local_rank % equals);
    ports.truncate(MOST_RAILS);
}

/// In order of preference.
pub fn services(job_size: usize) -> [Service; 3] {
    if job_size <= RC_JOB_LIMIT {
        [Service::Rc, Service::Dc, Service::Ud]
    } else {
        [Service::Dc, Service::Ud, Service::Rc]
    }
}

/// Opens each port's best service, and UD beside it: every card has UD, so any two nodes have a service in common.
pub fn open(mut ports: Vec<Port>, settings: &Settings, place: &Place) -> Opened {
    rank_ports(&mut ports, place.local_rank);
    let mut opened = Opened::default();
    let mut served = vec![false; ports.len()];
    for service in services(place.job_size) {
        for (port, served) in ports.iter().zip(&mut served) {
            // A service that the user lists is wanted even behind a better one, for peers that lack that.
            if *served && service != Service::Ud && settings.transports.is_none() {
                continue;
            }
            // The mlx5 driver comes before plain verbs.
            let kinds = Kind::ALL.into_iter().filter(|kind| kind.service() == service && settings.allows(kind.name()));
            for kind in kinds {
                match Rdma::open(kind, port, place.name, &settings.rdma) {
                    Ok(endpoint) => {
                        tracing::info!(
                            "opened {} on {}, in a job of {} ranks",
                            kind.name(),
                            port.name(),
                            place.job_size
                        );
                        opened.endpoints.push((port.name().into(), endpoint));
                        *served = true;
                        break;
                    }
                    Err(error) => {
                        tracing::info!("no {} on {error}", kind.name());
                        if !opened.absences.contains(&error.to_string()) {
                            opened.absences.push(error.to_string());
                        }
                    }
                }
            }
        }
    }
    opened
}
