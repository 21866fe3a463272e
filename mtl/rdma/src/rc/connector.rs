//! Makes RC connections by offers over a private UD queue pair.
//!
//! Each end has one queue pair for a peer, whoever calls first, so calls that cross need no arbitration. An
//! end joins its queue pair to the one in the first offer that it gets, and may send once the peer has done so too.

use super::probe_target::ProbeTarget;
use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::{Driver, Fault, Handler, Inbox, Position, Ringer, Segment, SendQueue, Signal, copy_of};
use crate::patience::Verdict;
use crate::registration::unless_starved;
use crate::reliable::Receiving;
use crate::ticker::LONGEST_WAIT;
use crate::{During, Error, datagram};
use hashbrown::HashMap;
use rustmx_verbs_sys::QueuePair;
use rustmx_verbs_sys::abi::IBV_QPT_RC;
use std::sync::Arc;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Offers that can wait for us at once. More are lost and repeated.
const SLOTS: u32 = 256;
/// In ticks. The peer's thread may need one to notice the offer, and another to make its queue pair.
const FIRST_WAIT: u8 = 3;

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Offer {
    /// The receiver's token.
    to: U64,
    from: Address,
    queue: U32,
    probe_address: U64,
    probe_key: U32,
    flags: u8,
}

/// The sender's queue pair is joined to the receiver's.
const JOINED: u8 = 1;
/// The sender has yet to hear that the receiver's is.
const ASKING: u8 = 2;
/// The sender cannot make or join a queue pair.
const REFUSED: u8 = 4;

pub enum News<D: Driver> {
    /// Frames may arrive on this queue pair from now on. The segment is the peer's target for probes.
    Receiving(D::Queue, Segment),
    /// And frames may be sent on it.
    Ready,
    /// The peer has long owed an answer, but the call goes on.
    Silent(String),
    Failed(Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Offered,
    Joined,
    Ready,
    Failed,
}

struct Handshake<D: Driver> {
    address: Address,
    path: D::Path,
    pair: Option<Arc<QueuePair>>,
    stage: Stage,
    /// Ticks of calling since the peer was last heard.
    silence: u32,
}

impl<D: Driver> Handshake<D> {
    /// Our queue pair is yet to be made. Each repeat of either end's call tries again.
    fn awaits_memory(&self) -> bool {
        self.stage == Stage::Offered && self.pair.is_none()
    }
}

/// An offer that is repeated until the connection is ready.
struct Call {
    token: u64,
    wait: u8,
    waited: u8,
}

pub struct Connector<D: Driver> {
    // Dropped first, so that the inbox destroys the queue pair before the buffers that it receives into.
    desk: Desk<D>,
    inbox: D::OwnInbox,
}

/// All of a connector but the inbox that feeds it.
struct Desk<D: Driver> {
    queue: D::Queue,
    adapter: Adapter,
    receiving: Receiving,
    probe_target: ProbeTarget,
    /// By token.
    handshakes: HashMap<u64, Handshake<D>>,
    calls: Vec<Call>,
    news: Vec<(Address, News<D>)>,
    /// Why the UD queue pair has stopped.
    fault: Option<Fault>,
    retransmissions: u64,
}

impl<D: Driver> Connector<D> {
    pub fn open(adapter: &mut Adapter, receiving: Receiving) -> Result<Self, Error> {
        let (queue, inbox) = datagram::open::<D>(adapter, SLOTS, size_of::<Offer>(), Ringer::Background)?;
        let probe_target = ProbeTarget::new(&adapter.context)?;
        let (adapter, handshakes, calls, news) = (adapter.clone(), HashMap::new(), Vec::new(), Vec::new());
        Ok(Self {
            desk: Desk {
                queue,
                adapter,
                receiving,
                probe_target,
                handshakes,
                calls,
                news,
                fault: None,
                retransmissions: 0,
            },
            inbox,
        })
    }

    /// News of the connection, good or bad, will follow unless it has been given.
    pub fn call(&mut self, address: &Address) {
        let token = address.token.get();
        if matches!(self.desk.begin(address), Stage::Offered | Stage::Joined) {
            self.desk.calls.push(Call { token, wait: FIRST_WAIT, waited: 0 });
            self.desk.offer(token);
        }
    }

    /// Handles the offers that have arrived.
    pub fn answer(&mut self) {
        for _ in 0..SLOTS {
            if !self.inbox.take(&mut self.desk) {
                break;
            }
        }
    }

    pub fn tick(&mut self) {
        self.answer();
        let mut calls = std::mem::take(&mut self.desk.calls);
        calls.retain_mut(|call| self.desk.pursue(call));
        self.desk.calls = calls;
    }

    pub fn take_news(&mut self) -> Vec<(Address, News<D>)> {
        std::mem::take(&mut self.desk.news)
    }

    pub fn retransmissions(&self) -> u64 {
        self.desk.retransmissions
    }
}

impl<D: Driver> Desk<D> {
    /// Makes our queue pair for this peer, unless there is one.
    fn begin(&mut self, address: &Address) -> Stage {
        let token = address.token.get();
        let known = self.handshakes.get(&token);
        if let Some(handshake) = known.filter(|handshake| !handshake.awaits_memory()) {
            return handshake.stage;
        }
        let silence = known.map_or(0, |handshake| handshake.silence);
        let made = datagram::path::<D>(&self.adapter, address).and_then(|path| {
            let pair = unless_starved(&self.adapter, || D::queue_pair(IBV_QPT_RC, self.receiving.spec()));
            let stage = if pair.is_ok() { Stage::Offered } else { Stage::Failed };
            let handshake = Handshake { address: *address, path, pair: pair.clone().ok().flatten(), stage, silence };
            self.handshakes.insert(token, handshake);
            pair
        });
        made.map_or_else(
            |error| {
                self.news.push((*address, News::Failed(error)));
                Stage::Failed
            },
            |_| Stage::Offered,
        )
    }

    /// Tells the peer where we stand. An offer that finds no room is as good as lost.
    fn offer(&mut self, token: u64) {
        let Some(handshake) = self.handshakes.get(&token).filter(|_| self.queue.has_room()) else { return };
        let flags = match handshake.stage {
            Stage::Offered if handshake.awaits_memory() => return,
            Stage::Offered => ASKING,
            Stage::Joined => JOINED | ASKING,
            Stage::Ready => JOINED,
            Stage::Failed => REFUSED,
        };
        let queue = handshake.pair.as_ref().map_or(0, |pair| pair.number()).into();
        let target = self.probe_target.segment();
        let (probe_address, probe_key) = (target.address.into(), target.key.into());
        let offer = Offer { to: token.into(), from: self.adapter.address, queue, probe_address, probe_key, flags };
        let fill = copy_of(offer.as_bytes());
        let posted = self.queue.send_inline(Some(&handshake.path), size_of::<Offer>(), Signal::Seldom, fill);
        self.fault = self.fault.or(posted.err());
    }

    /// Returns whether the call goes on.
    fn pursue(&mut self, call: &mut Call) -> bool {
        let open = |handshake: &&mut Handshake<D>| matches!(handshake.stage, Stage::Offered | Stage::Joined);
        let Some(handshake) = self.handshakes.get_mut(&call.token).filter(open) else { return false };
        let verdict = match self.fault {
            Some(fault) => Verdict::GiveUp(format!("cannot ask it for a connection: {fault}")),
            None => self.adapter.patience.tick(&mut handshake.silence, || self.adapter.is_down()),
        };
        match verdict {
            Verdict::Wait => {}
            Verdict::Warn(cause) => self.news.push((handshake.address, News::Silent(cause))),
            Verdict::GiveUp(cause) => {
                handshake.stage = Stage::Failed;
                self.news.push((handshake.address, News::Failed(Error(cause))));
                return false;
            }
        }
        call.waited += 1;
        if call.waited >= call.wait {
            (call.wait, call.waited) = ((call.wait * 2).min(LONGEST_WAIT), 0);
            self.retransmissions += 1;
            let address = handshake.address;
            self.begin(&address);
            self.offer(call.token);
        }
        true
    }

    fn accept(&mut self, offer: &Offer) -> Result<(), Error> {
        let Some(handshake) = self.handshakes.get_mut(&offer.from.token.get()) else { return Ok(()) };
        handshake.silence = 0;
        if offer.flags & REFUSED != 0 && handshake.stage != Stage::Failed {
            return Err(Error("it could not make its end of the connection; see its own messages".into()));
        }
        if let (Stage::Offered, Some(pair)) = (handshake.stage, &handshake.pair) {
            let queue = D::Queue::new(pair.clone(), Ringer::Foreground)?;
            self.adapter
                .start_connection(pair, &handshake.address, offer.queue.get())
                .during("connect a queue pair")?;
            handshake.stage = Stage::Joined;
            let target = Segment { address: offer.probe_address.get(), len: 0, key: offer.probe_key.get() };
            self.news.push((handshake.address, News::Receiving(queue, target)));
        }
        if handshake.stage == Stage::Joined && offer.flags & JOINED != 0 {
            handshake.stage = Stage::Ready;
            self.news.push((handshake.address, News::Ready));
        }
        Ok(())
    }
}

impl<D: Driver> Handler for Desk<D> {
    fn received(&mut self, _: u32, packet: &[u8]) {
        let Ok(offer) = Offer::read_from_bytes(datagram::payload(packet).unwrap_or_default()) else { return };
        let local = &self.adapter.address;
        if offer.to != local.token
            || Address::parse(offer.from.as_bytes()).and_then(|from| local.reaches(&from)).is_err()
        {
            return;
        }
        let token = offer.from.token.get();
        self.begin(&offer.from);
        if let Err(error) = self.accept(&offer) {
            self.handshakes.entry(token).and_modify(|handshake| handshake.stage = Stage::Failed);
            self.news.push((offer.from, News::Failed(error)));
        }
        if offer.flags & ASKING != 0 {
            self.offer(token);
        }
    }

    fn receive_failed(&mut self, _: u32, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    fn sent(&mut self, _: u32, position: Position, result: Result<(), Fault>) {
        self.queue.complete(position);
        self.fault = self.fault.or(result.err());
    }
}
