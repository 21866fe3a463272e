//! Which interfaces a poll looks at, so that an idle card costs little and a busy one is reached without a loop.

use rustmx_rdma::Glance;
use rustmx_transport::{PeerId, PeerName, Polling, ReadFailed, ReadToken, Sink, TagEvent, Transport};

use crate::rails::parts::Stripes;
use crate::rails::plans::Plans;
use crate::rails::search::Scouting;
use crate::rails::{QUIET_POLL_PERIOD, Rails};

/// An interface goes quiet after one to two times this many polls have found nothing there. What it then adds to
/// the next message is a thousandth of the time that has passed since the last.
const COOLING_PERIOD: u16 = 1 << 14;
const HOT: u8 = 2;
/// Other ranks' scouts are answered once in this many polls, which is long before the scout's own thread would.
const SCOUT_PERIOD: u16 = 1 << 10;

impl Rails {
    #[inline(always)]
    pub fn poll_interfaces(&mut self, sink: &mut impl Sink) -> usize {
        self.countdown -= 1;
        if self.countdown == 0
            && let events @ 1.. = self.poll_others(sink)
        {
            return events + self.poll_favourite(sink);
        }
        let Some(interface) = self.interfaces.get_mut(self.favourite) else { return 0 };
        let glance = interface.rdma.glance(sink);
        if matches!(glance, Glance::Frame | Glance::More(1..)) {
            interface.heat = HOT;
        }
        match glance {
            Glance::Nothing => 0,
            Glance::Frame => 1,
            Glance::More(frames) => frames + self.poll_favourite(sink),
        }
    }

    #[inline(never)]
    fn poll_favourite(&mut self, sink: &mut impl Sink) -> usize {
        if self.favourite < self.interfaces.len() { self.poll_interface(self.favourite, sink) } else { 0 }
    }

    #[inline(never)]
    fn poll_others(&mut self, sink: &mut impl Sink) -> usize {
        (self.polls, self.countdown) = (self.polls.wrapping_add(self.period), self.period);
        let (all, mut events) = (self.polls % QUIET_POLL_PERIOD < self.period, 0);
        if all && (self.polls % SCOUT_PERIOD < self.period || self.scouting.is_busy()) {
            events = self.tend(sink);
        }
        let favourite = self.favourite;
        for index in 0..self.interfaces.len() {
            if index != favourite && (all || self.interfaces[index].heat > 0) {
                events += self.poll_interface(index, sink);
            }
        }
        events
    }

    /// It comes before the interfaces are visited, so that a favourite which goes quiet here is visited as a quiet one.
    #[cold]
    fn tend(&mut self, sink: &mut impl Sink) -> usize {
        if self.polls % COOLING_PERIOD < self.period {
            self.interfaces.iter_mut().for_each(|interface| interface.heat = interface.heat.saturating_sub(1));
            self.plan_polls();
        }
        self.scout(sink)
    }

    #[inline(always)]
    fn poll_interface(&mut self, index: usize, sink: &mut impl Sink) -> usize {
        let (plans, scouting, stripes) = (&mut self.plans, &mut self.scouting, &mut self.stripes);
        let mut filter = Filter { sink, interface: index, plans, scouting, stripes };
        let events = self.interfaces[index].rdma.poll(&mut filter);
        if events > 0 {
            self.warm(index);
        }
        if self.stripes.has_news() {
            self.finish_parts(sink);
        }
        events
    }

    /// Makes the next poll visit the quiet interfaces too.
    pub fn wake_interfaces(&mut self) {
        // Either period takes this past a multiple, and it may change before that poll.
        (self.countdown, self.polls) = (1, self.polls | (QUIET_POLL_PERIOD - 1));
    }

    /// The interface has had news, or is about to.
    #[inline]
    pub fn warm(&mut self, interface: usize) {
        if std::mem::replace(&mut self.interfaces[interface].heat, HOT) == 0 {
            self.plan_polls();
        }
    }

    #[cold]
    fn plan_polls(&mut self) {
        let mut busy = (0..self.interfaces.len()).filter(|&index| self.interfaces[index].heat > 0);
        self.favourite = busy.next().unwrap_or(usize::MAX);
        self.period = if busy.next().is_some() { 1 } else { QUIET_POLL_PERIOD };
        self.countdown = self.countdown.min(self.period);
    }
}

/// Keeps from the fabric what the other rails can make good.
struct Filter<'a, S> {
    sink: &'a mut S,
    interface: usize,
    plans: &'a mut Plans,
    scouting: &'a mut Scouting,
    stripes: &'a mut Stripes,
}

impl<S: Sink> Sink for Filter<'_, S> {
    fn identify(&mut self, name: PeerName) -> PeerId {
        self.sink.identify(name)
    }

    fn frame(&mut self, from: PeerId, frame: &[u8]) -> Polling {
        self.sink.frame(from, frame)
    }

    fn read_finished(&mut self, part: ReadToken, result: Result<(), ReadFailed>) {
        self.stripes.note(part, result);
    }

    fn tag_event(&mut self, from: PeerId, event: TagEvent, bytes: &[u8]) {
        self.sink.tag_event(from, event, bytes);
    }

    fn peer_silent(&mut self, peer: PeerId, cause: String) {
        self.sink.peer_silent(peer, cause);
    }

    fn peer_failed(&mut self, peer: PeerId, cause: String) {
        match self.plans.of(peer).iter().position(|rail| rail.interface() == self.interface) {
            Some(helper @ 1..) => {
                self.plans.change(peer, |plan| plan[helper].is_alive = false);
                tracing::warn!("{cause}; long messages go on over the other ports");
            }
            _ => {
                self.scouting.abandon(peer);
                self.sink.peer_failed(peer, cause);
            }
        }
    }
}
