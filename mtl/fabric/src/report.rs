//! The fabric's part of the report of a rank that seems to hang.

use rustmx_inquiry::{Answerer, Rank};
use rustmx_transport::{PeerId, PeerName, Transport};

use crate::fabric::Fabric;

/// Of each list: enough to show a pattern, and few enough to read on every rank.
const MOST_LINES: usize = 16;

/// A list of `count` things under its title.
pub fn section(title: &str, count: usize, lines: impl Iterator<Item = String>) -> String {
    let more = (count > MOST_LINES).then(|| format!("and {} more", count - MOST_LINES));
    lines.take(MOST_LINES).chain(more).fold(format!("\n  {title}: {count}"), |text, line| text + "\n    " + &line)
}

impl<T: Transport> Fabric<T> {
    /// Lets `rustmx why` ask this process, which is `us`. `is_ending` says whether it is inside `MPI_Finalize`.
    pub fn allow_inquiries(&mut self, us: PeerName, is_ending: fn() -> bool) {
        match Answerer::new(Rank { name: us.0, title: self.peers.directory.describe(us) }, is_ending) {
            Ok(answerer) => self.answerer = Some(answerer.into()),
            Err(error) => tracing::info!("`rustmx why` cannot ask this rank, which has no memfd: {error}"),
        }
    }

    pub fn awaited_by_guest(&mut self) -> Vec<PeerId> {
        self.peers.tell_guest(|guest, _| guest.awaited()).unwrap_or_default()
    }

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
