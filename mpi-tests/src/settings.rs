//! The environment variables that steer the suite. `README.md` describes each.

use std::{env, path::PathBuf, sync::LazyLock, time::Duration};

pub(crate) const SCALE: &str = "RUSTMX_TEST_SCALE";
pub(crate) const STEP_SECONDS: &str = "RUSTMX_TEST_STEP_SECONDS";
pub const SOAK_SECONDS: &str = "RUSTMX_TEST_SOAK_SECONDS";
/// The launcher tells the ranks which layer must be running, and which folder is the job's own.
pub(crate) const EXPECTED_LAYER: &str = "RUSTMX_TEST_EXPECTED_LAYER";
pub(crate) const SCRATCH: &str = "RUSTMX_TEST_SCRATCH";
/// Where in that folder the job's output goes.
pub(crate) const OUTPUT_FILE: &str = "output";

/// A variable's value. An empty one counts as unset, which is how `make` passes those it was not given.
pub(crate) fn text(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn number(name: &str, default: usize) -> usize {
    text(name).map_or(default, |value| {
        let number = value.parse().ok().filter(|&number| number > 0);
        number.unwrap_or_else(|| panic!("{name} must be a positive whole number, not {value:?}"))
    })
}

/// A variable split into words as a shell would.
pub(crate) fn words(name: &str) -> Vec<String> {
    shlex::split(&text(name).unwrap_or_default()).unwrap_or_else(|| panic!("{name} has an unclosed quote"))
}

/// What repeat counts are divided by, for a slow fabric.
pub fn scale() -> usize {
    static DIVISOR: LazyLock<usize> = LazyLock::new(|| number(SCALE, 1));
    *DIVISOR
}

/// How long one step of a case may take. The slowest needs about 15 seconds on idle cores.
pub(crate) fn step_limit() -> Duration {
    Duration::from_secs(number(STEP_SECONDS, 90) as u64)
}

/// The value for `mtl_rustmx_transports`, unless rustmx is to choose.
pub fn transports() -> Option<String> {
    text("RUSTMX_TEST_TRANSPORTS")
}

/// Whether the ranks of one node talk over shm.
pub fn uses_shm() -> bool {
    transports().is_none_or(|list| list.split(',').any(|name| name.trim().eq_ignore_ascii_case("shm")))
}

/// Whether cases should share jobs, where starting one is slow.
pub fn batched() -> bool {
    text("RUSTMX_TEST_BATCH").is_some_and(|value| value != "0")
}

/// Whether the environment has chosen the transports, the hosts or the launcher. Tests that make their own hosts rely
/// on Open MPI 4.1's.
pub fn fabric_is_given() -> bool {
    transports().is_some()
        || ["MPIRUN", "RUSTMX_TEST_AROUND_MPIRUN", "RUSTMX_TEST_MPIRUN_OPTIONS"]
            .into_iter()
            .any(|name| text(name).is_some())
}

pub fn soak_seconds() -> u64 {
    number(SOAK_SECONDS, 1200) as u64
}

pub fn finalize_jobs() -> usize {
    number("RUSTMX_TEST_FINALIZE_JOBS", 500)
}

pub fn component_folder() -> PathBuf {
    let workspace = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..");
    let target = || PathBuf::from(text("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()));
    // Cargo runs tests in the package's folder, but people give paths from the workspace's.
    workspace.join(text("RUSTMX_COMPONENT_DIR").map_or_else(|| target().join("component"), PathBuf::from))
}

pub(crate) fn scratch() -> PathBuf {
    text(SCRATCH).map_or_else(env::temp_dir, PathBuf::from)
}
