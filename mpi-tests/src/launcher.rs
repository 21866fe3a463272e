//! Runs a program under the real `mpirun`, through `scripts/isolated`.

use std::{
    collections::BTreeMap,
    fmt, fs,
    path::PathBuf,
    process::{Command, ExitStatus, Stdio},
    time::Duration,
};

use crate::{runner, settings};

const ISOLATED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/isolated");

/// The point-to-point layer that a job asks for.
#[derive(Clone, Copy, PartialEq)]
pub enum Layer {
    /// As the MTL of cm, which swaps our own table of PML functions in.
    Rustmx,
    /// The MTL under cm's own requests.
    PlainMtl,
    /// Our table, selected by name.
    Pml,
    /// Open MPI's own, to tell a fault in rustmx from one in a case or in Open MPI.
    Ob1,
}

impl Layer {
    pub fn from_env() -> Self {
        match settings::text("RUSTMX_TEST_LAYER").map(|name| name.to_lowercase()).as_deref() {
            None | Some("rustmx") => Self::Rustmx,
            Some("mtl") => Self::PlainMtl,
            Some("pml") => Self::Pml,
            Some("ob1") => Self::Ob1,
            Some(other) => panic!("RUSTMX_TEST_LAYER must be rustmx, mtl, pml or ob1, not {other:?}"),
        }
    }
}

/// One `mpirun` command. It starts from the environment's settings, and can run any number of times.
#[derive(Clone)]
pub struct Launcher {
    program: PathBuf,
    ranks: usize,
    parameters: BTreeMap<String, String>,
    env: BTreeMap<String, String>,
    options: Vec<String>,
    around_mpirun: Vec<String>,
    around_ranks: Vec<String>,
    time_limit: Duration,
}

fn owned<'a>(words: &'a [&str]) -> impl Iterator<Item = String> + 'a {
    words.iter().map(|&word| word.into())
}

impl Launcher {
    /// Two ranks of `program`.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        let launcher = Self {
            program: program.into(),
            ranks: 2,
            parameters: BTreeMap::new(),
            env: BTreeMap::new(),
            options: settings::words("RUSTMX_TEST_MPIRUN_OPTIONS"),
            around_mpirun: settings::words("RUSTMX_TEST_AROUND_MPIRUN"),
            around_ranks: settings::words("RUSTMX_TEST_AROUND_RANKS"),
            // The ranks' watchdogs say more than this limit can, so it leaves them plenty of room.
            time_limit: 10 * settings::step_limit(),
        }
        .env(settings::SCALE, settings::scale())
        .env(settings::STEP_SECONDS, settings::step_limit().as_secs())
        .mca("mpi_yield_when_idle", 1);
        match Layer::from_env() {
            // ob1 reaches spawned ranks over TCP.
            Layer::Ob1 => launcher.mca("pml", "ob1").mca("btl_tcp_if_include", "lo").expecting_layer("ob1"),
            Layer::Rustmx => launcher.on_rustmx(),
            Layer::PlainMtl => launcher.on_rustmx().on_plain_mtl(),
            Layer::Pml => launcher.on_rustmx().on_named_pml(),
        }
    }

    fn on_rustmx(mut self) -> Self {
        if let Some(transports) = settings::transports() {
            self = self.mca("mtl_rustmx_transports", transports);
        }
        self.mca("pml", "cm").mca("mtl", "rustmx").expecting_layer("cm/rustmx")
    }

    pub fn on_plain_mtl(self) -> Self {
        self.mca("pml", "cm").mca("mtl", "rustmx").mca("mtl_rustmx_shortcut", "no").expecting_layer("cm/rustmx")
    }

    pub fn on_named_pml(self) -> Self {
        self.mca("pml", "rustmx").without_mca("mtl").expecting_layer("rustmx")
    }

    pub fn ranks(mut self, ranks: usize) -> Self {
        self.ranks = ranks;
        self
    }

    /// Sets an MCA parameter, in place of any earlier value.
    pub fn mca(mut self, name: &str, value: impl ToString) -> Self {
        self.parameters.insert(name.into(), value.to_string());
        self
    }

    pub fn without_mca(mut self, name: &str) -> Self {
        self.parameters.remove(name);
        self
    }

    /// Sets a variable for `mpirun` and for the ranks on every host.
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.env.insert(name.into(), value.to_string());
        self
    }

    /// Makes `mpi-cases` fail unless Open MPI chose this layer, such as `ob1` or `cm/rustmx`.
    pub fn expecting_layer(self, layer: &str) -> Self {
        self.env(settings::EXPECTED_LAYER, layer)
    }

    /// Adds options of `mpirun` itself.
    pub fn options(mut self, options: &[&str]) -> Self {
        self.options.extend(owned(options));
        self
    }

    /// Puts a command before `mpirun`, inside the job's network and IPC namespaces and any earlier such command.
    pub fn around_mpirun(mut self, command: &[&str]) -> Self {
        self.around_mpirun.extend(owned(command));
        self
    }

    /// Puts a command before each rank's program, inside any earlier such command.
    pub fn around_ranks(mut self, command: &[&str]) -> Self {
        self.around_ranks.extend(owned(command));
        self
    }

    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = limit;
        self
    }

    /// Runs the job to its end or its time limit.
    pub fn run(&self, arguments: &[&str]) -> Outcome {
        let scratch = tempfile::tempdir().expect("cannot make a temporary folder");
        let job = self.clone().env(settings::SCRATCH, scratch.path().display());
        let words = job.words(arguments);
        // A file, since a pipe would keep us waiting for any process that outlives `mpirun`.
        let log_path = scratch.path().join(settings::OUTPUT_FILE);
        let log = fs::File::create(&log_path).unwrap();
        let status = Command::new(&words[0])
            .args(&words[1..])
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .status()
            .unwrap_or_else(|error| panic!("cannot run {}: {error}", words[0]));
        let output = String::from_utf8_lossy(&fs::read(log_path).unwrap()).into_owned();
        Outcome { command: shlex::try_join(self.words(arguments).iter().map(String::as_str)).unwrap(), status, output }
    }

    fn words(&self, arguments: &[&str]) -> Vec<String> {
        let mut words = vec!["env".to_owned()];
        words.extend(self.env.iter().map(|(name, value)| format!("{name}={value}")));
        words.extend([ISOLATED.into(), format!("--limit={}", self.time_limit.as_secs_f32())]);
        if Layer::from_env() != Layer::Ob1 {
            words.push(format!("--component={}", settings::component_folder().display()));
        }
        words.extend_from_slice(&self.around_mpirun);
        words.push(settings::text("MPIRUN").unwrap_or_else(|| "mpirun".into()));
        let ranks = self.ranks.to_string();
        words.extend(owned(&["--oversubscribe", "--bind-to", "none", "-np", &ranks]));
        words.extend_from_slice(&self.options);
        words.extend(self.parameters.iter().flat_map(|(name, value)| ["--mca".into(), name.clone(), value.clone()]));
        words.extend(self.env.keys().flat_map(|name| ["-x".into(), name.clone()]));
        words.extend_from_slice(&self.around_ranks);
        words.push(self.program.display().to_string());
        words.extend(owned(arguments));
        words
    }

    /// Runs cases of `mpi-cases` in one job.
    ///
    /// # Errors
    /// Unless every case passed, and the job finalized and exited cleanly.
    pub fn pass(&self, cases: &[&str]) -> Result<Outcome, String> {
        let outcome = self.run(cases);
        outcome.require(outcome.status.success(), "the job to succeed")?;
        for line in cases.iter().map(|case| format!("ok {case}")).chain([runner::FINALIZED.into()]) {
            outcome.require(outcome.output.lines().any(|found| found == line), &format!("the line {line:?}"))?;
        }
        Ok(outcome)
    }
}

/// How a job ended.
pub struct Outcome {
    /// A shell command that runs the job again.
    pub command: String,
    pub status: ExitStatus,
    /// Standard output and standard error, as they interleaved.
    pub output: String,
}

impl Outcome {
    /// How many lines of the output hold all of `phrases`.
    pub fn lines_with(&self, phrases: &[&str]) -> usize {
        self.output.lines().filter(|line| phrases.iter().all(|phrase| line.contains(phrase))).count()
    }

    /// # Errors
    /// Unless `holds`. The message says what was `expected`, and shows the job.
    pub fn require(&self, holds: bool, expected: &str) -> Result<(), String> {
        if holds { Ok(()) } else { Err(format!("expected {expected}\n{self}")) }
    }

    /// # Errors
    /// Unless the output holds each of `phrases`.
    pub fn require_says(&self, phrases: &[&str]) -> Result<(), String> {
        phrases.iter().try_for_each(|phrase| self.require(self.output.contains(phrase), &format!("to read {phrase:?}")))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "$ {}\n{}[{}]", self.command, self.output, self.status)
    }
}
