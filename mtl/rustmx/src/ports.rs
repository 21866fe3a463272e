//! Chooses the RDMA ports and transports that a rank opens.

use std::cmp::Reverse;

use rustmx_rdma::{Kind, Port, PortState, Rdma, Service};

use crate::router::Place;
use crate::{Error, Settings};

/// Up to this many ranks, a queue pair for each peer fits a card's cache, and RC is the fastest service.
pub const RC_JOB_LIMIT: usize = 256;
/// A message's key must hold one for each rail, and more ports than this outrun a core's memory bandwidth.
pub const MOST_RAILS: usize = 4;

/// The endpoints that were opened, best first, and why the first that should have opened did not.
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

/// What a port is worth to this rank. Nearness counts before speed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    near: bool,
    rate: Option<u32>,
}

/// The indices of the ports to open, best first. The ranks of a node take turns among the equally good.
fn choose(merits: &[Merit], local_rank: usize) -> Vec<usize> {
    let mut chosen: Vec<_> = (0..merits.len()).collect();
    chosen.sort_by_key(|&port| Reverse(merits[port]));
    let equals = chosen.iter().take_while(|&&port| merits[port] == merits[chosen[0]]).count();
    chosen[..equals].rotate_left(local_rank % equals);
    chosen.truncate(MOST_RAILS);
    // Rails may be separate fabrics, so two ranks that chose different ones could never meet without one in common.
    let common = (0..merits.len()).min_by_key(|&port| Reverse(merits[port].rate)).expect("there is a port");
    if !chosen.contains(&common) {
        chosen[MOST_RAILS - 1] = common;
    }
    chosen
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
pub fn open(ports: Vec<Port>, settings: &Settings, place: &Place) -> Opened {
    let cpu = rustix::thread::sched_getcpu();
    let merit =
        |port: &Port| Merit { near: port.local_cpus().is_none_or(|cpus| cpus.contains(&cpu)), rate: port.rate_mbps() };
    let merits: Vec<_> = ports.iter().map(merit).collect();
    let ports: Vec<_> = choose(&merits, place.local_rank).into_iter().map(|port| &ports[port]).collect();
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
                        // One cause, such as a low limit, stops every transport on every port, each in its own words.
                        if opened.absences.is_empty() && port.supports(kind).is_ok() {
                            opened.absences.push(format!("no {} on {error}", kind.name()));
                        }
                    }
                }
            }
        }
    }
    // The job goes on, but slower than its ports allow. A node's ranks share their limits, so one speaks for all.
    if let Some(fault) = opened.absences.first().filter(|_| place.spans_nodes && place.local_rank == 0)
        && !opened.endpoints.is_empty()
    {
        tracing::warn!("{fault}. The job goes on with the transports that did open");
    }
    opened
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merits(ports: &[(bool, u32)]) -> Vec<Merit> {
        ports.iter().map(|&(near, rate)| Merit { near, rate: Some(rate) }).collect()
    }

    #[test]
    fn near_ports_come_first_and_then_fast_ones() {
        let ports = merits(&[(false, 200), (true, 25), (true, 100), (true, 100)]);
        assert_eq!([0, 1, 2].map(|rank| choose(&ports, rank)), [[2, 3, 1, 0], [3, 2, 1, 0], [2, 3, 1, 0]]);
    }

    #[test]
    fn every_rank_opens_the_first_of_the_fastest_ports() {
        let mut ports = merits(&[(false, 25), (false, 200), (false, 200)]);
        ports.extend(merits(&[(true, 200); 4]));
        assert_eq!([0, 1].map(|rank| choose(&ports, rank)), [[3, 4, 5, 1], [4, 5, 6, 1]]);
    }
}
