//! Ties the programs to the Open MPI that `MPICC` names. Versions 4.1 and 5 share a soname, so without a run path the
//! loader would quietly take the system's.

use std::{env, process::Command};

fn main() {
    println!("cargo::rerun-if-env-changed=MPICC");
    let mpicc = env::var("MPICC").unwrap_or_else(|_| "mpicc".into());
    let answer = Command::new(&mpicc).arg("--showme:libdirs").output();
    let answer = answer.unwrap_or_else(|error| panic!("cannot run {mpicc}: {error}; install Open MPI or set MPICC"));
    for folder in String::from_utf8_lossy(&answer.stdout).split_whitespace() {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    }
}
