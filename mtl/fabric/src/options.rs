//! What decides which transports a process opens.

use rustmx_memory::Hooks;
use rustmx_rdma::Kind;
use rustmx_transport::PeerName;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// `None` leaves the choice to us.
    pub transports: Option<Vec<&'static str>>,
    /// Empty allows all.
    pub devices: Vec<String>,
    pub rdma: rustmx_rdma::Settings,
    pub tcp: rustmx_tcp::Settings,
}

impl Options {
    /// Whether the user has named an RDMA transport, device or library.
    pub fn asks_for_rdma(&self) -> bool {
        let allowed = Kind::ALL.iter().any(|kind| self.allows(kind.name()));
        allowed && (self.transports.is_some() || !self.devices.is_empty() || self.rdma.library_dir.is_some())
    }

    /// Whether the user has chosen anything that could stop a port from opening.
    pub(crate) fn tunes_ports(&self) -> bool {
        self.rdma != rustmx_rdma::Settings { peer_timeout: self.rdma.peer_timeout, ..Default::default() }
    }

    pub fn allows(&self, transport: &str) -> bool {
        self.transports.as_ref().is_none_or(|listed| listed.contains(&transport))
    }
}

/// Where a process stands in its job.
#[derive(Clone, Debug, Default)]
pub struct Place {
    pub name: PeerName,
    pub node: String,
    pub job_size: usize,
    /// Among the job's ranks on this node.
    pub local_rank: usize,
    /// How many of those there are, or 1 if that is unknown.
    pub local_size: usize,
    pub spans_nodes: bool,
    /// The host calls [`Fabric::expect`](crate::Fabric::expect) for the job's ranks, so TCP can wait for that.
    pub introduces_peers: bool,
    /// The node has more of the job's ranks than cores.
    pub crowded: bool,
    pub memory_hooks: Option<Hooks>,
    /// Says whether another library has let other processes read this one.
    pub readers_admitted: Option<extern "C" fn() -> bool>,
}

impl Place {
    /// In a job on one node.
    pub fn new(name: PeerName, node: &str, job_size: usize) -> Self {
        Self { name, node: node.into(), job_size, local_size: 1, ..Self::default() }
    }
}

/// This node's name, by which shm knows its neighbours.
pub fn node_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum OpenError {
    #[error("mtl_rustmx_devices cannot be {value:?}: {allowed}")]
    Devices { value: String, allowed: String },
    #[error("{0}")]
    Unavailable(String),
}

/// A transport, or why the job can go on without it. An error ends the job.
pub type Opening<T> = Result<Result<T, String>, OpenError>;

pub const LEFT_OUT: &str = "mtl_rustmx_transports leaves it out";
