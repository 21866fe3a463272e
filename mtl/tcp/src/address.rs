//! What a process publishes so that it can be called.

use std::net::{Ipv6Addr, SocketAddr};

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// Only those who have been given a process's address know it.
pub type Secret = [u8; 32];
/// The same for processes that share a loopback interface.
pub type Stack = [u8; 8];

/// The most places at which a process listens. Even the last is tried within a few seconds.
pub const MOST_PLACES: usize = 12;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub secret: Secret,
    pub stack: Stack,
    /// It did not listen yet when it published this.
    pub stood_by: bool,
    /// Its best first.
    pub places: Vec<SocketAddr>,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Head {
    secret: Secret,
    stack: Stack,
    stood_by: u8,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Place {
    ip: [u8; 16],
    port: U16,
}

impl Address {
    pub fn to_bytes(&self) -> Vec<u8> {
        let place = |place: &SocketAddr| {
            let ip = match place {
                SocketAddr::V4(place) => place.ip().to_ipv6_mapped(),
                SocketAddr::V6(place) => *place.ip(),
            };
            Place { ip: ip.octets(), port: place.port().into() }
        };
        let head = Head { secret: self.secret, stack: self.stack, stood_by: self.stood_by.into() };
        [head.as_bytes(), self.places.iter().map(place).collect::<Vec<_>>().as_bytes()].concat()
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (&Head { secret, stack, stood_by }, places) = Head::ref_from_prefix(bytes).ok()?;
        let places = <[Place]>::ref_from_bytes(places).ok().filter(|places| places.len() <= MOST_PLACES)?;
        let place = |place: &Place| SocketAddr::new(Ipv6Addr::from(place.ip).to_canonical(), place.port.get());
        Some(Self { secret, stack, stood_by: stood_by != 0, places: places.iter().map(place).collect() })
    }
}
