//! Internal to rustmx, with no stable interface: the peers of a process, and how frames reach them.
//!
//! A [`Fabric`] connects each peer on first use over one of the open [`Transports`], keeps what waits for room, and finds
//! out who has ended or died. What the frames mean is the business of its [`Client`].

pub mod address;
mod arrival;
mod backlog;
mod client;
mod fabric;
mod fallback;
mod gpu_way;
mod guest;
mod introductions;
mod liveness;
mod options;
mod peers;
mod progress;
mod rails;
mod report;
mod transports;
mod unattended;
mod watch;

pub use backlog::{Queue, Ticket};
pub use client::{Client, Violation};
pub use fabric::Fabric;
pub use fallback::has_network;
pub use gpu_way::{GpuWay, gpu_way};
pub use guest::{Guest, Wire};
pub use introductions::MOST_INTRODUCED;
pub use liveness::Parting;
pub use options::{OpenError, Options, Place, node_name};
pub use peers::{Directory, Health, Peers};
pub use rails::{RDMA_COUNTERS, all_ports};
pub use report::section;
pub use rustmx_rdma::Registration;
pub use rustmx_tcp::Tcp;
pub use transports::{Transports, transport_names};
pub use watch::Look;
