//! Takes a port on each of this host's networks. Until it listens, a port is closed to everybody.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use crate::address::MOST_PLACES;
use crate::networks::{Network, Networks};
use crate::settings::Ports;
use crate::socket::{Socket, explain};

pub struct Listener {
    pub socket: Socket,
    pub place: SocketAddr,
}

/// Who may call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Nobody,
    ThisHost,
    AnyHost,
}

impl Listener {
    fn bind(network: &Network, port: u16, listens: bool) -> io::Result<Self> {
        let place = network.place(network.ours.addr(), port);
        let socket = Socket::towards(place)?;
        // It passes over the last job's closed connections, but lets two sockets share a port until one listens.
        socket.set_reuse_address(listens && port != 0)?;
        socket.bind(&place.into())?;
        let place = socket.local_addr()?.as_socket().expect("an IP socket");
        let listener = Self { socket, place };
        if listens {
            listener.listen()?;
        }
        Ok(listener)
    }

    pub fn listen(&self) -> io::Result<()> {
        self.socket.set_reuse_address(true)?;
        // The kernel lowers it to its own limit.
        self.socket.listen(i32::MAX)
    }
}

/// Returns the listeners, the best first, each with whether it listens yet.
pub fn bind(networks: &Networks, ports: Option<&Ports>, reach: Reach) -> Result<Vec<(Listener, bool)>, String> {
    let allowed = || networks.all.iter().filter(|network| network.allowed);
    let has_loopback = allowed().any(|network| network.ours.addr().is_loopback());
    let (mut listeners, mut refusal) = (Vec::<(Listener, bool)>::new(), None);
    for network in allowed() {
        let is_loopback = network.ours.addr().is_loopback();
        if listeners.len() == MOST_PLACES || (is_loopback && !listeners.is_empty()) {
            continue;
        }
        let listens = reach == Reach::AnyHost || (reach == Reach::ThisHost && (is_loopback || !has_loopback));
        let is_taken = |bound: &io::Result<_>| bound.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
        let range = ports.map_or(0..=0, |ports| ports.0.clone());
        match range.clone().map(|port| Listener::bind(network, port, listens)).find(|bound| !is_taken(bound)) {
            Some(Ok(listener)) => listeners.push((listener, listens)),
            // Such as an IPv6 address that is still being checked for duplicates.
            Some(Err(error)) => {
                refusal = Some(format!("cannot listen on {}: {}", network.ours.addr(), explain(&error)))
            }
            None => {
                let (ip, first, last) = (network.ours.addr(), range.start(), range.end());
                return Err(match ports {
                    Some(_) => format!(
                        "every port from {first} to {last} is taken on {ip}; give mtl_rustmx_ports one for each rank \
                         of a node"
                    ),
                    None => format!("the kernel has no free port on {ip}; widen net.ipv4.ip_local_port_range"),
                });
            }
        }
    }
    refusal.filter(|_| listeners.is_empty()).map_or(Ok(listeners), Err)
}
