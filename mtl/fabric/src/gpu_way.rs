//! How a long message on a GPU can reach a peer without passing through the host.

use rustmx_rdma::Kind;
use rustmx_shm::Shm;
use rustmx_transport::Lane;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuWay {
    /// The peer is on this node, and may be able to map the memory.
    Mapping,
    /// The lane's reads are a card's, so the processor never touches their bytes.
    Card,
    None,
}

pub fn gpu_way(lane: &Lane) -> GpuWay {
    match lane.transport {
        Shm::NAME => GpuWay::Mapping,
        name if Kind::ALL.iter().any(|kind| kind.name() == name) => GpuWay::Card,
        _ => GpuWay::None,
    }
}
