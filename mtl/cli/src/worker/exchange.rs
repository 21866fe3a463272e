//! Sends a batch both ways at once, and checks every byte.

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::messenger::Messenger;
use super::{DATA, End};
use crate::check::{Batch, Way};

/// Fills a receive buffer beforehand, and must survive in the bytes past the message.
const BLANK: u8 = 0xa5;
/// A cache line, the most by which a copy that rounds up would overrun.
const SPARE: usize = 64;
/// Long beside the time after which a receiver reads for itself.
const STALL: Duration = Duration::from_millis(20);

/// Differs by batch, sender, message and place, so that stale, swapped or shifted bytes all show.
fn content(batch: &Batch, sender: u32, index: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(batch.seed << 32 | u64::from(sender) << 31 | index as u64).fill(&mut bytes);
    bytes
}

impl<M: Messenger> End<M> {
    pub(super) fn exchange(&mut self, batch: &Batch) -> Result<()> {
        let sizes = batch.class.sizes();
        let (sends, receives) = if batch.way == Way::Unexpected {
            let sends = self.send_all(batch, &sizes)?;
            self.meet()?;
            (sends, self.receive_all(&sizes)?)
        } else {
            let receives = self.receive_all(&sizes)?;
            self.meet()?;
            (self.send_all(batch, &sizes)?, receives)
        };
        if batch.way == Way::Stalled && self.rank == 0 {
            std::thread::sleep(STALL);
        }
        for (index, (receive, len)) in receives.into_iter().zip(sizes).enumerate() {
            let (buffer, received) = self.endpoint.wait(receive)?;
            verify(&self.endpoint.bytes_of(buffer)?, received, &content(batch, self.peer, index, len))?;
        }
        sends.into_iter().try_for_each(|send| self.finish(send).map(drop))
    }

    fn send_all(&mut self, batch: &Batch, sizes: &[usize]) -> Result<Vec<M::Request>> {
        let send = |(index, &len)| {
            let buffer = self.endpoint.buffer_of(content(batch, self.rank, index, len))?;
            Ok(self.endpoint.send(self.peer, DATA, batch.way == Way::Synchronous, buffer))
        };
        sizes.iter().enumerate().map(send).collect()
    }

    fn receive_all(&mut self, sizes: &[usize]) -> Result<Vec<M::Request>> {
        sizes.iter().map(|len| Ok(self.receive(DATA, self.endpoint.buffer_of(vec![BLANK; len + SPARE])?))).collect()
    }
}

fn verify(buffer: &[u8], received: usize, expected: &[u8]) -> Result<()> {
    let (message, len) = (&buffer[..expected.len()], expected.len());
    ensure!(received == len, "a message of {received} bytes came in place of one of {len}");
    if message != expected {
        let wrong = || (0..len).filter(|&place| message[place] != expected[place]);
        let first = wrong().next().expect("they differ");
        let (count, found, sent) = (wrong().count(), message[first], expected[first]);
        bail!("wrong data in {count} of a message's {len} bytes, first at {first}: {found:#04x} for {sent:#04x}");
    }
    ensure!(buffer[len..] == [BLANK; SPARE], "bytes were written past the end of a message of {len}");
    Ok(())
}
