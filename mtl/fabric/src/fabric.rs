//! The fabric itself, and the ways to send through it.

use rustmx_inquiry::Answerer;
use rustmx_transport::{Lane, PeerId, Sink, Transport};

use crate::peers::{Directory, Health, Peers};
use crate::watch::Watch;

/// One process's lanes to its peers, over `T`: the open [`Transports`](crate::Transports), or a test's network.
///
/// A client sends straight through `transport`, once `lane` has connected the peer. What finds no room it leaves with
/// `peers`, and [`progress`](Self::progress) gives it back when there may be some, along with all that has arrived.
pub struct Fabric<T> {
    pub transport: T,
    pub peers: Peers,
    pub(crate) watch: Watch,
    /// A notice found no room at the last attempt.
    pub(crate) notices_wait: bool,
    /// So did an answer of the guest's.
    pub(crate) guest_owes: bool,
    /// Present from the first unattended progress until the program's next call.
    pub(crate) set_aside: Option<SetAside>,
    /// The process is ending, so a peer that ends too is no news.
    pub(crate) parting: bool,
    /// Present if `rustmx why` can ask this process.
    pub answerer: Option<Box<Answerer>>,
}

/// What a transport has found that only the program's own thread may act on.
#[derive(Default)]
pub struct SetAside {
    pub events: Vec<Event>,
    pub bytes: usize,
}

pub type Event = Box<dyn FnOnce(&mut dyn Sink) + Send>;

impl<T: Transport> Fabric<T> {
    /// With `punctual`, idle time is measured closely even where each poll yields a busy core.
    pub fn new(transport: T, directory: Box<dyn Directory>, punctual: bool) -> Self {
        let (peers, watch) = (Peers::new(directory), Watch::new(punctual));
        let (set_aside, answerer) = (None, None);
        Self { transport, peers, watch, notices_wait: false, guest_owes: false, set_aside, parting: false, answerer }
    }

    /// The lane to a peer, connected on first use. `None` if the peer has failed, now or before.
    #[inline]
    pub fn lane(&mut self, to: PeerId) -> Option<Lane> {
        if self.peers.health(to) != Health::Sound {
            return None;
        }
        self.peers.lane(to).or_else(|| self.connect(to))
    }

    #[cold]
    fn connect(&mut self, to: PeerId) -> Option<Lane> {
        let (peers, transport) = (&mut self.peers, &mut self.transport);
        let name = peers.name(to);
        match peers.directory.address(name).and_then(|address| transport.connect(to, name, &address)) {
            Ok(lane) => {
                tracing::info!("{} by {}{}", peers.describe(to), lane.transport, transport.explain(to, &lane));
                peers.set_lane(to, lane);
            }
            Err(reason) => peers.fail(to, Health::Failing, format_args!("is unreachable: {reason}")),
        }
        peers.lane(to)
    }

    /// Sends a frame that has no payload, now or as soon as there is room. It may overtake anything but another notice.
    #[inline(always)]
    pub fn notify(&mut self, to: PeerId, frame: &[u8]) {
        if !(self.peers.is_clear(to) && self.put(to, frame)) {
            self.notify_in_turn(to, frame);
        }
    }

    #[inline(never)]
    fn notify_in_turn(&mut self, to: PeerId, frame: &[u8]) {
        if self.lane(to).is_some()
            && (self.peers.backlog(to).is_some_and(|backlog| !backlog.notices.is_empty()) || !self.put(to, frame))
        {
            self.peers.join_backlog(to).notices.push_back(frame.into());
            self.notices_wait = true;
        }
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, to: PeerId, frame: &[u8]) -> bool {
        let fill = |room: &mut [u8]| {
            rustmx_memory::copy_short(frame, room);
            frame.len()
        };
        self.transport.send_with(to, frame.len(), fill).is_ok()
    }

    /// If it is the same as before, there has most likely been no poll since.
    pub fn polls(&self) -> u32 {
        self.watch.polls()
    }

    /// Whether a notice or an answer has found no room, so that a peer may be waiting for it.
    pub fn notices_wait(&self) -> bool {
        self.notices_wait | self.guest_owes
    }

    /// Whether a thread other than the program's is making progress.
    pub fn is_unattended(&self) -> bool {
        self.set_aside.is_some()
    }
}
