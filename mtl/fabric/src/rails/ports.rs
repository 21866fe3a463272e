//! Chooses the RDMA ports and transports that a rank opens.

use std::cmp::Reverse;

use rustmx_rdma::{Kind, Port, PortState, Rdma, Scout, Service};
use rustmx_transport::Transport;

use crate::options::{LEFT_OUT, OpenError, Opening, Options, Place};

/// Up to this many ranks, a queue pair for each peer fits a card's cache, and RC is the fastest service.
const RC_JOB_LIMIT: usize = 256;
/// The most RC queue pairs that a node's ranks may need between them. Each takes four commands of the card's firmware,
/// so many more would hold up the first all-to-all.
const RC_NODE_LIMIT: usize = 4096;
/// A message's key must hold one for each rail, and more ports than this outrun a core's memory bandwidth.
pub const MOST_RAILS: usize = 4;

/// The interfaces that were opened, best first, and why the first that should have opened did not.
#[derive(Default)]
pub struct Opened {
    pub ports: Vec<Port>,
    /// Each with its index in `ports`.
    pub interfaces: Vec<(usize, Rdma)>,
    pub scout: Option<Scout>,
    pub absences: Vec<String>,
}

/// The ports that the settings allow and that some allowed transport can use, or else why there are none.
pub fn usable(options: &Options) -> Opening<Vec<Port>> {
    let kinds: Vec<_> = Kind::ALL.into_iter().filter(|kind| options.allows(kind.name())).collect();
    if kinds.is_empty() {
        return Ok(Err(LEFT_OUT.into()));
    }
    let ports = match rustmx_rdma::ports(&options.rdma) {
        Ok(ports) => named(ports, &options.devices)?,
        Err(error) => return Ok(Err(error.to_string())),
    };
    let mut refusals = Vec::new();
    let supported = |port: &Port| {
        kinds.iter().any(|&kind| port.supports(kind).map_err(|why| refusals.push(why.to_string())).is_ok())
    };
    let ports: Vec<_> = ports.into_iter().filter(supported).collect();
    // A feature that was asked for is never done without in silence.
    ports
        .iter()
        .try_for_each(|port| port.offers(&options.rdma))
        .map_err(|why| OpenError::Unavailable(why.to_string()))?;
    refusals.dedup();
    Ok(if ports.is_empty() { Err(refusals.join("; ")) } else { Ok(ports) })
}

/// Whether the options leave this node a way to reach others. A wrong one counts, so that opening goes on to report it.
pub fn has_network(options: &Options) -> bool {
    usable(options).map_or(true, |ports| ports.is_ok())
}

/// Every port, and whether the options allow it; or else why there are none.
pub fn all_ports(options: &Options) -> Opening<Vec<(Port, bool)>> {
    let all = match rustmx_rdma::ports(&options.rdma) {
        Ok(all) => all,
        Err(why) => return Ok(Err(why.to_string())),
    };
    let named = named(all.clone(), &options.devices)?;
    Ok(Ok(all.iter().map(|port| (port.clone(), named.iter().any(|named| named.name() == port.name()))).collect()))
}

fn named(ports: Vec<Port>, devices: &[String]) -> Result<Vec<Port>, OpenError> {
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
            return Err(OpenError::Devices { value: devices.join(","), allowed });
        }
        tracing::warn!("mtl_rustmx_devices: {allowed}");
    }
    Ok(ports
        .into_iter()
        .filter(|port| devices.is_empty() || devices.iter().any(|device| means(device, port)))
        .collect())
}

/// Whether a port or pair is worth using beside the best. Each is whether it is routable, and its rate.
/// One under half the rate would add little, and is most likely a management network, which drops packets.
pub fn is_fast((routable, mbps): (bool, u32), best: (bool, u32)) -> bool {
    routable == best.0 && mbps >= best.1.div_ceil(2)
}

/// What a port is worth to this rank.
#[derive(Clone, Copy)]
struct Merit {
    routable: bool,
    mbps: u32,
    near: bool,
}

/// The indices of the ports to open, best first. Nearness counts only among the fast, and the ranks of a node take
/// turns among the equally good. Slow ports are for peers that the fast ones do not reach.
fn choose(merits: &[Merit], local_rank: usize) -> Vec<usize> {
    let speed = |port: usize| (merits[port].routable, merits[port].mbps);
    let common = (0..merits.len()).min_by_key(|&port| Reverse(speed(port))).expect("there is a port");
    let worth = |port: usize| {
        let fast = is_fast(speed(port), speed(common));
        (fast, fast && merits[port].near, speed(port))
    };
    let mut chosen: Vec<_> = (0..merits.len()).collect();
    chosen.sort_by_key(|&port| Reverse(worth(port)));
    let equals = chosen.iter().take_while(|&&port| worth(port) == worth(chosen[0])).count();
    chosen[..equals].rotate_left(local_rank % equals);
    chosen.truncate(MOST_RAILS);
    // Rails may be separate fabrics, so two ranks that chose different ones could never meet without one in common.
    if !chosen.contains(&common) {
        chosen[MOST_RAILS - 1] = common;
    }
    chosen
}

/// The services in order of preference, and the one besides UD that is opened even behind a better.
fn services(place: &Place) -> ([Service; 3], Option<Service>) {
    if place.job_size > RC_JOB_LIMIT {
        ([Service::Dc, Service::Ud, Service::Rc], None)
    } else if place.local_size * place.job_size.saturating_sub(place.local_size) > RC_NODE_LIMIT {
        // A node of the job that has fewer ranks opens only RC.
        ([Service::Dc, Service::Rc, Service::Ud], Some(Service::Rc))
    } else {
        ([Service::Rc, Service::Dc, Service::Ud], None)
    }
}

/// Opens each port's best service, and UD beside it: every card has UD, so any two nodes have a service in common.
pub fn open(ports: Vec<Port>, options: &Options, place: &Place) -> Opened {
    rustmx_rdma::expect_peers(place.job_size.saturating_sub(1));
    if place.memory_hooks.map(rustmx_memory::watch_memory_hooks) == Some(false) {
        tracing::warn!(
            "Open MPI's memory hooks do not work here, so registrations cannot be kept: messages under 1 MiB are copied, \
             and longer ones are registered each time. Check that `ompi_info` lists the memory and patcher components"
        );
    }
    let cpu = rustix::thread::sched_getcpu();
    let merit = |port: &Port| Merit {
        routable: !port.is_link_local(&options.rdma),
        mbps: port.assumed_mbps(),
        near: port.local_cpus().is_none_or(|cpus| cpus.contains(&cpu)),
    };
    let merits: Vec<_> = ports.iter().map(merit).collect();
    let ports: Vec<_> = choose(&merits, place.local_rank).into_iter().map(|port| &ports[port]).collect();
    let shared: Vec<_> = ports.iter().map(|port| port.shared()).collect();
    let mut opened = Opened::default();
    let mut served = vec![false; ports.len()];
    let (services, spare) = services(place);
    for service in services {
        for (index, served) in served.iter_mut().enumerate() {
            let is_extra = *served && service != Service::Ud;
            // A service that the user lists is wanted even behind a better one, for peers that lack that.
            if is_extra && options.transports.is_none() && spare != Some(service) {
                continue;
            }
            let port = if is_extra { ports[index] } else { &shared[index] };
            // The mlx5 driver comes before plain verbs.
            let kinds = Kind::ALL.into_iter().filter(|kind| kind.service() == service && options.allows(kind.name()));
            for kind in kinds {
                match Rdma::open(kind, port, place.name, &options.rdma) {
                    Ok(interface) => {
                        tracing::info!(
                            "opened {} on {}, in a job of {} ranks",
                            kind.name(),
                            port.name(),
                            place.job_size
                        );
                        opened.interfaces.push((index, interface));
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
    let best = opened.interfaces.first_mut().filter(|_| options.rdma.tag_offload && place.local_rank == 0);
    if let Some((_, best)) = best
        && best.tag_offload().is_none()
    {
        tracing::warn!(
            "mtl_rustmx_tag_offload has no effect, since only rc_mlx5 has it and this node uses {}{}",
            best.kind().name(),
            opened.absences.first().map_or(String::new(), |fault| format!(": {fault}")),
        );
    }
    // A rank with one port has no choice to make, but its peers on other nodes may have.
    if !opened.interfaces.is_empty() && (ports.len() > 1 || place.spans_nodes) {
        opened.open_scout(shared, &served, options, place);
    } else {
        opened.ports = shared;
    }
    // The job goes on, but slower than its ports allow. A node's ranks share their limits, so one speaks for all.
    if let Some(fault) = opened.absences.first().filter(|_| place.spans_nodes && place.local_rank == 0)
        && !opened.interfaces.is_empty()
    {
        tracing::warn!("{fault}. The job goes on with the transports that did open");
    }
    opened
}

impl Opened {
    /// Leaves out the ports on which nothing has opened, since the scout would fail there too.
    fn open_scout(&mut self, ports: Vec<Port>, served: &[bool], options: &Options, place: &Place) {
        self.ports = ports.into_iter().zip(served).filter(|(_, served)| **served).map(|(port, _)| port).collect();
        for (port, _) in &mut self.interfaces {
            *port = served[..*port].iter().filter(|served| **served).count();
        }
        match Scout::open(&self.ports, place.name, &options.rdma) {
            Ok(scout) => self.scout = Some(scout),
            Err(error) => self.absences.push(format!("ports will be paired untried, for want of a scout on {error}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merits(ports: &[(bool, u32)]) -> Vec<Merit> {
        ports.iter().map(|&(near, rate)| Merit { routable: true, mbps: rate, near }).collect()
    }

    #[test]
    fn near_ports_come_first_among_the_fast() {
        let ports = merits(&[(false, 200), (true, 25), (true, 100), (true, 100)]);
        assert_eq!([0, 1, 2].map(|rank| choose(&ports, rank)), [[2, 3, 0, 1], [3, 2, 0, 1], [2, 3, 0, 1]]);
    }

    #[test]
    fn ports_with_no_ip_address_do_not_crowd_out_one_that_has() {
        let mut ports = vec![Merit { routable: false, mbps: 400, near: true }; 4];
        ports.extend(merits(&[(false, 25)]));
        assert_eq!(choose(&ports, 1), [4, 0, 1, 2]);
    }

    #[test]
    fn every_rank_opens_the_first_of_the_fastest_ports() {
        let mut ports = merits(&[(false, 25), (false, 200), (false, 200)]);
        ports.extend(merits(&[(true, 200); 4]));
        assert_eq!([0, 1].map(|rank| choose(&ports, rank)), [[3, 4, 5, 1], [4, 5, 6, 1]]);
    }
}
