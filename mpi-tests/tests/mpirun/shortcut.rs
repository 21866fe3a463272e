//! The shortcut past cm, and the jobs that must do without it.

use rustmx_mpi_tests::cases::{self, Case, Isolation};

use crate::{JobTest, Verdict, job_test, launcher};

pub const TESTS: &[JobTest] = &[
    job_test!(the_cases_pass_without_it, only_shm),
    job_test!(the_cases_pass_without_it_under_thread_multiple, only_shm),
    job_test!(the_log_says_when_it_is_off),
    job_test!(monitoring_sees_every_message),
    job_test!(callbacks_finish_its_receives),
];

const SHORTCUT: &str = "mtl_rustmx_shortcut";
const MESSAGES: &[&str] = &["requests::a_hundred_short_messages"];

/// The subjects in which cm's requests differ from the shortcut's.
fn pass_through_cm(threaded: bool) -> Verdict {
    let subjects = ["cancel::", "layouts::", "modes::", "requests::", "threads::", "truncation::"];
    let fits = |case: &&Case| {
        let shares = case.ranks == 2 && case.isolation == Isolation::Shareable && !case.huge;
        shares && (threaded || !case.threaded) && subjects.iter().any(|subject| case.name().starts_with(subject))
    };
    launcher().mca(SHORTCUT, "no").pass(&cases::all().filter(fits).map(Case::name).collect::<Vec<_>>()).map(drop)
}

fn the_cases_pass_without_it() -> Verdict {
    pass_through_cm(false)
}

fn the_cases_pass_without_it_under_thread_multiple() -> Verdict {
    pass_through_cm(true)
}

fn the_log_says_when_it_is_off() -> Verdict {
    let job = launcher().mca("mtl_rustmx_verbose", 1);
    let usual = job.pass(MESSAGES)?;
    usual.require(usual.lines_with(&["through cm"]) == 0, "the shortcut")?;
    job.mca(SHORTCUT, " Off").pass(MESSAGES)?.require_says(&["passes through cm, since mtl_rustmx_shortcut is off"])
}

fn monitoring_sees_every_message() -> Verdict {
    // At 2, the collectives' messages are counted apart.
    let job = launcher().mca("pml_monitoring_enable", 2).mca("pml_monitoring_enable_output", 1);
    let job = job.mca("pml", "cm,monitoring").expecting_layer("monitoring").mca("mtl_rustmx_verbose", 1);
    job.pass(MESSAGES)?.require_says(&["another component watches cm's calls", "1300 bytes\t100 msgs sent"])
}

fn callbacks_finish_its_receives() -> Verdict {
    let job = launcher().ranks(4).mca("coll_adapt_priority", 100);
    let job = job.mca("coll_adapt_bcast_segment_size", 1024).mca("coll_adapt_reduce_segment_size", 1024);
    job.pass(&["requests::segmented_collectives"]).map(drop)
}
