use std::env::consts::ARCH;

use rustmx_settings::SETTINGS;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{command, fields, finish, run};

#[test]
fn without_a_card_it_says_why_and_lists_every_setting() {
    let info = run("info", 0);
    info.says("shm     eager up to 64 KiB").says("/libibverbs.so.1").says("finds no RDMA device; if there is a card");
    info.omits("locked memory is limited").omits("kernel.shm");
    for setting in SETTINGS {
        let value = if setting.name == "interfaces" { "lo (default auto)" } else { setting.default };
        info.says(&format!("mtl_rustmx_{} = {value}\n      {}", setting.name, setting.help));
    }
    run("info --set verbs_dir=/nowhere", 0).says("no RDMA library is loaded").says("install rdma-core");
}

#[test]
fn json_keeps_its_names() {
    let info = run("info --json --set 'devices=a\"b'", 0).json();
    assert_eq!(
        fields(&info),
        "component gpu interfaces kernel libraries node open_mpi ports settings transports version warnings"
    );
    assert_eq!(fields(&info["transports"][0]), "eager_bytes name port problem");
    assert_eq!([fields(&info["gpu"]), fields(&info["gpu"]["paths"][0])], ["cuda devices paths", "name problem"]);
    assert_eq!(fields(&info["settings"][0]), "default help name value");
    assert_eq!(info["open_mpi"].as_str(), option_env!("RUSTMX_OPEN_MPI"));
    assert!(info["settings"].as_array().unwrap().iter().any(|setting| setting["value"] == "a\"b"));
}

#[test]
fn flags_override_the_environment() {
    let mut info = command(&[], "--set ' MTL_RUSTMX_Priority = 7' info");
    let variables = [("priority", "wrong"), ("transports", "SELF"), ("verbos", "1")];
    info.envs(variables.map(|(name, value)| (format!("OMPI_MCA_mtl_rustmx_{name}"), value)));
    finish(&mut info, 0)
        .says("mtl_rustmx_priority = 7 (default 0)")
        .says("shm, rc_mlx5, dc_mlx5, ud_mlx5, rc_verbs, ud_verbs, tcp\n      mtl_rustmx_transports leaves it out")
        .says("ignoring OMPI_MCA_mtl_rustmx_verbos")
        .says("did you mean mtl_rustmx_verbose?");
    finish(command(&[], "info").env("OMPI_MCA_mtl_rustmx_priority", "wrong"), 2).says("from 0 to 1000");
}

#[test]
fn low_shared_memory_limits_are_named() {
    let limited = |name: &str, limit: u32, arguments, status| {
        let script = format!("echo {limit} >/proc/sys/kernel/{name} && exec \"$@\"");
        finish(&mut command(&["unshare", "-ri", "sh", "-c", &script, "sh"], arguments), status)
    };
    for (name, limit) in [("shmmax", 4096), ("shmall", 10), ("shmmni", 3)] {
        limited(name, limit, "info", 0).says(&format!("kernel.{name} is {limit}, too little shared memory"));
    }
    limited("shmmax", 4096, "check --set transports=shm", 0).says("ok      shm");
    let no_memfd_either = "echo 4096 >/proc/sys/kernel/shmmax && exec prlimit --fsize=1000000 \"$@\"";
    finish(&mut command(&["unshare", "-ri", "sh", "-c", no_memfd_either, "sh"], "check --set transports=shm"), 1)
        .says("FAILED  shm: opening")
        .says("ipcs -lm");
}

#[test]
fn denied_single_copy_is_a_warning_and_no_failure() {
    // The filter binds this test's thread and its children. The model needs the call, so they run without it.
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let calls = [(libc::SYS_process_vm_readv, Vec::new())];
    let filter = SeccompFilter::new(calls.into(), SeccompAction::Allow, refuse, ARCH.try_into().unwrap()).unwrap();
    let denied = || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        for subcommand in ["info", "check"] {
            let mut command = std::process::Command::new(crate::RUSTMX);
            finish(command.args([subcommand, "--set", "transports=shm"]), 0).says("single copy is denied");
        }
    };
    std::thread::spawn(denied).join().unwrap();
}

#[test]
fn yama_is_named_where_it_denies_single_copy() {
    // The real setting is the whole machine's, so the command is shown a copy, in a mount namespace of its own.
    let under = |scope: u32| {
        let script = format!(
            "mount -t tmpfs copy /proc/sys/kernel && mkdir /proc/sys/kernel/yama && \
             echo {scope} >/proc/sys/kernel/yama/ptrace_scope && exec \"$@\""
        );
        finish(&mut command(&["unshare", "-rm", "sh", "-c", &script, "sh"], "info"), 0)
    };
    under(1).omits("single copy is denied");
    under(2).says("single copy is denied (kernel.yama.ptrace_scope is 2)");
}
