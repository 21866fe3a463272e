//! DCIs that stand in for those which slow peers hold.
//!
//! A peer that is out of receive buffers, or dead, keeps its DCI waiting. That cannot be taken back, since
//! stopping it would leave unknown which frames had arrived. So the pool grows, by at most one DCI for each
//! peer, and shrinks when it moves again. Extra DCIs bring their own CQs, so no number of them can overrun one.

use super::pool::{DCIS, Dc};
use crate::driver::mlx5::{Mlx5Cq, NoRq};
use crate::driver::{Cq, Cqe, REFILL_BATCH, SendQueue};
use crate::reliable::{Iface, NO_QP, NOBODY};
use crate::{During, Error};
use rustmx_verbs_sys::CompletionQueue;
use std::time::{Duration, Instant};

/// Between looks at which DCIs have moved: thousands of round trips, and several times what a new one takes.
const LOOK_PERIOD: Duration = Duration::from_millis(5);
/// Looks without a CQE after which a DCI is stuck.
const STUCK_LOOKS: u8 = 2;
/// The same if its oldest WQE is a read or write, which needs no receive buffer but may be long.
const STUCK_READ_LOOKS: u8 = 100;
/// How long extra DCIs outlast the need for them, and how long a failure to make one is remembered.
const LINGER: Duration = Duration::from_secs(1);
/// One short of a power of two, which leaves room for the CQEs that have yet to be acknowledged.
const DCIS_PER_CQ: usize = 15;

impl Iface<Dc> {
    /// Takes the extra DCIs' CQEs, and returns how many. Now and then it adds or removes some.
    pub(super) fn progress_extras(&mut self) -> usize {
        let mut cqs = std::mem::take(&mut self.service.extras.cqs);
        let mut handle = |qpn, cqe: Cqe| {
            if let Cqe::Sent(position, result) = cqe {
                self.wqe_completed(qpn, position, result);
            }
        };
        // These CQs get nothing but what we post, so they run dry.
        let taken = cqs.iter_mut().map(|(_, cq)| (0..).take_while(|_| cq.poll(&mut handle)).count()).sum();
        self.service.extras.cqs = cqs;
        let now = Instant::now();
        if self.service.extras.next_look.is_none_or(|due| now >= due) {
            self.service.extras.next_look = Some(now + LOOK_PERIOD);
            self.resize(now);
        }
        taken
    }

    /// An extra DCI that can be given to another peer.
    pub(super) fn free_extra(&mut self) -> Option<usize> {
        while let Some(qp) = self.service.extras.drained.pop_front().map(|qp| qp as usize) {
            self.qps[qp].state.listed = false;
            if self.is_free(qp) {
                return Some(qp);
            }
        }
        None
    }

    /// The extra DCI is idle. It is offered to the peers that wait, or withdrawn if it is no longer needed.
    pub(super) fn extra_drained(&mut self, qp: usize) {
        if self.service.extras.needed_at.is_none() {
            self.hand_over(qp, NOBODY);
        } else if !std::mem::replace(&mut self.qps[qp].state.listed, true) {
            self.service.extras.drained.push_back(qp as u32);
        }
    }

    fn resize(&mut self, now: Instant) {
        let first_moving = (0..DCIS).filter(|&qp| self.moves(qp)).count();
        let moving = first_moving + (DCIS..self.qps.len()).filter(|&qp| self.moves(qp)).count();
        if first_moving < DCIS / 2 {
            self.service.extras.needed_at = Some(now);
        } else if self.service.extras.needed_at.take_if(|at| now - *at > LINGER).is_some() {
            while self.free_extra().is_some() {}
        }
        for qp in DCIS..self.qps.len() {
            if self.qps[qp].is_idle() {
                self.extra_drained(qp);
            }
        }
        if self.service.extras.needed_at.is_none() {
            self.shrink();
        } else if moving < DCIS / 2 {
            // Doubling gets past any number of slow peers in a few looks.
            let more = if moving == 0 { self.qps.len() } else { DCIS - moving };
            if let Err(error) = (0..more.min(self.service.waiting.len())).try_for_each(|_| self.grow()) {
                self.service.extras.next_look = Some(now + LINGER);
                if !std::mem::replace(&mut self.service.extras.warned, true) {
                    let cause = self.adapter.cause(&error.to_string());
                    tracing::warn!("{cause}. Until then, slow peers delay the messages to others");
                }
            }
        }
    }

    fn grow(&mut self) -> Result<(), Error> {
        let (qp, cqs) = (self.qps.len(), &mut self.service.extras.cqs);
        let wqebbs = self.qps[0].sq.cursors().most_wqebbs();
        let group = (qp - DCIS) / DCIS_PER_CQ;
        if group == cqs.len() {
            let entries = (DCIS_PER_CQ * usize::from(wqebbs) + REFILL_BATCH) as u32;
            let completions =
                CompletionQueue::new(&self.adapter.context, entries).during("create a completion queue")?;
            let cq = Mlx5Cq::new(&completions, NoRq)?;
            cqs.push((completions, cq));
        }
        let completions = cqs[group].0.clone();
        let number = self.add_dci(&completions)?;
        self.spare_cqes += i32::from(wqebbs);
        self.service.extras.qps.insert(number, qp as u32);
        self.service.extras.made += 1;
        self.extra_drained(qp);
        Ok(())
    }

    /// DCIs keep their indices, so only the last can go.
    fn shrink(&mut self) {
        while self.qps.len() > DCIS
            && let Some(mut qp) = self.qps.pop_if(|qp| qp.is_idle())
        {
            debug_assert!(self.links.get(qp.owner).is_none_or(|link| link.qp == NO_QP));
            self.spare_cqes += i32::from(qp.sq.unbook()) - i32::from(qp.sq.cursors().most_wqebbs());
            self.service.extras.qps.remove(&qp.sq.queue_pair().number());
        }
        self.service.extras.cqs.truncate((self.qps.len() - DCIS).div_ceil(DCIS_PER_CQ));
        if self.qps.len() == DCIS {
            self.qps.shrink_to_fit();
            self.service.extras.qps.shrink_to_fit();
            self.service.extras.drained.shrink_to_fit();
        }
    }

    /// Looks at one DCI, and says whether it is idle or has lately completed a WQE.
    fn moves(&mut self, index: usize) -> bool {
        self.request_cqe(index);
        let qp = &mut self.qps[index];
        let tail = qp.sq.cursors().tail;
        let moved = std::mem::replace(&mut qp.state.seen_tail, tail) != tail || qp.is_idle();
        qp.state.still_looks = if moved { 0 } else { qp.state.still_looks.saturating_add(1) };
        qp.state.still_looks < if qp.is_transferring() { STUCK_READ_LOOKS } else { STUCK_LOOKS }
    }
}
