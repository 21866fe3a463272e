//! The state of the DC service: its DCT, its DCIs, and the peers that wait for one.

use crate::adapter::Adapter;
use crate::address::Address;
use crate::ah_cache::{AhCache, Destination};
use crate::driver::mlx5::{Mlx5, Mlx5Cq, NoRq};
use crate::driver::{DoorbellUser, INLINE_ADDRESSED, INLINE_COMPACT, SendQueue, Sge, Signal, WqeIndex};
use crate::reliable::{Av, Iface, Link, NO_QP, NOBODY, ReliableService, Sq};
use crate::{During, Error};
use hashbrown::HashMap;
use rustmx_transport::PeerId;
use rustmx_verbs_sys::{CompletionQueue, QueuePair, QueuePairSpec};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

/// Enough for a stencil's neighbours to keep one each, and few enough to stay in the card's cache.
pub const DCIS: usize = 8;
/// Posts after which a peer gives up its DCI if others wait. They outlast the round trip that a change costs.
const QUOTA: u64 = 32;

/// One peer's use of a DCI.
#[derive(Default)]
pub struct Dci {
    pub posts: u64,
    /// The round until which it is kept for an owner that has not posted.
    pub kept_until: u64,
    pub av: Av<Dc>,
    /// At the last look, and how many looks it has not moved for.
    pub seen_tail: WqeIndex,
    pub still_looks: u8,
    /// It is among the extra DCIs that have drained.
    pub listed: bool,
}

/// The DC service. Peers borrow DCIs in the order in which they asked, and keep them until they have drained.
#[derive(Default)]
pub struct Dc {
    pub dct: Option<Arc<QueuePair>>,
    pub qpns: [u32; DCIS],
    /// WQEs that a DCI must hold.
    pub depth: u32,
    pub extras: Extras,
    pub ah_cache: AhCache<Mlx5>,
    /// Some may have failed since.
    pub waiting: VecDeque<PeerId>,
    /// Where the search for an idle DCI starts, so that the one taken is the one given longest ago.
    pub next: usize,
    /// Of housekeeping, while peers wait or there are extra DCIs.
    pub rounds: u64,
    pub waits: u64,
}

/// The DCIs beyond the first ones, and their CQs.
#[derive(Default)]
pub struct Extras {
    pub cqs: Vec<(Arc<CompletionQueue>, Mlx5Cq<NoRq>)>,
    /// By QP number.
    pub qps: HashMap<u32, u32>,
    /// Those that have drained, oldest first. Their owners may have posted again since.
    pub drained: VecDeque<u32>,
    pub next_look: Option<Instant>,
    /// When most of the first DCIs were last seen stuck, unless that is long ago.
    pub needed_at: Option<Instant>,
    pub warned: bool,
    pub made: u64,
}

impl Iface<Dc> {
    /// Returns its number.
    pub(super) fn add_dci(&mut self, completions: &Arc<CompletionQueue>) -> Result<u32, Error> {
        let spec = QueuePairSpec { completions, shared: None, sends: self.service.depth, receives: 0, inline: 0 };
        let qp = QueuePair::dc_initiator(spec).during("create a DC initiator")?;
        self.adapter.start_dci(&qp).during("start a DC initiator")?;
        let number = qp.number();
        self.add_qp(Sq::<Dc>::new(qp, DoorbellUser::Foreground)?, NOBODY, false);
        Ok(number)
    }

    pub(super) fn is_free(&self, qp: usize) -> bool {
        let qp = &self.qps[qp];
        let kept = qp.state.posts == 0 && qp.state.kept_until > self.service.rounds;
        qp.is_idle() && !qp.broken && !kept
    }

    /// Takes an idle DCI from its owner.
    pub(super) fn hand_over(&mut self, qp: usize, to: PeerId) {
        let before = std::mem::replace(&mut self.qps[qp].owner, to);
        if let Some(link) = self.links.get_mut(before).filter(|link| link.qp == qp as u32) {
            link.qp = NO_QP;
        }
    }
}

impl ReliableService for Dc {
    type Driver = Mlx5;
    type Target = Destination;
    type QpState = Dci;

    const NAMES_SENDER: bool = true;
    const SHARES_QPS: bool = true;

    fn target(&mut self, adapter: &Adapter, address: &Address) -> Result<Destination, Error> {
        self.ah_cache.locate(adapter, address)
    }

    fn sender(token: u64, _: &Destination) -> u64 {
        token
    }

    fn inline_limit(target: &Destination) -> usize {
        if target.compact { INLINE_COMPACT } else { INLINE_ADDRESSED }
    }

    /// Every DCT is on an mlx5 card, which ignores the key of an empty read.
    fn keepalive_target(_: &Destination) -> Sge {
        Sge::default()
    }

    fn av(state: &Dci) -> Option<&Av<Self>> {
        Some(&state.av)
    }

    /// Only a CQE shows that a DCI is free. But a peer that outlasts its quota has no rival, and
    /// one that comes can ask for the CQE then.
    fn signal(state: &Dci) -> Signal {
        if state.posts > QUOTA { Signal::Seldom } else { Signal::Always }
    }

    fn admit(&self, state: &mut Dci) -> bool {
        if !self.waiting.is_empty() && state.posts >= QUOTA {
            return false;
        }
        state.posts += 1;
        true
    }
}

const _: () = assert!(size_of::<Option<Link<Destination>>>() <= 40, "an idle peer has a budget");
