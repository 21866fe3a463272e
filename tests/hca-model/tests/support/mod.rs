//! Builds the test programs, and runs commands on the model.
#![allow(dead_code, reason = "each test file uses a part")]

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub const RUN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/run");
const ISOLATED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/isolated");
pub const VIOLATION: i32 = 86;

pub static RIG: LazyLock<String> = LazyLock::new(|| {
    let files = ["rig.c", "breaches.c", "behaviour.c", "processes.c", "one_sided.c", "regions.c", "tags.c"];
    compile("cc", "rig", &[&files[..], &["-libverbs", "-lmlx5"]].concat())
});
pub static MPI: LazyLock<String> = LazyLock::new(|| compile("mpicc", "mpi", &["mpi.c"]));
pub static SHMEM: LazyLock<String> = LazyLock::new(|| compile("oshcc", "shmem", &["shmem.c"]));

fn compile(compiler: &str, name: &str, arguments: &[&str]) -> String {
    let program = format!("{}/hca-model-{}-{name}", env!("CARGO_TARGET_TMPDIR"), env!("CARGO_CRATE_NAME"));
    let mut command = Command::new(compiler);
    command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs"));
    let status = command.args(["-O1", "-Wall", "-Wextra", "-Werror", "-o", &program]).args(arguments).status();
    assert!(status.unwrap_or_else(|error| panic!("cannot run {compiler}: {error}")).success());
    program
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    counters: HashMap<String, i64>,
}

impl Outcome {
    #[track_caller]
    pub fn passed(self) -> Self {
        assert_eq!(self.status, Some(0), "{}\n{}", self.stdout, self.stderr);
        self
    }

    pub fn counter(&self, name: &str) -> i64 {
        self.counters[name]
    }
}

/// `run`, behind the words of `wrapper`.
pub fn command(wrapper: &[&str]) -> Command {
    let mut command = Command::new("timeout");
    let target: PathBuf = Path::new(env!("CARGO_TARGET_TMPDIR")).join("..");
    command.env("CARGO_TARGET_DIR", target).arg("300").args(wrapper).arg(RUN);
    command
}

fn finish(mut command: Command, options: &str, words: &[&str]) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    command.env("TMPDIR", folder.path());
    let file = folder.path().join("counters");
    let output = command.arg("--counters").arg(&file).args(options.split_whitespace()).args(words).output().unwrap();
    let counters = std::fs::read_to_string(file).unwrap_or_default();
    let counters = counters.lines().map(|line| line.split_once(' ').unwrap());
    Outcome {
        status: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
        counters: counters.map(|(name, value)| (name.into(), value.parse().unwrap())).collect(),
    }
}

pub fn run(options: &str, words: &[&str]) -> Outcome {
    finish(command(&[]), options, words)
}

/// Runs a shell script with only loopback up, since these programs listen on every interface.
pub fn isolated(options: &str, script: &str, words: &[&str]) -> Outcome {
    // The first build may have to fetch crates.
    run("", &["true"]).passed();
    finish(command(&[ISOLATED]), options, &[&["sh", "-ec", script, "sh"], words].concat())
}
