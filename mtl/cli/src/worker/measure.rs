//! The timed loops. Rank 0 sends first, and its clock counts.

use std::mem::take;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::messenger::Messenger;
use super::{DATA, End, SIGNAL};
use crate::protocol::Workload;

impl<M: Messenger> End<M> {
    pub(super) fn measure(&mut self, Workload { bytes, rounds, window }: Workload) -> Result<Duration> {
        // Not zeros, which would all be read from one page. Ping-pong has a buffer for each direction.
        let buffers = (0..window.unwrap_or(2)).map(|_| self.endpoint.buffer_of(vec![1; bytes]));
        let mut buffers = buffers.collect::<Result<Vec<_>>>()?;
        let mut requests = Vec::new();
        let mut round = |end: &mut Self| match window {
            None => end.ping_pong(&mut buffers),
            Some(_) => end.stream(&mut buffers, &mut requests),
        };
        // An untimed round brings the two ends into step.
        round(self)?;
        let start = Instant::now();
        (0..rounds).try_for_each(|_| round(self))?;
        Ok(start.elapsed())
    }

    fn ping_pong(&mut self, buffers: &mut [M::Buffer]) -> Result<()> {
        for sender in 0..2 {
            let buffer = &mut buffers[sender as usize];
            let request = self.start(sender, DATA, take(buffer));
            *buffer = self.finish(request)?;
        }
        Ok(())
    }

    fn stream(&mut self, buffers: &mut Vec<M::Buffer>, requests: &mut Vec<M::Request>) -> Result<()> {
        requests.extend(buffers.drain(..).map(|buffer| self.start(0, DATA, buffer)));
        for request in requests.drain(..) {
            buffers.push(self.finish(request)?);
        }
        let answer = self.start(1, SIGNAL, M::Buffer::default());
        self.finish(answer).map(drop)
    }

    /// Our part in a message from `sender`.
    fn start(&mut self, sender: u32, tag: u32, buffer: M::Buffer) -> M::Request {
        if sender == self.rank { self.send(tag, buffer) } else { self.receive(tag, buffer) }
    }
}
