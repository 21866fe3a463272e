//! Runs every case under `mpirun`, and the tests that need a job set up in a special way.

mod hosts;
mod rails;
mod selection;
mod surroundings;
mod ways_in;

use std::{collections::BTreeMap, process::ExitCode, thread};

use libtest_mimic::{Arguments, Trial};
use rustmx_mpi_tests::{
    Launcher, Layer,
    cases::{self, Case, Isolation},
    settings,
};

type Verdict = Result<(), String>;

/// A test that sets up its own jobs.
struct JobTest {
    name: &'static str,
    run: fn() -> Verdict,
    /// Whether it suits the transports and hosts that the environment asks for.
    applies: fn() -> bool,
}

macro_rules! job_test {
    ($function:ident) => {
        $crate::JobTest { name: concat!(module_path!(), "::", stringify!($function)), run: $function, applies: || true }
    };
    ($function:ident, only_shm) => {
        $crate::JobTest { applies: rustmx_mpi_tests::settings::uses_shm, ..job_test!($function) }
    };
    ($function:ident, own_fabric) => {
        $crate::JobTest { applies: || !rustmx_mpi_tests::settings::fabric_is_given(), ..job_test!($function) }
    };
}
use job_test;

fn launcher() -> Launcher {
    Launcher::new(env!("CARGO_BIN_EXE_mpi-cases"))
}

/// A job that passes only if `cases`, which need the same number of ranks, all do.
fn job(name: &str, cases: Vec<&'static Case>) -> Trial {
    Trial::test(name, move || {
        let names: Vec<_> = cases.iter().map(|case| case.name()).collect();
        launcher().ranks(cases[0].ranks).pass(&names)?;
        Ok(())
    })
}

/// Requests complete and are freed by another path under `MPI_THREAD_MULTIPLE`, which one threaded case turns on for
/// its whole job.
fn under_thread_multiple() -> Verdict {
    let fits = |case: &&Case| case.ranks == 2 && case.isolation == Isolation::Shareable && !case.huge && !case.only_shm;
    let threaded = cases::all().filter(fits).find(|case| case.threaded);
    let others = cases::all().filter(fits).filter(|case| !case.threaded);
    let names: Vec<_> = threaded.into_iter().chain(others).map(Case::name).collect();
    launcher().pass(&names).map(drop)
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Most jobs keep two cores busy.
    arguments.test_threads.get_or_insert(thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)));

    let (mut trials, mut batches) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for case in cases::all().filter(|case| case.isolation != Isolation::Staged) {
        let left_out = case.only_shm && !settings::uses_shm() || case.huge && settings::scale() > 1;
        let trial = job(case.name(), vec![case]).with_ignored_flag(left_out);
        let shares = settings::batched() && case.isolation == Isolation::Shareable && !left_out;
        if shares && !arguments.is_filtered_out(&trial) {
            batches.entry((case.ranks, case.threaded)).or_default().push(case);
        } else {
            trials.push(trial);
        }
    }
    trials.push(Trial::test("threads::other_cases_pass_under_thread_multiple", || Ok(under_thread_multiple()?)));
    for test in
        [hosts::TESTS, rails::TESTS, selection::TESTS, ways_in::TESTS, surroundings::TESTS].into_iter().flatten()
    {
        let trial = Trial::test(test.name.trim_start_matches(concat!(module_path!(), "::")), || Ok((test.run)()?));
        trials.push(trial.with_ignored_flag(!(test.applies)()));
    }
    if !batches.is_empty() {
        // The filters name cases, so they must not apply to the batches' names.
        trials.retain(|trial| !arguments.is_filtered_out(trial));
        (arguments.filter, arguments.skip) = (None, Vec::new());
        for ((ranks, threaded), cases) in batches {
            let name = format!("batch::{}_cases_on_{ranks}{}", cases.len(), if threaded { "_threaded" } else { "" });
            trials.push(job(&name, cases));
        }
    }
    if Layer::from_env() == Layer::Ob1 {
        eprintln!("RUSTMX_TEST_LAYER is ob1: this run says nothing about rustmx.");
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
