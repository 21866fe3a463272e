//! The fabric's part of the report of a rank that seems to hang.

use rustmx_transport::Transport;

use crate::fabric::Fabric;

/// Of each list: enough to show a pattern, and few enough to read on every rank.
const MOST_LINES: usize = 16;

/// A list of `count` things under its title.
pub fn section(title: &str, count: usize, lines: impl Iterator<Item = String>) -> String {
    let more = (count > MOST_LINES).then(|| format!("and {} more", count - MOST_LINES));
    lines.take(MOST_LINES).chain(more).fold(format!("\n  {title}: {count}"), |text, line| text + "\n    " + &line)
}

impl<T: Transport> Fabric<T> {
    /// What the guest waits for, and what the transports hold up.
    pub fn hang_report(&mut self) -> String {
        let mut delays = Vec::new();
        self.transport.delays(&mut |peer, words| delays.push((peer, words)));
        let lines = delays.iter().map(|(peer, words)| format!("to {}: {words}", self.peers.describe(*peer)));
        let delays =
            if delays.is_empty() { String::new() } else { section("delayed connections", delays.len(), lines) };
        self.peers.tell_guest(|guest, peers| guest.hang_report(peers)).unwrap_or_default() + &delays
    }
}
