//! Ranks that each have a node to themselves.

use rustmx_conformance::{Job, Medium, pattern_bytes};
use rustmx_engine::{Options, Outcome};
use rustmx_fabric::{Place, Transports};
use rustmx_settings::Settings;
use rustmx_transport::{PeerId, PeerName, Transport};

#[derive(Clone, Copy)]
pub struct Node<'a> {
    /// Numbers of the model's devices.
    pub devices: &'a [usize],
    pub transports: &'a str,
    pub job_size: usize,
    pub local_rank: usize,
    pub local_size: usize,
    pub peer_timeout: &'a str,
    pub tag_offload: &'a str,
    /// The rank whose node it shares, if any.
    pub beside: Option<u64>,
}

pub fn node(devices: &[usize]) -> Node<'_> {
    let (transports, peer_timeout, tag_offload) = ("auto", "10m", "no");
    Node { devices, transports, job_size: 2, local_rank: 0, local_size: 1, peer_timeout, tag_offload, beside: None }
}

impl Node<'_> {
    pub fn open(self, name: u64) -> Transports {
        let mut settings = Settings::default();
        let devices: Vec<_> = self.devices.iter().map(|device| format!("mlx5_{device}")).collect();
        settings.set("devices", &devices.join(",")).unwrap();
        settings.set("transports", self.transports).unwrap();
        settings.set("peer_timeout", self.peer_timeout).unwrap();
        settings.set("tag_offload", self.tag_offload).unwrap();
        let alone = Place::new(PeerName(name), &format!("node{}", self.beside.unwrap_or(name)), self.job_size);
        Transports::open(
            &settings.fabric,
            &Place { local_rank: self.local_rank, local_size: self.local_size, spans_nodes: true, ..alone },
        )
        .unwrap()
    }
}

pub struct Cluster;

impl Medium for Cluster {
    type Transport = Transports;

    fn open(ranks: usize) -> Vec<Transports> {
        (0..ranks as u64).map(|rank| node(&[0]).open(rank)).collect()
    }
}

pub fn job(nodes: &[Node]) -> Job<Cluster> {
    Job::on((0..).zip(nodes).map(|(rank, node)| node.open(rank)).collect(), Options::default())
}

/// Passes a message, and checks every byte.
pub fn pass(job: &mut Job<Cluster>, from: u32, to: u32, len: usize) {
    let message = pattern_bytes(len, len + from as usize);
    let (send, receive) = (job.send(from, to, 0, &message), job.receive(to, from, 0, len));
    job.expect(receive, from, 0, &message);
    assert_eq!(job.wait(send), Outcome::Sent);
}

/// The transport by which two nodes reach each other, or else the first one's reason.
pub fn lane(one: Node, other: Node) -> Result<&'static str, String> {
    let (mut one, mut other) = (one.open(0), other.open(1));
    let there = one.connect(PeerId(0), PeerName(1), &other.address()).map(|lane| lane.transport);
    let back = other.connect(PeerId(0), PeerName(0), &one.address()).map(|lane| lane.transport);
    assert_eq!(there.as_ref().ok(), back.as_ref().ok(), "the ends disagree");
    there.map_err(|reason| reason.0)
}
