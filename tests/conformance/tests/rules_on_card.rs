//! Every rule on each RDMA transport. Run it where there is a card: under `tests/hca-model/run`, or in the lab.

use rustmx::internal::Router;
use rustmx_conformance::{Fabric, every_rule, routers};
use rustmx_transport::Transport;

const TRANSPORTS: [&str; 5] = ["rc_mlx5", "dc_mlx5", "ud_mlx5", "rc_verbs", "ud_verbs"];

struct Card<const TRANSPORT: usize>;

impl<const TRANSPORT: usize> Fabric for Card<TRANSPORT> {
    type Transport = Router;

    fn open(ranks: usize) -> Vec<Router> {
        routers(TRANSPORTS[TRANSPORT], ranks)
    }
}

every_rule!(rc_mlx5: Card<0>);
every_rule!(dc_mlx5: Card<1>);
every_rule!(ud_mlx5: Card<2>);
every_rule!(rc_verbs: Card<3>);
every_rule!(ud_verbs: Card<4>);

#[test]
fn every_counter_is_known_to_the_component() {
    let known = rustmx::internal::counter_names();
    for transport in TRANSPORTS {
        let mut reported = 0;
        routers(transport, 1)[0].counters(&mut |name, _| {
            assert!(known.iter().any(|known| known == name), "{transport} reports {name}");
            reported += 1;
        });
        assert!(reported > 0);
    }
}
