//! The thread that makes and takes calls, and sends what is left in outboxes while the program is away.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rustmx_transport::{Helper, PeerName};

use crate::address::Secret;
use crate::call::{Call, Outcome};
use crate::callers::Callers;
use crate::handshake::{CROSSED, WELCOME};
use crate::outbox::Outbox;
use crate::socket::Socket;

/// Between looks at outboxes that are in use, and so the longest that a gathered frame waits.
const SHORT_NAP: u8 = 1;
/// Between looks at the clock for calls, and at outboxes whose peer has long had no room.
const LONG_NAP: u8 = 20;
/// An outbox that has been empty for this long is forgotten, and an idle job then wakes nobody.
const LINGER: Duration = Duration::from_millis(100);

pub enum Order {
    Listen(Socket),
    Call(Call),
    Watch(Arc<Outbox>),
    Stop,
}

pub struct Attendant {
    orders: Sender<Order>,
    bell: Arc<EventFd>,
    pub news: Receiver<(PeerName, Outcome)>,
    helper: Helper,
}

impl Attendant {
    pub fn start(us: PeerName, secret: Secret, timeout: Option<Duration>) -> io::Result<Self> {
        let ((orders, taken), (told, news)) = (channel(), channel());
        let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let (listeners, calls, connected, outboxes) = Default::default();
        let (callers, last_round) = (Callers::new(us, secret), Instant::now());
        let mut desk = Some(Desk { us, timeout, told, listeners, callers, calls, connected, outboxes, last_round });
        let rung = bell.clone();
        let helper = Helper::spawn("rustmx-tcp", move || match &mut desk {
            Some(open) => desk = open.turn(&rung, &taken).and(desk.take()),
            None => std::thread::park(),
        })?;
        Ok(Self { orders, bell, news, helper })
    }

    pub fn order(&self, order: Order) {
        // The thread lasts until it is told to stop, and the bell's count cannot overflow.
        _ = (self.orders.send(order), self.bell.write(1));
    }

    pub fn is_inherited(&self) -> bool {
        self.helper.is_inherited()
    }
}

impl Drop for Attendant {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.order(Order::Stop);
        }
    }
}

struct Desk {
    us: PeerName,
    timeout: Option<Duration>,
    told: Sender<(PeerName, Outcome)>,
    listeners: Vec<Socket>,
    callers: Callers,
    calls: HashMap<PeerName, Call>,
    /// A pair of processes gets one connection, for good, which keeps its frames in order.
    connected: HashSet<PeerName>,
    /// Each with the time when it was last seen to move.
    outboxes: Vec<(Arc<Outbox>, Instant)>,
    last_round: Instant,
}

impl Desk {
    /// `None` when it has been told to stop.
    fn turn(&mut self, bell: &EventFd, orders: &Receiver<Order>) -> Option<()> {
        let (rung, ready_listeners, mut ready_calls) = self.wait(bell);
        if rung {
            _ = bell.read();
        }
        for order in orders.try_iter() {
            match order {
                Order::Listen(socket) => self.listeners.push(socket),
                Order::Call(call) if self.connected.contains(&call.peer) => {}
                Order::Call(call) => {
                    ready_calls.push(call.peer);
                    self.calls.insert(call.peer, call);
                }
                Order::Watch(outbox) => self.outboxes.push((outbox, Instant::now())),
                Order::Stop => return None,
            }
        }
        ready_listeners.into_iter().for_each(|index| self.callers.accept(&self.listeners[index]));
        self.callers.advance().into_iter().for_each(|(name, socket)| self.admit(name, socket));
        if self.last_round.elapsed() >= Duration::from_millis(LONG_NAP.into()) {
            (ready_calls, self.last_round) = (self.calls.keys().copied().collect(), Instant::now());
        }
        ready_calls.into_iter().for_each(|peer| self.advance(peer));
        self.outboxes.retain_mut(|(outbox, moved)| outbox.attend(moved, LINGER));
        Some(())
    }

    /// Says whether the bell has rung, and which listeners and calls have news.
    fn wait(&self, bell: &EventFd) -> (bool, Vec<usize>, Vec<PeerName>) {
        let listeners = if self.callers.has_room() { &self.listeners[..] } else { &[] };
        let calls = || self.calls.values().flat_map(|call| call.sockets().map(|wanted| (call.peer, wanted)));
        let mut sockets = vec![PollFd::new(bell.as_fd(), PollFlags::POLLIN)];
        sockets.extend(listeners.iter().map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN)));
        sockets.extend(calls().map(|(_, (socket, wanted))| PollFd::new(socket.as_fd(), wanted)));
        sockets.extend(self.callers.sockets().map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN)));
        let nap = if self.outboxes.iter().any(|(_, moved)| moved.elapsed() < LINGER) {
            SHORT_NAP.into()
        } else if self.outboxes.is_empty() && self.calls.is_empty() && self.callers.sockets().next().is_none() {
            PollTimeout::NONE
        } else {
            LONG_NAP.into()
        };
        // After an error none is ready, and the next turn tries again.
        _ = poll(&mut sockets, nap);
        let mut ready = sockets.iter().map(|socket| socket.any() != Some(false));
        let rung = ready.next() == Some(true);
        let listeners =
            (0..listeners.len()).zip(&mut ready).filter_map(|(index, ready)| ready.then_some(index)).collect();
        (rung, listeners, calls().zip(ready).filter_map(|((peer, _), ready)| ready.then_some(peer)).collect())
    }

    /// Of two calls that both have their proofs out, the lower name's survives. Otherwise the first to be proved does.
    fn admit(&mut self, peer: PeerName, socket: Socket) {
        let ours_wins = self.us < peer && self.calls.get(&peer).is_some_and(Call::is_committed);
        if ours_wins || self.connected.contains(&peer) {
            _ = socket.say(&[CROSSED]);
        } else if socket.say(&[WELCOME]).is_ok() {
            self.tell(peer, Outcome::Connected(socket));
        }
    }

    fn advance(&mut self, peer: PeerName) {
        if let Some(outcome) = self.calls.get_mut(&peer).and_then(|call| call.advance(self.timeout)) {
            self.tell(peer, outcome);
        }
    }

    fn tell(&mut self, peer: PeerName, outcome: Outcome) {
        if !matches!(outcome, Outcome::Silent(_)) {
            self.calls.remove(&peer);
        }
        if matches!(outcome, Outcome::Connected(_)) {
            self.connected.insert(peer);
        }
        // Nobody listens once the transport is being dropped.
        _ = self.told.send((peer, outcome));
    }
}
