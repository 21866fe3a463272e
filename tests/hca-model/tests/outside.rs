//! Programs that we did not write, unmodified.

mod support;

use support::{MPI, Outcome, SHMEM, isolated};

const TWO_HOSTS: &str = "--device ib --device ib";
const MPIRUN: &str = "mpirun --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 \
    --mca pml ucx --mca btl self --mca osc ^ucx --mca pml_ucx_tls any --mca pml_ucx_devices any";

/// Runs a server and then its client, each with a device of its own.
fn pair(options: &str, command: &str) -> Outcome {
    let script = format!(
        "HCA_MODEL_DEVICES=mlx5_0 {command} & server=$!
         until ss -Hltn | grep -q .; do kill -0 $server; sleep 0.02; done
         HCA_MODEL_DEVICES=mlx5_1 {command} 127.0.0.1
         wait $server"
    );
    let outcome = isolated(options, &script, &[]).passed();
    // The ping-pong programs print this and go on.
    assert!(!outcome.stdout.contains("invalid data"), "{}", outcome.stdout);
    outcome
}

#[test]
fn ping_pong() {
    for (program, size) in [("rc", 16384), ("ud", 1024), ("srq", 16384)] {
        let command = format!("ibv_{program}_pingpong -c -n 200 -s {size}");
        for (options, more) in [(TWO_HOSTS, ""), (TWO_HOSTS, "-e"), ("--device roce --device roce", "-g 3")] {
            let outcome = pair(options, &format!("{command} {more}"));
            assert!(outcome.counter("mlx5_1.rx_bytes") >= 200 * size, "{program} {more}");
        }
    }
}

#[test]
fn perftest() {
    let runs = [
        ("ib_send_bw -c RC", "wr_send", "rc_requests"),
        ("ib_send_bw -c RC --use-srq", "wr_send", "rc_requests"),
        ("ib_send_bw -c UD", "wr_send", "ud_requests"),
        ("ib_send_bw -c DC", "wr_send", "dc_requests"),
        ("ib_write_bw -c RC", "wr_write", "rc_requests"),
        ("ib_write_bw -c DC", "wr_write", "dc_requests"),
        ("ib_read_bw -c RC", "wr_read", "rc_requests"),
        ("ib_read_bw -c DC", "wr_read", "dc_requests"),
        ("ib_send_lat -c RC", "wr_send", "rc_requests"),
        ("ib_write_lat -c RC", "wr_write", "rc_requests"),
        ("ib_read_lat -c RC", "wr_read", "rc_requests"),
    ];
    for (command, opcode, transport) in runs {
        // In these, perftest 4.5 creates a receive CQ that it never destroys.
        let waiver = if command.contains("send_bw") || command.contains("DC") { "--allow leak" } else { "" };
        let outcome = pair(&format!("{TWO_HOSTS} {waiver}"), &format!("{command} -F -n 300 -s 2048"));
        assert!(outcome.counter(opcode) >= 300 && outcome.counter(transport) >= 300, "{command}");
    }
}

#[test]
fn ucx_finds_its_mlx5_transports() {
    let found = |options| {
        let text = isolated(options, "ucx_info -d", &[]).passed().stdout;
        ["rc_mlx5", "dc_mlx5", "ud_mlx5"].map(|name| text.contains(&format!("Transport: {name}")))
    };
    assert_eq!(found(""), [true; 3]);
    assert_eq!(found("--device no-dc"), [true, false, true]);
    assert_eq!(found("--device down"), [false; 3]);
}

fn check_every_byte(options: &str, transport: &str) -> Outcome {
    check_every_byte_with(options, transport, "")
}

/// `variables` are for UCX.
fn check_every_byte_with(options: &str, transport: &str, variables: &str) -> Outcome {
    let script = format!(r#"UCX_TLS={transport}_x {variables} {MPIRUN} -n 3 "$1" check"#);
    let outcome = isolated(options, &script, &[&MPI]).passed();
    assert_eq!(outcome.stdout.matches("all bytes are right").count(), 3);
    assert!(outcome.counter(&format!("{transport}_requests")) > 3600);
    outcome
}

#[test]
fn open_mpi_over_ucx() {
    for options in ["--device ib", "--device roce"] {
        for transport in ["rc", "dc", "ud"] {
            check_every_byte(options, transport);
        }
    }
}

#[test]
fn ucx_survives_faults() {
    let lossy = "--fault ud-loss=0.2% --fault ud-duplicate=1% --fault ud-reorder=0.2%";
    assert!(check_every_byte(lossy, "ud").counter("ud_drops") > 0);
    assert!(check_every_byte("--fault rnr=2% --lag-rate 0.3", "dc").counter("rnr_naks") > 0);
}

/// UCX reads the card's capabilities only through DEVX. This leaves its queues to verbs.
const THIN_DEVX: &str = "UCX_IB_MLX5_DEVX=y UCX_IB_MLX5_DEVX_OBJECTS=";

#[test]
fn ucx_perftest_puts_and_does_atomics() {
    let runs = [
        ("put_bw -D short", "wr_write"),
        ("put_bw -D bcopy -s 2048", "wr_write"),
        ("put_bw -D zcopy -s 65536", "wr_write"),
        ("add_lat -s 8", "wr_atomic"),
        ("cswap -s 8", "wr_atomic"),
        ("fadd -s 4", "wr_masked_atomic"),
        ("cswap -s 4", "wr_masked_atomic"),
        ("swap -s 8", "wr_masked_atomic"),
    ];
    for (transport, (test, opcode)) in ["rc", "dc"].into_iter().flat_map(|one| runs.map(|run| (one, run))) {
        let script = format!("{THIN_DEVX} ucx_perftest -l -x {transport}_mlx5 -d mlx5_0:1 -n 100 -w 0 -t {test}");
        let outcome = isolated("--device devx", &script, &[]).passed();
        assert!(outcome.counter(opcode) >= 100 && outcome.counter(&format!("{transport}_requests")) >= 100, "{test}");
    }
}

#[test]
fn openshmem_over_ucx_gets_the_right_values() {
    for (device, transport) in [("devx", "rc"), ("devx", "dc"), ("devx,roce", "rc")] {
        // Open MPI 4.1's OpenSHMEM unloads its memory hook for UCX without removing it.
        let no_hook = "--mca opal_common_ucx_opal_mem_hooks 0";
        let script = format!(r#"UCX_TLS={transport}_x {THIN_DEVX} {MPIRUN} {no_hook} -n 2 "$1""#);
        let options = format!("--device {device} --fault overtake=1");
        let outcome = isolated(&options, &script, &[&SHMEM]).passed();
        assert_eq!(outcome.stdout.matches("all values are right").count(), 2);
        let [writes, standard, masked] =
            ["wr_write", "wr_atomic", "wr_masked_atomic"].map(|name| outcome.counter(name));
        assert!(writes >= 24 && standard >= 6 && masked >= 18, "{writes}, {standard}, {masked}");
    }
}

#[test]
fn ucx_writes_long_messages_that_land_late() {
    let outcome = check_every_byte_with("--fault late-write=1", "rc", "UCX_RNDV_SCHEME=put_zcopy");
    assert!(outcome.counter("wr_write") > 0 && outcome.counter("faults") > 0);
}

#[test]
fn ucx_uses_compact_address_vectors_where_the_card_has_them() {
    for (device, transport, used) in [("devx", "dc", true), ("devx", "ud", true), ("devx,no-compact", "dc", false)] {
        let compact = check_every_byte_with(&format!("--device {device}"), transport, THIN_DEVX).counter("compact_avs");
        assert!(if used { compact > 3600 } else { compact == 0 }, "{device}, {transport}: {compact}");
    }
}

#[test]
fn ucx_pages_on_demand() {
    for (transport, prefetch) in [("rc", "n"), ("dc", "y")] {
        let variables = format!("UCX_TLS={transport}_x UCX_IB_REG_METHODS=odp UCX_IB_ODP_PREFETCH={prefetch}");
        // UCX 1.13 crashes in MPI_Finalize, where it frees its implicit region with an argument of the wrong type.
        let script = format!(r#"ulimit -c 0; {variables} {MPIRUN} -n 3 "$1" check || true"#);
        let outcome = isolated("--device odp --allow teardown,leak", &script, &[&MPI]).passed();
        assert_eq!(outcome.stdout.matches("all bytes are right").count(), 3);
        assert!(outcome.counter("on_demand_registrations") >= 3 && outcome.counter("wr_read") > 0);
        assert!(outcome.counter(if prefetch == "y" { "prefetched_pages" } else { "page_faults" }) > 0);
    }
}

#[test]
fn ucx_leaves_matching_to_the_card() {
    for (options, threshold) in [("", "8k"), ("--fault late-append=20% --lag-rate 0.2", "128")] {
        let variables = format!("UCX_RC_MLX5_TM_ENABLE=y UCX_TM_THRESH=1 UCX_RNDV_THRESH={threshold}");
        let outcome = check_every_byte_with(options, "rc", &variables);
        for counter in ["tag_appends", "tag_matches", "tag_rendezvous", "tag_unexpected", "tag_removals"] {
            assert!(outcome.counter(counter) > 0, "{options}: no {counter}");
        }
    }
}

#[test]
fn callgrind_counts_the_program_alone() {
    let folder = tempfile::tempdir().unwrap();
    let profile = folder.path().join("profile");
    // Only the loop's calls are counted, since MPI_Init polls.
    let script = format!(
        r#"{MPIRUN} -n 1 -x UCX_TLS=rc_x valgrind -q --tool=callgrind --callgrind-out-file="$2" \
               --toggle-collect=PMPI_Irecv --toggle-collect=PMPI_Send --toggle-collect=PMPI_Wait "$1" self "$3" >&2
           "$HCA_MODEL" instructions "$2"; sed -n 's/^totals: //p' "$2""#
    );
    let count = |messages| {
        let outcome = isolated("--step progress", &script, &[&MPI, profile.to_str().unwrap(), messages]).passed();
        let counts: Vec<i64> = outcome.stdout.lines().map(|line| line.parse().unwrap()).collect();
        (counts[0], counts[1])
    };
    let (short, long) = (count("1000"), count("3000"));
    let (program, with_model) = ((long.0 - short.0) / 2000, (long.1 - short.1) / 2000);
    println!("{program} instructions a message, or {with_model} with the preloaded library");
    // UCX needs about 1,400. Spinning for the card would add thousands.
    assert!((1000..2000).contains(&program) && with_model > program, "{program}, {with_model}");
}
