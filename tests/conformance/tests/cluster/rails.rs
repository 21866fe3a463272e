//! Several ports on a node, by each port's own counters.

use rustmx_conformance::pattern_bytes;
use rustmx_engine::Outcome;

use crate::model::{cards, control, counter, received};
use crate::nodes::{Node, job, lane, node, pass};

const MIB: usize = 1 << 20;
const WITH_READS: [&str; 3] = ["rc_mlx5", "dc_mlx5", "rc_verbs"];

/// Drops the headers and greetings from a count of bytes.
fn whole_mib<const N: usize>(bytes: [usize; N]) -> [usize; N] {
    bytes.map(|bytes| (bytes + MIB / 2) / MIB)
}

model_tests! {
    // Lag makes the parts land in any order.
    #[on(cards(8) + "--lag 2ms --lag-rate 0.3")]
    fn a_long_message_is_shared_evenly_among_the_rails() {
        for transports in WITH_READS {
            let on = |devices| Node { transports, ..node(devices) };
            let mut job = job(&[on(&[0, 1, 2, 3]), on(&[4, 5, 6, 7]), on(&[4, 5])]);
            assert_eq!(whole_mib(received(|| pass(&mut job, 0, 1, 8 * MIB))), [0, 0, 0, 0, 2, 2, 2, 2]);
            assert_eq!(whole_mib(received(|| pass(&mut job, 2, 0, 8 * MIB))), [4, 4, 0, 0, 0, 0, 0, 0]);
            for len in [MIB, MIB + 1, 3 * MIB - 4095] {
                pass(&mut job, 1, 0, len);
            }
        }
    }

    #[on(cards(4))]
    fn the_ranks_of_a_node_take_turns_among_its_ports() {
        for local_rank in 0..4 {
            let mut job = job(&[&[0, 1], &[2, 3]].map(|devices| Node { local_rank, ..node(devices) }));
            let bytes: [_; 4] = received(|| (0..2).for_each(|from| pass(&mut job, from, 1 - from, 20_000)));
            let even = local_rank % 2 == 0;
            assert_eq!(bytes.map(|bytes| bytes >= 20_000), [even, !even, even, !even], "local rank {local_rank}");
        }
    }

    #[on("--device ib --device ib,fabric=1 --device ib,fabric=1 --device ib --device ib,fabric=2")]
    fn only_ports_of_one_fabric_are_paired() {
        let mut job = job(&[node(&[0, 1]), node(&[2, 3]), node(&[2, 4])]);
        assert_eq!(whole_mib(received(|| pass(&mut job, 0, 1, 4 * MIB))), [0, 0, 2, 2, 0]);
        assert_eq!(whole_mib(received(|| pass(&mut job, 0, 2, 4 * MIB))), [0, 0, 4, 0, 0]);
        assert!(lane(Node { transports: "rc_mlx5", ..node(&[0, 1]) }, node(&[4])).unwrap_err().contains("another InfiniBand subnet"));
    }

    // A rank opens four ports at most.
    #[on((0..8).map(|fabric| format!("--device ib,fabric={fabric} ")).collect::<String>())]
    fn any_two_ranks_meet_on_nodes_of_eight_separate_rails() {
        let rank = |local_rank| Node { local_rank, transports: "rc_mlx5", ..node(&[0, 1, 2, 3, 4, 5, 6, 7]) };
        for (one, other) in [(0, 4), (1, 5), (7, 3)] {
            assert_eq!(lane(rank(one), rank(other)), Ok("rc_mlx5"), "local ranks {one} and {other}");
        }
    }

    #[on(cards(4) + "--retry-time 50ms")]
    fn a_read_goes_to_another_rail_when_either_end_of_its_own_goes_down() {
        let message = pattern_bytes(4 * MIB, 0);
        for (transports, port) in WITH_READS.into_iter().flat_map(|kind| [(kind, "mlx5_1"), (kind, "mlx5_3")]) {
            let mut job = job(&[&[0, 1], &[2, 3]].map(|devices| Node { transports, ..node(devices) }));
            pass(&mut job, 0, 1, 4 * MIB);
            let send = job.send(0, 1, 0, &message);
            job.run_until_quiet();

            // Both parts are posted, and neither has been served, when the port goes.
            control("pause");
            let reads = counter("wr_read");
            let receive = job.receive(1, 0, 0, message.len());
            (0..1000).for_each(|_| _ = job.engine(1).progress());
            control(&format!("port-down {port}"));
            let bytes = received(|| {
                control("resume");
                job.expect(receive, 0, 0, &message);
            });
            assert_eq!(job.wait(send), Outcome::Sent);
            assert_eq!((whole_mib(bytes), counter("wr_read") - reads), ([0, 0, 4, 0], 3), "{transports}, {port}");

            (0..2).for_each(|from| pass(&mut job, from, 1 - from, 2 * MIB));
            control(&format!("port-up {port}"));
        }
    }
}
