//! Runs that take minutes or need valgrind. `mk/cluster.mk` has a target for each.

use std::{collections::BTreeMap, process::ExitCode, time::Duration};

use libtest_mimic::{Arguments, Trial};
use rustmx_mpi_tests::{Launcher, settings};

type Verdict = Result<(), String>;

const PROGRAM: &str = env!("CARGO_BIN_EXE_mpi-cases");
const FOLDER: &str = env!("CARGO_MANIFEST_DIR");

fn launcher() -> Launcher {
    Launcher::new(PROGRAM)
}

fn finalize() -> Verdict {
    let jobs = settings::finalize_jobs();
    for seed in 1..=jobs {
        launcher().finalizes_on_mixed_transports(seed)?;
        if seed % 50 == 0 {
            println!("{seed} of {jobs} jobs have ended cleanly");
        }
    }
    Ok(())
}

fn soak() -> Verdict {
    let seconds = settings::soak_seconds();
    let faults = "--fault ud-loss=1% --fault ud-duplicate=1% --fault ud-reorder=1% --fault rnr=1%";
    // A small budget makes senders hold and resume all the time.
    let job = launcher().on_mixed_transports(faults).mca("mtl_rustmx_unexpected_limit", "256k");
    let job = job.env(settings::SOAK_SECONDS, seconds).time_limit(Duration::from_secs(seconds + 900));
    let outcome = job.pass(&["soak::random_traffic"])?;
    outcome.output.lines().filter(|line| line.starts_with("soak: ")).for_each(|line| println!("{line}"));
    Ok(())
}

/// With the card's real timeouts. The limits are twice the manual's, for a busy machine.
fn faults() -> Verdict {
    for (transport, seconds) in [("rc_mlx5", 20), ("dc_mlx5", 20), ("ud_mlx5", 40)] {
        for case in ["cluster::a_peer_dies", "cluster::a_link_dies"] {
            let job = launcher().on_model("--device ib --device ib").on_two_hosts(2, ["mlx5_0", "mlx5_1"]);
            let job = job.mca("mtl_rustmx_peer_timeout", "20");
            let words = ["rank 2 on west has failed", &format!("{transport} on mlx5_0:1"), "does not answer"];
            let taken =
                job.mca("mtl_rustmx_transports", format!("shm,{transport}")).loses_a_peer(case, &words, seconds)?;
            println!("{case} on {transport}: {taken:.1?}");
        }
    }
    Ok(())
}

/// Fails a job for any bad access, use of an undefined value or definite leak.
fn checked(job: Launcher) -> Launcher {
    job.env("RUSTMX_TEST_SCALE", 100)
        .around_ranks(&["valgrind", "-q", "--fair-sched=yes", "--smc-check=all", "--keep-debuginfo=yes"])
        .around_ranks(&["--leak-check=full", "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"])
        .around_ranks(&["--error-exitcode=97", "--num-callers=50", &format!("--suppressions={FOLDER}/open-mpi.supp")])
}

/// The short form of `valgrind`: each kind of request, on our own table and under cm's requests.
fn memcheck() -> Verdict {
    let cases = [
        "modes::every_send_call_meets_every_receive_call",
        "modes::bsend_init_restarts_before_the_last_is_received",
        "modes::startall_mixes_kinds",
        "cancel::an_unmatched_send_to_a_peer",
        "cancel::inactive_requests_are_unharmed",
        "truncation::in_every_receive_call",
        "type_cache::types_freed_in_flight",
        "communicators::persistent_requests_outlive_their_communicator_and_type",
        "ending::freed_receives_are_pending_at_finalize",
    ];
    // Loading components that the job does not use is slow under valgrind.
    let job = checked(launcher()).mca("btl", "self").mca("osc", "^ucx");
    job.clone().on_named_pml().pass(&cases)?;
    job.on_plain_mtl().pass(&cases).map(drop)
}

fn valgrind() -> Verdict {
    let subjects = ["cancel::", "layouts::", "matching::", "modes::", "probe::", "truncation::", "type_cache::"];
    let cases = rustmx_mpi_tests::cases::all().filter(|case| {
        let fits = case.ranks == 2 && case.isolation == rustmx_mpi_tests::cases::Isolation::Shareable && !case.huge;
        fits && subjects.iter().any(|subject| case.name().starts_with(subject))
    });
    let extra =
        ["progress::a_large_receive_finishes_while_its_sender_sleeps", "threads::every_kind_of_request_at_once"];
    let names: Vec<_> = cases.map(|case| case.name()).chain(extra).collect();
    let cases = ["cluster::strangers_are_received_by_wildcard", "cluster::every_pair_talks"];
    checked(launcher().on_mixed_transports("--fault ud-loss=1%")).pass(&cases)?;
    checked(launcher()).pass(&names).map(drop)
}

fn yama() -> Verdict {
    let (lab, script) = (format!("{FOLDER}/../tests/lab/run"), format!("{FOLDER}/under-yama"));
    let status = std::process::Command::new(lab).args([&script, PROGRAM]).arg(settings::component_folder()).status();
    status.is_ok_and(|status| status.success()).then_some(()).ok_or_else(|| "the guest failed".into())
}

/// A benchmark, which judges nothing: eight ranks on two cores, in alternating rounds.
fn crowded() -> Verdict {
    const ROUNDS: usize = 5;
    let rustmx = launcher().ranks(8).around_mpirun(&["taskset", "--cpu-list", "0,1"]);
    let ob1 = rustmx.clone().without_mca("mtl").mca("pml", "ob1").mca("btl", "self,vader").expecting_layer("ob1");
    let mut least = BTreeMap::new();
    for (column, job) in [rustmx, ob1].iter().enumerate().cycle().take(2 * ROUNDS) {
        let outcome = job.pass(&["cluster::timed_collectives"])?;
        for (name, time) in outcome.output.lines().filter_map(|line| line.strip_prefix("time ")?.split_once(' ')) {
            let best = &mut least.entry(name.to_owned()).or_insert([f64::MAX; 2])[column];
            *best = best.min(time.parse::<f64>().map_err(|error| error.to_string())? / 1000.0);
        }
    }
    println!("\n{:<18}{:>12}{:>12}{:>10}", "least µs", "rustmx", "ob1", "speed-up");
    for (name, [ours, theirs]) in least {
        println!("{name:<18}{ours:>12.1}{theirs:>12.1}{:>10.2}", theirs / ours);
    }
    Ok(())
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    let trial = |name, run: fn() -> Verdict| Trial::test(name, move || Ok(run()?));
    let trials = vec![
        trial("crowded", crowded),
        trial("faults", faults),
        trial("finalize", finalize),
        trial("memcheck", memcheck),
        trial("soak", soak),
        trial("valgrind", valgrind),
        trial("yama", yama),
    ];
    libtest_mimic::run(&arguments, trials).exit_code()
}
