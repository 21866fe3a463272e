//! Jobs on two hosts that each have several ports.

use rustmx_mpi_tests::Launcher;

use crate::{JobTest, Verdict, job_test, launcher};

pub const TESTS: &[JobTest] = &[
    job_test!(a_job_runs_on_swapped_fabrics_that_look_alike, own_fabric),
    job_test!(falling_to_a_slow_port_is_said, own_fabric),
];

const PAIRS: &[&str] = &["cluster::strangers_are_received_by_wildcard", "cluster::every_pair_talks"];

fn two_ports_each(devices: [&str; 4]) -> Launcher {
    let model = devices.map(|device| format!("--device {device}")).join(" ");
    launcher().on_model(&model).on_two_hosts(2, ["mlx5_0,mlx5_1", "mlx5_2,mlx5_3"])
}

fn a_job_runs_on_swapped_fabrics_that_look_alike() -> Verdict {
    let job = two_ports_each(["lid=2", "lid=2,fabric=1,subnet=0", "lid=3,fabric=1,subnet=0", "lid=3"]);
    for transports in ["auto", "shm,dc_mlx5", "shm,ud_verbs"] {
        job.clone().mca("mtl_rustmx_transports", transports).pass(PAIRS)?;
    }
    Ok(())
}

fn falling_to_a_slow_port_is_said() -> Verdict {
    let job = two_ports_each(["roce,rate=25", "rate=200,lid=2", "roce,rate=25", "rate=200,lid=3,fabric=1,subnet=0"]);
    job.pass(PAIRS)?.require_says(&["mlx5_1:1 does not reach every peer's fast port", "go over mlx5_0:1, at 25 Gb/s"])
}
