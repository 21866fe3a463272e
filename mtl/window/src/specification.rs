//! What a program asks of a new window.

use rustmx_transport::PeerName;

use crate::reduce::ForeignReducer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    /// Over the program's own memory.
    Created,
    Allocated,
    Dynamic,
}

/// This rank's part of a new window.
pub struct Specification {
    pub flavor: Flavor,
    pub rank: u32,
    pub ranks: usize,
    pub name: PeerName,
    /// Only of a created window.
    pub base: usize,
    pub size: usize,
    pub unit: u32,
    /// The program has given the hint `acc_single_intrinsic`.
    pub single_intrinsic: bool,
    /// A thread of ours may serve the window, and it cannot connect to peers.
    pub connects_now: bool,
    pub foreign: ForeignReducer,
}
