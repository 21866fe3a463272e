//! Counts what has been sent, by transport and protocol, and how long the queues have been.

use std::collections::BTreeMap;

use rustmx_fabric::{Fabric, RDMA_COUNTERS, Tcp, transport_names};
use rustmx_memory::gpu;
use rustmx_transport::Transport;

/// A power of two, so that the short path needs no bounds check, and enough for every transport.
const TRANSPORTS: usize = 8;

#[derive(Clone, Copy)]
pub enum Protocol {
    Eager,
    Pipelined,
    /// Straight from buffer to buffer: by RDMA read, by the kernel, or within a process.
    Direct,
}

const PROTOCOLS: [&str; 3] = ["eager", "pipelined", "direct"];
const UNITS: [&str; 2] = ["messages", "bytes"];
const PEAKS: [&str; 4] = ["peak_receives", "peak_sends", "peak_unexpected_messages", "peak_unexpected_bytes"];

#[derive(Default)]
pub struct Counters {
    transports: Vec<&'static str>,
    /// With the units apart, or the compiler would join their two additions into eight vector instructions.
    sent: [[[u64; TRANSPORTS]; UNITS.len()]; PROTOCOLS.len()],
}

impl Counters {
    /// The engine's own, with `peaks` in the order of `PEAKS`, and then the fabric's and the GPUs'.
    pub fn list(&self, peaks: [usize; PEAKS.len()], fabric: &Fabric<impl Transport>) -> Vec<(String, u64)> {
        let sent =
            (0..self.transports.len()).flat_map(|row| self.sent.as_flattened().iter().map(move |unit| unit[row]));
        // Several endpoints report under the same names.
        let mut sums = BTreeMap::new();
        fabric.counters(&mut |name, value| *sums.entry(name.to_string()).or_default() += value);
        sums.extend(gpu::counters().filter(|&(_, value)| value > 0).map(|(name, value)| (name.into(), value)));
        own_names(&self.transports).zip(sent.chain(peaks.map(|peak| peak as u64))).chain(sums).collect()
    }

    /// The row that counts for a transport.
    pub fn row(&mut self, transport: &'static str) -> u8 {
        if !self.transports.contains(&transport) {
            self.transports.push(transport);
        }
        self.transports.iter().position(|&known| known == transport).expect("just added") as u8
    }

    #[inline(always)]
    pub fn count(&mut self, row: u8, protocol: Protocol, len: usize) {
        let ([messages, bytes], row) = (&mut self.sent[protocol as usize], usize::from(row) % TRANSPORTS);
        messages[row] += 1;
        bytes[row] += len as u64;
    }
}

fn own_names(transports: &[&str]) -> impl Iterator<Item = String> {
    let protocols = transports.iter().flat_map(|transport| PROTOCOLS.map(|protocol| format!("{transport}_{protocol}")));
    protocols.flat_map(|stem| UNITS.map(|unit| format!("{stem}_{unit}"))).chain(PEAKS.map(String::from))
}

/// Every counter that an engine may report.
pub fn counter_names() -> Vec<String> {
    own_names(&transport_names())
        .chain(RDMA_COUNTERS.iter().chain(&Tcp::COUNTERS).chain(&gpu::COUNTERS).map(|&name| name.into()))
        .collect()
}
