//! Limits of the system that would slow or stop a job.

use rustix::process::{Resource, getrlimit};
use rustmx_shm::{SEGMENT_LEN, Shm};
use rustmx_transport::PeerName;

use crate::output::size;

/// Room for a rank's queues on four ports, which take up to 56 MiB, and for a few long messages beside them.
const ENOUGH_LOCKED: u64 = 256 << 20;

pub fn warnings(has_ports: bool) -> Vec<String> {
    [locked_memory().filter(|_| has_ports), shared_memory(), single_copy()].into_iter().flatten().collect()
}

fn kernel_setting(name: &str) -> Option<u64> {
    std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

fn locked_memory() -> Option<String> {
    let limit = getrlimit(Resource::Memlock).current.filter(|&limit| limit < ENOUGH_LOCKED)?;
    Some(format!(
        "locked memory is limited to {}, so RDMA may fail to open or have to copy long messages; make `ulimit -l` \
         unlimited, in /etc/security/limits.conf and for the batch system's daemon",
        size(limit)
    ))
}

fn shared_memory() -> Option<String> {
    let ranks = std::thread::available_parallelism().map_or(1, usize::from).max(2) as u64;
    let pages = SEGMENT_LEN.div_ceil(rustix::param::page_size()) as u64;
    // Each rank has a mailbox, and a second segment of one page.
    let needs = [("shmmax", SEGMENT_LEN as u64), ("shmall", ranks * (pages + 1)), ("shmmni", ranks * 2)];
    needs.into_iter().find_map(|(name, least)| {
        let limit = kernel_setting(name).filter(|&limit| limit < least)?;
        Some(format!(
            "kernel.{name} is {limit}, too little shared memory for {ranks} ranks, so they must ask each other for a memfd, \
             which is slower to connect; raise it to at least {least} with sysctl"
        ))
    })
}

fn single_copy() -> Option<String> {
    // Yama never keeps a process from itself, so trying would not show it.
    let cause = match kernel_setting("yama/ptrace_scope") {
        Some(scope @ 2..) => format!("kernel.yama.ptrace_scope is {scope}"),
        _ => Shm::open(PeerName(0), "").ok()?.single_copy().err()?.to_string(),
    };
    Some(format!(
        "single copy is denied ({cause}), so a long message on shm waits while its sender computes; allow \
         process_vm_readv, with a ptrace_scope of 0 or 1 and, in a container, CAP_SYS_PTRACE"
    ))
}
