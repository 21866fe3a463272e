use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::{RUSTMX, Run, command, finish, run};

fn via(host: &str, more: &str, status: i32) -> Run {
    run(&format!("check --max-size 1k --via './ssh {host}' {more}"), status)
}

/// A core that this process may use.
pub fn one_core() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let (_, cores) = status.split_once("Cpus_allowed_list:").unwrap();
    cores.trim_start().chars().take_while(char::is_ascii_digit).collect()
}

#[test]
fn it_passes_on_one_core_without_a_card() {
    let check = finish(&mut command(&["taskset", "-c", &one_core()], "check"), 0);
    check
        .says("ok      self\n  ok      shm\n  ok      tcp\n")
        .says("finds no RDMA device")
        .says("\n\n3 passed, 0 failed\n");
    assert_eq!(check.stderr, "");
}

#[test]
fn banners_and_terminals_are_passed_over() {
    for host in ["plain", "terminal"] {
        via(host, "--set verbose=yes", 0).says("3 passed, 0 failed").says("by shm: eager up to").omits("Welcome");
    }
}

#[test]
fn a_remote_path_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("it's $HOME; \"rustmx\"");
    std::os::unix::fs::symlink(RUSTMX, &path).unwrap();
    finish(command(&[], "check --max-size 8 --via './ssh plain' --remote-path").arg(path), 0).says("3 passed");
}

#[test]
fn a_remote_that_will_not_start_is_explained() {
    run("check --via './no-ssh host'", 1).says("cannot start rank 1 (via `./no-ssh host`): No such file");
    via("refusing", "", 1).says("ended (exit status: 255), after saying \"Last login: never\"");
    via("plain", "--remote-path /nowhere/rustmx", 1).says("exit status: 127").says("on PATH or at --remote-path");
    via("mute", "--timeout 0.5", 1).says("a hang: no answer from").says("./ssh mute").says("must run `sh`");
    via("older", "", 1).says("is rustmx 0.0.1, and this is").says("install one release");
    via("garbling", "", 1).says("install one build");
}

const FOURTH_BATCH: &str = "FAILED  shm: messages of 257 B to 1 KiB, with receives posted first: ";

#[test]
fn wrong_bytes_are_named() {
    via("corrupting", "", 1).says(FOURTH_BATCH).says("of a message's 257 bytes, first at 0");
}

#[test]
fn a_hang_is_named() {
    via("hanging", "--set transports=shm --set hang_report=0.1 --timeout 5", 1)
        .says(&format!("{FOURTH_BATCH}a hang"))
        .says("rustmx: rank 0: ");
}

#[test]
fn a_worker_that_dies_is_named() {
    via("dying", "--set transports=shm", 1).says(&format!("{FOURTH_BATCH}rank 1 (via `./ssh dying`) ended"));
}

#[test]
fn what_was_asked_for_must_be_checked() {
    run("check --max-size 8 --set transports=self,dc_mlx5", 1).says("FAILED  dc_mlx5").says("1 passed, 1 failed");
    run("check --max-size 8 --set devices=mlx5_0", 1).says("FAILED  the settings ask for RDMA");
    via("other-node", "--set transports=self,shm", 1).says("different nodes").says("no transport joins the two nodes");
}

#[test]
fn tcp_joins_nodes_that_have_no_cards() {
    via("other-node", "", 0).says("Node other-node").says("interface lo 127.0.0.1/8").says("ok      tcp");
    via("other-node", "--set interfaces=pigeon0", 1).says("FAILED  tcp").says("leaves none of this node's: lo (");
}

#[test]
fn workers_have_no_network_socket_and_end_with_their_leader() {
    let arguments = "perf --time 50 --timeout 200 --set transports=shm --set verbose=1";
    let mut leader = Command::new(RUSTMX).args(arguments.split(' ')).stderr(Stdio::piped()).spawn().unwrap();
    let mut remarks = BufReader::new(leader.stderr.take().unwrap()).lines();
    assert!(remarks.any(|line| line.unwrap().contains("by shm")));
    let workers = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", leader.id())).unwrap();
    let files = workers.split_whitespace().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap());
    let files: Vec<_> = files.filter_map(|file| file.unwrap().path().read_link().ok()).collect();
    let local_sockets = std::fs::read_to_string("/proc/net/unix").unwrap();
    leader.kill().and_then(|()| leader.wait()).unwrap();
    let mut sockets = files.iter().filter_map(|file| file.to_str()?.strip_prefix("socket:[")?.strip_suffix(']'));
    let is_local = |inode| local_sockets.split_whitespace().any(|word| word == inode);
    assert!(files.len() >= 6 && sockets.all(is_local), "{files:?}");

    let start = Instant::now();
    // A process that has ended has no command line, even before it is reaped.
    let lives = |pid| std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty());
    while workers.split_whitespace().any(lives) {
        assert!(start.elapsed() < Duration::from_secs(20), "a worker outlives its leader");
        std::thread::sleep(Duration::from_millis(10));
    }
}
