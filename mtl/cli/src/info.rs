//! `rustmx info`.

use anyhow::Result;
use rustmx_settings::SETTINGS;
use serde::Serialize;
use tabwriter::Alignment;

use crate::gpu::Gpus;
use crate::open_mpi::Build;
use crate::output::{self, print, size, table};
use crate::settings::{Choices, PREFIX};
use crate::survey::{Node, Transport};

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    build: Build,
    #[serde(flatten)]
    node: Node,
    gpu: Gpus,
    settings: Vec<Setting<'a>>,
}

#[derive(Serialize)]
struct Setting<'a> {
    name: &'a str,
    value: &'a str,
    default: &'a str,
    help: &'a str,
}

pub fn run(options: &Options, choices: &Choices) -> Result<()> {
    rustmx_settings::log::listen(|_, text| output::say(text));
    choices.set_verbosity()?;
    let (build, mut node) = (Build::this(), Node::survey(choices)?);
    node.open_each(choices);
    node.warnings.extend(build.warnings());
    let settings = SETTINGS.iter().map(|setting| {
        let value = choices.0.get(setting.name).filter(|value| !value.is_empty());
        let value = value.map_or(setting.default, String::as_str);
        Setting { name: setting.name, value, default: setting.default, help: setting.help }
    });
    let reads =
        |each: &Transport| each.problem.is_none() && ["rc_", "dc_"].iter().any(|kind| each.name.starts_with(kind));
    let gpu = Gpus::survey(choices.parse()?.gpu, node.transports.iter().any(reads));
    let report = Report { build, node, gpu, settings: settings.collect() };
    print(if options.json { serde_json::to_string_pretty(&report)? } else { report.text() })
}

impl Report<'_> {
    fn text(&self) -> String {
        let Node { transports, warnings, .. } = &self.node;
        let available = transports.iter().filter_map(|Transport { name, port, eager_bytes, .. }| {
            let eager = size((*eager_bytes)?.into());
            Some(format!("  {name}\t{}\teager up to {eager}", port.as_deref().unwrap_or_default()))
        });
        let unavailable = transports.iter().filter_map(|each| Some((each.name.as_str(), each.problem.clone()?)));
        let settings = self.settings.iter().map(|Setting { name, value, default, help }| {
            let changed = if value == default { String::new() } else { format!(" (default {default})") };
            format!("  {PREFIX}{name} = {value}{changed}\n      {help}")
        });
        let sections = [
            ("Available transports", table(available, Alignment::Left)),
            ("Unavailable transports", output::by_reason(unavailable)),
            ("GPU buffers", self.gpu.describe()),
            ("Settings", settings.collect::<Vec<_>>().join("\n")),
            ("Warnings", warnings.iter().map(|warning| format!("  {warning}")).collect::<Vec<_>>().join("\n")),
        ];
        format!("{}\n\n{}{}", self.build.describe(), self.node.describe(), output::sections(sections))
    }
}
