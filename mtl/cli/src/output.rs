//! Writes to streams that may have been closed, and sizes as people read and type them.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use tabwriter::{Alignment, TabWriter};

/// Nobody reads our output any more.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct Closed;

pub fn print(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Closed.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    })
}

pub fn say(text: impl Display) {
    // Nothing is left to tell if standard error is closed.
    let _ = writeln!(io::stderr(), "rustmx: {text}");
}

/// Lines up the cells, which tabs separate.
pub fn table(rows: impl IntoIterator<Item = String>, alignment: Alignment) -> String {
    let mut writer = TabWriter::new(Vec::new()).minwidth(0).alignment(alignment);
    rows.into_iter().try_for_each(|row| writeln!(writer, "{row}")).expect("a vector takes all");
    String::from_utf8_lossy(&writer.into_inner().expect("a vector takes all")).trim_end().into()
}

/// Exact, in the largest unit that divides it.
pub fn size(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    let unit = units.into_iter().find(|&(shift, _)| bytes > 0 && bytes.trailing_zeros() >= shift);
    unit.map_or_else(|| format!("{bytes} B"), |(shift, unit)| format!("{} {unit}", bytes >> shift))
}

pub fn parse_size(text: &str) -> Result<usize, String> {
    /// A worker holds several messages at once, and this is the most that a card moves in one request.
    const LONGEST: u64 = 1 << 30;
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim()).ok().filter(|&bytes| bytes <= LONGEST);
    bytes.map(|bytes| bytes as usize).ok_or_else(|| "give a size from 0 to 1g, such as 8, 64k or 4m".into())
}

/// Each reason once, under the names that share it.
pub fn by_reason<'a>(entries: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let mut groups: Vec<(Vec<&str>, String)> = Vec::new();
    for (name, reason) in entries {
        match groups.iter_mut().find(|group| group.1 == reason) {
            Some((names, _)) if names.contains(&name) => {}
            Some((names, _)) => names.push(name),
            None => groups.push((vec![name], reason)),
        }
    }
    groups
        .iter()
        .map(|(names, reason)| format!("  {}\n      {reason}", names.join(", ")))
        .collect::<Vec<_>>()
        .join("\n")
}

/// Those that are not empty, each after a blank line and under its title.
pub fn sections<'a>(sections: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let filled = sections.into_iter().filter(|(_, body)| !body.is_empty());
    filled.map(|(title, body)| format!("\n\n{title}\n{body}")).collect()
}
