//! The Open MPI that the component was built for, against the one that the user would run.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Serialize;

#[derive(Serialize)]
pub struct Build {
    version: &'static str,
    open_mpi: Option<&'static str>,
    component: Option<&'static str>,
}

impl Build {
    /// `make install` sets the two variables.
    pub fn this() -> Self {
        let given = |value: Option<&'static str>| value.map(str::trim).filter(|value| !value.is_empty());
        let (open_mpi, component) = (given(option_env!("RUSTMX_OPEN_MPI")), given(option_env!("RUSTMX_COMPONENT")));
        Self { version: crate::VERSION, open_mpi, component }
    }

    pub fn describe(&self) -> String {
        let fit = match (self.open_mpi, self.component) {
            (Some(open_mpi), Some(component)) => format!("for Open MPI {open_mpi}, with its component at {component}"),
            (Some(open_mpi), None) => format!("for Open MPI {open_mpi}"),
            (None, _) => "built without the Open MPI component, which `make install` builds and MPI jobs need".into(),
        };
        format!("rustmx {}, {fit}", self.version)
    }

    pub fn warnings(&self) -> Vec<String> {
        let Some(ours) = self.open_mpi else { return Vec::new() };
        let mpirun = Command::new("mpirun").arg("--version").stdin(Stdio::null()).output().ok();
        let banner = mpirun.as_ref().map(|output| String::from_utf8_lossy(&output.stdout));
        // Open MPI looks for a file of each framework's name.
        let files = self
            .component
            .map(Path::new)
            .map(|mtl| ["mtl", "pml", "osc"].map(|name| mtl.with_file_name(format!("mca_{name}_rustmx.so"))));
        let missing = files.into_iter().flatten().find(|file: &PathBuf| !file.exists());
        let missing = missing.map(|file| format!("{} is missing; run `make install` again", file.display()));
        mismatch(ours, banner.as_deref()).into_iter().chain(missing).collect()
    }
}

/// `banner` is what `mpirun --version` printed, if it ran.
fn mismatch(ours: &str, banner: Option<&str>) -> Option<String> {
    let found = match banner.map(|banner| banner.split_once("(Open MPI)")) {
        None => "there is no mpirun on PATH".into(),
        Some(None) => "the mpirun on PATH is not Open MPI's".into(),
        Some(Some((_, rest))) => {
            // `make install` records no suffix such as rc1, which vendors' builds often carry.
            let numbers = rest.trim_start().split(|c: char| !c.is_ascii_digit() && c != '.').next();
            let theirs = numbers.filter(|&theirs| theirs != ours)?;
            format!("the mpirun on PATH is Open MPI {theirs}")
        }
    };
    Some(format!(
        "{found}, but the component fits Open MPI {ours}; put that one first on PATH, or run `make install` with the \
         MPICC of the one that you use"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_version_passes() {
        assert_eq!(mismatch("4.1.4", Some("mpirun (Open MPI) 4.1.4\n\nReport bugs")), None);
        assert_eq!(mismatch("4.1.7", Some("mpirun (Open MPI) 4.1.7rc1\n")), None);
        for (banner, words) in [
            (Some("mpirun (Open MPI) 4.1.40\n"), "is Open MPI 4.1.40, but the component fits Open MPI 4.1.4;"),
            (Some("HYDRA build details:\n Version: 4.1.4"), "is not Open MPI's"),
            (None, "no mpirun on PATH"),
        ] {
            assert!(mismatch("4.1.4", banner).unwrap().contains(words), "{words}");
        }
    }

    #[test]
    fn the_component_is_named_or_missed() {
        let build = Build { version: "1", open_mpi: Some("0.9"), component: Some("/nowhere/mca_mtl_rustmx.so") };
        assert!(build.describe().ends_with("Open MPI 0.9, with its component at /nowhere/mca_mtl_rustmx.so"));
        assert!(matches!(&build.warnings()[..], [fit, file] if fit.contains("MPI 0.9") && file.contains("is missing")));
        let alone = Build { open_mpi: None, component: None, ..build };
        assert!(alone.describe().contains("built without the Open MPI component") && alone.warnings().is_empty());
    }
}
