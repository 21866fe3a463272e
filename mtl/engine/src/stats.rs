//! Counts what has been sent, by transport and protocol, and how long the queues have been.

use std::collections::BTreeMap;

use rustmx_transport::Transport;

use crate::{Buffer, Engine};

/// A power of two, so that the short path needs no bounds check, and more than there are transports.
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

pub struct Stats {
    wanted: bool,
    transports: Vec<&'static str>,
    sent: [[[u64; UNITS.len()]; TRANSPORTS]; PROTOCOLS.len()],
}

impl Stats {
    pub fn new(wanted: bool) -> Self {
        Self { wanted, transports: Vec::new(), sent: Default::default() }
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
        let [messages, bytes] = &mut self.sent[protocol as usize][usize::from(row) % TRANSPORTS];
        *messages += 1;
        *bytes += len as u64;
    }
}

/// The names of the engine's own counters, if these transports were all in use.
pub fn counter_names(transports: &[&str]) -> Vec<String> {
    let protocols = transports.iter().flat_map(|transport| PROTOCOLS.map(|protocol| format!("{transport}_{protocol}")));
    protocols.flat_map(|stem| UNITS.map(|unit| format!("{stem}_{unit}"))).chain(PEAKS.map(String::from)).collect()
}

impl<T: Transport, B: Buffer> Engine<T, B> {
    /// The engine's counters and the transport's. One that is missing is zero.
    pub fn counters(&self) -> Vec<(String, u64)> {
        let state = &self.state;
        let Stats { transports, sent, .. } = &state.stats;
        let sent = (0..transports.len()).flat_map(|row| sent.iter().flat_map(move |protocol| protocol[row]));
        let peaks = [state.receives.peak(), state.sends.peak(), state.messages.peak(), state.budget.peak()];
        let values = sent.chain(peaks.map(|peak| peak as u64));
        // Several endpoints report under the same names.
        let mut sums = BTreeMap::new();
        self.transport.counters(&mut |name, value| *sums.entry(name.to_string()).or_default() += value);
        counter_names(transports).into_iter().zip(values).chain(sums).collect()
    }
}

impl<T: Transport, B: Buffer> Drop for Engine<T, B> {
    fn drop(&mut self) {
        if self.state.stats.wanted {
            let counters = self.counters().into_iter().filter(|&(_, value)| value > 0);
            let lines: String = counters.map(|(name, value)| format!("\n  {name:<28}{value:>16}")).collect();
            // At the level that is always shown, and for each rank.
            tracing::error!("statistics (messages and bytes are those sent){lines}");
        }
    }
}
