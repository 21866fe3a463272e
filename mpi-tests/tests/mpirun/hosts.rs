//! Jobs that Open MPI sees as two hosts, on the software card.

use rustmx_mpi_tests::{Launcher, Outcome};

use crate::{JobTest, Verdict, job_test, launcher, selection::refused};

pub const TESTS: &[JobTest] = &[
    job_test!(shm_serves_a_host_and_rc_the_rest, own_fabric),
    job_test!(every_service_mixes_in_one_job, own_fabric),
    job_test!(unlike_cards_find_what_they_share, own_fabric),
    job_test!(by_priority_rustmx_needs_a_network_to_span_hosts, own_fabric),
    job_test!(shm_rdma_and_tcp_mix_with_one_warning, own_fabric),
    job_test!(cards_that_cannot_serve_give_way_to_tcp_with_a_warning, own_fabric),
    job_test!(a_dead_peer_on_tcp, own_fabric),
    job_test!(an_unreachable_peer_is_explained, own_fabric),
    job_test!(windows_work_on_one_host_and_two, own_fabric),
    job_test!(wrong_network_settings_list_the_choices, own_fabric),
    job_test!(too_little_locked_memory_is_said_once, own_fabric),
    job_test!(a_transport_left_out_for_want_of_locked_memory_is_named, own_fabric),
    job_test!(a_failed_registration_is_said_once_and_copied, own_fabric),
    job_test!(a_dead_peer_on_shm, own_fabric),
    job_test!(a_dead_peer_on_rc, own_fabric),
    job_test!(a_dead_link_on_dc, own_fabric),
    job_test!(short_jobs_finalize_on_mixed_transports, own_fabric),
];

const PAIRS: &[&str] = &["cluster::strangers_are_received_by_wildcard", "cluster::every_pair_talks"];
const TWO_CARDS: &str = "--device ib --device ib";
const CARDS_DOWN: &str = "--device ib,down --device ib,down";
const NO_TCP: &str = "self,shm,rc_mlx5,ud_mlx5";
const ONE_EACH: [&str; 2] = ["mlx5_0", "mlx5_1"];

fn two_hosts(model: &str, each: usize) -> Launcher {
    launcher().on_model(model).on_two_hosts(each, ONE_EACH)
}

/// Each path is two ranks of four, and how the first says that it reaches the second.
fn takes_paths(job: Launcher, paths: &[(usize, usize, &str)]) -> Result<Outcome, String> {
    let outcome = job.mca("mtl_rustmx_verbose", 1).pass(PAIRS)?;
    let who = |rank: usize| format!("rank {rank} on {}", ["east", "west"][rank / 2]);
    for &(from, to, path) in paths {
        outcome.require_says(&[&format!("rustmx: {}: {} by {path}", who(from), who(to))])?;
    }
    Ok(outcome)
}

fn shm_serves_a_host_and_rc_the_rest() -> Verdict {
    let counting = ["sh", "-c", r#""$@" && "$HCA_MODEL" ctl counters"#, "sh"];
    let job = launcher().on_model(TWO_CARDS).around_mpirun(&counting).on_two_hosts(2, ONE_EACH);
    let paths =
        [(0, 0, "self"), (0, 1, "shm"), (3, 2, "shm"), (1, 2, "rc_mlx5 on mlx5_0:1"), (3, 0, "rc_mlx5 on mlx5_1:1")];
    let outcome = takes_paths(job, &paths)?;
    // One at each end of the four pairs that span hosts.
    outcome.require_says(&["\nrc_qps_created 8\n"])
}

fn every_service_mixes_in_one_job() -> Verdict {
    let paths = [
        (0, 1, "shm"),
        (0, 2, "rc_mlx5"),
        (2, 0, "rc_verbs"),
        (1, 2, "dc_mlx5"),
        (3, 0, "ud_mlx5"),
        (1, 3, "ud_verbs"),
    ];
    takes_paths(launcher().on_mixed_transports(""), &paths).map(drop)
}

fn unlike_cards_find_what_they_share() -> Verdict {
    let job = launcher()
        .on_model("--device roce --device ib --device ib,down --device ib,no-dc,no-bf,mtu=1024")
        .on_two_hosts(2, ["mlx5_0,mlx5_1", "mlx5_2,mlx5_3"]);
    takes_paths(job.clone(), &[(0, 2, "rc_mlx5 on mlx5_1:1:"), (3, 1, "rc_mlx5 on mlx5_3:1:")])?;
    takes_paths(job.mca("mtl_rustmx_transports", "shm,dc_mlx5,ud_mlx5"), &[(0, 2, "ud_mlx5 on mlx5_1:1:")]).map(drop)
}

fn by_priority_rustmx_needs_a_network_to_span_hosts() -> Verdict {
    let by_priority = |model| {
        let job = two_hosts(model, 2).without_mca("mtl").mca("pml", "^ucx").mca("mtl_rustmx_priority", 100);
        job.mca("mtl", "^ofi").mca("btl", "self,vader,tcp")
    };
    by_priority(CARDS_DOWN).mca("mtl_rustmx_transports", NO_TCP).expecting_layer("ob1").pass(PAIRS)?;
    by_priority(CARDS_DOWN).pass(PAIRS)?;
    by_priority(TWO_CARDS).pass(PAIRS).map(drop)
}

fn an_unreachable_peer_is_explained() -> Verdict {
    let job = |model| two_hosts(model, 1).mca("mtl_rustmx_transports", NO_TCP);
    let words = [" is unreachable: ", "it is on another node", "it is on another InfiniBand subnet"];
    refused(job("--device ib --device ib,fabric=1"), &words)?;
    refused(job(CARDS_DOWN), &["the port is down; check its cable"])
}

const SLOW: &str = "is reached over TCP, which is many times slower than RDMA, because";

/// Rank 3 sees no card.
fn shm_rdma_and_tcp_mix_with_one_warning() -> Verdict {
    let blind = ["sh", "-c", r#"[ $OMPI_COMM_WORLD_RANK != 3 ] || export HCA_MODEL_DEVICES=none; exec "$@""#, "sh"];
    let job = two_hosts(TWO_CARDS, 2).around_ranks(&blind);
    let outcome = takes_paths(job, &[(0, 1, "shm"), (2, 3, "shm"), (1, 2, "rc_mlx5"), (1, 3, "tcp"), (3, 0, "tcp")])?;
    outcome.require(outcome.lines_with(&[SLOW]) == 1, "one warning")?;
    // As in a container without /dev/infiniband, its host's card still shows in sysfs.
    outcome.require_says(&[&format!("rank 3 on west {SLOW} its node cannot use RDMA: libibverbs finds no")])?;
    // Rank 2 reaches every rank of the other host by RDMA.
    outcome.require(outcome.lines_with(&["rustmx: rank 2 on west: listening on"]) == 0, "no port on rank 2")
}

fn cards_that_cannot_serve_give_way_to_tcp_with_a_warning() -> Verdict {
    for (model, cause, warnings) in [
        (CARDS_DOWN, "the port is down", 1),
        ("--device ib --device ib,down", "its node cannot use RDMA: mlx5_1:1: the port is down", 1),
        ("--device ib --device ib --memlock 64k", "`ulimit -l`", 1),
        ("--device ib --device ib,fabric=1", "another InfiniBand subnet", 2),
    ] {
        let outcome = two_hosts(model, 2).pass(PAIRS)?;
        let said = [outcome.lines_with(&[SLOW, cause]), outcome.lines_with(&["rustmx: "])];
        outcome.require(said == [warnings; 2], &format!("{warnings} warnings, with {cause:?}"))?;
    }
    Ok(())
}

fn a_dead_peer_on_tcp() -> Verdict {
    let job = launcher().on_two_hosts(2, ["none"; 2]);
    job.loses_a_peer("cluster::a_peer_dies", &["rank 2 on west has failed", "tcp to 192.0.2.2:"], 5).map(drop)
}

fn windows_work_on_one_host_and_two() -> Verdict {
    let case = &["cluster::windows_beside_messages"];
    launcher().ranks(4).pass(case)?;
    launcher().ranks(4).mca("osc", "sm,pt2pt").pass(case)?;
    two_hosts(TWO_CARDS, 2).pass(case).map(drop)
}

fn wrong_network_settings_list_the_choices() -> Verdict {
    let job = launcher().on_model("--device roce --device roce,down");
    [
        ("devices", "mlx4_0", "no mlx4_0; its ports are mlx5_0:1, mlx5_1:1 (down)"),
        ("gid_index", "9", "no GID index 9; the choices are 0 (RoCE v1, fe80:"),
        ("service_level", "8", "no service level 8; the choices are 0 to 7"),
        ("partition_key", "0x8123", "no partition key 0x8123; the choices are 0xffff"),
    ]
    .into_iter()
    .try_for_each(|(name, value, words)| refused(job.clone().mca(&format!("mtl_rustmx_{name}"), value), &[words]))
}

fn too_little_locked_memory_is_said_once() -> Verdict {
    let outcome = two_hosts(&format!("{TWO_CARDS} --memlock 64k"), 2).mca("mtl_rustmx_transports", NO_TCP).run(PAIRS);
    outcome.require(!outcome.status.success(), "the job to fail")?;
    outcome.require(outcome.output.matches("`ulimit -l`").count() == 1, "one mention of `ulimit -l`")
}

/// RC fits, and UD beside it does not.
fn a_transport_left_out_for_want_of_locked_memory_is_named() -> Verdict {
    let outcome = two_hosts(&format!("{TWO_CARDS} --memlock 8m"), 2).pass(&PAIRS[..1])?;
    let warnings = outcome.lines_with(&["no ud_mlx5 on mlx5_", "`ulimit -l`", "The job goes on"]);
    outcome.require(warnings == 2, "one warning from each host")
}

/// The limit leaves room for the transport's own buffers, and none for a long message.
fn a_failed_registration_is_said_once_and_copied() -> Verdict {
    let job = two_hosts(&format!("{TWO_CARDS} --memlock 8m"), 1).mca("mtl_rustmx_transports", "self,rc_mlx5");
    let outcome = job.pass(&["memory::every_size_each_way"])?;
    let said = |rank| outcome.lines_with(&[&format!("rustmx: rank {rank} "), "`ulimit -l`"]);
    outcome.require(said(0).max(said(1)) == 1, "a rank to mention `ulimit -l` once")
}

fn a_dead_peer_on_shm() -> Verdict {
    launcher().ranks(4).loses_a_peer("cluster::a_peer_dies", &["its process has ended", "shm"], 5).map(drop)
}

/// The model gives up early here. `make test-faults` waits out the real limits.
fn hasty(transport: &str) -> Launcher {
    two_hosts(&format!("{TWO_CARDS} --retry-time 200ms"), 2).mca("mtl_rustmx_transports", format!("shm,{transport}"))
}

fn a_dead_peer_on_rc() -> Verdict {
    let words = ["rank 2 on west has failed", "rc_mlx5 on mlx5_0:1", "does not answer"];
    hasty("rc_mlx5").loses_a_peer("cluster::a_peer_dies", &words, 10).map(drop)
}

fn a_dead_link_on_dc() -> Verdict {
    let words = ["rank 2 on west has failed", "dc_mlx5 on mlx5_0:1", "does not answer"];
    hasty("dc_mlx5").loses_a_peer("cluster::a_link_dies", &words, 10).map(drop)
}

fn short_jobs_finalize_on_mixed_transports() -> Verdict {
    (0..4).try_for_each(|seed| launcher().finalizes_on_mixed_transports(seed))
}
