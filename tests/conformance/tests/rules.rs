//! Every rule on each transport that needs no card.

use rustmx::internal::Router;
use rustmx_conformance::network::{End, Shared};
use rustmx_conformance::{Fabric, every_rule, routers};

struct Loopback;

impl Fabric for Loopback {
    type Transport = Router;
    const ALONE: bool = true;

    fn open(ranks: usize) -> Vec<Router> {
        routers("self", ranks)
    }
}

struct Shm;

impl Fabric for Shm {
    type Transport = Router;

    fn open(ranks: usize) -> Vec<Router> {
        routers("shm", ranks)
    }
}

/// The seed also chooses when the network reads.
struct Simulated<const SEED: u64>;

impl<const SEED: u64> Fabric for Simulated<SEED> {
    type Transport = End;

    fn open(ranks: usize) -> Vec<End> {
        Shared::new(SEED).ends(ranks)
    }
}

every_rule!(loopback: Loopback);
every_rule!(shm: Shm);
every_rule!(simulated_copies: Simulated<0>);
every_rule!(simulated_reads: Simulated<2>);
