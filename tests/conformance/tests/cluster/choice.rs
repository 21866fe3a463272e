//! Which service two nodes use when nothing is set.

use crate::nodes::{Node, job, lane, node, pass};

model_tests! {
    #[on("--device ib --device ib,no-dc --device ib,mtu=1024")]
    fn jobs_of_up_to_256_use_rc_and_larger_ones_dc_or_else_ud() {
        let (with_dc, without_dc, smaller_mtu) = (&[0][..], &[1][..], &[2][..]);
        for (job_size, devices, expected) in [
            (256, [with_dc, with_dc], "rc_mlx5"),
            (256, [with_dc, without_dc], "rc_mlx5"),
            (257, [with_dc, with_dc], "dc_mlx5"),
            (257, [without_dc, without_dc], "ud_mlx5"),
            (257, [with_dc, without_dc], "ud_mlx5"),
            (257, [smaller_mtu, with_dc], "ud_mlx5"),
        ] {
            let nodes = devices.map(|devices| Node { job_size, ..node(devices) });
            assert_eq!(lane(nodes[0], nodes[1]), Ok(expected), "{job_size} ranks on {devices:?}");
            let mut job = job(&nodes);
            (0..2).for_each(|from| pass(&mut job, from, 1 - from, 100_000));
        }
    }

    #[on("--device ib --device ib,no-dc")]
    fn nodes_that_would_need_thousands_of_queue_pairs_use_dc() {
        let of_200 = |local_size, devices| Node { job_size: 200, local_size, ..node(devices) };
        assert_eq!(lane(of_200(20, &[0]), of_200(20, &[0])), Ok("rc_mlx5"));
        assert_eq!(lane(of_200(96, &[0]), of_200(96, &[0])), Ok("dc_mlx5"));
        assert_eq!(lane(of_200(96, &[0]), of_200(8, &[0])), Ok("rc_mlx5"));
        assert_eq!(lane(of_200(96, &[0]), of_200(96, &[1])), Ok("rc_mlx5"));
    }

    #[on("--device ib,dc-reads=4")]
    fn dc_opens_on_a_card_that_allows_it_fewer_reads_than_rc() {
        let large = Node { job_size: 1000, ..node(&[0]) };
        assert_eq!(lane(large, large), Ok("dc_mlx5"));
        pass(&mut job(&[large; 2]), 0, 1, 2 << 20);
    }

    // As after MPI_Comm_spawn.
    #[on("--device ib")]
    fn a_small_job_and_a_large_one_meet_on_ud() {
        assert_eq!(lane(node(&[0]), Node { job_size: 1000, ..node(&[0]) }), Ok("ud_mlx5"));
    }

    #[on("--device ib")]
    fn lists_with_no_service_in_common_are_both_named() {
        let only = |transports| Node { transports, ..node(&[0]) };
        let reason = lane(only("rc_mlx5"), only("ud_verbs")).unwrap_err();
        assert!(reason.contains("it has ud_verbs and we have rc_mlx5"), "{reason}");
    }
}
