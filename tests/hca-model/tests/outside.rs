//! Programs that we did not write, unmodified.

mod support;

use support::{MPI, Outcome, isolated};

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
    let outcome = isolated(options, &format!(r#"{MPIRUN} -n 3 -x UCX_TLS={transport}_x "$1" check"#), &[&MPI]).passed();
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
