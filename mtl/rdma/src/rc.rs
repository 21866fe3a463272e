//! RC: a queue pair for each peer, made on first use.

mod connector;
mod probe_target;

use crate::Error;
use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::{Driver, INLINE_CONNECTED, Segment, SendQueue, Signal};
use crate::reliable::{Link, NO_LANE, NOBODY, Path, Receiving, Reliable, Station, Wiring};
use crate::ticker::{Ticker, lock};
use connector::{Connector, News};
use rustmx_transport::{PeerId, Sink};
use rustmx_verbs_sys::CompletionQueue;
use std::sync::{Arc, Mutex};

/// 512 KiB, which lets about forty-five connections at a time send without asking for completions.
const COMPLETIONS: u32 = 8192;

pub struct Rc<D: Driver> {
    ticker: Ticker,
    connector: Arc<Mutex<Connector<D>>>,
    /// Links that wait for their connection.
    calls: usize,
}

pub struct RcTarget {
    address: Address,
    /// Set once our queue pair receives. The link gets it once the peer's does too.
    lane: u32,
    /// That queue pair's number.
    queue: u32,
    probe_target: Segment,
}

impl<D: Driver> Rc<D> {
    pub fn open(mut adapter: Adapter) -> Result<Box<Reliable<Self>>, Error> {
        let (receiving, inbox) = Receiving::open::<D>(&adapter, COMPLETIONS, CompletionQueue::new)?;
        let connector = Arc::new(Mutex::new(Connector::open(&mut adapter, receiving.clone())?));
        let station = Station::new(adapter, &receiving)?;
        let shared = connector.clone();
        let ticker = Ticker::start(move || lock(&shared).tick())?;
        Ok(Reliable::new(Self { ticker, connector, calls: 0 }, station, inbox))
    }

    fn adopt(&mut self, station: &mut Station<Self>, news: Vec<(Address, News<D>)>, sink: &mut dyn Sink) {
        for (address, news) in news {
            let peer = sink.identify(address.name());
            let lane = station.lanes.len() as u32;
            let link = station.link(self, peer, &address).map(|link| {
                match &news {
                    News::Receiving(queue, probe_target) => {
                        let (queue, probe_target) = (queue.pair().number(), *probe_target);
                        link.target = RcTarget { lane, queue, probe_target, ..link.target };
                    }
                    News::Ready if !link.failed => {
                        (link.lane, link.overdue) = (link.target.lane, false);
                        self.calls -= usize::from(std::mem::take(&mut link.waiting));
                    }
                    News::Silent(_) => link.overdue = true,
                    _ => {}
                }
                link.failed
            });
            match news {
                News::Receiving(queue, _) => {
                    if link.is_ok() {
                        station.add_sender(peer);
                    }
                    station.add_lane(queue, peer, true);
                    if link != Ok(false) {
                        station.lanes[lane as usize].stop();
                    }
                }
                News::Silent(cause) if link == Ok(false) => sink.peer_silent(peer, station.adapter.cause(&cause)),
                News::Ready | News::Silent(_) => {}
                News::Failed(error) => station.fail(self, peer, &error),
            }
            if let Err(error) = link {
                station.fail(self, peer, &error);
            }
        }
    }
}

impl<D: Driver> Wiring for Rc<D> {
    type Driver = D;
    type Target = RcTarget;
    type Turn = ();

    const INLINE: usize = INLINE_CONNECTED;
    const NAMES_SENDER: bool = false;
    const SHARES_LANES: bool = false;

    fn target(&mut self, _: &Adapter, address: &Address) -> Result<RcTarget, Error> {
        Ok(RcTarget { address: *address, lane: NO_LANE, queue: 0, probe_target: Segment::default() })
    }

    #[inline]
    fn sender(link: &Link<RcTarget>) -> u64 {
        link.target.queue.into()
    }

    fn probe_target(target: &RcTarget) -> Segment {
        target.probe_target
    }

    #[inline(always)]
    fn path(_: &()) -> Option<&Path<Self>> {
        None
    }

    #[inline(always)]
    fn signal(_: &()) -> Signal {
        Signal::Seldom
    }

    #[inline(always)]
    fn admit(&self, _: &mut ()) -> bool {
        true
    }

    fn find_lane(&mut self, station: &mut Station<Self>, peer: PeerId) {
        if let Some(link) = station.links.get_mut(peer).filter(|link| !link.waiting) {
            link.waiting = true;
            self.calls += 1;
            lock(&self.connector).call(&link.target.address);
            station.hurry();
        }
    }

    #[inline]
    fn lane_of(&self, station: &Station<Self>, queue: u32) -> Option<u32> {
        Some(station.links.get(station.sender(queue.into())?)?.target.lane)
    }

    #[inline(always)]
    fn lane_drained(&mut self, _: &mut Station<Self>, _: u32) {}

    /// The thread has accepted a connection since we last looked.
    fn meet(&mut self, station: &mut Station<Self>, _: &[u8], sink: &mut dyn Sink) {
        let news = lock(&self.connector).take_news();
        self.adopt(station, news, sink);
    }

    fn tend(&mut self, station: &mut Station<Self>, sink: &mut dyn Sink) -> usize {
        // If the thread has the lock, it is doing the same.
        let news = self.connector.try_lock().map(|mut connector| {
            connector.answer();
            connector.take_news()
        });
        let events = news.as_ref().map_or(0, Vec::len);
        if let Some(news) = news.ok().filter(|_| events > 0) {
            self.adopt(station, news, sink);
        }
        if self.calls > 0 {
            station.hurry();
        }
        events
    }

    fn abandon(&mut self, station: &mut Station<Self>, peer: PeerId) {
        let Some(link) = station.links.get_mut(peer) else { return };
        self.calls -= usize::from(std::mem::take(&mut link.waiting));
        if let Some(lane) = station.lanes.get_mut(link.target.lane as usize) {
            lane.stop();
        }
    }

    fn close(&mut self, station: &mut Station<Self>) {
        self.ticker.stop();
        for (_, news) in lock(&self.connector).take_news() {
            if let News::Receiving(queue, _) = news {
                station.add_lane(queue, NOBODY, true);
            }
        }
    }

    fn counters(&self, station: &Station<Self>, report: &mut dyn FnMut(&'static str, u64)) {
        report("connections", station.lanes.len() as u64);
        report("retransmissions", lock(&self.connector).retransmissions());
    }
}
