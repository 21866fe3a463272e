//! Every rule on each transport that needs no card.

use rustmx_conformance::network::{End, Shared};
use rustmx_conformance::{Medium, every_rule, open_transports};
use rustmx_fabric::Transports;

struct Loopback;

impl Medium for Loopback {
    type Transport = Transports;
    const ALONE: bool = true;

    fn open(ranks: usize) -> Vec<Transports> {
        open_transports("self", ranks)
    }
}

struct Shm;

impl Medium for Shm {
    type Transport = Transports;

    fn open(ranks: usize) -> Vec<Transports> {
        open_transports("shm", ranks)
    }
}

struct Tcp;

impl Medium for Tcp {
    type Transport = Transports;

    fn open(ranks: usize) -> Vec<Transports> {
        open_transports("tcp", ranks)
    }
}

/// The seed also chooses when the network reads.
struct Simulated<const SEED: u64>;

impl<const SEED: u64> Medium for Simulated<SEED> {
    type Transport = End;

    fn open(ranks: usize) -> Vec<End> {
        Shared::new(SEED).ends(ranks)
    }
}

every_rule!(loopback: Loopback);
every_rule!(shm: Shm);
every_rule!(simulated_copies: Simulated<0>);
every_rule!(simulated_reads: Simulated<2>);
every_rule!(tcp: Tcp);
