//! The ports of this machine, and what each can do.

use crate::address::{Gid, Network};
use crate::settings::GidEntry;
use crate::{During, Error, Kind, Service, Settings, lock};
use derive_more::Display;
use rustmx_verbs_sys::abi::*;
use rustmx_verbs_sys::{CompletionQueue, Context, Device, Library, QueuePair, QueuePairSpec};
use std::sync::{Arc, Mutex, OnceLock, Weak};

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
#[display(rename_all = "lowercase")]
pub enum PortState {
    Down,
    #[display("waiting for a subnet manager")]
    Waiting,
    Active,
}

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
pub enum LinkLayer {
    InfiniBand,
    Ethernet,
}

/// What the device reports that it can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub queue_pairs: u32,
    pub queue_depth: u32,
    pub completions: u32,
    /// Zero without shared receive queues.
    pub shared_receives: u32,
    /// Remote reads in flight on one queue pair, in either direction.
    pub reads: u32,
    pub message_bytes: u32,
    pub registration_bytes: u64,
}

/// One port of one device, as it was when [`ports`] looked. It holds no kernel resource.
#[derive(Clone, derive_more::Debug)]
#[debug("{name}")]
pub struct Port {
    pub(crate) device: Device,
    pub(crate) number: u8,
    pub(crate) attributes: ibv_port_attr,
    /// Empty unless it is active.
    pub(crate) gids: Vec<GidEntry>,
    pub(crate) place: u8,
    name: String,
    limits: Limits,
    dc_support: OnceLock<Result<(), Error>>,
    /// A context of the open device that its transports share, if they are to.
    shared: Option<Arc<Mutex<Weak<Context>>>>,
}

/// Every port, usable or not, in the order of their names. The list is never empty.
pub fn ports(settings: &Settings) -> Result<Vec<Port>, Error> {
    let library = Library::load(settings.library_dir.as_deref()).map_err(|error| {
        Error(format!("cannot load libibverbs ({error}); install rdma-core, or name the folder that holds it"))
    })?;
    let devices = match Device::all(library) {
        // The kernel has no verbs at all.
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Vec::new(),
        devices => devices.during("list RDMA devices")?,
    };
    let (mut ports, mut troubles) = (Vec::new(), Vec::new());
    for device in devices {
        match ports_of(&device) {
            Ok(more) => ports.extend(more),
            Err(error) => troubles.push(error.on(&device.name()).0),
        }
    }
    if ports.is_empty() {
        let none = "libibverbs finds no RDMA device; if there is a card, load its driver and ib_uverbs, \
            install rdma-core's providers, and give a container /dev/infiniband";
        return Err(Error(if troubles.is_empty() { none.into() } else { troubles.join("; ") }));
    }
    for trouble in troubles {
        tracing::info!("{trouble}");
    }
    ports.sort_by(|one, other| (one.name.len(), &one.name).cmp(&(other.name.len(), &other.name)));
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let alike = ports.iter_mut().filter(|port| port.link_layer() == link_layer);
        alike.zip(0..=u8::MAX).for_each(|(port, place)| port.place = place);
    }
    Ok(ports)
}

fn ports_of(device: &Device) -> Result<Vec<Port>, Error> {
    let context = Context::open(device).during("open the device")?;
    let card = context.attributes().during("query the device")?;
    let port = |number| {
        let attributes = context.port(number).during("query a port")?;
        let limits = Limits {
            queue_pairs: card.max_qp,
            queue_depth: card.max_qp_wr,
            completions: card.max_cqe,
            shared_receives: if card.max_srq == 0 { 0 } else { card.max_srq_wr },
            reads: card.max_qp_rd_atom.min(card.max_qp_init_rd_atom),
            message_bytes: attributes.max_msg_sz,
            registration_bytes: card.max_mr_size,
        };
        let name = format!("{}:{number}", device.name());
        let (device, gids, dc_support) = (device.clone(), Vec::new(), OnceLock::new());
        let port = Port { device, number, attributes, gids, place: 0, name, limits, dc_support, shared: None };
        Ok(if port.state() == PortState::Active { Port { gids: gid_table(&context, &port), ..port } } else { port })
    };
    (1..=card.phys_port_cnt).map(port).collect()
}

fn gid_table(context: &Context, port: &Port) -> Vec<GidEntry> {
    let entry = |index| {
        let gid = Gid(context.gid(port.number, index)?);
        let network = match port.link_layer() {
            LinkLayer::InfiniBand => Network::InfiniBand,
            // A kernel that does not tell the type has only version 1.
            LinkLayer::Ethernet => match port.read_sysfs(&format!("ports/{}/gid_attrs/types/{index}", port.number)) {
                Some(kind) if kind == "RoCE v2" => Network::RoceV2,
                _ => Network::RoceV1,
            },
        };
        Some(GidEntry { index, gid, network })
    };
    (0..=u8::MAX).take(port.attributes.gid_tbl_len as usize).filter_map(entry).collect()
}

impl Port {
    /// Such as `mlx5_0:1`.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn state(&self) -> PortState {
        match self.attributes.state {
            IBV_PORT_ACTIVE => PortState::Active,
            IBV_PORT_INIT | IBV_PORT_ARMED => PortState::Waiting,
            _ => PortState::Down,
        }
    }

    pub fn link_layer(&self) -> LinkLayer {
        if self.attributes.link_layer == IBV_LINK_LAYER_ETHERNET { LinkLayer::Ethernet } else { LinkLayer::InfiniBand }
    }

    /// The nominal rate in megabits a second.
    pub fn rate_mbps(&self) -> Option<u32> {
        // Each is a one-bit code: widths 1, 4, 8, 12 and 2, and speeds from SDR to NDR.
        let width = [1, 4, 8, 12, 2].get(self.attributes.active_width.trailing_zeros() as usize)?;
        let speeds = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
        Some(width * speeds.get(self.attributes.active_speed.trailing_zeros() as usize)?)
    }

    /// The rate by which ports are compared. One that has no code here is more likely new than slow.
    pub fn assumed_mbps(&self) -> u32 {
        self.rate_mbps().unwrap_or(100_000)
    }

    /// Whether it is a RoCE port that would use an address which no router passes, as one with no IP address does.
    pub fn is_link_local(&self, settings: &Settings) -> bool {
        let chosen = settings.choose_gid(&self.gids);
        self.link_layer() == LinkLayer::Ethernet && chosen.is_ok_and(|entry| entry.gid.is_link_local())
    }

    /// The class that the site has set for all of the port's traffic, in a file that NVIDIA's drivers have.
    pub(crate) fn traffic_class(&self) -> Option<u8> {
        global_class(&self.read_sysfs(&format!("tc/{}/traffic_class", self.number))?)
    }

    /// In bytes.
    pub fn mtu(&self) -> u32 {
        128 << self.attributes.active_mtu.clamp(1, 5)
    }

    /// The CPUs nearest the device, in rising order.
    pub fn local_cpus(&self) -> Option<Vec<usize>> {
        cpus_in_mask(&self.read_sysfs("device/local_cpus")?)
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Says why `kind` cannot run here, and what to do about it.
    pub fn supports(&self, kind: Kind) -> Result<(), Error> {
        let reason = if !self.device.speaks_infiniband() {
            "it is neither InfiniBand nor RoCE, which rustmx needs; iWARP and EFA are not supported".into()
        } else if self.state() == PortState::Down {
            "the port is down; check its cable and switch, and on RoCE its network interface".into()
        } else if self.state() == PortState::Waiting {
            "the port is not active; start a subnet manager, such as opensm".into()
        } else if kind.is_mlx5() && !cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
            "the mlx5 transports run on x86-64 and aarch64 only; use rc_verbs or ud_verbs".into()
        } else if let Some(error) = self.device.library().mlx5_error().filter(|_| kind.is_mlx5()) {
            format!("cannot load libmlx5 ({error}); install rdma-core's providers, or use rc_verbs or ud_verbs")
        } else if kind.is_mlx5() && !self.device.is_mlx5() {
            "it is not an mlx5 device; use rc_verbs or ud_verbs".into()
        } else if kind.service() != Service::Ud && self.limits.shared_receives == 0 {
            "it has no shared receive queues; use ud_verbs".into()
        } else if kind.service() == Service::Dc {
            return self.dc_support.get_or_init(|| self.try_dc().map_err(|error| error.on(&self.name))).clone();
        } else {
            return Ok(());
        };
        Err(Error(reason).on(&self.name))
    }

    /// The same port, whose transports will share one open device and so its doorbell pages.
    ///
    /// Open at most one of RC and DC on it, and then UD and the scout. Their threads ring doorbells at the same time,
    /// and only that few queue pairs are sure of a register each.
    pub fn shared(&self) -> Self {
        // These change how many registers libmlx5 gives out.
        let resized =
            ["MLX5_TOTAL_UUARS", "MLX5_NUM_LOW_LAT_UUARS"].iter().any(|name| std::env::var_os(name).is_some());
        Self { shared: (!resized).then(Arc::default), ..self.clone() }
    }

    /// Queue pairs that keep a doorbell register each for UD and the scout. A device gives its first four one to
    /// themselves, which DC's initiators, or the QPs of a tag list, would otherwise take.
    pub(crate) fn reserve_registers(&self, context: &Arc<Context>) -> Result<Vec<Arc<QueuePair>>, Error> {
        if self.shared.is_none() {
            return Ok(Vec::new());
        }
        let completions = &CompletionQueue::new(context, 1).during("create a completion queue")?;
        let spec = QueuePairSpec { completions, shared: None, sends: 1, receives: 0, inline: 0 };
        (0..2).map(|_| QueuePair::new(IBV_QPT_UD, spec).during("create a queue pair")).collect()
    }

    pub(crate) fn context(&self) -> Result<Arc<Context>, Error> {
        let mut first = self.shared.as_deref().map(lock);
        if let Some(first) = first.as_deref().and_then(Weak::upgrade) {
            return first.sibling().during("allocate a protection domain");
        }
        let context = Context::open(&self.device).during("open the device")?;
        first.iter_mut().for_each(|first| **first = Arc::downgrade(&context));
        Ok(context)
    }

    /// No public attribute tells of DC, so try to make an initiator.
    fn try_dc(&self) -> Result<(), Error> {
        let context = Context::open(&self.device).during("open the device")?;
        let completions = &CompletionQueue::new(&context, 1).during("create a completion queue")?;
        let spec = QueuePairSpec { completions, shared: None, sends: 1, receives: 0, inline: 0 };
        let dci = QueuePair::dc_initiator(spec).during("create a DC initiator");
        dci.map(drop).map_err(|error| Error(format!("{error}; without DC, use rc_mlx5 or ud_mlx5")))
    }

    /// A missing file means that the answer is unknown.
    pub(crate) fn read_sysfs(&self, file: &str) -> Option<String> {
        Some(std::fs::read_to_string(self.device.folder().join(file)).ok()?.trim().to_owned())
    }
}

/// The file may also hold classes for single flows, one on a line.
fn global_class(text: &str) -> Option<u8> {
    text.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok())
}

/// The kernel writes a mask in hexadecimal, highest CPU first, with commas between words.
fn cpus_in_mask(mask: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for (place, digit) in mask.chars().rev().filter(|&digit| digit != ',').enumerate() {
        let bits = digit.to_digit(16)?;
        cpus.extend((0..4).filter(|bit| bits >> bit & 1 != 0).map(|bit| place * 4 + bit));
    }
    (!cpus.is_empty()).then_some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_masks_are_read_from_the_right() {
        assert_eq!(cpus_in_mask("02,80000005"), Some(vec![0, 2, 31, 33]));
        assert_eq!(cpus_in_mask("00000000"), None);
        assert_eq!(cpus_in_mask("0-3"), None);
    }

    #[test]
    fn only_a_global_class_counts() {
        assert_eq!(global_class("Global tclass=96\nsrc_ip=10.0.0.1,tclass=8"), Some(96));
        assert_eq!(["", "src_ip=10.0.0.1,tclass=8", "Global tclass=-1"].map(global_class), [None; 3]);
    }

    #[test]
    fn a_missing_library_is_named_with_the_remedy() {
        let error = ports(&Settings { library_dir: Some("/nowhere".into()), ..Settings::default() }).unwrap_err().0;
        assert!(error.contains("/nowhere/libibverbs.so.1") && error.contains("install rdma-core"), "{error}");
    }
}
