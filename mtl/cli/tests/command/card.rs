use crate::{MODEL, Run, command, fields, finish};

#[track_caller]
fn on(model: &str, arguments: &str, status: i32) -> Run {
    let wrapper: Vec<_> = [MODEL].into_iter().chain(model.split(' ')).collect();
    finish(&mut command(&wrapper, arguments), status)
}

#[test]
fn every_transport_passes() {
    let check = on("--device ib", "check --max-size 70k", 0);
    for transport in ["rc_mlx5", "dc_mlx5", "ud_mlx5", "rc_verbs", "ud_verbs"] {
        check.says(&format!("ok      {transport} from mlx5_0:1 to mlx5_0:1"));
    }
    check.says("ok      rc_mlx5 from mlx5_0:1 to mlx5_0:1, with tag matching\n").omits("with on-demand paging");
    check.says("9 passed, 0 failed").omits("Skipped");
}

#[test]
fn each_feature_is_shown_and_tried() {
    on("--device odp,no-tm", "info", 0)
        .says("has atomics, masked atomics, compact address vectors, on-demand paging\n")
        .says("lacks tag matching\n");
    on("--device odp,no-tm", "check --max-size 64k --set transports=rc_mlx5,ud_mlx5", 0)
        .says("ok      rc_mlx5 from mlx5_0:1 to mlx5_0:1, with on-demand paging\n")
        .says("ok      ud_mlx5 from mlx5_0:1 to mlx5_0:1, with compact address vectors\n")
        .says("3 passed, 0 failed");
    on("--device roce", "check --max-size 8 --set transports=rc_mlx5 --set tag_offload=1", 1)
        .says("mlx5_0:1: it has no tag matching, since that needs an InfiniBand port");
}

#[test]
fn the_longest_messages_are_read() {
    let counters = tempfile::NamedTempFile::new().unwrap();
    let wrapper = [MODEL, "--device", "roce", "--counters", counters.path().to_str().unwrap()];
    finish(&mut command(&wrapper, "check --max-size 1m --set transports=rc_mlx5"), 0).says("active, Ethernet");
    let counters = std::fs::read_to_string(counters).unwrap();
    assert!(counters.lines().any(|line| line.starts_with("wr_read ") && line != "wr_read 0"), "{counters}");
}

#[test]
fn info_explains_each_port() {
    let model = "--device roce,no-dc --device down";
    on(model, "info", 0)
        .says("mlx5_0:1  active, Ethernet, 100 Gb/s, MTU 1024; up to")
        .says("rc_mlx5   mlx5_0:1  eager up to 32 KiB")
        .says("mlx5_1:1: the port is down; check its cable")
        .says("  dc_mlx5\n      mlx5_0:1: cannot create a DC initiator");
    let info = on(model, "info --json --set devices=mlx5_0 --set gid_index=9", 0);
    info.says("mlx5_1:1: mtl_rustmx_devices leaves it out").says("it has no GID index 9; the choices are");
    assert_eq!(
        fields(&info.json()["ports"][1]),
        "features link_layer max_queue_depth max_queue_pairs max_read_bytes megabits_per_second mtu_bytes name state"
    );
    on(model, "info --set devices=mlx4_0", 1).says("its ports are mlx5_0:1, mlx5_1:1 (down)");
}

#[test]
fn each_port_that_is_up_is_checked() {
    on("--device ib --device down --device no-dc", "check --max-size 8 --set transports=dc_mlx5,rc_verbs", 0)
        .says("ok      dc_mlx5 from mlx5_0:1 to mlx5_0:1, with compact address vectors\n  ok      rc_verbs from mlx5_0:1 to mlx5_0:1\n")
        .says("ok      rc_verbs from mlx5_2:1 to mlx5_2:1")
        .says("mlx5_1:1: the port is down")
        .says("3 passed, 0 failed");
}

#[test]
fn ports_of_two_nodes_are_paired_by_what_reaches_what() {
    let arguments = "check --max-size 8 --set transports=ud_verbs --via './ssh second-card'";
    on("--device fabric=1 --device fabric=2 --device fabric=2", arguments, 1)
        .says("FAILED  ud_verbs from mlx5_0:1 to mlx5_1:1: rank 1 on other-node is unreachable")
        .says("ok      ud_verbs from mlx5_2:1 to mlx5_1:1")
        .says("2 passed, 1 failed");
}

#[test]
fn low_locked_memory_is_named() {
    let model = "--memlock 64k prlimit --memlock=65536";
    on(model, "info", 0).says("locked memory is limited to 64 KiB").says("too low: raise `ulimit -l`");
    on(model, "check --set transports=rc_verbs", 1).says("FAILED  rc_verbs from mlx5_0:1 to mlx5_0:1: opening");
}

#[test]
fn a_fault_fails_its_lane_alone() {
    on("--fault retry-exceeded@50", "check --max-size 8 --set transports=dc_mlx5,ud_verbs", 1)
        .says("FAILED  dc_mlx5 from mlx5_0:1 to mlx5_0:1, with compact address vectors: ")
        .says("ok      ud_verbs");
}

#[test]
fn perf_names_the_transport_between_nodes() {
    on("--device ib", "perf --sizes 8 --time 0.002 --via './ssh other-node'", 0).says(" on rc_mlx5\n");
}
