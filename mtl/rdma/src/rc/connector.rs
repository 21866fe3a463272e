//! Makes RC connections by offers over a private UD QP.
//!
//! Each end has one QP for a peer, whoever calls first, so calls that cross need no arbitration. An
//! end joins its QP to the one in the first offer that it gets, and may send once the peer has done so too.
//!
//! A card completes a rendezvous only on a QP that has no send queue. So where it matches tags, each end also has such a
//! receiver, and joins it to the other's QP.

use crate::adapter::Adapter;
use crate::address::Address;
use crate::buffers::Buffers;
use crate::control::{ControlQp, SLOTS};
use crate::driver::{DoorbellUser, Driver, SendQueue, Sge, Signal};
use crate::registration::unless_starved;
use crate::reliable::SharedQueues;
use crate::timeout::{LONGEST_WAIT, Verdict};
use crate::{During, Error, datagram};
use hashbrown::HashMap;
use rustmx_verbs_sys::abi::{IBV_ACCESS_REMOTE_READ, IBV_QPT_RC};
use rustmx_verbs_sys::{QueuePair, QueuePairSpec};
use std::sync::Arc;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// In ticks. The peer's thread may need one to notice the offer, and another to make its QP.
const FIRST_WAIT: u8 = 3;

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Offer {
    qpn: U32,
    /// The same, unless the card matches tags.
    receiver: U32,
    keepalive_address: U64,
    keepalive_key: U32,
    flags: u8,
}

/// The sender's QP is joined to the receiver's.
const JOINED: u8 = 1;
/// The sender has yet to hear that the receiver's is.
const ASKING: u8 = 2;
/// The sender cannot make or join a QP.
const REFUSED: u8 = 4;

pub enum Event<D: Driver> {
    /// Frames may arrive on this QP, or on its receiver, from now on.
    Rtr {
        sq: D::Sq,
        receiver: Option<Arc<QueuePair>>,
        keepalive_target: Sge,
    },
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
    av: D::Av,
    qp: Option<Arc<QueuePair>>,
    receiver: Option<Arc<QueuePair>>,
    stage: Stage,
    /// Ticks of calling since the peer was last heard.
    silence: u32,
}

impl<D: Driver> Handshake<D> {
    /// Our QP is yet to be made. Each repeat of either end's call tries again.
    fn awaits_memory(&self) -> bool {
        self.stage == Stage::Offered && self.qp.is_none()
    }
}

/// An offer that is repeated until the connection is ready.
struct Call {
    token: u64,
    wait: u8,
    waited: u8,
}

/// RC's connection manager. The rank and its thread both drive it, under a lock, and the rank collects its events.
pub struct Connector<D: Driver> {
    control: ControlQp<D>,
    adapter: Adapter,
    queues: SharedQueues,
    /// What peers' keepalives read no bytes of. The standard has a card ignore the key of such a read, but one that
    /// refused it would end a sound connection, so keepalives bear a true key.
    keepalive_target: Buffers,
    /// By token.
    handshakes: HashMap<u64, Handshake<D>>,
    calls: Vec<Call>,
    pub events: Vec<(Address, Event<D>)>,
    pub retransmissions: u64,
}

impl<D: Driver> Connector<D> {
    pub fn open(adapter: &mut Adapter, queues: SharedQueues) -> Result<Self, Error> {
        let control = ControlQp::open::<Offer>(adapter)?;
        let keepalive_target = Buffers::with_access(&adapter.context, 1, 1, IBV_ACCESS_REMOTE_READ)?;
        let (adapter, (handshakes, calls, events, retransmissions)) = (adapter.clone(), Default::default());
        Ok(Self { control, adapter, queues, keepalive_target, handshakes, calls, events, retransmissions })
    }

    /// An event, good or bad, will follow unless there has been one.
    pub fn call(&mut self, address: &Address) {
        let token = address.token.get();
        if matches!(self.begin(address), Stage::Offered | Stage::Joined) {
            self.calls.push(Call { token, wait: FIRST_WAIT, waited: 0 });
            self.offer(token);
        }
    }

    /// Handles the offers that have arrived.
    pub fn answer(&mut self) {
        for _ in 0..SLOTS {
            let Some((from, offer)) = self.control.receive::<Offer>(&self.adapter.address) else { break };
            self.begin(&from);
            if let Err(error) = self.accept(&from, &offer) {
                self.fail(from, error);
            }
            if offer.flags & ASKING != 0 {
                self.offer(from.token.get());
            }
        }
    }

    pub fn tick(&mut self) {
        self.answer();
        let mut calls = std::mem::take(&mut self.calls);
        calls.retain_mut(|call| self.pursue(call));
        self.calls = calls;
    }

    fn fail(&mut self, address: Address, error: Error) {
        self.handshakes.entry(address.token.get()).and_modify(|handshake| handshake.stage = Stage::Failed);
        self.events.push((address, Event::Failed(error)));
    }

    /// Makes our QP for this peer, unless there is one.
    fn begin(&mut self, address: &Address) -> Stage {
        let token = address.token.get();
        let known = self.handshakes.get(&token);
        if let Some(handshake) = known.filter(|handshake| !handshake.awaits_memory()) {
            return handshake.stage;
        }
        let silence = known.map_or(0, |handshake| handshake.silence);
        let made = datagram::av::<D>(&self.adapter, address).and_then(|av| {
            let made = unless_starved(&self.adapter, || {
                let (spec, make) = (self.queues.spec(), |spec| D::queue_pair(IBV_QPT_RC, spec));
                Ok((make(spec)?, D::MATCHES_TAGS.then(|| make(QueuePairSpec { sends: 0, ..spec })).transpose()?))
            });
            let stage = if made.is_ok() { Stage::Offered } else { Stage::Failed };
            let (qp, receiver) = made.clone().ok().flatten().unzip();
            let handshake = Handshake { address: *address, av, qp, receiver: receiver.flatten(), stage, silence };
            self.handshakes.insert(token, handshake);
            made
        });
        let Err(error) = made else { return Stage::Offered };
        self.events.push((*address, Event::Failed(error)));
        Stage::Failed
    }

    /// Tells the peer where we stand. An offer that finds no room is as good as lost.
    fn offer(&mut self, token: u64) {
        let Some(handshake) = self.handshakes.get(&token).filter(|_| self.control.sq.has_room()) else { return };
        let flags = match handshake.stage {
            Stage::Offered if handshake.awaits_memory() => return,
            Stage::Offered => ASKING,
            Stage::Joined => JOINED | ASKING,
            Stage::Ready => JOINED,
            Stage::Failed => REFUSED,
        };
        let qpn = handshake.qp.as_ref().map_or(0, |qp| qp.number()).into();
        let receiver = handshake.receiver.as_ref().map_or(qpn, |qp| qp.number().into());
        let target = &self.keepalive_target;
        let (keepalive_address, keepalive_key) = (target.sge(0, 0).address.into(), target.region.remote_key.into());
        let offer = Offer { qpn, receiver, keepalive_address, keepalive_key, flags };
        self.control.send(self.adapter.address, &handshake.av, token.into(), offer, Signal::Seldom);
    }

    /// Returns whether the call goes on.
    fn pursue(&mut self, call: &mut Call) -> bool {
        let open = |handshake: &&mut Handshake<D>| matches!(handshake.stage, Stage::Offered | Stage::Joined);
        let Some(handshake) = self.handshakes.get_mut(&call.token).filter(open) else { return false };
        let verdict = match self.control.fault {
            Some(fault) => Verdict::GiveUp(format!("cannot ask it for a connection: {fault}")),
            None => self.adapter.timeout.tick(&mut handshake.silence, || self.adapter.is_down()),
        };
        let address = handshake.address;
        match verdict {
            Verdict::Wait => {}
            Verdict::Warn(cause) => self.events.push((address, Event::Silent(cause))),
            Verdict::GiveUp(cause) => {
                self.fail(address, Error(cause));
                return false;
            }
        }
        call.waited += 1;
        if call.waited >= call.wait {
            (call.wait, call.waited) = ((call.wait * 2).min(LONGEST_WAIT), 0);
            self.retransmissions += 1;
            self.begin(&address);
            self.offer(call.token);
        }
        true
    }

    fn accept(&mut self, from: &Address, offer: &Offer) -> Result<(), Error> {
        let Some(handshake) = self.handshakes.get_mut(&from.token.get()) else { return Ok(()) };
        handshake.silence = 0;
        if offer.flags & REFUSED != 0 && handshake.stage != Stage::Failed {
            return Err(Error("it could not make its end of the connection; see its own messages".into()));
        }
        if let (Stage::Offered, Some(qp)) = (handshake.stage, &handshake.qp) {
            let sq = D::Sq::new(qp.clone(), DoorbellUser::Foreground)?;
            let receiver = handshake.receiver.clone();
            for (ours, theirs) in [(qp, offer.receiver)].into_iter().chain(receiver.iter().map(|qp| (qp, offer.qpn))) {
                self.adapter.start_rc(ours, &handshake.address, theirs.get()).during("connect a queue pair")?;
            }
            handshake.stage = Stage::Joined;
            let keepalive_target =
                Sge { address: offer.keepalive_address.get(), len: 0, key: offer.keepalive_key.get() };
            self.events.push((handshake.address, Event::Rtr { sq, receiver, keepalive_target }));
        }
        if handshake.stage == Stage::Joined && offer.flags & JOINED != 0 {
            handshake.stage = Stage::Ready;
            self.events.push((handshake.address, Event::Ready));
        }
        Ok(())
    }
}
