//! What both ends say before any frame. Each proves that it knows the secret in the callee's address.
//!
//! The caller sends a `Hello`, and the callee a `Challenge`. The caller answers with its `Proof` on just one of the
//! connections that it has tried, and the callee's verdict settles whose call survives if two have crossed.

use std::io::{self, ErrorKind, Read};

use rustmx_transport::PeerName;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::address::Secret;
use crate::socket::Socket;

type Nonce = [u8; 16];
pub type Proof = [u8; 32];

/// The first byte of a `Challenge`, and the whole of a verdict.
pub const WELCOME: u8 = 1;
/// The callee is not the process that the caller wants.
pub const STRANGER: u8 = 2;
pub const NO_DESCRIPTORS: u8 = 3;
/// The callee's own call is the one that survives.
pub const CROSSED: u8 = 4;

#[derive(Clone, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Hello {
    caller: U64,
    callee: U64,
    nonce: Nonce,
    /// Tells members of the job from a flood of strangers at once. It could be a replay, so it admits nobody.
    seal: Proof,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Challenge {
    pub answer: u8,
    nonce: Nonce,
    proof: Proof,
}

fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce)?;
    Ok(nonce)
}

impl Hello {
    pub fn new(secret: &Secret, caller: PeerName, callee: PeerName) -> io::Result<Self> {
        let mut hello = Self { caller: caller.0.into(), callee: callee.0.into(), nonce: nonce()?, seal: [0; 32] };
        hello.seal = hello.hash(secret, b"hello", &[]).into();
        Ok(hello)
    }

    /// Hashes compare in constant time.
    fn hash(&self, secret: &Secret, role: &[u8], nonce: &[u8]) -> blake3::Hash {
        let unsealed = &self.as_bytes()[..size_of::<Self>() - size_of::<Proof>()];
        blake3::Hasher::new_keyed(secret).update(unsealed).update(role).update(nonce).finalize()
    }

    pub fn caller(&self) -> PeerName {
        PeerName(self.caller.get())
    }

    /// The callee's answer and the proof that it then expects, unless the caller is a stranger.
    pub fn challenge(&self, secret: &Secret, us: PeerName) -> Option<(Challenge, blake3::Hash)> {
        if self.hash(secret, b"hello", &[]) != self.seal || self.callee.get() != us.0 {
            return None;
        }
        let nonce = nonce().ok()?;
        let challenge = Challenge { answer: WELCOME, nonce, proof: self.hash(secret, b"callee", &nonce).into() };
        Some((challenge, self.hash(secret, b"caller", &nonce)))
    }

    /// The caller's proof, unless the callee is a stranger.
    pub fn prove(&self, secret: &Secret, challenge: &Challenge) -> Option<Proof> {
        let is_genuine = self.hash(secret, b"callee", &challenge.nonce) == challenge.proof;
        is_genuine.then(|| self.hash(secret, b"caller", &challenge.nonce).into())
    }
}

impl Challenge {
    pub fn refusal(answer: u8) -> Self {
        Self { answer, ..Self::new_zeroed() }
    }
}

/// Collects a message that may come in parts, and reads nothing past it.
#[derive(Default)]
pub struct Ear(Vec<u8>);

impl Ear {
    pub fn hear<T: FromBytes>(&mut self, socket: &Socket) -> io::Result<Option<T>> {
        let missing = size_of::<T>() - self.0.len();
        match (&**socket).take(missing as u64).read_to_end(&mut self.0) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
            Ok(_) => {
                T::read_from_bytes(&std::mem::take(&mut self.0)).map(Some).or(Err(ErrorKind::UnexpectedEof.into()))
            }
        }
    }
}
