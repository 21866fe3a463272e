//! What a worker sends and receives through: the public endpoint, or one whose buffers are on a GPU.

use anyhow::Result;
use rustmx::Endpoint;

use crate::settings::Choices;

/// One end of a job of two. An operation owns its buffer until `wait` gives it back.
pub trait Messenger: Sized {
    /// Empty by default.
    type Buffer: Default;
    type Request;

    fn open(choices: &Choices, rank: u32) -> Result<Self>;
    fn address(&self) -> Vec<u8>;
    /// Returns its rank.
    fn add_peer(&mut self, address: &[u8]) -> Result<u32>;
    fn transport(&self, rank: u32) -> Option<&'static str>;
    fn progress(&mut self) -> bool;
    fn counters(&self) -> Vec<(String, u64)>;

    fn buffer_of(&self, bytes: Vec<u8>) -> Result<Self::Buffer>;
    fn bytes_of(&self, buffer: Self::Buffer) -> Result<Vec<u8>>;

    fn send(&mut self, to: u32, tag: u32, synchronous: bool, buffer: Self::Buffer) -> Self::Request;
    fn receive(&mut self, from: u32, tag: u32, buffer: Self::Buffer) -> Self::Request;
    /// Also returns the message's length.
    fn wait(&mut self, request: Self::Request) -> Result<(Self::Buffer, usize)>;
}

impl Messenger for Endpoint {
    type Buffer = Vec<u8>;
    type Request = rustmx::Request;

    fn open(choices: &Choices, rank: u32) -> Result<Self> {
        Ok(Endpoint::open(&choices.settings()?, rank, 2)?)
    }

    fn address(&self) -> Vec<u8> {
        Endpoint::address(self).into()
    }

    fn add_peer(&mut self, address: &[u8]) -> Result<u32> {
        Ok(Endpoint::add_peer(self, address)?)
    }

    fn transport(&self, rank: u32) -> Option<&'static str> {
        Endpoint::transport(self, rank)
    }

    fn progress(&mut self) -> bool {
        Endpoint::progress(self)
    }

    fn counters(&self) -> Vec<(String, u64)> {
        Endpoint::counters(self)
    }

    fn buffer_of(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        Ok(bytes)
    }

    fn bytes_of(&self, buffer: Vec<u8>) -> Result<Vec<u8>> {
        Ok(buffer)
    }

    fn send(&mut self, to: u32, tag: u32, synchronous: bool, buffer: Vec<u8>) -> Self::Request {
        if synchronous { self.send_synchronous(to, tag, buffer) } else { Endpoint::send(self, to, tag, buffer) }
    }

    fn receive(&mut self, from: u32, tag: u32, buffer: Vec<u8>) -> Self::Request {
        Endpoint::receive(self, Some(from), Some(tag), buffer)
    }

    fn wait(&mut self, request: Self::Request) -> Result<(Vec<u8>, usize)> {
        let done = Endpoint::wait(self, request)?;
        Ok((done.buffer, done.status.len))
    }
}
