//! Gives a peer its rails. Where there is a choice, the scout tries the pairs before any frame is trusted to one.

use std::time::Instant;

use rustmx_rdma::{Kind, Listing, TICK, Verdict};
use rustmx_transport::{Lane, PeerId, PeerName, Sink, Transport};
use smallvec::SmallVec;

use crate::address::Entry;
use crate::rails::Rails;
use crate::rails::inquiry::Inquiry;
use crate::rails::pairing::{End, Pair, rank};
use crate::rails::plans::Rail;
use crate::rails::ports::MOST_RAILS;
use crate::rails::search::{Scouting, Search};

impl Rails {
    /// A peer's interfaces, and the pairs that may work, the best first. There is one at least.
    pub fn pair_with(&self, name: PeerName, entries: &[Entry]) -> Result<(Vec<Listing>, Vec<Pair>), String> {
        let kind_of = |title| Kind::ALL.into_iter().find(|kind| kind.name() == title);
        let listed = entries.iter().filter_map(|&(title, bytes)| Some((kind_of(title)?, Listing::parse(bytes))));
        let (kinds, theirs): (Vec<_>, Vec<_>) = listed.unzip();
        let theirs = theirs.into_iter().collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())?;
        let our_ends: Vec<_> = self.interfaces.iter().map(|interface| End::from(&interface.listing)).collect();
        let their_ends: Vec<_> = theirs.iter().map(End::from).collect();
        let pairs = rank(&our_ends, &their_ends, self.name <= name, |our, their| {
            self.interfaces[our].listing.reach(&theirs[their]).ok()
        });
        if pairs.is_empty() { Err(self.why_no_pair(&kinds, &theirs)) } else { Ok((theirs, pairs)) }
    }

    /// Returns how to use the lane, which may not be settled yet, or why there is none.
    pub fn find_rails(&mut self, peer: PeerId, name: PeerName, entries: &[Entry]) -> Result<Lane, String> {
        let (theirs, pairs) = self.pair_with(name, entries)?;
        let best = pairs[0];
        let mut inquiry = Inquiry::new(&pairs);
        match self.scouting.scout.as_ref().filter(|_| pairs.len() > 1 && theirs.iter().all(Listing::has_scout)) {
            Some(scout) => {
                let known = |pair| scout.reaches(self.port_of(pair), &theirs[usize::from(pair.theirs)]);
                // If every pair has been ruled out, that may have been in an outage that is over.
                let hopeless = pairs.iter().all(|&pair| known(pair) == Some(false));
                inquiry.learn(|pair| known(pair).filter(|_| !hopeless));
            }
            None => inquiry.learn(|_| Some(true)),
        }
        let mut search = Search { name, theirs, inquiry, best, refusal: None, abandoned: false };
        self.pursue(peer, &mut search)?;
        let lane = self.settled_lane(peer, &search).unwrap_or_else(|| {
            // Whichever pair becomes the lane must carry the frames that are cut to this.
            pairs.iter().map(|&pair| self.lane_over(pair, &search)).fold(
                self.lane_over(best, &search),
                |lane, other| {
                    let frame_limit = lane.frame_limit.min(other.frame_limit);
                    Lane { frame_limit, min_piece: lane.min_piece.min(frame_limit), ..lane }
                },
            )
        });
        if !search.inquiry.is_over() {
            if !self.scouting.is_busy() {
                self.scouting.last_tick = Instant::now();
            }
            self.scouting.searches.insert(peer, search);
        }
        Ok(lane)
    }

    /// The pairs that are alive or may yet serve, the lane first.
    pub fn likely_pairs(&self, peer: PeerId) -> SmallVec<[Pair; MOST_RAILS]> {
        let rails = self.plans.of(peer);
        let hoped = self.scouting.searches.get(&peer).map(|search| search.inquiry.hoped()).unwrap_or_default();
        let alive = rails.iter().filter(|rail| rail.is_alive).map(|rail| rail.pair);
        alive.chain(hoped.into_iter().skip(rails.len())).collect()
    }

    fn lane_over(&self, pair: Pair, search: &Search) -> Lane {
        self.interfaces[usize::from(pair.ours)].rdma.lane_to(&search.theirs[usize::from(pair.theirs)])
    }

    fn settled_lane(&self, peer: PeerId, search: &Search) -> Option<Lane> {
        self.plans.of(peer).first().map(|lane| self.lane_over(lane.pair, search))
    }

    fn port_of(&self, pair: Pair) -> usize {
        self.interfaces[usize::from(pair.ours)].port_index
    }

    /// Sends the requests that are due, and connects the rails that are settled. An error fails the peer.
    fn pursue(&mut self, peer: PeerId, search: &mut Search) -> Result<(), String> {
        if let Some(scout) = &self.scouting.scout {
            let theirs = |pair: Pair| &search.theirs[usize::from(pair.theirs)];
            let ask = |pair| {
                let asked = scout.ask(self.port_of(pair), theirs(pair));
                asked.map_err(|error| search.refusal = Some(error.to_string())).ok()
            };
            search
                .inquiry
                .next_round(ask)
                .into_iter()
                .for_each(|pair| scout.rule_out(self.port_of(pair), theirs(pair)));
        }
        if search.inquiry.hoped().is_empty() {
            return Err(search.refusal.take().unwrap_or_else(|| "none of this rank's ports reaches its".into()));
        }
        for pair in search.inquiry.settled().into_iter().skip(self.plans.of(peer).len()) {
            self.warm(pair.ours.into());
            let address = search.theirs[usize::from(pair.theirs)].address();
            let connected = self.interfaces[usize::from(pair.ours)].rdma.connect(peer, search.name, address);
            let is_alive = connected.is_ok();
            if self.plans.of(peer).is_empty() {
                connected.map_err(|reason| reason.0)?;
                self.report_detour(search.best, pair);
            }
            self.plans.change(peer, |plan| plan.push(Rail { pair, is_alive }));
        }
        Ok(())
    }

    fn report_detour(&mut self, best: Pair, lane: Pair) {
        let [best_port, port] = [best, lane].map(|pair| &self.interfaces[usize::from(pair.ours)].port);
        if lane.mbps < best.mbps && lane.tier > 0 && !std::mem::replace(&mut self.scouting.warned, true) {
            tracing::warn!(
                "{best_port} does not reach every peer's fast port, so some messages go over {port}, at {} Gb/s. \
                 Check the cables and routes, or choose ports with mtl_rustmx_devices",
                lane.mbps / 1000
            );
        } else if lane != best {
            tracing::info!(
                "a peer does not answer where its address suggests, on {best_port}, and is reached on {port}"
            );
        }
    }

    /// Answers other scouts, and takes each search a step further. Returns how many have ended or found a rail.
    #[cold]
    pub fn scout(&mut self, sink: &mut impl Sink) -> usize {
        let Some(scout) = &self.scouting.scout else { return 0 };
        let mut due: Vec<_> = scout.poll().into_iter().map(|name| sink.identify(name)).collect();
        if !self.scouting.is_busy() {
            return 0;
        }
        let Scouting { searches, last_tick, .. } = &mut self.scouting;
        due.retain(|peer| searches.get_mut(peer).map(|search| search.inquiry.note_reply()).is_some());
        let ticks = last_tick.elapsed().div_duration_f32(TICK) as u32;
        if ticks > 0 {
            *last_tick += TICK * ticks;
            due = searches.keys().copied().collect();
        }
        let events = due.into_iter().filter(|&peer| self.advance(peer, ticks, sink)).count();
        if !self.scouting.is_busy() {
            self.scouting.searches.shrink_to_fit();
        }
        events + self.start_held_transfers(sink)
    }

    fn advance(&mut self, peer: PeerId, ticks: u32, sink: &mut impl Sink) -> bool {
        let search = self.scouting.searches.remove(&peer).filter(|search| !search.abandoned);
        let (Some(mut search), Some(scout)) = (search, &self.scouting.scout) else { return true };
        search.inquiry.learn(|pair| scout.reaches(self.port_of(pair), &search.theirs[usize::from(pair.theirs)]));
        let rails = self.plans.of(peer).len();
        for _ in 0..search.inquiry.pass(ticks) {
            match scout.bear(&mut search.inquiry.silence) {
                Verdict::Wait => {}
                // With a lane, its transport is the judge.
                _ if rails > 0 => return true,
                Verdict::Warn(cause) => sink.peer_silent(peer, self.on_every_port(&cause)),
                Verdict::GiveUp(cause) => {
                    sink.peer_failed(peer, self.on_every_port(&cause));
                    return true;
                }
            }
        }
        let pursued = self.pursue(peer, &mut search);
        if let Some(lane) = self.settled_lane(peer, &search).filter(|_| rails == 0) {
            sink.lane_settled(peer, lane);
        }
        match pursued {
            Err(cause) => sink.peer_failed(peer, cause),
            Ok(()) if search.inquiry.is_over() => {}
            Ok(()) => {
                self.scouting.searches.insert(peer, search);
                return self.plans.of(peer).len() > rails;
            }
        }
        true
    }

    fn on_every_port(&self, cause: &str) -> String {
        let mut ports: Vec<_> = self.interfaces.iter().map(|interface| &*interface.port).collect();
        ports.sort_unstable();
        ports.dedup();
        format!("on {}: {cause}", ports.join(" and "))
    }

    fn why_no_pair(&self, kinds: &[Kind], theirs: &[Listing]) -> String {
        let refusal = self.interfaces.iter().find_map(|interface| {
            interface.listing.reach(theirs.iter().find(|their| their.service() == interface.listing.service())?).err()
        });
        refusal.map(|refusal| refusal.to_string()).unwrap_or_else(|| {
            let list = |kinds: &[Kind]| kinds.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", ");
            let ours: Vec<_> = self.interfaces.iter().map(|interface| interface.rdma.kind()).collect();
            let (theirs, ours) = (list(kinds), list(&ours));
            format!("it has {theirs} and we have {ours}; give both a service in common with mtl_rustmx_transports")
        })
    }
}
