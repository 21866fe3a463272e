//! Runs the command as a user would, with no card and on the software one.

mod card;
mod check;
mod info;
mod perf;

use std::process::{Command, Stdio};

use serde_json::Value;

const RUSTMX: &str = env!("CARGO_BIN_EXE_rustmx");
const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/hca-model/run");

/// `rustmx ARGUMENTS` behind the words of `wrapper`, on a machine with no card but what those add.
fn command(wrapper: &[&str], arguments: &str) -> Command {
    let mut command = Command::new(if wrapper.first() == Some(&MODEL) { "env" } else { MODEL });
    if wrapper.first() != Some(&MODEL) {
        command.env("HCA_MODEL_DEVICES", "none");
    }
    command.env("OMPI_MCA_mtl_rustmx_interfaces", "lo");
    command.args(wrapper).args(["timeout", "200", RUSTMX]).args(shlex::split(arguments).unwrap());
    // `--via './ssh HOST'` is the script there.
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/command")).stdin(Stdio::null());
    command
}

struct Run {
    stdout: String,
    stderr: String,
}

#[track_caller]
fn finish(command: &mut Command, status: i32) -> Run {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{stdout}{stderr}");
    Run { stdout, stderr }
}

#[track_caller]
fn run(arguments: &str, status: i32) -> Run {
    finish(&mut command(&[], arguments), status)
}

impl Run {
    #[track_caller]
    fn says(&self, words: &str) -> &Self {
        let all = format!("{}{}", self.stdout, self.stderr);
        assert!(all.contains(words), "no {words:?} in:\n{all}");
        self
    }

    #[track_caller]
    fn omits(&self, words: &str) -> &Self {
        let all = format!("{}{}", self.stdout, self.stderr);
        assert!(!all.contains(words), "{words:?} in:\n{all}");
        self
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// An object's field names, each of which the manual must explain.
fn fields(object: &Value) -> String {
    let mut names: Vec<_> = object.as_object().unwrap().keys().map(String::as_str).collect();
    names.sort_unstable();
    for name in &names {
        assert!(include_str!("../../../../docs/command.md").contains(&format!("`{name}`")), "{name} is undocumented");
    }
    names.join(" ")
}

#[test]
fn a_closed_pipe_ends_each_command_quietly() {
    for arguments in ["info", "check", "perf --sizes 8 --time 0.001"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        finish(command(&[], arguments).stdout(writer), 141).omits("pipe").omits("panic").omits("closed");
    }
    let full = std::fs::File::create("/dev/full").unwrap();
    finish(command(&[], "info").stdout(full), 1).says("cannot write to standard output");
}

#[test]
fn wrong_arguments_name_what_is_allowed() {
    for (arguments, words) in [
        ("info --set transport=shm", "did you mean mtl_rustmx_transports?"),
        ("check --set transports=vader", "a comma list of self, shm"),
        ("perf --set verbose", "NAME=VALUE"),
        ("perf --sizes 8,2g", "from 0 to 1g"),
        ("perf --time nan", "a number of seconds"),
        ("check --via ' '", "such as 'ssh HOST'"),
    ] {
        run(arguments, 2).says(words);
    }
}
