//! The five transports as one type.

use crate::adapter::Adapter;
use crate::dc::Dc;
use crate::driver::{Fill, mlx5::Mlx5, verbs::Verbs};
use crate::rc::Rc;
use crate::reliable::Reliable;
use crate::ud::Ud;
use crate::{Error, Glance, Kind, Listing, Port, Settings};
use rustmx_transport::{
    Lane, PeerId, PeerName, RemoteMemory, SendError, Sink, TagOffload, Transport, Unreachable, WindowMemory,
};

/// One transport on one port: a service (RC, DC or UD) over a driver (mlx5 or verbs). A process may open any number.
///
/// It only dispatches. A frame goes down through `Reliable` or `Ud` to a send queue, and comes up from a CQ.
pub enum Rdma {
    RcMlx5(Box<Reliable<Rc<Mlx5>>>),
    DcMlx5(Box<Reliable<Dc>>),
    UdMlx5(Box<Ud<Mlx5>>),
    RcVerbs(Box<Reliable<Rc<Verbs>>>),
    UdVerbs(Box<Ud<Verbs>>),
    /// `rc_mlx5` with tag offload, apart so that the plain one pays nothing for it.
    TaggedRc(Box<Reliable<Rc<Mlx5<true>>>>),
}

macro_rules! dispatch {
    ($rdma:expr, $transport:ident => $body:expr) => {
        match $rdma {
            Rdma::RcMlx5($transport) => $body,
            Rdma::DcMlx5($transport) => $body,
            Rdma::UdMlx5($transport) => $body,
            Rdma::RcVerbs($transport) => $body,
            Rdma::UdVerbs($transport) => $body,
            Rdma::TaggedRc($transport) => $body,
        }
    };
}

impl Rdma {
    /// `name` is this process's own.
    pub fn open(kind: Kind, port: &Port, name: PeerName, settings: &Settings) -> Result<Self, Error> {
        port.supports(kind)?;
        let open = |adapter: Adapter| match kind {
            Kind::RcMlx5 if settings.tag_offload => {
                let _reserved = port.reserve_registers(&adapter.context)?;
                Rc::open(adapter).map(Self::TaggedRc)
            }
            Kind::RcMlx5 => Rc::open(adapter).map(Self::RcMlx5),
            Kind::DcMlx5 => {
                let _reserved = port.reserve_registers(&adapter.context)?;
                Dc::open(adapter).map(Self::DcMlx5)
            }
            Kind::UdMlx5 => Ud::open(adapter).map(Self::UdMlx5),
            Kind::RcVerbs => Rc::open(adapter).map(Self::RcVerbs),
            Kind::UdVerbs => Ud::open(adapter).map(Self::UdVerbs),
        };
        Adapter::open(kind, port, name, settings)
            .map(Adapter::announce)
            .and_then(open)
            .map_err(|error| error.on(port.name()))
    }

    pub fn kind(&self) -> Kind {
        self.adapter().kind
    }

    /// What [`Transport::connect`] would answer for a transport that this one reaches. It prepares nothing.
    pub fn lane_to(&self, to: &Listing) -> Lane {
        dispatch!(self, transport => transport.lane_to(&to.address))
    }

    /// The start of a poll, in the fewest instructions. It takes at most one frame, from the same peer as the last,
    /// and calls only [`Sink::frame`].
    #[inline(always)]
    pub fn glance(&mut self, sink: &mut impl Sink) -> Glance {
        match self {
            Self::RcMlx5(transport) => transport.glance(sink),
            Self::DcMlx5(transport) => transport.glance(sink),
            Self::UdMlx5(transport) => transport.glance(sink),
            _ => Glance::More(0),
        }
    }

    /// Keeps the other transports out of the short path, where three choices need no jump table.
    #[inline(never)]
    fn send_by_call(&mut self, to: PeerId, len: usize, fill: impl Fill) -> Result<(), SendError> {
        dispatch!(self, transport => transport.send_with(to, len, fill))
    }

    fn adapter(&self) -> &Adapter {
        dispatch!(self, transport => transport.adapter())
    }
}

impl Listing {
    pub fn new(rdma: &Rdma, port: &Port) -> Self {
        Self::of(rdma.adapter().address, port)
    }
}

impl Transport for Rdma {
    fn address(&self) -> Vec<u8> {
        dispatch!(self, transport => transport.address())
    }

    fn connect(&mut self, peer: PeerId, name: PeerName, address: &[u8]) -> Result<Lane, Unreachable> {
        dispatch!(self, transport => transport.connect(peer, name, address))
    }

    #[inline(always)]
    fn send_with(&mut self, to: PeerId, max_len: usize, fill: impl Fill) -> Result<(), SendError> {
        match self {
            Self::RcMlx5(transport) => transport.send_with(to, max_len, fill),
            Self::DcMlx5(transport) => transport.send_with(to, max_len, fill),
            Self::UdMlx5(transport) => transport.send_with(to, max_len, fill),
            _ => self.send_by_call(to, max_len, fill),
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        dispatch!(self, transport => transport.poll(sink))
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        dispatch!(self, transport => transport.remote_memory())
    }

    fn window_memory(&mut self) -> Option<&mut dyn WindowMemory> {
        dispatch!(self, transport => transport.window_memory())
    }

    fn tag_offload(&mut self) -> Option<&mut dyn TagOffload> {
        if let Self::TaggedRc(transport) = self { Some(transport.iface()) } else { None }
    }

    fn takes_tags(&mut self, _: PeerId) -> Result<bool, SendError> {
        Ok(matches!(self, Self::TaggedRc(_)))
    }

    fn check(&mut self, peer: PeerId) {
        dispatch!(self, transport => transport.check(peer))
    }

    fn flush(&mut self) -> bool {
        dispatch!(self, transport => transport.flush())
    }

    fn flush_peer(&mut self, peer: PeerId) -> bool {
        dispatch!(self, transport => transport.flush_peer(peer))
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        dispatch!(self, transport => transport.counters(report))
    }
}
