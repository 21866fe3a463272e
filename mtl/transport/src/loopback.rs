//! The `self` transport: frames from a process to itself.

use crate::{Lane, PeerId, PeerName, Reads, SendError, Sink, Transport, Unreachable};

/// It is never full, and a poll empties it. Only notices pass through: a client copies payloads straight across.
pub struct Loopback {
    name: PeerName,
    frames: Vec<(PeerId, Vec<u8>)>,
}

impl Loopback {
    pub const NAME: &str = "self";

    const LANE: Lane = Lane {
        transport: Self::NAME,
        frame_limit: 16 << 10,
        min_piece: 256,
        // Programs that send to themselves before they post the receive count on about this much.
        eager_limit: 8 << 10,
        lead: 0,
        reads: Reads::Never,
        same_process: true,
    };

    pub fn new(name: PeerName) -> Self {
        Self { name, frames: Vec::new() }
    }

    #[cold]
    fn deliver(&mut self, sink: &mut impl Sink) -> usize {
        self.frames.drain(..).map(|(us, frame)| sink.frame(us, &frame)).fold(0, |frames, _| frames + 1)
    }
}

impl Transport for Loopback {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, _: PeerId, name: PeerName, _address: &[u8]) -> Result<Lane, Unreachable> {
        if name == self.name { Ok(Self::LANE) } else { Err(Unreachable("it is another process".into())) }
    }

    #[cold]
    fn send_with(&mut self, us: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), SendError> {
        let mut frame = vec![0; len];
        let written = fill(&mut frame);
        frame.truncate(written);
        self.frames.push((us, frame));
        Ok(())
    }

    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        if self.frames.is_empty() { 0 } else { self.deliver(sink) }
    }
}
