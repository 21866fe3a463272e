//! Sums a callgrind profile without the preloaded library, the only part of the model inside the process.

use std::collections::HashSet;

pub fn report(files: &[String]) -> crate::Outcome {
    if files.is_empty() {
        return Err("instructions needs the files that callgrind wrote".into());
    }
    for file in files {
        let profile = std::fs::read(file).map_err(|error| format!("cannot read {file}: {error}"))?;
        let count =
            count(&String::from_utf8_lossy(&profile)).ok_or_else(|| format!("callgrind did not write {file}"))?;
        println!("{count}");
    }
    Ok(0)
}

fn count(profile: &str) -> Option<u64> {
    let mut model_objects = HashSet::new();
    let (mut columns, mut in_model, mut after_call, mut total) = (None, false, false, 0);
    for line in profile.lines() {
        if let Some(positions) = line.strip_prefix("positions:") {
            columns = Some(positions.split_whitespace().count());
        } else if let Some((key @ ("ob" | "cob"), object)) = line.split_once('=') {
            // An object is named once, and then known by its number.
            let number = object.split(' ').next()?;
            if object.ends_with(crate::host::job::PRELOAD) {
                model_objects.insert(number);
            }
            if key == "ob" {
                in_model = model_objects.contains(number);
            }
        } else if line.starts_with("calls=") {
            after_call = true;
        } else if line.starts_with(|first: char| first.is_ascii_digit() || "+-*".contains(first)) {
            // The line after a call repeats what the callee cost.
            if !std::mem::take(&mut after_call) && !in_model {
                total += line.split_whitespace().nth(columns?).map_or(Some(0), |cost| cost.parse::<u64>().ok())?;
            }
        }
    }
    columns.map(|_| total)
}
