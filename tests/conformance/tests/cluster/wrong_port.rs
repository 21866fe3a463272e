//! Nodes whose ports differ in rate, nearness and reach, by each port's own counters.

use rustmx_engine::Outcome;

use crate::model::{counter, received};
use crate::nodes::{Node, job, lane, node, pass};

const MIB: usize = 1 << 20;
const SHORT: usize = 20_000;
const SERVICES: [&str; 3] = ["rc_mlx5", "dc_mlx5", "ud_verbs"];
const NEAR: &str = "cpus=0-8190";
const FAR: &str = "cpus=8191";

fn devices(specs: &[&str]) -> String {
    specs.iter().map(|spec| format!("--device {spec} ")).collect()
}

/// Two nodes with the same ports.
fn twice(specs: &[&str]) -> String {
    devices(specs).repeat(2)
}

fn with_frames<const N: usize>(bytes: [usize; N]) -> Vec<usize> {
    (0..N).filter(|&device| bytes[device] >= SHORT).collect()
}

/// The devices that receive frames when each of two ranks sends to the other. Rank `first` starts.
fn lanes<const N: usize>(nodes: [Node; 2], first: u32) -> Vec<usize> {
    let mut job = job(&nodes);
    with_frames::<N>(received(|| [first, 1 - first].into_iter().for_each(|from| pass(&mut job, from, 1 - from, SHORT))))
}

/// How many MiB each device receives of a job's first message, of 6 MiB.
fn shares<const N: usize>(nodes: [Node; 2]) -> [usize; N] {
    let mut job = job(&nodes);
    received(|| pass(&mut job, 0, 1, 6 * MIB)).map(|bytes| (bytes + MIB / 2) / MIB)
}

/// The first two devices are one node's, and the next two the other's.
fn two_by_two(transports: &str, local_ranks: [usize; 2]) -> [Node<'_>; 2] {
    [0, 1].map(|rank| Node { transports, local_rank: local_ranks[rank], ..node([&[0, 1], &[2, 3]][rank]) })
}

/// Whichever service is used, whoever starts and whatever their local ranks, frames go to these devices.
fn always_on(expected: [usize; 2]) {
    for (transports, first) in SERVICES.into_iter().flat_map(|service| [(service, 0), (service, 1)]) {
        let nodes = two_by_two(transports, [first as usize, 0]);
        assert_eq!(lanes::<4>(nodes, first), expected, "{transports}, from rank {first}");
    }
}

model_tests! {
    #[on(twice(&[&format!("roce,rate=25,{NEAR}"), &format!("ib,rate=200,{FAR}")]))]
    fn a_slow_port_carries_nothing_however_near_it_is() {
        always_on([1, 3]);
        assert_eq!(shares(two_by_two("auto", [0, 0])), [0, 0, 0, 6]);
    }

    #[on(twice(&["roce,rate=25", "ib,rate=200"]))]
    fn a_slow_port_serves_a_peer_that_has_no_other() {
        assert_eq!(lanes::<4>([node(&[0, 1]), node(&[2])], 0), [0, 2]);
    }

    #[on(twice(&["roce,rate=25", "ib,rate=200,no-dc"]))]
    fn a_fast_port_without_dc_beats_a_slow_one_with_it() {
        assert_eq!(lanes::<4>(two_by_two("auto", [0, 0]).map(|node| Node { job_size: 1000, ..node }), 0), [1, 3]);
    }

    #[on(twice(&[&format!("rate=200,{FAR}"), &format!("rate=100,{NEAR}")]))]
    fn among_fast_ports_the_near_one_has_the_frames_and_reads_are_shared_by_rate() {
        always_on([1, 3]);
        assert_eq!(shares(two_by_two("auto", [0, 0])), [0, 0, 4, 2]);
    }

    #[on(devices(&["rate=200", "rate=200", "rate=200", "rate=100"]))]
    fn a_pair_has_the_rate_of_its_slower_end() {
        let [one, other] = two_by_two("auto", [0, 0]);
        assert_eq!((shares([one, other]), shares([other, one])), ([0, 0, 4, 2], [4, 2, 0, 0]));
    }

    #[on(devices(&["lid=1", "lid=1,fabric=1,subnet=0"]))]
    fn ranks_that_order_their_ports_differently_pair_equal_places() {
        for transports in SERVICES {
            let rank = |local_rank| Node { transports, local_rank, ..node(&[0, 1]) };
            assert_eq!(lanes::<2>([rank(0), rank(1)], 0), [0]);
            assert_eq!(lanes::<2>([rank(1), rank(0)], 0), [1]);
        }
    }

    #[on(devices(&["lid=2", "lid=2,fabric=1,subnet=0,sm-lid=9", "lid=3,fabric=1,subnet=0,sm-lid=9", "lid=3"]))]
    fn ports_under_different_subnet_managers_are_not_paired() {
        assert_eq!(shares(two_by_two("auto", [0, 0])), [0, 0, 3, 3]);
        assert_eq!(counter("ud_drops"), 0, "the first guess was wrong");
        let reason = lane(Node { transports: "rc_mlx5", ..node(&[0]) }, node(&[2])).unwrap_err();
        assert!(reason.contains("its subnet manager has LID 9, ours 1"), "{reason}");
    }

    // The second node's cables are swapped, and nothing in any address shows it.
    #[on(devices(&["lid=2", "lid=2,fabric=1,subnet=0", "lid=3,fabric=1,subnet=0", "lid=3"]))]
    fn fabrics_that_look_alike_are_told_apart_by_trying_them() {
        for (transports, first) in SERVICES.into_iter().flat_map(|service| [(service, 0), (service, 1)]) {
            assert_eq!(lanes::<4>(two_by_two(transports, [0, 0]), first), [0, 3], "{transports}, from rank {first}");
        }
        assert_eq!(shares(two_by_two("auto", [0, 0])), [0, 0, 3, 3]);
        for first in 0..2 {
            assert_eq!(lanes::<4>([node(&[0, 1]), node(&[2])], first), [1, 2]);
        }
    }

    #[on(devices(&["roce,rate=25", "rate=200,lid=2", "roce,rate=25", "rate=200,lid=3,fabric=1,subnet=0"]))]
    fn nodes_on_two_infiniband_islands_meet_on_ethernet() {
        assert_eq!(lanes::<4>(two_by_two("auto", [0, 0]), 0), [0, 2]);
    }

    #[on(devices(&["roce,rate=25,no-dc", "rate=200,lid=2", "roce,rate=25,no-dc", "rate=200,lid=3,fabric=1,subnet=0"]))]
    fn the_pair_that_answers_may_have_another_service_and_shorter_frames() {
        let large = two_by_two("auto", [0, 0]).map(|node| Node { job_size: 1000, ..node });
        assert_eq!(lanes::<4>(large, 0), [0, 2]);
        assert_eq!(shares(large), [0, 0, 6, 0]);
    }

    #[on(twice(&["roce,rate=25,mtu=256", "rate=200"]))]
    fn a_pair_that_is_not_used_does_not_shorten_frames() {
        assert_eq!(shares(two_by_two("ud_mlx5", [0, 0])), [0, 0, 0, 6]);
        // The message fills about 1,600 packets of 4 KiB, or 25,000 of the other port's.
        assert!(counter("mlx5_1.ud_requests") < 10_000);
    }

    #[on(devices(&["roce,rate=25", "roce,rate=200,fabric=1", "roce,rate=25", "roce,rate=200,fabric=1,subnet=2"]))]
    fn a_fast_routed_pair_beats_a_slow_one_on_one_subnet() {
        always_on([1, 3]);
    }

    #[on(devices(&["roce,rate=100", "roce,rate=200,fabric=1", "roce,rate=100", "roce,rate=200,fabric=1,subnet=2"]))]
    fn a_flat_network_of_half_the_rate_only_helps() {
        always_on([1, 3]);
        assert_eq!(shares(two_by_two("auto", [0, 0])), [0, 0, 2, 4]);
    }

    #[on(devices(&["roce,rate=25", "roce,rate=200,fabric=1,gateway", "roce,rate=25", "roce,rate=200,fabric=2"]))]
    fn fast_ports_that_are_not_routed_to_each_other_give_way() {
        always_on([0, 2]);
    }

    #[on(devices(&["roce,no-ip,subnet=5", "roce,rate=25,subnet=1", "roce,no-ip,subnet=6", "roce,rate=25,subnet=2"]))]
    fn a_port_with_no_ip_address_comes_last() {
        always_on([1, 3]);
    }

    #[on(twice(&["roce,no-ip"]))]
    fn ports_with_no_ip_address_serve_where_there_is_nothing_else() {
        assert_eq!(lanes::<2>([node(&[0]), node(&[1])], 0), [0, 1]);
    }

    #[on(devices(&["roce,gateway,subnet=1", "roce,gateway,fabric=1,subnet=2", "roce,gateway,subnet=3", "roce,gateway,fabric=1,subnet=4"]))]
    fn routed_rails_that_are_not_joined_are_not_mixed() {
        for transports in SERVICES {
            assert_eq!(lanes::<4>(two_by_two(transports, [0, 1]), 0), [0, 2]);
        }
        assert_eq!(shares(two_by_two("auto", [1, 0])), [0, 0, 3, 3]);
    }

    // A rank opens four ports at most.
    #[on((0..8).map(|fabric| format!("--device lid={},fabric={fabric},subnet=0 ", fabric + 1)).collect::<String>())]
    fn any_two_ranks_meet_on_eight_rails_that_look_alike() {
        let rank = |local_rank| Node { local_rank, ..node(&[0, 1, 2, 3, 4, 5, 6, 7]) };
        assert_eq!(shares([rank(1), rank(5)]), [6, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(shares([rank(2), rank(3)]), [2, 0, 0, 2, 2, 0, 0, 0]);
    }

    #[on(twice(&["ib", "ib"]))]
    fn a_rank_that_computes_still_tells_which_ports_reach_it() {
        let mut job = job(&two_by_two("dc_mlx5", [0, 0]));
        let send = job.send(0, 1, 0, b"x");
        assert_eq!(job.wait_among(&[0], send), Outcome::Sent);
        let receive = job.receive(1, 0, 0, 1);
        job.expect(receive, 0, 0, b"x");
    }

    #[on(twice(&["ib", "ib"]))]
    fn a_peer_that_is_silent_on_every_port_is_given_up_and_others_go_on() {
        let mut job = job(&[&[0, 1], &[2, 3], &[0, 1]].map(|devices| Node { peer_timeout: "2s", ..node(devices) }));
        job.kill(1);
        let doomed = job.send(0, 1, 0, b"x");
        pass(&mut job, 0, 2, MIB);
        let Outcome::Failed(peer) = job.wait(doomed) else { panic!("it was sent") };
        let cause = job.engine(0).peers().failure(peer).unwrap();
        assert!(cause.contains("on mlx5_0:1 and mlx5_1:1: it does not answer for 2 s"), "{cause}");
    }

    #[on(devices(&["roce", "roce,fabric=1", "roce,fabric=2", "roce,fabric=3"]))]
    fn a_peer_to_which_no_port_has_a_route_fails_without_a_wait() {
        let mut job = job(&two_by_two("auto", [0, 0]));
        let doomed = job.send(0, 1, 0, b"x");
        let Outcome::Failed(peer) = job.wait(doomed) else { panic!("it was sent") };
        let reason = job.engine(0).peers().failure(peer).unwrap();
        assert!(reason.contains("cannot find a route to 198.18."), "{reason}");
    }

    #[on(twice(&["lid=2", "lid=2,fabric=1,subnet=0"]).replacen("lid=2", "lid=3", 2) + "--fault ud-loss=10%")]
    fn lost_echoes_are_repeated() {
        for local_rank in 0..8 {
            let mut job = job(&two_by_two("auto", [local_rank, local_rank / 2]));
            (0..2).for_each(|from| pass(&mut job, from, 1 - from, MIB));
        }
        assert!(counter("faults") > 0);
    }

    #[on("--device roce,tclass=96")]
    fn the_traffic_class_that_the_site_has_set_is_used() {
        for transports in SERVICES {
            lanes::<1>([Node { transports, ..node(&[0]) }; 2], 0);
        }
        assert_eq!(counter("wrong_class_requests"), 0);
    }

    #[on(twice(&["ib"]))]
    fn a_rank_opens_each_port_once() {
        for job_size in [2, 1000] {
            let _rank = Node { job_size, ..node(&[0, 1]) }.open(0);
            // A thread of its own rings each UD queue pair's doorbell.
            assert_eq!(["contexts", "ud_qps_on_shared_registers"].map(counter), [2, 0]);
        }
    }
}
