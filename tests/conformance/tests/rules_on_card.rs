//! Every rule on each RDMA transport. Run it where there is a card: under `tests/hca-model/run`, or in the lab.

use rustmx_conformance::{Medium, every_rule, open_transports, open_with};
use rustmx_fabric::Transports;
use rustmx_transport::Transport;

const TRANSPORTS: [&str; 5] = ["rc_mlx5", "dc_mlx5", "ud_mlx5", "rc_verbs", "ud_verbs"];

struct Card<const TRANSPORT: usize>;

impl<const TRANSPORT: usize> Medium for Card<TRANSPORT> {
    type Transport = Transports;

    fn open(ranks: usize) -> Vec<Transports> {
        open_transports(TRANSPORTS[TRANSPORT], ranks)
    }
}

every_rule!(rc_mlx5: Card<0>);
every_rule!(dc_mlx5: Card<1>);
every_rule!(ud_mlx5: Card<2>);
every_rule!(rc_verbs: Card<3>);
every_rule!(ud_verbs: Card<4>);

/// Only some cards have these, so the names of their tests start with `with_`.
const FEATURES: [[(&str, &str); 2]; 3] = [
    [("transports", "rc_mlx5"), ("tag_offload", "yes")],
    [("transports", "rc_mlx5"), ("registration", "on_demand")],
    [("transports", "dc_mlx5"), ("registration", "on_demand")],
];

struct With<const FEATURE: usize>;

impl<const FEATURE: usize> Medium for With<FEATURE> {
    type Transport = Transports;

    fn open(ranks: usize) -> Vec<Transports> {
        open_with(&FEATURES[FEATURE], ranks)
    }
}

every_rule!(with_tags: With<0>);
every_rule!(with_paging_on_rc: With<1>);
every_rule!(with_paging_on_dc: With<2>);

#[test]
fn every_counter_is_known_to_the_component() {
    let known = rustmx_engine::counter_names();
    for transport in TRANSPORTS {
        let mut reported = 0;
        open_transports(transport, 1)[0].counters(&mut |name, _| {
            assert!(known.iter().any(|known| known == name), "{transport} reports {name}");
            reported += 1;
        });
        assert!(reported > 0);
    }
}
