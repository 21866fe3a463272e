//! `rustmx perf`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tabwriter::Alignment;

use crate::output::{self, print, size, table};
use crate::pair::{self, Pair};
use crate::protocol::{Order, Reply, Workload};
use crate::settings::Choices;

/// Messages in flight, as in the OSU benchmarks.
const WINDOW: usize = 64;
/// Each message in flight owns a buffer, so long ones get a narrower window.
const WINDOW_BYTES: usize = 16 << 20;
/// The most that a run grows over the last, whose time may have been luck.
const GROWTH: f64 = 100.0;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pair: pair::Options,
    /// The sizes to measure, as a comma list
    #[arg(long, value_delimiter = ',', default_value = "8,32,128,512,2k,8k,32k,128k,512k,2m", value_parser = output::parse_size)]
    sizes: Vec<usize>,
    /// Time each figure for at least this long
    #[arg(long, value_name = "SECONDS", default_value = "0.1", value_parser = pair::seconds)]
    time: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The field names are kept for ever.
#[derive(Serialize)]
struct Report {
    version: &'static str,
    transport: String,
    results: Vec<Figures>,
}

#[derive(Serialize)]
struct Figures {
    bytes: usize,
    latency_us: f64,
    messages_per_second: f64,
    bytes_per_second: f64,
}

pub fn run(options: &Options, choices: &Choices) -> Result<()> {
    // A run may overshoot its time a few times over.
    ensure!(options.time * 4 <= options.pair.timeout, "--timeout must be at least four times --time");
    if options.pair.is_local() && std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1) {
        output::say("both ranks share one core, so these figures measure the scheduler");
    }
    let mut pair = Pair::start(&options.pair)?;
    let report = measure_all(&mut pair, options, choices);
    pair.warnings.iter().for_each(output::say);
    let report = report?;
    print(if options.json { serde_json::to_string_pretty(&report)? } else { report.text() })
}

fn measure_all(pair: &mut Pair, options: &Options, choices: &Choices) -> Result<Report> {
    let transport = pair.connect([choices.clone(), choices.clone()], [1, 0])?.map_err(|why| anyhow!(why))?;
    let style = ProgressStyle::with_template("{msg:20} {wide_bar} {pos}/{len}")?;
    let bar = ProgressBar::new(options.sizes.len() as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    let mut results = Vec::new();
    for &bytes in &options.sizes {
        let what = format!("{} on {transport}", size(bytes as u64));
        bar.set_message(what.clone());
        let window = (WINDOW_BYTES / bytes.max(1)).clamp(2, WINDOW);
        let mut time = |window| time_a_round(pair, bytes, window, options.time).with_context(|| what.clone());
        let (latency_us, messages_per_second) = (time(None)? / 2.0 * 1e6, window as f64 / time(Some(window))?);
        let bytes_per_second = messages_per_second * bytes as f64;
        results.push(Figures { bytes, latency_us, messages_per_second, bytes_per_second });
        bar.inc(1);
    }
    pair.tell(Order::Close).context("closing")?;
    Ok(Report { version: crate::VERSION, transport, results })
}

/// In seconds: the mean over the first run to last `least`. The shorter runs before it warm the path.
fn time_a_round(pair: &mut Pair, bytes: usize, window: Option<usize>, least: Duration) -> Result<f64> {
    let mut rounds = 1;
    loop {
        let orders = [Workload { bytes, rounds, window }; 2].map(Order::Measure);
        let [elapsed, _] =
            pair.ask(orders, |reply| if let Reply::Elapsed(time) = reply { Some(time) } else { None })?;
        if elapsed >= least {
            return Ok(elapsed.as_secs_f64() / rounds as f64);
        }
        // Aims a fifth over, so as not to fall just short.
        rounds = (rounds as f64 * (1.2 * least.div_duration_f64(elapsed)).min(GROWTH)).ceil() as u64;
    }
}

impl Report {
    fn text(&self) -> String {
        let rows = self.results.iter().map(|Figures { bytes, latency_us, messages_per_second, bytes_per_second }| {
            format!(
                "{}\t{latency_us:.2}\t{messages_per_second:.0}\t{:.1}\t",
                size(*bytes as u64),
                bytes_per_second / 1e6
            )
        });
        let table = table(["size\tlatency (us)\tmessages/s\tMB/s\t".into()].into_iter().chain(rows), Alignment::Right);
        let lines: Vec<_> = table.lines().map(str::trim_end).collect();
        format!("rustmx {} on {}\n{}", self.version, self.transport, lines.join("\n"))
    }
}
