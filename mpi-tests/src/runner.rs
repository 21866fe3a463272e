//! What each rank does: start MPI, check the layer, run the named cases, and finalize.

use std::{env, process::ExitCode};

use mpi::Threading;

use crate::{
    cases::{self, Case, Isolation},
    settings,
    talk::*,
    watchdog,
    wrapper::job,
};

/// Rank 0 prints it after `MPI_Finalize`.
pub(crate) const FINALIZED: &str = "finalized";

pub fn main() -> ExitCode {
    let names: Vec<String> = env::args().skip(1).collect();
    if names == ["--list"] {
        cases::all().for_each(|case| println!("{} {}", case.name(), case.ranks));
        return ExitCode::SUCCESS;
    }
    match names.iter().map(|name| cases::find(name).ok_or(name)).collect::<Result<Vec<_>, _>>() {
        Ok(cases) if !cases.is_empty() => {
            run(&cases);
            return ExitCode::SUCCESS;
        }
        Ok(_) => eprintln!("usage: mpirun -np RANKS mpi-cases NAME...; `mpi-cases --list` gives names and ranks"),
        Err(name) => eprintln!("no case is called {name}; `mpi-cases --list` names them"),
    }
    ExitCode::FAILURE
}

fn run(cases: &[&'static Case]) {
    watchdog::arm();
    cases.iter().filter_map(|case| case.before_init).for_each(|prepare| prepare());
    step!("MPI_Init");
    let wanted = if cases.iter().any(|case| case.threaded) { Threading::Multiple } else { Threading::Single };
    let (universe, provided) = mpi::initialize_with_threading(wanted).unwrap();
    assert!(provided >= wanted, "MPI_THREAD_MULTIPLE is not provided");
    let expected = settings::text(settings::EXPECTED_LAYER).unwrap_or_else(|| "cm/rustmx".into());
    assert_eq!(job::layer(), expected, "the job runs on the wrong layer");
    job::return_errors();

    // Dropping the handle would disconnect from the parent.
    let spawned = world().parent().map(std::mem::forget).is_some();
    let reports = rank() == 0 && !spawned;
    for case in cases {
        watchdog::enter_case(case.name());
        assert!(spawned || world().size() as usize == case.ranks, "this case needs {} ranks", case.ranks);
        (case.run)();
        if case.isolation == Isolation::Shareable {
            step!("looking for stray messages");
            barrier();
            assert_nothing_pending(&world());
            barrier();
        }
        if reports {
            println!("ok {}", case.name());
        }
    }
    step!("MPI_Finalize");
    drop(universe);
    if reports {
        println!("{FINALIZED}");
    }
}
