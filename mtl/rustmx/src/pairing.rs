//! Pairs this rank's RDMA endpoints with a peer's. Both ranks work out the same pairs, without a word between them.

use rustmx_rdma::Service;

/// How well one of our endpoints reaches one of the peer's. Both ends give the same answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    None,
    /// On another subnet, which may or may not be routed.
    Routed,
    Direct,
}

/// Returns pairs of our index and the peer's, all of one service. The first is the lane, and the rest carry reads.
/// The rank that `leads` has its order of preference followed.
pub fn pair(
    ours: &[Service],
    theirs: &[Service],
    leads: bool,
    reach: impl Fn(usize, usize) -> Reach,
) -> Vec<(usize, usize)> {
    let (leader, follower) = if leads { (ours, theirs) } else { (theirs, ours) };
    let as_ours = |(first, second): (usize, usize)| if leads { (first, second) } else { (second, first) };
    for wanted in [Reach::Direct, Reach::Routed] {
        let mut pairs: Vec<(usize, usize)> = Vec::new();
        for (first, &service) in leader.iter().enumerate() {
            if pairs.first().is_some_and(|lane| leader[lane.0] != service) {
                continue;
            }
            let fits = |&second: &usize| {
                let (our, their) = as_ours((first, second));
                follower[second] == service && pairs.iter().all(|pair| pair.1 != second) && reach(our, their) == wanted
            };
            pairs.extend((0..follower.len()).find(fits).map(|second| (first, second)));
        }
        if !pairs.is_empty() {
            return pairs.into_iter().map(as_ours).collect();
        }
    }
    Vec::new()
}

#[cfg(test)]
mod tests {
    use super::*;
    use Service::{Dc, Rc, Ud};
    use proptest::prelude::*;

    /// Each endpoint is a service and a subnet. Subnets from 10 up are routed to each other.
    fn between(ours: &[(Service, u8)], theirs: &[(Service, u8)], leads: bool) -> Vec<(usize, usize)> {
        let services = |endpoints: &[(Service, u8)]| endpoints.iter().map(|endpoint| endpoint.0).collect::<Vec<_>>();
        pair(&services(ours), &services(theirs), leads, |our, their| match (ours[our].1, theirs[their].1) {
            (one, other) if one == other => Reach::Direct,
            (10.., 10..) => Reach::Routed,
            _ => Reach::None,
        })
    }

    #[test]
    fn rails_are_paired_by_subnet() {
        assert_eq!(between(&[(Rc, 10), (Rc, 11), (Ud, 10)], &[(Rc, 11), (Rc, 10), (Ud, 10)], true), [(0, 1), (1, 0)]);
        assert_eq!(between(&[(Rc, 10)], &[(Rc, 12)], true), [(0, 0)]);
        assert_eq!(between(&[(Rc, 1)], &[(Rc, 2)], true), []);
    }

    #[test]
    fn a_peer_without_dc_is_reached_by_ud() {
        assert_eq!(between(&[(Dc, 1), (Ud, 1)], &[(Ud, 1)], true), [(1, 0)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn both_ends_find_the_same_pairs(
            [one, other] in prop::array::uniform2(prop::collection::vec((prop::sample::select(&[Rc, Dc, Ud][..]), 8u8..12), 0..8)),
        ) {
            let mirrored: Vec<_> = between(&other, &one, false).into_iter().map(|(our, their)| (their, our)).collect();
            prop_assert_eq!(between(&one, &other, true), mirrored);
        }
    }
}
