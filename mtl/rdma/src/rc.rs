//! RC: a QP for each peer, made on first use.

mod connector;

use crate::adapter::Adapter;
use crate::address::{Address, TAGGED_RC};
use crate::driver::{Driver, INLINE_CONNECTED, SendQueue, Sge, Signal};
use crate::reliable::{Av, Iface, NO_QP, NOBODY, QpPolicy, Reliable, ReliableService, SharedQueues};
use crate::{Error, lock};
use connector::{Connector, Event};
use rustmx_transport::{Helper, PeerId, Sink};
use rustmx_verbs_sys::CompletionQueue;
use std::mem::take;
use std::sync::{Arc, Mutex};

/// 512 KiB, which lets about forty-five connections at a time send without asking for CQEs.
const CQES: u32 = 8192;

/// The RC service. Its [`Connector`] makes a QP for each peer, also while the rank computes, and a poll adopts them.
pub struct Rc<D: Driver> {
    ticker: Option<Helper>,
    connector: Arc<Mutex<Connector<D>>>,
    /// Links that wait for their connection.
    calls: usize,
}

#[derive(Default)]
pub struct RcTarget {
    address: Address,
    /// Set once our QP receives. The link gets it once the peer's does too.
    qp: u32,
    /// That QP's number.
    qpn: u32,
    keepalive_target: Sge,
}

impl<D: Driver> Rc<D> {
    pub fn open(mut adapter: Adapter) -> Result<Box<Reliable<Self>>, Error> {
        if D::MATCHES_TAGS {
            adapter.address.service = TAGGED_RC;
        }
        let create = if D::MATCHES_TAGS { CompletionQueue::wide } else { CompletionQueue::new };
        let (queues, cq) = SharedQueues::open::<D>(&adapter, CQES, create)?;
        let connector = Arc::new(Mutex::new(Connector::open(&mut adapter, queues.clone())?));
        let shared = connector.clone();
        let ticker = crate::ticker::start(move || lock(&shared).tick())?;
        Ok(Reliable::new(Iface::new(Self { ticker: Some(ticker), connector, calls: 0 }, adapter, &queues)?, cq))
    }
}

impl<D: Driver> ReliableService for Rc<D> {
    type Driver = D;
    type Target = RcTarget;
    type QpState = ();

    const NAMES_SENDER: bool = false;
    const SHARES_QPS: bool = false;

    fn target(&mut self, _: &Adapter, address: &Address) -> Result<RcTarget, Error> {
        Ok(RcTarget { address: *address, qp: NO_QP, ..RcTarget::default() })
    }

    fn sender(_: u64, target: &RcTarget) -> u64 {
        target.qpn.into()
    }

    fn inline_limit(_: &RcTarget) -> usize {
        INLINE_CONNECTED
    }

    fn keepalive_target(target: &RcTarget) -> Sge {
        target.keepalive_target
    }

    fn av(_: &()) -> Option<&Av<Self>> {
        None
    }

    fn signal(_: &()) -> Signal {
        Signal::Seldom
    }

    fn admit(&self, _: &mut ()) -> bool {
        true
    }
}

impl<D: Driver> QpPolicy for Rc<D> {
    fn find_qp(iface: &mut Iface<Self>, peer: PeerId) {
        if let Some(link) = iface.links.get_mut(peer).filter(|link| !link.waiting) {
            link.waiting = true;
            iface.service.calls += 1;
            lock(&iface.service.connector).call(&link.target.address);
            iface.schedule_housekeeping();
        }
    }

    fn qp_of(iface: &Iface<Self>, qpn: u32) -> Option<u32> {
        Some(iface.links.get(iface.sender(qpn.into())?)?.target.qp)
    }

    fn qp_drained(_: &mut Iface<Self>, _: u32) {}

    /// The thread has accepted a connection since we last looked.
    fn meet(iface: &mut Iface<Self>, _: &[u8], sink: &mut dyn Sink) {
        let events = take(&mut lock(&iface.service.connector).events);
        iface.adopt(events, sink);
    }

    fn progress(iface: &mut Iface<Self>, sink: &mut dyn Sink) -> usize {
        // If the thread has the lock, it is doing the same.
        let events = iface.service.connector.try_lock().map_or(Vec::new(), |mut connector| {
            connector.answer();
            take(&mut connector.events)
        });
        let count = events.len();
        iface.adopt(events, sink);
        if iface.service.calls > 0 {
            iface.schedule_housekeeping();
        }
        count
    }

    fn abandon(iface: &mut Iface<Self>, peer: PeerId) {
        let Some(link) = iface.links.get_mut(peer) else { return };
        iface.service.calls -= usize::from(take(&mut link.waiting));
        if let Some(qp) = iface.qps.get_mut(link.target.qp as usize) {
            qp.stop();
        }
    }

    fn close(iface: &mut Iface<Self>) {
        iface.service.ticker = None;
        let left = take(&mut lock(&iface.service.connector).events);
        for (_, event) in left {
            if let Event::Rtr { sq, receiver, .. } = event {
                iface.add_qp(sq, NOBODY, true);
                iface.add_receiver(receiver);
            }
        }
    }

    fn counters(iface: &Iface<Self>, report: &mut dyn FnMut(&'static str, u64)) {
        report("connections", iface.qps.len() as u64);
        report("retransmissions", lock(&iface.service.connector).retransmissions);
    }
}

impl<D: Driver> Iface<Rc<D>> {
    fn adopt(&mut self, events: Vec<(Address, Event<D>)>, sink: &mut dyn Sink) {
        for (address, event) in events {
            let peer = sink.identify(address.name());
            let (qp, mut answered) = (self.qps.len() as u32, false);
            let link = self.link(peer, &address).map(|link| {
                match &event {
                    Event::Rtr { sq, keepalive_target, .. } => {
                        let (qpn, keepalive_target) = (sq.queue_pair().number(), *keepalive_target);
                        link.target = RcTarget { qp, qpn, keepalive_target, ..link.target };
                    }
                    Event::Ready if !link.failed => {
                        (link.qp, link.overdue) = (link.target.qp, false);
                        answered = take(&mut link.waiting);
                    }
                    Event::Silent(_) => link.overdue = true,
                    _ => {}
                }
                link.failed
            });
            self.service.calls -= usize::from(answered);
            match event {
                Event::Rtr { sq, receiver, .. } => {
                    if link.is_ok() {
                        self.add_sender(peer);
                    }
                    self.add_qp(sq, peer, true);
                    self.add_receiver(receiver);
                    if link != Ok(false) {
                        self.qps[qp as usize].stop();
                    }
                }
                Event::Silent(cause) if link == Ok(false) => sink.peer_silent(peer, self.adapter.cause(&cause)),
                Event::Ready | Event::Silent(_) => {}
                Event::Failed(error) => self.fail(peer, &error),
            }
            if let Err(error) = link {
                self.fail(peer, &error);
            }
        }
    }
}
