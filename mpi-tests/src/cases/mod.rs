//! The cases, by subject. None relies on a standard send being buffered unless it says so.

/// The entry for a function of the calling module.
macro_rules! case {
    ($function:ident) => {
        $crate::cases::Case::new(concat!(module_path!(), "::", stringify!($function)), $function)
    };
}

mod cancel;
mod cluster;
mod communicators;
mod crowd;
mod ending;
mod layouts;
mod matching;
mod memory;
mod modes;
mod probe;
mod progress;
mod random_types;
mod requests;
mod soak;
mod threads;
mod truncation;
mod type_cache;

/// What kind of job a case needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Isolation {
    /// It leaves nothing behind, so other cases may run before and after it.
    Shareable,
    /// It needs a fresh job, or spoils the one that it runs in.
    OwnJob,
    /// It is one half of a test in the harness, which sets the job up and judges how it ends.
    Staged,
}

#[derive(Clone, Copy)]
pub struct Case {
    path: &'static str,
    pub ranks: usize,
    /// It runs under `MPI_THREAD_MULTIPLE`.
    pub threaded: bool,
    pub only_shm: bool,
    /// It moves gigabytes, and cannot be scaled down.
    pub huge: bool,
    pub isolation: Isolation,
    pub(crate) before_init: Option<fn()>,
    pub(crate) run: fn(),
}

impl Case {
    const fn new(path: &'static str, run: fn()) -> Self {
        let isolation = Isolation::Shareable;
        Self { path, ranks: 2, threaded: false, only_shm: false, huge: false, isolation, before_init: None, run }
    }

    const fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    const fn threaded(self) -> Self {
        Self { threaded: true, ..self }
    }

    const fn only_shm(self) -> Self {
        Self { only_shm: true, ..self }
    }

    const fn huge(self) -> Self {
        Self { huge: true, ..self }
    }

    const fn own_job(self) -> Self {
        Self { isolation: Isolation::OwnJob, ..self }
    }

    const fn staged(self) -> Self {
        Self { isolation: Isolation::Staged, ..self }
    }

    const fn before_init(self, prepare: fn()) -> Self {
        Self { before_init: Some(prepare), ..self }
    }

    /// `subject::case`.
    pub fn name(&self) -> &'static str {
        self.path.trim_start_matches(concat!(module_path!(), "::"))
    }
}

pub fn all() -> impl Iterator<Item = &'static Case> {
    [
        cancel::CASES,
        cluster::CASES,
        communicators::CASES,
        crowd::CASES,
        ending::CASES,
        layouts::CASES,
        matching::CASES,
        memory::CASES,
        modes::CASES,
        probe::CASES,
        progress::CASES,
        random_types::CASES,
        requests::CASES,
        soak::CASES,
        threads::CASES,
        truncation::CASES,
        type_cache::CASES,
    ]
    .into_iter()
    .flatten()
}

pub fn find(name: &str) -> Option<&'static Case> {
    all().find(|case| case.name() == name)
}
