//! Containers, limits, and jobs that end abruptly.

use rustmx_mpi_tests::{Launcher, settings};

use crate::{JobTest, Verdict, job_test, launcher, selection::refused};

pub const TESTS: &[JobTest] = &[
    job_test!(denied_single_copy_is_silent, only_shm),
    job_test!(each_rank_in_its_own_user_and_pid_namespace, only_shm),
    job_test!(each_rank_in_its_own_ipc_namespace, only_shm),
    job_test!(some_ranks_in_their_own_ipc_namespace, only_shm),
    job_test!(a_death_is_seen_across_ipc_namespaces, only_shm),
    job_test!(each_rank_with_its_own_host_name, only_shm),
    job_test!(open_mpis_grant_of_single_copy_is_left_alone, only_shm),
    job_test!(a_small_dev_shm_is_enough, only_shm),
    job_test!(a_low_memlock_limit_is_enough, only_shm),
    job_test!(sigkill_leaves_nothing_behind, only_shm),
    job_test!(too_little_system_v_memory_is_no_obstacle, only_shm),
    job_test!(no_shared_memory_of_either_kind_stops_the_start, only_shm),
    job_test!(a_flood_waits_warns_once_and_gives_memory_back, own_fabric),
    job_test!(short_jobs_finalize_cleanly),
];

const TRAFFIC: &[&str] = &["memory::every_size_each_way"];

/// It prints no more than a job that may copy. Open MPI itself prints a few lines in some installations.
fn denied_single_copy_is_silent() -> Verdict {
    let usual_lines = launcher().pass(TRAFFIC)?.output.lines().count();
    for case in ["memory::single_copy_denied_from_the_start", "memory::single_copy_denied_later"] {
        let outcome = launcher().pass(&[case])?;
        outcome.require(outcome.output.lines().count() == usual_lines, "no message about it")?;
    }
    Ok(())
}

/// As under Apptainer. Every rank is process 1, so a rank that trusts its peer's pid reads its own memory.
fn each_rank_in_its_own_user_and_pid_namespace() -> Verdict {
    let contained = launcher().around_ranks(&["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]);
    contained.pass(TRAFFIC)?;
    // Without randomised addresses, it also finds what it expects at the peer's other addresses.
    contained.around_ranks(&["setarch", "--addr-no-randomize"]).pass(TRAFFIC).map(drop)
}

const OWN_IPC: &[&str] = &["unshare", "--ipc"];
const CROWD: &[&str] = &["crowd::all_to_all", "crowd::many_to_one_keeps_each_senders_order"];

fn each_rank_in_its_own_ipc_namespace() -> Verdict {
    let job = launcher().around_ranks(OWN_IPC);
    job.pass(&[TRAFFIC[0], "progress::a_large_receive_finishes_while_its_sender_sleeps"])?;
    job.pass(&["progress::isend_returns_while_the_receiver_sleeps"])?;
    job.pass(&["communicators::spawned_ranks_are_reached"])?;
    job.around_ranks(&["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]).pass(TRAFFIC).map(drop)
}

/// The others then receive through both of their mailboxes.
fn some_ranks_in_their_own_ipc_namespace() -> Verdict {
    let odd_ones = r#"[ $((OMPI_COMM_WORLD_RANK % 2)) = 0 ] || set -- unshare --ipc "$@"; exec "$@""#;
    launcher().ranks(12).around_ranks(&["sh", "-c", odd_ones, "sh"]).pass(CROWD).map(drop)
}

fn a_death_is_seen_across_ipc_namespaces() -> Verdict {
    let job = launcher().ranks(4).around_ranks(OWN_IPC);
    job.loses_a_peer("cluster::a_peer_dies", &["has ended", "shm"], 5).map(drop)
}

fn each_rank_with_its_own_host_name() -> Verdict {
    let renamed =
        ["unshare", "--uts", "--ipc", "sh", "-c", r#"hostname "box$OMPI_COMM_WORLD_RANK" && exec "$@""#, "sh"];
    launcher().around_ranks(&renamed).pass(TRAFFIC).map(drop)
}

/// Yama keeps one grant for a process, and Open MPI's is the wider.
fn open_mpis_grant_of_single_copy_is_left_alone() -> Verdict {
    let grants = |job: Launcher| {
        let outcome = job.mca("mtl_rustmx_verbose", 1).pass(TRAFFIC)?;
        Ok::<_, String>((outcome.lines_with(&["may read this process"]), outcome))
    };
    let (count, outcome) = grants(launcher().mca("btl_vader_single_copy_mechanism", "cma"))?;
    outcome.require(count == 0, "no grant beside Open MPI's")?;
    let (count, outcome) = grants(launcher().mca("btl", "self").mca("smsc", "^cma"))?;
    outcome.require(count == 2, "a grant by each rank")
}

/// A command that gives the job a container's 64 MiB `/dev/shm`, and counts what it leaves there and in System V.
const PRIVATE_DEV_SHM: &[&str] = &[
    "unshare",
    "--mount",
    "sh",
    "-c",
    r#"mount -t tmpfs -o size=64m tmpfs /dev/shm || exit
    "$@"; status=$?
    for _ in $(seq 50); do
        left=$( (ls -A /dev/shm; tail -n +2 /proc/sysvipc/shm) | wc -l)
        [ "$left" = 0 ] && break
        sleep 0.1
    done
    echo "left behind: $left."; exit $status"#,
    "sh",
];

fn a_small_dev_shm_is_enough() -> Verdict {
    let job = launcher().ranks(32).around_mpirun(PRIVATE_DEV_SHM);
    [job.clone(), job.around_ranks(OWN_IPC)]
        .iter()
        .try_for_each(|job| job.pass(&["crowd::all_to_all_on_32_ranks"])?.require_says(&["left behind: 0."]))
}

/// A user namespace takes away root's licence to ignore the limit.
fn a_low_memlock_limit_is_enough() -> Verdict {
    launcher().around_ranks(&["prlimit", "--memlock=0", "unshare", "--map-root-user"]).pass(TRAFFIC).map(drop)
}

fn sigkill_leaves_nothing_behind() -> Verdict {
    // Open MPI's own shared-memory BTL would leave its files.
    let job = launcher().ranks(4).mca("btl", "self").around_mpirun(PRIVATE_DEV_SHM);
    [job.clone(), job.around_ranks(OWN_IPC)]
        .iter()
        .try_for_each(|job| job.run(&["crowd::killed_mid_transfer"]).require_says(&["dying with", "left behind: 0."]))
}

/// These limits belong to the job's own IPC namespace.
fn with_system_v_limit(name: &str, limit: u32) -> Launcher {
    launcher().around_mpirun(&["sh", "-c", &format!(r#"echo {limit} >/proc/sys/kernel/{name} && exec "$@""#), "sh"])
}

/// Under the last limit, only one of the ranks gets its segments.
fn too_little_system_v_memory_is_no_obstacle() -> Verdict {
    [("shmmax", 65536), ("shmall", 16), ("shmmni", 3)]
        .into_iter()
        .try_for_each(|(name, limit)| with_system_v_limit(name, limit).pass(TRAFFIC).map(drop))
}

fn no_shared_memory_of_either_kind_stops_the_start() -> Verdict {
    // Open MPI's own shared-memory BTL would die of the limit.
    let no_memfd = |job: Launcher| job.mca("btl", "self").around_ranks(&["prlimit", "--fsize=1000000"]);
    no_memfd(launcher()).pass(TRAFFIC)?;
    let words = ["cannot start: ", "System V shared memory", "kernel.shmmax", "ulimit -f"];
    refused(no_memfd(with_system_v_limit("shmmax", 65536)), &words)
}

fn a_flood_waits_warns_once_and_gives_memory_back() -> Verdict {
    let outcome = launcher().pass(&["memory::a_million_sends_wait_at_the_budget"])?;
    outcome.require(outcome.lines_with(&["mtl_rustmx_unexpected_limit"]) == 1, "one warning")
}

fn short_jobs_finalize_cleanly() -> Verdict {
    for turn in 0..30_usize.div_ceil(settings::scale()) {
        let (case, ranks) = if turn % 5 == 4 { ("ending::no_traffic", 2) } else { ("ending::last_words", 3) };
        launcher().ranks(ranks).pass(&[case])?;
    }
    Ok(())
}
