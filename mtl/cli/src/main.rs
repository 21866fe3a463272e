//! The `rustmx` command. `check` and `perf` conduct two workers, which are this program again, and carry no traffic
//! themselves: whatever hangs or crashes in a transport, someone is left to say so.

mod check;
mod gpu;
mod info;
mod open_mpi;
mod output;
mod pair;
mod perf;
mod protocol;
mod settings;
mod survey;
mod why;
mod worker;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use settings::Choices;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// As clap exits on a wrong argument.
const BAD_USAGE: u8 = 2;

/// Inspect, check and measure rustmx's transports without MPI, and explain a job that hangs.
#[derive(Parser)]
#[command(name = "rustmx", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Change a setting, over any OMPI_MCA_mtl_rustmx_NAME in the environment
    #[arg(long, global = true, value_name = "NAME=VALUE")]
    set: Vec<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Show the build, ports, transports, GPUs and settings, and why anything is unavailable
    Info(info::Options),
    /// Send checked data of every size class over each transport and port
    Check(check::Options),
    /// Measure latency, message rate and bandwidth by size
    Perf(perf::Options),
    /// Say what the ranks of a running job are waiting for
    Why(why::Options),
    #[command(hide = true)]
    Worker,
}

fn main() -> ExitCode {
    let Arguments { command, set } = Arguments::parse();
    let choices = || {
        Choices::gather(&set).unwrap_or_else(|error| {
            output::say(error);
            std::process::exit(BAD_USAGE.into())
        })
    };
    let result = match command {
        Command::Info(options) => info::run(&options, &choices()),
        Command::Check(options) => check::run(&options, &choices()),
        Command::Perf(options) => perf::run(&options, &choices()),
        Command::Why(options) => why::run(&options),
        Command::Worker => worker::run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // What a shell reports of a program that SIGPIPE has ended.
        Err(error) if error.is::<output::Closed>() => ExitCode::from(141),
        Err(error) => {
            output::say(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
