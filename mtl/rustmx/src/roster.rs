//! Who an endpoint's peers are: what a launcher would tell an MPI job.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use rustmx_engine::Group;
use rustmx_fabric::{Directory, address, node_name};
use rustmx_transport::{PeerName, Unreachable};

use crate::Error;

/// Titles the address's last entry, which no transport reads. An address cut short lacks it.
const ENTRY: &str = "endpoint";

pub struct Member {
    /// The rank, under 32 random bits that tell it from the same rank of another job.
    pub name: PeerName,
    pub node: String,
}

impl Member {
    pub fn new(rank: u32) -> Result<Self, Error> {
        let random = getrandom::u32().map_err(|error| Error::Unavailable(format!("no random numbers: {error}")))?;
        Ok(Self { name: PeerName(u64::from(random) << 32 | u64::from(rank)), node: node_name() })
    }

    pub fn rank(name: PeerName) -> u32 {
        name.0 as u32
    }

    /// Adds who we are to the transports' address.
    pub fn sign(&self, transports: Vec<u8>) -> Vec<u8> {
        let entries = address::decode(&transports).expect("our own address");
        let us = [&self.name.0.to_le_bytes(), self.node.as_bytes()].concat();
        address::encode(entries.into_iter().map(|(title, bytes)| (title, bytes.to_vec())).chain([(ENTRY, us)]))
    }

    pub fn of(address: &[u8]) -> Result<Self, Error> {
        let entries = address::decode(address).map_err(|reason| Error::BadAddress(reason.0))?;
        let entry = entries.last().filter(|entry| entry.0 == ENTRY).and_then(|entry| entry.1.split_first_chunk());
        let (name, node) = entry.ok_or_else(|| Error::BadAddress("its address is cut short".into()))?;
        Ok(Self { name: PeerName(u64::from_le_bytes(*name)), node: String::from_utf8_lossy(node).into() })
    }
}

/// The endpoint writes it, and the engine reads it on a peer's first use.
#[derive(Clone, Default)]
pub struct Roster(Arc<Mutex<Pages>>);

#[derive(Default)]
struct Pages {
    ranks: HashMap<u32, (Member, Vec<u8>)>,
}

impl Roster {
    fn pages(&self) -> MutexGuard<'_, Pages> {
        self.0.lock().expect("no panic under this lock")
    }

    pub fn add(&self, member: Member, address: &[u8]) -> Result<(), Error> {
        let rank = Member::rank(member.name);
        let mut pages = self.pages();
        let (holder, known) = pages.ranks.entry(rank).or_insert((member, address.into()));
        if known != address {
            return Err(Error::BadAddress(format!("another endpoint, on {}, is already rank {rank}", holder.node)));
        }
        Ok(())
    }
}

impl Pages {
    fn find(&self, name: PeerName) -> Option<&(Member, Vec<u8>)> {
        self.ranks.get(&Member::rank(name)).filter(|(member, _)| member.name == name)
    }
}

impl Directory for Roster {
    fn address(&mut self, name: PeerName) -> Result<Vec<u8>, Unreachable> {
        let address = self.pages().find(name).map(|(_, address)| address.clone());
        address.ok_or_else(|| Unreachable("it sent to us before its address was passed to add_peer".into()))
    }

    fn describe(&mut self, name: PeerName) -> String {
        let node = self.pages().find(name).map(|(member, _)| format!(" on {}", member.node));
        format!("rank {}{}", Member::rank(name), node.unwrap_or_default())
    }
}

impl Group for Roster {
    fn source(&self, rank: u32) -> Option<PeerName> {
        self.pages().ranks.get(&rank).map(|(member, _)| member.name)
    }
}
