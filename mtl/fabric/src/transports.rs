//! The open transports as one. Each peer gets the first that reaches it, for good, which keeps its frames in order.
#![allow(unsafe_code)]

use rustmx_rdma::Kind;
use rustmx_shm::Shm;
use rustmx_tcp::Tcp;
use rustmx_transport::{
    Exposure, FillParts, Lane, Loopback, Pace, PeerId, PeerName, PeerTable, PieceHeader, ReadFailed, ReadToken, Reads,
    Region, RemoteKey, RemoteMemory, SendError, Sink, TINY_FRAME, TagOffload, Transport, Unreachable, WindowMemory,
    joined,
};

use crate::address;
use crate::fallback::{Fallback, open_rails, open_tcp};
use crate::options::{LEFT_OUT, OpenError, Opening, Options, Place};
use crate::rails::Rails;

/// The entry of an address that names its process, so that a wrong look-up cannot send frames to another.
const OWNER: &str = "owner";

/// Calls the macro `$then` with the one list of transports, in order of preference: a field, its type, its title in
/// addresses and messages, and the names that users type for it.
macro_rules! with_list {
    ($then:ident $($argument:tt)*) => {
        $then! { ($($argument)*)
            loopback: Loopback, "self", [Loopback::NAME];
            shm: Shm, "shm", [Shm::NAME];
            rails: Rails, "RDMA", Kind::ALL.map(Kind::name);
            tcp: Tcp, "tcp", [Tcp::NAME];
        }
    };
}

fn open_loopback(options: &Options, place: &Place) -> Opening<Loopback> {
    Ok(options.allows(Loopback::NAME).then(|| Loopback::new(place.name)).ok_or(LEFT_OUT.into()))
}

fn open_shm(options: &Options, place: &Place) -> Opening<Shm> {
    if !options.allows(Shm::NAME) {
        return Ok(Err(LEFT_OUT.into()));
    }
    let mut shm = Shm::open(place.name, &place.node).map_err(|error| OpenError::Unavailable(error.to_string()))?;
    if place.crowded {
        shm.share_cores();
    }
    place.readers_admitted.into_iter().for_each(|admitted| shm.respect_grant(admitted));
    Ok(Ok(shm))
}

macro_rules! declare {
    (() $($field:ident: $type:ty, $title:literal, $names:expr;)*) => {
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, PartialEq, Eq)]
        enum Which { $($field),* }

        const ALL: &[(Which, &str)] = &[$((Which::$field, $title)),*];

        /// Every transport that the options allow and this node has.
        pub struct Transports {
            pub(crate) name: PeerName,
            pub(crate) fallback: Fallback,
            chosen: PeerTable<Which>,
            /// Peers that the rails reach beside their lanes, for the sake of a card's atomics.
            detours: hashbrown::HashSet<PeerId>,
            /// Why the last peer to be connected got no earlier transport.
            refusals: Vec<String>,
            $(pub(crate) $field: Result<$type, String>),*
        }

        impl Transports {
            fn absence(&self, which: Which) -> Option<&String> {
                match which { $(Which::$field => self.$field.as_ref().err()),* }
            }
        }

        /// As users type them.
        pub fn transport_names() -> Vec<&'static str> {
            [$(&$names[..]),*].concat()
        }
    };
}
with_list!(declare);

/// Evaluates `$body` for each open transport in turn. The calls are static, since a poll is on the short path.
macro_rules! each {
    (($borrow:ident, $self:ident, $which:pat, $transport:ident => $body:expr) $($field:ident: $type:ty, $title:literal, $names:expr;)*) => {
        $(if let ($which, Ok($transport)) = (Which::$field, $self.$field.$borrow()) { $body })*
    };
}

/// Returns `$body` for the transport `$wanted`, if that is open, and otherwise goes on. So an unknown case fails closed.
macro_rules! return_for {
    ($borrow:ident, $self:ident, $wanted:expr, $transport:ident => $body:expr) => {
        with_list!(return_for $borrow, $self, $wanted, $transport => $body)
    };
    (($borrow:ident, $self:ident, $wanted:expr, $transport:ident => $body:expr) $($field:ident: $type:ty, $title:literal, $names:expr;)*) => {
        match $wanted {
            $(Some(Which::$field) => if let Ok($transport) = $self.$field.$borrow() { return $body })*
            None => {}
        }
    };
}

impl Transports {
    pub fn open(options: &Options, place: &Place) -> Result<Self, OpenError> {
        let (loopback, shm) = (open_loopback(options, place)?, open_shm(options, place)?);
        let rails = open_rails(options, place)?;
        let (tcp, fallback) =
            (open_tcp(options, place, rails.is_ok())?, Fallback::new(options, place, rails.as_ref().err()));
        let (chosen, detours, refusals) = Default::default();
        Ok(Self { name: place.name, fallback, chosen, detours, refusals, loopback, shm, rails, tcp })
    }

    fn of(&self, peer: PeerId) -> Option<Which> {
        self.chosen.get(peer).copied()
    }

    fn connect_by(
        &mut self,
        which: Which,
        peer: PeerId,
        name: PeerName,
        address: Option<&[u8]>,
    ) -> Result<Lane, String> {
        let unopened = "it has not opened this transport; run `rustmx info` on its node to see why";
        return_for!(as_mut, self, Some(which), one => one.connect(peer, name, address.ok_or(unopened)?).map_err(|why| why.0));
        Err(self.absence(which).cloned().unwrap_or_default())
    }

    fn remote_of(&mut self, which: Option<Which>) -> Option<&mut dyn RemoteMemory> {
        return_for!(as_mut, self, which, one => one.remote_memory());
        None
    }

    /// Apart, so that a send over shm saves no registers for the others.
    #[inline(never)]
    fn send_by_call(&mut self, to: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), SendError> {
        return_for!(as_mut, self, self.of(to), one => one.send_with(to, len, fill));
        Err(SendError::PeerFailed)
    }
}

impl Transport for Transports {
    fn address(&self) -> Vec<u8> {
        let mut entries = vec![(OWNER, self.name.0.to_le_bytes().into())];
        with_list!(each as_ref, self, which, one => entries.push((ALL[which as usize].1, one.address())));
        address::encode(entries.into_iter().chain(self.fallback.entries()))
    }

    fn connect(&mut self, peer: PeerId, name: PeerName, address: &[u8]) -> Result<Lane, Unreachable> {
        let entries = address::decode(address)?;
        if !entries.contains(&(OWNER, &name.0.to_le_bytes())) {
            return Err(Unreachable("the address is that of another process".into()));
        }
        self.refusals.clear();
        for &(which, title) in ALL {
            match self.connect_by(which, peer, name, entries.iter().find(|entry| entry.0 == title).map(|entry| entry.1))
            {
                Ok(lane) => {
                    self.chosen.insert(peer, which);
                    if which == Which::tcp {
                        self.fallback.note_use(self.rails.as_ref().ok(), name, &entries);
                    }
                    return Ok(lane);
                }
                Err(why) => {
                    self.refusals.push(format!("{title}: {why}"));
                    // The network would take minutes to find that out.
                    if why == Unreachable::ENDED {
                        break;
                    }
                }
            }
        }
        Err(Unreachable(self.refusals.join("; ")))
    }

    fn explain(&self, peer: PeerId, lane: &Lane) -> String {
        let longer = match lane.reads {
            _ if lane.same_process => "one copy".into(),
            Reads::Never => "pipelined copy".into(),
            Reads::OnStall => "pipelined copy, or single copy if the sender stalls".into(),
            Reads::From(_) if lane.transport == Shm::NAME => {
                "single copy if contiguous, since the ranks share cores".into()
            }
            Reads::From(least) => format!("pipelined copy, or RDMA read from {least} bytes if contiguous"),
        };
        let why =
            if self.refusals.is_empty() { String::new() } else { format!(" (not {})", self.refusals.join("; not ")) };
        let rest = format!(": eager up to {} bytes, then {longer}{why}", lane.eager_limit);
        return_for!(as_ref, self, self.of(peer), one => one.explain(peer, lane) + &rest);
        rest
    }

    #[inline(always)]
    fn send_with(&mut self, to: PeerId, len: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), SendError> {
        match &mut self.shm {
            Ok(shm) if shm.has_ring(to) => shm.send_with(to, len, fill),
            _ => self.send_by_call(to, len, fill),
        }
    }

    #[inline(always)]
    fn send_in_parts<H>(&mut self, to: PeerId, body_len: usize, fill: impl FillParts) -> Result<(), SendError> {
        let len = size_of::<H>() + body_len;
        match (&mut self.shm, &mut self.rails) {
            (Ok(shm), _) if shm.has_ring(to) => shm.send_in_parts::<H>(to, body_len, fill),
            (_, Ok(rails)) if len <= TINY_FRAME && self.chosen.get(to) == Some(&Which::rails) => {
                rails.send_with(to, len, joined::<H>(fill))
            }
            _ => self.send_by_call(to, len, joined::<H>(fill)),
        }
    }

    fn send_gathered(&mut self, to: PeerId, header: &[u8], payload: &[u8]) -> Result<(), SendError> {
        return_for!(as_mut, self, self.of(to), one => one.send_gathered(to, header, payload));
        Err(SendError::PeerFailed)
    }

    #[inline]
    fn send_pieces(
        &mut self,
        to: PeerId,
        header: PieceHeader,
        payload: &[u8],
        piece: usize,
    ) -> Result<usize, SendError> {
        return_for!(as_mut, self, self.of(to), one => one.send_pieces(to, header, payload, piece));
        Err(SendError::PeerFailed)
    }

    #[inline]
    fn reserve_pieces(&mut self, to: PeerId, len: usize) -> bool {
        return_for!(as_mut, self, self.of(to), one => one.reserve_pieces(to, len));
        false
    }

    fn pace(&mut self, to: PeerId) -> Pace {
        return_for!(as_mut, self, self.of(to), one => one.pace(to));
        Pace::default()
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> usize {
        let mut events = 0;
        with_list!(each as_mut, self, _, one => events += one.poll(sink));
        events
    }

    fn wake_lanes(&mut self) {
        with_list!(each as_mut, self, _, one => one.wake_lanes());
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(self)
    }

    fn window_memory(&mut self) -> Option<&mut dyn WindowMemory> {
        self.rails.as_mut().ok()?.window_memory()
    }

    fn connect_window_memory(&mut self, peer: PeerId, detour: Option<(PeerName, &[u8])>) -> bool {
        let mut connect = |(name, address)| {
            let (_, theirs) =
                address::decode(address).ok()?.into_iter().find(|entry| entry.0 == ALL[Which::rails as usize].1)?;
            self.rails.as_mut().ok()?.connect(peer, name, theirs).ok()
        };
        if detour.is_some_and(|detour| !self.detours.contains(&peer) && connect(detour).is_some()) {
            self.detours.insert(peer);
        }
        self.of(peer) == Some(Which::rails) || (detour.is_some() && self.detours.contains(&peer))
    }

    fn admit_neighbours(&mut self) -> Option<String> {
        self.shm.as_mut().ok()?.admit_neighbours()
    }

    fn tag_offload(&mut self) -> Option<&mut dyn TagOffload> {
        self.rails.as_mut().ok()?.tag_offload()
    }

    fn takes_tags(&mut self, to: PeerId) -> Result<bool, SendError> {
        return_for!(as_mut, self, self.of(to), one => one.takes_tags(to));
        Ok(false)
    }

    fn check(&mut self, peer: PeerId) {
        return_for!(as_mut, self, self.of(peer), one => one.check(peer));
    }

    fn flush_peer(&mut self, peer: PeerId) -> bool {
        return_for!(as_mut, self, self.of(peer), one => one.flush_peer(peer));
        true
    }

    fn flush(&mut self) -> bool {
        let mut flushed = true;
        with_list!(each as_mut, self, _, one => flushed &= one.flush());
        flushed
    }

    fn delays(&self, report: &mut dyn FnMut(PeerId, String)) {
        with_list!(each as_ref, self, _, one => one.delays(report));
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        with_list!(each as_ref, self, _, one => one.counters(report));
    }
}

/// A key's first byte names its transport, since two peers may each have chosen another for their own frames.
impl RemoteMemory for Transports {
    unsafe fn expose(&mut self, reader: PeerId, region: Region) -> Option<(Exposure, RemoteKey)> {
        let which = self.of(reader)?;
        // SAFETY: the caller's promise.
        let (exposure, mut key) = unsafe { self.remote_of(Some(which))?.expose(reader, region) }?;
        key.insert(0, which as u8);
        Some((exposure, key))
    }

    fn withdraw(&mut self, reader: PeerId, exposure: Exposure) {
        self.remote_of(self.of(reader)).expect("it made the exposure").withdraw(reader, exposure);
    }

    fn revoke(&mut self, reader: PeerId, exposure: Exposure) {
        self.remote_of(self.of(reader)).expect("it made the exposure").revoke(reader, exposure);
    }

    unsafe fn read(
        &mut self,
        from: PeerId,
        key: &[u8],
        offset: usize,
        into: Region,
        token: ReadToken,
    ) -> Result<(), ReadFailed> {
        let (&theirs, key) = key.split_first().ok_or(ReadFailed)?;
        let remote = self.remote_of(self.of(from).filter(|&ours| ours as u8 == theirs)).ok_or(ReadFailed)?;
        // SAFETY: the caller's promise.
        unsafe { remote.read(from, key, offset, into, token) }
    }
}
