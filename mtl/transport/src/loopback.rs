//! The `self` transport: frames from a process to itself.

use crate::{Lane, PeerId, PeerName, Reads, SendError, Sink, Transport, Unreachable};

/// Frames wait back to back in one buffer. It is never full, and a poll empties it.
pub struct Loopback {
    name: PeerName,
    id: PeerId,
    bytes: Vec<u8>,
    used: usize,
    ends: Vec<usize>,
}

impl Loopback {
    pub const NAME: &str = "self";

    const LANE: Lane = Lane {
        transport: Self::NAME,
        frame_limit: 16 << 10,
        // Past this, looking for the receive and copying once beats copying twice through a frame.
        min_piece: 256,
        // Programs that send to themselves before they post the receive count on about this much.
        eager_limit: 8 << 10,
        reads: Reads::Never,
        same_process: true,
    };

    pub fn new(name: PeerName) -> Self {
        Self { name, id: PeerId(0), bytes: Vec::new(), used: 0, ends: Vec::new() }
    }

    #[inline(never)]
    fn deliver(&mut self, sink: &mut impl Sink) -> usize {
        let frames = self.ends.len();
        let mut start = 0;
        for end in self.ends.drain(..) {
            sink.frame(self.id, &self.bytes[start..end]);
            start = end;
        }
        self.used = 0;
        frames
    }
}

impl Transport for Loopback {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, peer: PeerId, name: PeerName, _address: &[u8]) -> Result<Lane, Unreachable> {
        if name != self.name {
            return Err(Unreachable("it is another process".into()));
        }
        self.id = peer;
        Ok(Self::LANE)
    }

    #[inline]
    fn send_with(&mut self, _: PeerId, max_len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), SendError> {
        let end = self.used + max_len;
        if self.bytes.len() < end {
            self.bytes.resize(end, 0);
        }
        self.used += fill(&mut self.bytes[self.used..end]);
        self.ends.push(self.used);
        Ok(())
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        if self.ends.is_empty() { 0 } else { self.deliver(sink) }
    }
}
