//! When TCP listens, and the warning that it has taken the place of a card.
//!
//! Whether a pair needs TCP follows from the two addresses alone. So a rank with a card keeps its ports shut until it has
//! seen a peer that the card cannot reach, and the ranks agree without a word on which of them warns.

use std::fs;

use rustmx_rdma::Kind;
use rustmx_shm::Shm;
use rustmx_tcp::{Reach, Seat, Tcp};
use rustmx_transport::PeerName;

use crate::address::{self, Entry};
use crate::options::{LEFT_OUT, OpenError, Opening, Options, Place};
use crate::rails::{self, Rails};

/// Entries of an address: the node's name, and why its card is not in use.
pub const NODE: &str = "node";
pub const IDLE_CARD: &str = "idle card";
pub const RDMA: &str = "RDMA";

pub struct Fallback {
    pub node: String,
    pub is_first_on_node: bool,
    /// Why a card that the node has, or that the user has asked for, is not in use.
    pub idle_card: Option<String>,
    introduces_peers: bool,
}

/// Whether the options leave this node a way to reach others.
pub fn has_network(options: &Options) -> bool {
    options.allows(Tcp::NAME) || rails::has_network(options)
}

fn has_card(options: &Options) -> bool {
    fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
        || rustmx_rdma::ports(&options.rdma).is_ok_and(|ports| !ports.is_empty())
}

/// TCP stands in for a card that will not open, unless a value that the user gave is the likely cause.
pub fn open_rails(options: &Options, place: &Place) -> Opening<Rails> {
    match Rails::open(options, place) {
        Err(OpenError::Unavailable(why))
            if place.spans_nodes && options.allows(Tcp::NAME) && !(options.tunes_ports() && has_card(options)) =>
        {
            Ok(Err(why))
        }
        opening => opening,
    }
}

pub fn open_tcp(options: &Options, place: &Place, has_rails: bool) -> Opening<Tcp> {
    if !options.allows(Tcp::NAME) {
        return Ok(Err(LEFT_OUT.into()));
    }
    // A port of a given range can be held shut only if no earlier job has used it lately.
    let can_wait = has_rails && place.introduces_peers && options.tcp.ports.is_none();
    // Neighbours may have been given other transports than ours.
    let is_named = options.transports.is_some() && has_rails;
    let reach = match place.spans_nodes {
        true if !can_wait => Reach::AnyHost,
        false if is_named || (!has_rails && !options.allows(Shm::NAME)) => Reach::ThisHost,
        _ => Reach::Nobody,
    };
    let is_chosen = options.transports.is_some() || options.tcp.interfaces.is_some() || options.tcp.ports.is_some();
    match Tcp::open(Seat { name: place.name, job_size: place.job_size, crowded: place.crowded }, &options.tcp, reach) {
        Err(why) if is_chosen && !has_rails && reach != Reach::Nobody => Err(OpenError::Unavailable(why)),
        opened => Ok(opened.inspect_err(|why| tracing::info!("no TCP: {why}"))),
    }
}

pub fn find<'a>(entries: &[Entry<'a>], title: &str) -> Option<&'a [u8]> {
    entries.iter().find(|entry| entry.0 == title).map(|entry| entry.1)
}

pub fn warn(peer: &str, cause: &str) {
    tracing::warn!(
        "{peer} is reached over TCP, which is many times slower than RDMA, because {cause}. Other pairs may be too. \
         To accept that in silence, set mtl_rustmx_transports to self,shm,tcp; to forbid it, leave tcp out"
    );
}

impl Fallback {
    pub fn new(options: &Options, place: &Place, no_rails: Option<&String>) -> Self {
        let wants_card = || Kind::ALL.iter().any(|kind| options.allows(kind.name()));
        let is_idle = |_: &_| place.spans_nodes && wants_card() && (options.asks_for_rdma() || has_card(options));
        let (node, idle_card) = (place.node.clone(), no_rails.filter(is_idle).cloned());
        Self { node, is_first_on_node: place.local_rank == 0, idle_card, introduces_peers: place.introduces_peers }
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, Vec<u8>)> {
        let idle_card = self.idle_card.as_ref().map(|why| (IDLE_CARD, why.bytes().take(1024).collect()));
        [(NODE, self.node.clone().into_bytes())].into_iter().chain(idle_card)
    }

    /// Why RDMA does not join us to a peer, in words that follow "because". `None` if it does.
    pub fn obstacle(&self, rails: Option<&Rails>, name: PeerName, entries: &[Entry]) -> Option<String> {
        match (rails, find(entries, RDMA), find(entries, IDLE_CARD)) {
            (None, ..) => {
                Some(format!("this node cannot use RDMA: {}", self.idle_card.as_deref().unwrap_or("no card")))
            }
            (_, None, Some(why)) => Some(format!("its node cannot use RDMA: {}", String::from_utf8_lossy(why))),
            (_, None, None) => Some("its node has no RDMA card in use".into()),
            (Some(rails), Some(theirs), _) => {
                address::decode(theirs).map_or_else(|why| Some(why.0), |theirs| rails.pair_with(name, &theirs).err())
            }
        }
    }

    /// A peer has been connected over TCP. Where no rank could foresee that, each node says so once.
    pub fn note_use(&self, rails: Option<&Rails>, name: PeerName, entries: &[Entry]) {
        let is_foreseen = self.introduces_peers && !(rails.is_some() && find(entries, RDMA).is_some());
        if (rails.is_some() || self.idle_card.is_some()) && !is_foreseen {
            self.obstacle(rails, name, entries).into_iter().for_each(|cause| warn("a peer", &cause));
        }
    }
}
