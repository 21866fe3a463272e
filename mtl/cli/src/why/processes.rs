//! Finds ranks among this node's processes.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Each rank takes a descriptor, and a node may have more ranks than the usual soft limit.
pub fn allow_many_files() {
    let limit = getrlimit(Resource::Nofile);
    // If this fails, the open that meets the limit says so.
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// A process's state and parent.
fn stat(pid: u32) -> Option<(char, u32)> {
    let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The program's name comes before these, and may hold any byte.
    let text = String::from_utf8_lossy(&bytes);
    let mut fields = text.rsplit_once(')')?.1.split_whitespace();
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

/// What a rank that does not answer is doing.
pub fn activity(pid: u32) -> &'static str {
    match stat(pid).map(|(state, _)| state) {
        Some('R') => "is computing outside MPI",
        Some('T' | 't') => "is stopped by a signal or a debugger",
        Some('Z' | 'X') | None => "has ended",
        Some(_) => "is asleep or blocked outside MPI",
    }
}

/// The files of a process's ranks. A Rust program may have several.
fn files_of(pid: u32) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
        let path = entry?.path();
        match path.read_link() {
            Ok(link) if link == Path::new(rustmx_inquiry::LINK) => files.push(path),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
            _ => {}
        }
    }
    Ok(files)
}

/// Each rank among `roots` and their descendants, with the file through which it is asked.
pub fn ranks_under(roots: &[u32]) -> Result<Vec<(u32, PathBuf)>> {
    let mut children: HashMap<u32, Vec<u32>> = HashMap::new();
    let entries = fs::read_dir("/proc").context("cannot list /proc")?.flatten();
    for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        if let Some((_, parent)) = stat(pid) {
            children.entry(parent).or_default().push(pid);
        }
    }
    // Parents come first, so a forked child is not taken for the rank whose file it has inherited.
    let (mut ranks, mut seen) = (Vec::new(), HashSet::new());
    for &root in roots {
        ensure!(stat(root).is_some(), "there is no process {root} on this node; give the id of mpirun or of a rank");
        let (mut queue, mut found, mut denied) = (VecDeque::from([root]), false, false);
        while let Some(pid) = queue.pop_front() {
            queue.extend(children.get(&pid).into_iter().flatten());
            let files = files_of(pid).inspect_err(|error| denied |= error.kind() == ErrorKind::PermissionDenied);
            for path in files.unwrap_or_default() {
                found = true;
                if path.metadata().is_ok_and(|file| seen.insert(file.ino())) {
                    ranks.push((pid, path));
                }
            }
        }
        match (found, denied) {
            (true, _) => {}
            (false, true) => {
                bail!("process {root} or its children are not yours; only a job's owner, or root, can ask")
            }
            (false, false) => bail!(
                "neither process {root} nor any of its descendants is a rank on rustmx. The job may use another layer, \
                 may not have called MPI_Init yet, or may have its ranks on other nodes"
            ),
        }
    }
    Ok(ranks)
}
