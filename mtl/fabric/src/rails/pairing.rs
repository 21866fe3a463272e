//! Ranks the pairs of this rank's RDMA interfaces and a peer's. Both ranks work out the same order, without a word
//! between them.

use std::cmp::Reverse;

use rustmx_rdma::{LinkLayer, Listing, Reach, Service};
use smallvec::SmallVec;

use crate::rails::ports::{MOST_RAILS, is_fast};

/// What counts of an interface.
#[derive(Clone, Copy, Debug)]
pub struct End {
    service: Service,
    link_layer: LinkLayer,
    place: u8,
    mbps: u32,
}

impl From<&Listing> for End {
    fn from(listing: &Listing) -> Self {
        Self {
            service: listing.service(),
            link_layer: listing.link_layer(),
            place: listing.place(),
            mbps: listing.mbps(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair {
    /// Indices into each rank's interfaces.
    pub ours: u8,
    pub theirs: u8,
    /// That of the slower end.
    pub mbps: u32,
    /// Tier 0 holds the fast pairs of one service, tier 1 those among the rest, and so on. Link-local pairs come last.
    pub tier: u8,
    service: Service,
    reach: Reach,
}

/// Every pair of ports that may work, with its best service, the best first. The rank that `leads` has its own order of interfaces
/// followed, where nothing else tells.
pub fn rank(ours: &[End], theirs: &[End], leads: bool, reach: impl Fn(usize, usize) -> Option<Reach>) -> Vec<Pair> {
    let mut rest = Vec::new();
    for (our, one) in (0..=u8::MAX).zip(ours) {
        for (their, other) in (0..=u8::MAX).zip(theirs).filter(|(_, other)| other.service == one.service) {
            let (mbps, reach) = (one.mbps.min(other.mbps), reach(our.into(), their.into()));
            rest.extend(reach.map(|reach| Pair {
                ours: our,
                theirs: their,
                mbps,
                tier: 0,
                service: one.service,
                reach,
            }));
        }
    }
    let leader_first = |pair: &Pair| if leads { (pair.ours, pair.theirs) } else { (pair.theirs, pair.ours) };
    let places = |pair: &Pair| [ours[usize::from(pair.ours)].place, theirs[usize::from(pair.theirs)].place];
    let ports = |pair: &Pair| (ours[usize::from(pair.ours)].link_layer, places(pair));
    let mut ranked = Vec::new();
    for tier in 0..=u8::MAX {
        let mut pairs = take_fast(&mut rest);
        let Some(chosen) = pairs.iter().min_by_key(|pair| leader_first(pair)).map(|pair| pair.service) else { break };
        rest.extend(pairs.extract_if(.., |pair| pair.service != chosen));
        rest.retain(|pair| pairs.iter().all(|taken| ports(taken) != ports(pair)));
        let peers = pairs.clone();
        // Nodes that number their ports differently are still likely to have them in one order.
        let ordinal = |pair: &Pair, side: usize| {
            let earlier = |&place: &u8| peers.iter().any(|peer| places(peer)[side] == place);
            (0..places(pair)[side]).filter(earlier).count()
        };
        pairs.sort_by_cached_key(|pair| {
            let best_of_its_reach = peers.iter().filter(|peer| peer.reach == pair.reach).map(|peer| peer.mbps).max();
            let ([one, other], skew) = (places(pair), ordinal(pair, 0).abs_diff(ordinal(pair, 1)));
            (Reverse(best_of_its_reach), pair.reach, (one != other).then_some(skew), leader_first(pair))
        });
        ranked.extend(pairs.into_iter().map(|pair| Pair { tier, ..pair }));
    }
    ranked
}

fn take_fast(pairs: &mut Vec<Pair>) -> Vec<Pair> {
    let merit = |pair: &Pair| (pair.reach != Reach::LinkLocal, pair.mbps);
    let Some(best) = pairs.iter().map(merit).max() else { return Vec::new() };
    pairs.extract_if(.., |pair| is_fast(merit(pair), best)).collect()
}

/// Picks from ranked pairs the lane, and then those of its tier that help with reads. No interface is in two.
pub fn choose(ranked: impl IntoIterator<Item = Pair>) -> SmallVec<[Pair; MOST_RAILS]> {
    let mut chosen = SmallVec::<[Pair; MOST_RAILS]>::new();
    for pair in ranked {
        if chosen.len() < MOST_RAILS && chosen.iter().all(|&taken| pair.goes_with(taken)) {
            chosen.push(pair);
        }
    }
    chosen
}

impl Pair {
    /// Whether both can serve one peer. UD has no reads to share.
    pub fn goes_with(self, other: Self) -> bool {
        self.service != Service::Ud && self.tier == other.tier && self.ours != other.ours && self.theirs != other.theirs
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use Service::{Dc, Rc, Ud};
    use proptest::prelude::*;

    /// A service, a place, a rate and a subnet. Subnets from 10 up are routed to each other, and 0 is link-local.
    type Port = (Service, u8, u32, u8);

    fn ranked(ours: &[Port], theirs: &[Port], leads: bool) -> Vec<Pair> {
        let ends = |ports: &[Port]| -> Vec<_> {
            ports
                .iter()
                .map(|&(service, place, mbps, _)| End { service, link_layer: LinkLayer::Ethernet, place, mbps })
                .collect()
        };
        rank(&ends(ours), &ends(theirs), leads, |our, their| match (ours[our].3, theirs[their].3) {
            (0, 0) => Some(Reach::LinkLocal),
            (one, other) if one == other => Some(Reach::Direct),
            (10.., 10..) => Some(Reach::Routed),
            _ => None,
        })
    }

    /// The pairs between two nodes that each have two ports with one prefix.
    pub fn two_by_two() -> Vec<Pair> {
        let ports = [(Rc, 0, 100, 1), (Rc, 1, 100, 1)];
        ranked(&ports, &ports, true)
    }

    fn between(ours: &[Port], theirs: &[Port]) -> Vec<(u8, u8)> {
        choose(ranked(ours, theirs, true)).iter().map(|pair| (pair.ours, pair.theirs)).collect()
    }

    #[test]
    fn rails_are_paired_by_subnet_before_place() {
        let ours = [(Rc, 0, 100, 10), (Rc, 1, 100, 11), (Ud, 0, 100, 10)];
        assert_eq!(between(&ours, &[(Rc, 0, 100, 11), (Rc, 1, 100, 10), (Ud, 1, 100, 10)]), [(0, 1), (1, 0)]);
        assert_eq!(between(&[(Rc, 0, 100, 10)], &[(Rc, 0, 100, 12)]), [(0, 0)]);
        assert_eq!(between(&[(Rc, 0, 100, 1)], &[(Rc, 0, 100, 2)]), []);
    }

    #[test]
    fn equal_places_are_paired_and_then_equal_ordinals() {
        let on = |places: &[u8]| places.iter().map(|&place| (Rc, place, 100, 1)).collect::<Vec<_>>();
        assert_eq!(between(&on(&[1, 0]), &on(&[0, 1])), [(0, 1), (1, 0)]);
        assert_eq!(between(&on(&[0, 1]), &on(&[1, 2])), [(1, 0), (0, 1)]);
        assert_eq!(between(&on(&[0, 1]), &on(&[3, 2])), [(0, 1), (1, 0)]);
    }

    #[test]
    fn rate_comes_before_reach_and_link_local_last() {
        let ours = [(Rc, 0, 400, 0), (Rc, 1, 25, 1), (Rc, 2, 100, 10)];
        let order = ranked(&ours, &[ours[0], ours[1], (Rc, 2, 100, 11)], true);
        assert_eq!(order.iter().map(|pair| (pair.ours, pair.tier)).collect::<Vec<_>>(), [(2, 0), (1, 1), (0, 2)]);
        assert_eq!(choose(order).len(), 1);
    }

    #[test]
    fn a_peer_without_dc_is_reached_by_ud() {
        assert_eq!(between(&[(Dc, 0, 100, 1), (Ud, 0, 100, 1)], &[(Ud, 0, 100, 1)]), [(1, 0)]);
    }

    #[test]
    fn each_pair_of_ports_is_tried_once_with_its_best_service() {
        let ports = [(Dc, 0, 100, 1), (Ud, 0, 100, 1), (Ud, 1, 100, 2)];
        let order: Vec<_> = ranked(&ports, &ports, true).iter().map(|pair| (pair.ours, pair.tier)).collect();
        assert_eq!(order, [(0, 0), (2, 1)]);
    }

    fn ports() -> impl Strategy<Value = Vec<Port>> {
        use prop::sample::select;
        let port = (select(&[Rc, Dc, Ud][..]), 0u8..4, select(&[25, 100, 200][..]), select(&[0, 1, 10, 11][..]));
        prop::collection::vec(port, 0..10)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn both_ends_find_the_same_order(one in ports(), other in ports()) {
            let mirror = |pair: Pair| Pair { ours: pair.theirs, theirs: pair.ours, ..pair };
            let mirrored: Vec<_> = ranked(&other, &one, false).into_iter().map(mirror).collect();
            prop_assert_eq!(ranked(&one, &other, true), mirrored);
        }
    }
}
