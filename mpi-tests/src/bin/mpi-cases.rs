//! `mpirun -np RANKS mpi-cases NAME...` runs the named cases in one job; `mpi-cases --list` names them all.

fn main() -> std::process::ExitCode {
    rustmx_mpi_tests::runner::main()
}
