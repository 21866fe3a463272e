//! Puts the software card under a test, and talks to it.

use std::env;
use std::process::Command;

const MODEL: &str = "HCA_MODEL";

pub fn run(path: &str, options: &str, body: fn()) {
    if env::var_os(MODEL).is_some() {
        return body();
    }
    let (_, name) = path.split_once("::").unwrap();
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../hca-model/run"));
    command.args(options.split_whitespace()).args(["timeout", "300"]).arg(env::current_exe().unwrap());
    let output = command.args(["--exact", name, "--nocapture"]).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{}\n{stdout}{stderr}", output.status);
    print!("{stderr}");
}

/// Options for `count` InfiniBand devices on one fabric.
pub fn cards(count: usize) -> String {
    "--device ib ".repeat(count)
}

pub fn control(line: &str) -> String {
    let output = Command::new(env::var_os(MODEL).unwrap()).arg("ctl").args(line.split(' ')).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn counter(name: &str) -> usize {
    control(&format!("counter {name}")).trim().parse().unwrap()
}

/// How many bytes each of the first `N` devices receives during `work`.
pub fn received<const N: usize>(work: impl FnOnce()) -> [usize; N] {
    let read = |device| counter(&format!("mlx5_{device}.rx_bytes"));
    let before: [usize; N] = std::array::from_fn(read);
    work();
    std::array::from_fn(|device| read(device) - before[device])
}
