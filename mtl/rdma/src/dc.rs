//! DC: one target (DCT) that every peer sends to, and a pool of send QPs (DCIs) that peers share.
//!
//! Order holds only within one DCI, so a peer keeps its own until all that it posted has completed. An
//! error fails a whole DCI, and so only the traffic of the one peer that has it.

mod extras;
mod pool;

pub use pool::Dc;

use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::SendQueue;
use crate::driver::mlx5::Mlx5;
use crate::reliable::packet::{Header, PacketKind};
use crate::reliable::{Iface, KEPT_PEERS, NO_QP, QpPolicy, Reliable, SharedQueues};
use crate::{During, Error};
use pool::{DCIS, Dci};
use rustmx_transport::{PeerId, Sink};
use rustmx_verbs_sys::abi::IBV_QPS_RESET;
use rustmx_verbs_sys::{CompletionQueue, QueuePair, QueuePairSpec};

/// Rounds of housekeeping for which a DCI is kept for a peer that waited, and may no longer want it.
const GRACE: u64 = 16;
/// 512 KiB: room for every receive, and every CQE of the first DCIs.
const CQES: u32 = 4096;

impl Dc {
    pub fn open(mut adapter: Adapter) -> Result<Box<Reliable<Self>>, Error> {
        // A DCT puts a message in its CQE only if that is wide.
        let (queues, cq) = SharedQueues::open::<Mlx5>(&adapter, CQES, CompletionQueue::wide)?;
        let spec = queues.spec();
        let dct = QueuePair::dc_target(QueuePairSpec { sends: 0, ..spec }, adapter.address.token.get())
            .during("create a DC target")?;
        adapter.start_dct(&dct).during("start a DC target")?;
        adapter.address.qpn = dct.number().into();
        let mut iface =
            Iface::new(Self { dct: Some(dct), depth: spec.sends / 2, ..Self::default() }, adapter, &queues)?;
        for qp in 0..DCIS {
            iface.service.qpns[qp] = iface.add_dci(spec.completions)?;
        }
        Ok(Reliable::new(iface, cq))
    }
}

impl Iface<Dc> {
    /// Gives free DCIs to the peers that have waited longest.
    fn serve_waiting(&mut self) {
        while let Some(&peer) = self.service.waiting.front() {
            let Some(link) = self.links.get(peer).filter(|link| !link.failed) else {
                self.service.waiting.pop_front();
                continue;
            };
            let av = self.service.ah_cache.av(link.target, link.token);
            let mut qps = (self.service.next..self.service.next + DCIS).map(|qp| qp % DCIS);
            let first = qps.find(|&qp| self.is_free(qp));
            let Some(qp) = first.or_else(|| self.free_extra()) else {
                return (0..DCIS).for_each(|qp| self.request_cqe(qp));
            };
            self.service.waiting.pop_front();
            self.service.next = qp + 1;
            self.hand_over(qp, peer);
            self.qps[qp].state = Dci { kept_until: self.service.rounds + GRACE, av, ..Dci::default() };
            if let Some(link) = self.links.get_mut(peer) {
                (link.qp, link.waiting) = (qp as u32, false);
            }
            self.qp_given(peer);
        }
        self.service.waiting.shrink_to(KEPT_PEERS);
    }

    /// Every WQE has completed, so the CQ holds nothing of this DCI's.
    #[cold]
    fn repair(&mut self, qp: usize) {
        let qp = &mut self.qps[qp];
        let dci = qp.sq.queue_pair();
        let reset = dci.move_to(IBV_QPS_RESET, 0, Default::default());
        if let Err(error) = reset.and_then(|()| self.adapter.start_dci(dci)) {
            return self.fail_all(&Error::from_verb("restart a DC initiator", &error));
        }
        self.spare_cqes += i32::from(qp.sq.unbook());
        qp.sq.restart();
        (qp.broken, qp.frames_end) = (false, 0);
    }
}

impl QpPolicy for Dc {
    /// A peer that has used its quota joins the queue only once its DCI has drained and been given away.
    fn find_qp(iface: &mut Iface<Self>, peer: PeerId) {
        if let Some(link) = iface.links.get_mut(peer).filter(|link| link.qp == NO_QP && !link.waiting) {
            link.waiting = true;
            iface.service.waiting.push_back(peer);
            iface.serve_waiting();
            if !iface.service.waiting.is_empty() {
                iface.service.waits += 1;
                iface.schedule_housekeeping();
            }
        }
    }

    fn qp_of(iface: &Iface<Self>, qpn: u32) -> Option<u32> {
        let first = iface.service.qpns.iter().position(|&number| number == qpn).map(|qp| qp as u32);
        first.or_else(|| iface.service.extras.qps.get(&qpn).copied())
    }

    fn qp_drained(iface: &mut Iface<Self>, qp: u32) {
        if iface.qps[qp as usize].broken {
            iface.repair(qp as usize);
        }
        if qp as usize >= DCIS {
            iface.extra_drained(qp as usize);
        }
        if !iface.service.waiting.is_empty() {
            iface.serve_waiting();
        }
    }

    fn meet(iface: &mut Iface<Self>, packet: &[u8], sink: &mut dyn Sink) {
        let Some((header, body)) = Header::parse::<Self>(0, packet) else { return };
        let Ok(address) = Address::parse(body) else { return };
        if header.kind() != Some(PacketKind::Hello) || header.sender != address.token.get() {
            return;
        }
        let peer = sink.identify(address.name());
        match iface.adapter.address.reaches(&address).and_then(|()| iface.link(peer, &address).map(drop)) {
            Ok(()) => iface.add_sender(peer),
            Err(error) => iface.fail(peer, &error),
        }
    }

    fn progress(iface: &mut Iface<Self>, _: &mut dyn Sink) -> usize {
        if iface.service.waiting.is_empty() && iface.qps.len() == DCIS {
            return 0;
        }
        iface.service.rounds += 1;
        let events = iface.progress_extras();
        iface.serve_waiting();
        iface.schedule_housekeeping();
        events
    }

    /// Its WQEs fail by themselves, and it leaves the queue when it reaches the front.
    fn abandon(_: &mut Iface<Self>, _: PeerId) {}

    /// The kernel drains a DCT before it destroys it.
    fn close(iface: &mut Iface<Self>) {
        iface.service.dct = None;
    }

    fn counters(iface: &Iface<Self>, report: &mut dyn FnMut(&'static str, u64)) {
        report("initiator_waits", iface.service.waits);
        report("extra_initiators", iface.service.extras.made);
    }
}
