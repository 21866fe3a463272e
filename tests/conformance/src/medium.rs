//! What a job runs on.

use std::sync::Arc;

use rustmx_engine::Group;
use rustmx_fabric::Directory;
use rustmx_fabric::{Place, Transports};
use rustmx_settings::Settings;
use rustmx_transport::{PeerName, Transport, Unreachable};

pub trait Medium {
    type Transport: Transport;
    /// Whether every rank of a job is one engine, sending to itself.
    const ALONE: bool = false;

    /// One end for each rank, named by its rank.
    fn open(ranks: usize) -> Vec<Self::Transport>;
}

/// The product's own transports, as `mtl_rustmx_transports` would choose them.
pub fn open_transports(transports: &str, ranks: usize) -> Vec<Transports> {
    open_with(&[("transports", transports)], ranks)
}

pub fn open_with(choices: &[(&str, &str)], ranks: usize) -> Vec<Transports> {
    let mut settings = Settings::default();
    choices.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
    let place = |rank| Place { local_rank: rank, ..Place::new(PeerName(rank as u64), "here", ranks) };
    (0..ranks).map(|rank| Transports::open(&settings.fabric, &place(rank)).unwrap()).collect()
}

/// Every rank's address, by rank.
#[derive(Clone)]
pub struct Names(pub Arc<Vec<Vec<u8>>>);

impl Directory for Names {
    fn address(&mut self, name: PeerName) -> Result<Vec<u8>, Unreachable> {
        self.0.get(name.0 as usize).cloned().ok_or_else(|| Unreachable("it has no address".into()))
    }

    fn describe(&mut self, name: PeerName) -> String {
        format!("rank {}", name.0)
    }
}

/// A communicator of every rank in order, as one of them sees it.
#[derive(Clone, Copy)]
pub struct World {
    pub rank: u32,
    pub size: u32,
}

impl Group for World {
    fn source(&self, rank: u32) -> Option<PeerName> {
        Some(PeerName(rank.into()))
    }

    fn other_sources(&self) -> Vec<PeerName> {
        (self.rank + 1..self.size).chain(0..self.rank).map(|rank| PeerName(rank.into())).collect()
    }
}
