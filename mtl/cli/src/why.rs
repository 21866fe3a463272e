//! `rustmx why`: asks running ranks what they wait for.

mod processes;
mod summary;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustmx_inquiry::Asker;

use crate::{output, pair};
use summary::Heard;

/// Short beside the second that a rank takes to notice the question.
const NAP: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Options {
    /// A rank's process id, or that of mpirun or any other ancestor of ranks on this node
    #[arg(required = true, value_name = "PID")]
    pids: Vec<u32>,
    /// How long to wait for a rank that is outside MPI
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = pair::seconds)]
    timeout: Duration,
}

pub fn run(options: &Options) -> Result<()> {
    processes::allow_many_files();
    let mut unanswered = Vec::new();
    for (pid, path) in processes::ranks_under(&options.pids)? {
        unanswered.push((pid, Asker::ask(&path).with_context(|| format!("cannot ask process {pid}"))?));
    }
    let (start, mut ranks) = (Instant::now(), Vec::new());
    while !unanswered.is_empty() && start.elapsed() < options.timeout {
        std::thread::sleep(NAP);
        unanswered.retain(|&(pid, ref asker)| {
            let answer = asker.is_answered().then(|| asker.latest()).flatten();
            answer.map(|answer| ranks.push(Heard { pid, answer, silence: None })).is_none()
        });
    }
    ranks.extend(unanswered.iter().map(|&(pid, ref asker)| {
        let rank = asker.latest().unwrap_or_default().rank;
        Heard::silent(pid, rank, processes::activity(pid))
    }));
    ranks.sort_by_key(|heard| heard.answer.rank.name as u32);
    for Heard { pid, answer, .. } in ranks.iter().filter(|heard| heard.silence.is_none()) {
        output::print(format_args!("{} (pid {pid}) {}\n", answer.rank.title, answer.report))?;
    }
    output::print(summary::of(&ranks))
}
